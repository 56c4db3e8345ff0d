"""A worker that follows docs/protocol.md and uses none of envwire: a walk on a line, over TCP.

It shows that the page is enough, and its methods are what the tests break.
"""

import contextlib
import struct
import threading
import zlib

import msgpack
import zmq

PROTOCOL, BAD_REQUEST, VERSION_MISMATCH, NEEDS_RESET, BAD_STATE, DENIED, BUSY = 5, *range(16, 22)
REQUIRED = {
    "Hello": {"version": int},
    "Open": {"envs": list},
    "Reset": {"envs": list, "seeds": list},
    "Step": {"envs": list, "actions": list},
    "Rollout": {"envs": list, "actions": list},
    "CloneState": {"envs": list},
    "RestoreState": {"envs": list, "states": list},
    "Render": {"envs": list},
    "Call": {"envs": list, "name": str},
    **{kind: {} for kind in ("Share", "Ping", "Close", "Launch")},
}
FIELDS = [
    ["reward", "f8", [1], 0],
    ["terminated", "b1", [1], 8],
    ["truncated", "b1", [1], 16],
    ["check", "u4", [], 24],
    ["illegal", "b1", [1], 32],
    ["mask", "b1", [1, 2], 40],
    ["obs0", "i8", [1], 48],
]
ROW = struct.Struct("<d?7x?7xI4x?7x2?6xq")
STATE = struct.Struct("<4sQqq")  # A mark, then the three numbers of an env.
LENGTH = 12


class Refusal(Exception):
    pass


def require(condition, code, message):
    if not condition:
        raise Refusal(code, message)


def array(data, *shape):
    head = b"u1" + struct.pack(f"<B{len(shape)}I", len(shape), *shape)
    return msgpack.ExtType(1, head + data)


def read_array(code, data):
    """Return dtype, shape and bytes. This worker's requests are too small for a payload."""
    shape = struct.unpack_from(f"<{data[2]}I", data, 3)
    return data[:2], shape, data[3 + 4 * len(shape) :]


