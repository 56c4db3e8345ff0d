"""Every input is used or refused with an envwire error. scripts/fuzz.py searches for longer."""

import contextlib
import copy
import struct
import threading
import warnings
import zlib

import msgpack
import numpy as np
import pytest
import zmq
from daemon_tools import LOOPBACK, PATIENCE_S, assert_serves, connect
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import envwire
from envwire.protocol import codec, limits, values
from envwire.protocol import messages as m
from envwire.protocol.errors import Error, ProtocolError, SnapshotError
from envwire.testing import worker_thread

ARRAYS = arrays.arrays(
    st.sampled_from(list(values.DTYPES.values())), arrays.array_shapes(min_dims=0, min_side=0)
)
SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text()
VALUES = st.recursive(
    SCALARS | st.binary() | ARRAYS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(max_size=3) | st.integers(0, 9), inner, max_size=3)
    ),
    max_leaves=5,
)
ODD = [None, -1, 0, 2**64 - 1, 1.5, "\x1b", b"x", [], [None], {}, {1: {"_": 2}}, np.zeros(3), True]
SPEC = m.EnvSpec(kind="mock", name="mock", options={"lives": [3, 2]})
REQUESTS = [
    m.Hello(version=1),
    m.Launch(workers=[m.Order(envs=1, game="x")], label="fuzz"),
    m.Release(worker=1),
    m.Open(envs=[SPEC], observe="ram", reduction={"size": [8, 8]}, extras=["ram"]),
    m.Reset(envs=[0], seeds=[1], prologue=np.zeros((1, 2), np.uint8)),
    m.Step(envs=[0], actions=[np.zeros((1, 4), np.uint8)]),
    m.Rollout(envs=[0], actions=[np.zeros((1, 2, 4), np.uint8)]),
    m.RestoreState(envs=[0], states=[np.zeros(600, np.uint8)]),
    m.Call(envs=[0], name="x", args=[(1, 2)]),
]


def places(value, path=()):
    children = value.items() if type(value) is dict else ()
    for key, child in enumerate(value[:2]) if type(value) is list else children:
        yield (*path, key)
        yield from places(child, (*path, key))


def replaced(value, path, new):
    if not path:
        return new
    value = copy.copy(value)
    value[path[0]] = replaced(value[path[0]], path[1:], new)
    return value


def plain(frames):
    return values.settle(values.unpack(*frames))


@st.composite
def with_one_odd_value(draw, sound):
    return replaced(sound, draw(st.sampled_from(list(places(sound)))), draw(VALUES))


@st.composite
def with_odd_bytes(draw, data):
    at = draw(st.integers(0, len(data)))
    return data[:at] + draw(st.binary(max_size=4)) + data[at + draw(st.integers(0, 4)) :]


SOUND = st.sampled_from([codec.encode(request, 2**40, b"token") for request in REQUESTS])
FRAMES = (
    SOUND.map(plain).flatmap(with_one_odd_value).map(values.pack)
    | SOUND.flatmap(lambda sound: with_odd_bytes(sound[0]).map(lambda head: [head, *sound[1:]]))
    | st.lists(st.binary(), min_size=1, max_size=2)
)


@settings(max_examples=50)
@given(VALUES)
def test_values_round_trip(value):
    assert repr(values.from_blob(values.to_blob(value))) == repr(value)


@settings(max_examples=300)
@given(FRAMES)
def test_codec_refuses_or_decodes_to_what_it_can_encode_again(frames):
    with contextlib.suppress(ProtocolError):
        assert type(codec.decode(frames).message) is type(
            codec.decode(codec.encode(*codec.decode(frames))).message
        )


CALL = msgpack.packb({"type": "Call", "id": 1, "envs": [], "name": "", "args": None})[:-1]
PAST_LIMITS = {
    "nesting": [CALL + b"\x91" * 100 + b"\x90"],
    "stack": [CALL + b"\x91" * 100_000 + b"\x90"],
    "claimed length": [CALL + b"\xdd\xff\xff\xff\xff"],
    "header": [CALL + msgpack.packb([bytes(limits.MAX_HEADER_BYTES)])],
    "array": [CALL + msgpack.packb([msgpack.ExtType(2, b"f8\x02" + b"\xff" * 8)]), b"x"],
    "parts": [CALL + b"\x90", b"", b""],
}


@pytest.mark.parametrize("limit", PAST_LIMITS)
def test_message_past_a_limit_is_refused(limit):
    assert codec.decode([CALL + b"\x90"]).message == m.Call(envs=[], name="")
    with pytest.raises(ProtocolError):
        codec.decode(PAST_LIMITS[limit])


def test_daemon_answers_every_input_and_serves_on(tcp):
    with connect(tcp) as client:

        @given(FRAMES)
        def send(frames):
            reply = client.exchange(frames, PATIENCE_S).message
            assert "Its log says why" not in getattr(reply, "message", "")
            if isinstance(reply, m.Launched):
                client.ask(m.Close(), PATIENCE_S, reply.session)

        send()
    assert_serves(tcp)


def test_worker_answers_every_input_and_serves_on():
    with worker_thread() as address, connect(address) as client:

        def prepare():
            for request in REQUESTS[3:5]:
                assert not isinstance(client.ask(request, PATIENCE_S, b"token"), m.Error)

        @settings(max_examples=100)
        @given(FRAMES)
        def send(frames):
            prepare()
            reply = client.exchange(frames, PATIENCE_S).message
            if isinstance(reply, m.Opened):  # It may have been opened under another token.
                _, id, token, generation = codec.decode(frames)
                client.exchange(codec.encode(m.Close(), max(id, 2**41), token, generation), 60)

        send()
        prepare()


