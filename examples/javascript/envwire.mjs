// A client for one Atari game on an envwire daemon. It follows docs/protocol.md, version 1.

import { decode, encode, ExtensionCodec } from "@msgpack/msgpack";
import { Dealer } from "zeromq";

const VERSION = 1;
const INLINE_ARRAY = 1;
const PAYLOAD_ARRAY = 2;
// Typed arrays have the machine's byte order, which is the wire's on x86 and Arm.
const DTYPES = {
  b1: Uint8Array, u1: Uint8Array, u2: Uint16Array, u4: Uint32Array, u8: BigUint64Array,
  i1: Int8Array, i2: Int16Array, i4: Int32Array, i8: BigInt64Array,
  f4: Float32Array, f8: Float64Array,
};

/** An array in its wire form: a dtype, a shape and row-major bytes. */
class WireArray {
  constructor(dtype, shape, bytes) {
    Object.assign(this, { dtype, shape, bytes });
  }

  static read(dtype, shape, source, offset) {
    const length = shape.reduce((product, size) => product * size, Number(dtype[1]));
    return new WireArray(dtype, shape, source.subarray(offset, offset + length));
  }

  /** A copy of the items, since a typed array needs aligned memory. */
  items() {
    return new DTYPES[this.dtype](new Uint8Array(this.bytes).buffer);
  }
}

// Either form of array is valid anywhere, so this client sends all of its own inline.
function encodeArray(value) {
  if (!(value instanceof WireArray)) return null;
  const head = Buffer.alloc(3 + 4 * value.shape.length);
  head.write(value.dtype, "ascii");
  head[2] = value.shape.length;
  value.shape.forEach((size, axis) => head.writeUInt32LE(size, 3 + 4 * axis));
  return Buffer.concat([head, value.bytes]);
}

function decodeArray(data, type, payload) {
  const head = Buffer.from(data.buffer, data.byteOffset, data.length);
  const dtype = head.toString("ascii", 0, 2);
  const shape = Array.from({ length: head[2] }, (_, axis) => head.readUInt32LE(3 + 4 * axis));
  if (type === INLINE_ARRAY) return WireArray.read(dtype, shape, data, 3 + 4 * shape.length);
  const array = WireArray.read(dtype, shape, payload.bytes, payload.offset);
  payload.offset += Math.ceil(array.bytes.length / 8) * 8;
  return array;
}

const extensionCodec = new ExtensionCodec();
extensionCodec.register({ type: INLINE_ARRAY, encode: encodeArray, decode: decodeArray });
extensionCodec.register({ type: PAYLOAD_ARRAY, encode: () => null, decode: decodeArray });

/** An `Error` reply or an env's `Failure`. `code` is from the protocol's table of errors. */
export class RemoteError extends Error {
  constructor({ code, message }) {
    super(message);
    this.code = code;
  }
}

/** A connection to a server or a worker. Await each request before sending the next. */
class Peer {
  constructor(address, timeoutMs) {
    this.address = address;
    this.id = 0;
    this.token = new Uint8Array();
    this.socket = new Dealer({
      linger: 0, reconnectInterval: -1, sendTimeout: timeoutMs, receiveTimeout: timeoutMs,
    });
    this.socket.connect(address);
  }

  async ask(type, fields = {}) {
    const request = { type, id: ++this.id, token: this.token, ...fields };
    let header, bytes;
    try {
      await this.socket.send(encode(request, { extensionCodec, useBigInt64: true }));
      [header, bytes] = await this.socket.receive();
    } catch (cause) {
      this.socket.close(); // A late reply must not be mistaken for the next request's.
      throw new Error(`${this.address} did not answer ${type}. Is it running?`, { cause });
    }
    const reply = decode(header, { extensionCodec, context: { bytes, offset: 0 } });
    if (reply.type === "Error") throw new RemoteError(reply);
    if (reply.failures?.length) throw new RemoteError(reply.failures[0]);
    return reply;
  }
}

/**
 * One game in a worker of its own. `reset`, `step` and `restore` return the env's row: `reward`,
 * `terminated`, `lives`, `frame_number` and so on, and in `obs0` the 84 x 84 gray pixels.
 */
export class Game {
  /** `address` is a daemon's, and `name` is ALE's name of a game, such as "ms_pacman". */
  static async open(address, name, { timeoutMs = 30_000 } = {}) {
    const game = new Game();
    game.server = new Peer(address, timeoutMs);
    try {
      await game.server.ask("Hello", { version: VERSION });
      const { session, workers: [lease] } = await game.server.ask("Launch", {
        workers: [{ envs: 1, game: name, reduces: true }], label: "envwire.mjs",
      });
      const where = lease.path ? `ipc://${lease.path}` : address.replace(/\d+$/, lease.port);
      game.worker = new Peer(where, timeoutMs);
      game.worker.token = game.server.token = session;
      const opened = await game.worker.ask("Open", {
        envs: [{ kind: "atari", name }], observe: "reduced",
      });
      game.fields = opened.fields;
      /** The game's minimal action set, as ALE codes. */
      game.actions = opened.envs[0].console.actions;
    } catch (error) {
      game.close();
      throw error;
    }
    return game;
  }

  /** A seed makes the game forget all earlier play. */
  reset(seed = null) {
    return this.#row("Reset", { seeds: [seed === null ? null : BigInt(seed)] });
  }

  /** Play one ALE code for each frame. The caller implements frame skip and sticky actions. */
  step(codes) {
    const actions = new WireArray("u1", [1, codes.length], Uint8Array.from(codes));
    return this.#row("Step", { actions: [actions] });
  }

  /** Return the state as bytes, which any worker with the same game can restore. */
  async clone() {
    const { states } = await this.worker.ask("CloneState", { envs: [0] });
    return states[0].items();
  }

  restore(state) {
    return this.#row("RestoreState", { states: [new WireArray("u1", [state.length], state)] });
  }

  /** The daemon ends a session, and its workers, when the connection closes. */
  close() {
    this.worker?.socket.close();
    this.server.socket.close();
  }

  async #row(type, fields) {
    const { rows } = await this.worker.ask(type, { envs: [0], ...fields });
    const row = {};
    for (const [name, dtype, shape, offset] of this.fields) {
      const items = WireArray.read(dtype, shape, rows.bytes, offset).items();
      row[name] = items.length === 1 ? Number(items[0]) : items;
    }
    return row;
  }
}