class BareWorker:
    def __init__(self):
        self.envs = None  # Each is None, or [seed, steps, position].
        self.token, self.generation, self.last_id = None, 0, 0

    def answer(self, header):
        echo = {"id": 0}
        try:
            try:
                request = msgpack.unpackb(header, ext_hook=read_array)
                kind, echo["id"] = request["type"], request["id"]
                fits = all(type(request[k]) is t for k, t in REQUIRED[kind].items())
            except Exception:
                fits = False
            require(fits, PROTOCOL, "Malformed.")
            echo["generation"] = request.get("generation", 0)
            if kind != "Hello":
                self.admit(kind, request.get("token", b""), echo["generation"], echo["id"])
            if "envs" in REQUIRED[kind] and kind != "Open":
                self.check_envs(request["envs"])
            require(hasattr(self, f"on_{kind}"), BAD_REQUEST, "Not offered.")
            reply = getattr(self, f"on_{kind}")(request)
        except Refusal as refusal:
            reply = {"type": "Error", "code": refusal.args[0], "message": refusal.args[1]}
        return reply | echo

    def admit(self, kind, token, generation, id):
        if token != self.token:
            require(kind == "Open", DENIED, "Not your worker.")
            require(self.envs is None, BUSY, "In use.")
        if kind != "Open":
            require(generation == self.generation and id > self.last_id, BAD_REQUEST, "Stale.")
        self.token, self.generation, self.last_id = token, generation, id

    def check_envs(self, envs):
        ascending = [env for env in range(len(self.envs or ())) if env in envs]
        require(envs and envs == ascending, BAD_REQUEST, "Bad envs.")

    def on_Hello(self, request):
        require(request["version"] >= 1, VERSION_MISMATCH, "Use version 1.")
        offers = {"capabilities": ["clone", "rollout", "render", "call"]}
        env = {"kind": "gym", "name": "Walk"}
        return {"type": "Welcome", "version": 1, "role": "worker", "env": env, **offers}

    def on_Open(self, request):
        self.envs = None
        require({spec["name"] for spec in request["envs"]} == {"Walk"}, DENIED, "Only Walk.")
        self.envs = [None] * len(request["envs"])
        return {
            "type": "Opened",
            "envs": [{"name": "Walk", "identity": "walk-1"}] * len(self.envs),
            "observation_space": {"type": "Discrete", "dtype": "i8", "n": 64, "start": -16},
            "action_space": {"type": "Discrete", "dtype": "i8", "n": 2, "start": 0},
            "fields": FIELDS,
            "row_bytes": ROW.size,
        }

    def on_Reset(self, request):
        envs, seeds = request["envs"], request["seeds"]
        fit = len(seeds) == len(envs) and all(seed is None or seed >= 0 for seed in seeds)
        require(fit, BAD_REQUEST, "Bad seeds.")
        for env, seed in zip(envs, seeds, strict=True):
            self.reset(env, seed)
        return self.result(envs)

    def reset(self, env, seed):
        if seed is None:
            seed = ((self.envs[env] or [0])[0] + 1) % 2**64
        self.envs[env] = [seed, 0, seed % 8]

    def moves(self, request, dimensions):
        envs, leaves = request["envs"], request["actions"]
        require(len(leaves) == 1, BAD_REQUEST, "One leaf.")
        dtype, shape, data = leaves[0]
        fits = (dtype, len(shape), shape[:1]) == (b"i8", dimensions, (len(envs),))
        require(fits, BAD_REQUEST, "Bad shape.")
        moves = struct.unpack(f"<{len(data) // 8}q", data)
        require(set(moves) <= {0, 1}, BAD_REQUEST, "Bad action.")
        require(all(map(self.running, envs)), NEEDS_RESET, "Reset first.")
        width = len(moves) // len(envs)
        return [(env, moves[at * width :][:width]) for at, env in enumerate(envs)]

    def running(self, env):
        return self.envs[env] is not None and self.envs[env][1] < LENGTH

    def step(self, env, move):
        self.envs[env][1] += 1
        self.envs[env][2] += 2 * move - 1

    def on_Step(self, request):
        for env, (move,) in self.moves(request, 1):
            self.step(env, move)
        return self.result(request["envs"])

    def on_Rollout(self, request):
        trace = []
        for env, moves in self.moves(request, 2):
            rows = []
            for move in moves[: LENGTH - self.envs[env][1]]:
                self.step(env, move)
                rows.append(self.row(env))
            trace.append(array(b"".join(rows), len(rows), ROW.size))
        return self.result(request["envs"]) | {"trace": trace}

    def on_CloneState(self, request):
        envs = request["envs"]
        states = [self.envs[env] and array(self.clone(env), STATE.size) for env in envs]
        failed = [env for env in envs if self.envs[env] is None]
        return {"type": "States", "states": states, **self.failures(failed, NEEDS_RESET)}

    def clone(self, env):
        return STATE.pack(b"walk", *self.envs[env])

    def on_RestoreState(self, request):
        failed = []
        for env, (_, _, state) in zip(request["envs"], request["states"], strict=True):
            if len(state) == STATE.size and state.startswith(b"walk"):
                self.envs[env] = list(STATE.unpack(state)[1:])
            else:
                failed.append(env)
        return self.result(request["envs"]) | self.failures(failed, BAD_STATE)

    def on_Render(self, request):
        return {"type": "Values", "values": [str(self.envs[env]) for env in request["envs"]]}

    def on_Call(self, request):
        raise Refusal(DENIED, "No attribute is allowed.")

    def on_Ping(self, request):
        return {"type": "Done"}

    def on_Close(self, request):
        self.envs = None
        return {"type": "Done"}

    def failures(self, envs, code):
        return {"failures": [{"env": env, "code": code, "message": "Failed."} for env in envs]}

    def row(self, env):
        if self.envs[env] is None:
            return bytes(ROW.size)
        _, steps, position = self.envs[env]
        check = zlib.crc32(STATE.pack(b"walk", *self.envs[env]))
        return ROW.pack(steps > 0, steps >= LENGTH, False, check, False, True, True, position)

    def result(self, envs):
        return {"type": "Result", "rows": array(b"".join(map(self.row, envs)), len(envs), ROW.size)}


@contextlib.contextmanager
def serving(worker):
    """Run `worker` in a thread, and yield its address."""
    context = zmq.Context()
    router = context.socket(zmq.ROUTER)
    router.linger = 0
    port = router.bind_to_random_port("tcp://127.0.0.1")

    def run():
        with router, contextlib.suppress(zmq.ContextTerminated):
            while True:
                peer, header, *_ = router.recv_multipart()
                router.send_multipart([peer, msgpack.packb(worker.answer(header))])

    threading.Thread(target=run, daemon=True).start()
    try:
        yield f"tcp://127.0.0.1:{port}"
    finally:
        context.term()