def test_snapshot_reader_and_restore_use_or_refuse_every_input(make):
    pool = make("mock", 1, obs_type="ram", on_fault="raise")
    pool.reset(seed=0)
    sound = pool.clone_state()[0].to_bytes()
    head = struct.Struct("<8sHII")
    content = zlib.decompress(sound[head.size : -4])

    def sealed(raw):
        body = zlib.compress(raw)
        data = head.pack(b"ENVWSNAP", 1, len(raw), len(body)) + body
        return data + struct.pack("<I", zlib.crc32(data))

    odd_fields = with_one_odd_value(values.from_blob(content)).map(values.to_blob)

    @settings(max_examples=300)
    @given(st.binary() | with_odd_bytes(sound) | (with_odd_bytes(content) | odd_fields).map(sealed))
    def restore(data):
        with contextlib.suppress(SnapshotError):
            pool.restore_state([envwire.Snapshot.from_bytes(data)])

    restore()
    pool.restore_state([envwire.Snapshot.from_bytes(sealed(content))])
    assert pool.step([0])[1] == [1]


@contextlib.contextmanager
def proxy(address, alter, override, alter_rows=lambda frame: frame):
    """Stand in front of a peer. Its replies pass through `alter`, and row frames `alter_rows`."""
    stop, asked, backs = threading.Event(), {}, {}
    with zmq.Context() as context, context.socket(zmq.ROUTER) as front:
        context.linger = front.linger = 0
        port = front.bind_to_random_port("tcp://127.0.0.1")

        def forward(peer, header, *payload):
            if peer not in backs:
                if len(backs) > 8:
                    backs.pop(next(iter(backs))).close()
                backs[peer] = context.socket(zmq.DEALER)
                backs[peer].connect(address)
            request = plain([header, *payload]) | override
            asked[request["id"]] = request["type"]
            backs[peer].send_multipart([values.pack(request)[0], *payload])

        def answer(peer, frames):
            if b"type" not in frames[0][:8]:
                return front.send_multipart([peer, alter_rows(frames[0])])
            reply = plain(frames)
            front.send_multipart([peer, *values.pack(alter(asked[reply["id"]], reply))])

        def run():
            while not stop.is_set():
                ready = zmq.select([front, *backs.values()], [], [], 0.05)[0]
                for peer, back in backs.items():
                    if back in ready:
                        answer(peer, back.recv_multipart())
                if front in ready:
                    forward(*front.recv_multipart())
            for back in backs.values():
                back.close()

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        try:
            yield f"tcp://127.0.0.1:{port}"
        finally:
            stop.set()
            thread.join()


@pytest.mark.parametrize("env", ["mock", "FrozenLake-v1", "server"])
def test_client_uses_or_refuses_whatever_a_peer_answers(env, tcp):
    sound, lie, escaped = {}, {}, {}

    def alter(asked, reply):
        sound.setdefault(asked, reply)
        return replaced(reply, *lie[asked]) if asked in lie and reply["type"] != "Error" else reply

    def use(address):
        options = {"obs_type": "ram"} if env != "FrozenLake-v1" else {}
        name = "mock" if env == "server" else None
        with envwire.make(name, 2, address=address, on_fault="raise", **options) as pool:
            pool.reset(seed=0)
            pool.step([0, 0])
            pool.restore_state(pool.clone_state())

    if env == "server":
        peer, override = contextlib.nullcontext(tcp), {}
    else:  # Under one token the worker takes each new pool, however the last one ended.
        peer, override = worker_thread(env, bind=LOOPBACK), {"token": b"relay"}
    with peer as behind, proxy(behind, alter, override) as address:
        use(address)
        lies = [(asked, path) for asked in sound for path in places(sound[asked])]
        lies = [(asked, path) for asked, path in lies if len(path) < 3 or path[0] != "fields"]
        for number, (asked, path) in enumerate(lies * 2):
            lie.clear()
            lie[asked] = (path, ODD[(number * 5 + number // len(lies)) % len(ODD)])
            try:
                with warnings.catch_warnings(action="ignore"), contextlib.suppress(Error):
                    use(address)
            except Exception as error:
                escaped[repr(lie)] = error
    assert len(lies) > 20
    assert escaped == {}


@pytest.mark.parametrize("env", ["mock", "Taxi-v4"])
def test_client_uses_or_refuses_any_row_frame(env):
    random, outcomes = np.random.default_rng(0), set()

    def damaged(frame):
        words = np.frombuffer(frame, np.int64).copy()
        words[random.integers(1, min(len(words), 24))] = random.choice([-1, 1, 2**40, 2**62, 3])
        return [words.tobytes(), frame[:-8], frame[:-3], frame + bytes(8), b""][random.integers(5)]

    options = {"on_fault": "raise", "step_timeout_s": 1}
    with (
        worker_thread(env, bind=LOOPBACK) as behind,
        proxy(behind, lambda _, reply: reply, {"token": b"relay"}, damaged) as address,
    ):
        for _ in range(30):
            with envwire.make(None, 2, address=address, **options) as pool:
                pool.reset(seed=0)
                try:
                    outcomes.add(len(pool.step([0, 0])[1]))
                except envwire.WorkerError as error:
                    outcomes.add("malformed row frame" in str(error))
    assert {2, True} <= outcomes
