"""Direct lines and changed words: the two ways in which messages and rows travel cheaply."""

import contextlib
import io
import itertools
import os
import select
import signal
import socket
import sys
import time

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envwire.bench.harness.meters import tcp_bytes
from envwire.client.inspection import workers_of
from envwire.client.transport.connection import Connection
from envwire.client.transport.memory import hand_over, offer_memory
from envwire.client.transport.servers import ServerConnection, WorkerLease
from envwire.client.transport.worker_handle import WorkerState
from envwire.protocol import codec, limits
from envwire.protocol import messages as m
from envwire.protocol.addresses import parse_address
from envwire.protocol.errors import ErrorCode, ProtocolError
from envwire.protocol.shortcuts import briefs, stream
from envwire.protocol.shortcuts.deltas import Deltas
from envwire.system.spin import Spin

FRAMES = st.lists(st.binary(min_size=1, max_size=20), min_size=1, max_size=2)
ZEROS = np.zeros(2, np.int64)


class Trickle(io.BytesIO):
    def __init__(self, data, most):
        super().__init__(data)
        self.recv = lambda size: self.read(min(size, most))
        self.recv_into = lambda buffer: self.readinto(buffer[:most])


@settings(max_examples=50)
@given(st.lists(FRAMES, max_size=4), st.integers(1, 60))
def test_a_stream_gives_its_messages_back_however_it_is_cut(messages, size):
    source = Trickle(b"".join(b"".join(stream.pieces(each)) for each in messages), size)
    splitter, found = stream.Splitter(), []
    while (complete := splitter.read(source)) is not None:
        found += complete
    assert found == messages
    assert not splitter.midway


@pytest.mark.parametrize("sizes", [(limits.MAX_HEADER_BYTES + 1, 0), (1, 2**32 - 1)])
def test_a_message_past_the_limits_is_refused_before_it_is_read(sizes):
    with pytest.raises(ProtocolError, match="too large"):
        stream.Splitter().read(Trickle(np.array(sizes, "<u4").tobytes(), 8))


def test_changes_rebuild_the_rows_of_any_envs():
    random, rows = np.random.default_rng(0), np.zeros((3, 88), np.uint8)
    sender, reader, forms = Deltas(3, 88), Deltas(3, 88), set()
    for _ in range(100):
        envs = np.flatnonzero(random.integers(1, 8) & np.array([1, 2, 4])).tolist()
        rows[envs] += random.random((len(envs), 88)) < random.choice([0, 0.02, 1])
        changes = sender.changes(envs, rows[envs])
        sender.keep(envs, rows[envs])
        forms.add(changes is None)
        if changes is None:
            reader.keep(envs, rows[envs])
        else:
            assert reader.apply(envs, changes).tolist() == rows[envs].tolist()
    assert forms == {True, False}


@pytest.mark.parametrize(
    "changes",
    [
        [],
        [np.ones(1, "u1"), np.ones(1, "i8")],
        [np.ones(1, "u1"), np.ones(2, "u8")],
        [np.ones(2, "u1"), np.ones(1, "u8")],
        [np.ones(0, "u1"), np.ones(0, "u8")],
    ],
)
def test_changes_that_do_not_fit_are_refused(changes):
    with pytest.raises(ProtocolError, match="hanges"):
        Deltas(1, 64).apply([0], changes)


def test_a_spin_stops_while_waits_are_long(monkeypatch):
    clock, asked, spin = [0.0], [], Spin(1.0)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def polls(until):
        def poll(timeout):
            asked.append(timeout)
            clock[0] = until if timeout else clock[0] + 0.25
            return clock[0] >= until

        asked.clear()
        clock[0] = 0.0
        assert spin.wait(poll, 9)
        return asked

    assert polls(0.5) == [9]
    assert polls(0.5) == [0, 0]
    assert polls(5) == [0, 0, 0, 0, 9]
    assert polls(5) == [9]


@pytest.fixture
def lease(ipc):
    source = ServerConnection(parse_address(ipc), None, 60)
    assert "direct" in source.welcome.capabilities
    yield source.launch([m.Order(envs=2)])[0]
    source.close()


def dial(lease):
    ours, theirs = socket.socketpair()
    with theirs:
        hand_over(lease, theirs.fileno())
    ours.settimeout(60)
    return ours


def ask(line, frames):
    line.sendall(b"".join(stream.pieces(frames)))
    splitter, replies = stream.Splitter(), []
    while replies == []:
        replies = splitter.read(line)
    return codec.decode(replies[0]).message if replies[0][0] else replies[0]


def ping(line, id, token):
    return ask(line, codec.encode(m.Ping(), id, token))


def test_a_brief_step_is_checked_and_played_like_a_full_one(lease):
    ids, both = itertools.count(1), [0, 1]
    with dial(lease) as line:

        def full(request):
            return ask(line, codec.encode(request, next(ids), lease.token))

        def brief(envs, codes):
            return ask(line, briefs.step(next(ids), envs, bytes(codes)))

        assert "Send Open" in brief(None, [0, 0]).message
        opened = full(m.Open(envs=[m.EnvSpec(kind="mock", name="mock")] * 2))
        memory = offer_memory(lease, 2 * opened.row_bytes)
        assert full(m.Share()) == m.Done()
        assert full(m.Reset(envs=[0], seeds=[0])) == [b"", bytes([4, 0, 0, 0, 0, 0, 0, 0])]
        assert "must follow a full one" in brief(None, [0, 0]).message
        assert full(m.Step(envs=[0], actions=[np.zeros((1, 2), np.uint8)])) == briefs.result(6)
        assert brief(None, [0] * 4).code == ErrorCode.NEEDS_RESET
        full(m.Reset(envs=both, seeds=both))
        for envs, codes in [([1, 0], [0] * 4), ([2], [0, 0]), (None, [0] * 3), ([0], [0, 18])]:
            assert brief(envs, codes).code == ErrorCode.BAD_REQUEST
        assert "stale" in ask(line, briefs.step(3, None, bytes(4))).message
        assert ask(line, [b"", b"short"]).code == ErrorCode.PROTOCOL
        assert brief(None, [1, 2, 3, 255]) == briefs.result(13)
        assert brief([1], [4, 5]) == briefs.result(14)
    offsets = {name: offset for name, _, _, offset in opened.fields}
    rows = np.frombuffer(memory, np.uint8).reshape(2, -1)
    assert rows[:, [offsets["frame_number"], offsets["action"]]].tolist() == [[2, 2], [3, 5]]


def test_a_request_cut_short_at_any_line_leaves_the_connection_usable(ipc):
    def trace(frame, event, _):
        nonlocal left
        if frame.f_code.co_name not in ("send", "receive") or "zmq" in frame.f_code.co_filename:
            return None
        if event == "line" and (left := left - 1) == 0:
            raise KeyboardInterrupt
        return trace

    with Connection(parse_address(ipc)) as connection:
        pid = connection.hello(60).pid
        for line in range(1, 20):
            left = line
            with contextlib.suppress(KeyboardInterrupt):
                sys.settrace(trace)
                connection.ask(m.Ping(), 60)
            sys.settrace(None)
            assert connection.hello(20).pid == pid


def test_actions_may_change_their_width_between_steps(make):
    pool, env = make("Pendulum-v1", 1, seed=0), gymnasium.make("Pendulum-v1")
    pool.reset()
    env.reset(seed=0)
    for dtype in ("f4", "f4", "f8", "f8", "f4", "f2", "f2"):
        action = np.full((1, 1), 0.1, dtype)
        assert pool.step(action)[1][0] == env.step(action[0])[1]


def test_a_line_keeps_the_rules_of_tokens_and_ids_and_a_new_one_replaces_it(lease):
    with dial(lease) as first:
        assert ping(first, 1, lease.token) == m.Done()
        assert ping(first, 2, b"wrong").code == ErrorCode.DENIED
        with dial(WorkerLease(address=lease.address, token=b"wrong", pid=0)) as foreign:
            assert foreign.recv(1) == b""
        with Connection(lease.address) as beside:
            assert beside.hello(60).pid == lease.pid
        assert ping(first, 2, lease.token) == m.Done()
        with dial(lease) as second:
            assert ping(second, 2, lease.token).code == ErrorCode.BAD_REQUEST
            assert first.recv(1) == b""
            second.sendall(b"\xff" * 8)
            assert second.recv(1) == b""
    with dial(lease) as third:
        assert ping(third, 3, lease.token) == m.Done()


def test_a_local_pool_uses_lines_and_falls_back_to_zeromq(make, monkeypatch):
    def play(pool):
        pool.reset()
        kinds = {worker.direct for worker in workers_of(pool)}
        return kinds, [pool.step(ZEROS)[0].tobytes() for _ in range(5)]

    def out_of_reach(*_):
        raise FileNotFoundError

    kinds, expected = play(make("mock", 2, seed=0))
    assert kinds == {True}
    monkeypatch.setattr("envwire.client.transport.lines.hand_over", out_of_reach)
    assert play(make("mock", 2, seed=0)) == ({False}, expected)


def test_large_messages_cross_on_a_line_and_a_late_client_blames_no_worker(make, monkeypatch):
    """Neither message fits the kernel's buffer, so the worker waits for us all the while."""
    monkeypatch.setattr(stream, "SEND_BUFFER_BYTES", 1 << 16)
    pool = make("mock", 1, step_timeout_s=3600, on_fault="raise")
    pool.reset()
    engine = pool._core.engine
    (worker,) = engine.workers
    plan = np.zeros((1, 16, 1), np.uint8)
    engine.submit([0], lambda envs, _: m.Rollout(envs=envs, actions=[plan]))
    engine.submit([0], lambda envs, _: m.Call(envs=envs, name="x", args=[np.zeros(1 << 20)]))
    for _ in range(3):
        assert select.select([worker.peer._end], [], [], 60)[0]
        os.kill(pool.worker_pids[0], signal.SIGSTOP)
        worker.deadline = time.monotonic() - 1
        engine._poller._inspect()
        os.kill(pool.worker_pids[0], signal.SIGCONT)
    while worker.unanswered and worker.state is WorkerState.SERVING:
        engine._poller.pump()
    assert worker.state is WorkerState.SERVING
    assert engine.collect([0]).answers[0].nbytes > 1 << 20


def test_a_game_over_tcp_sends_only_changes_also_after_an_interrupt(make, tcp):
    near, far = (make("pong", 2, seed=0, envs_per_worker=2, **at) for at in ({}, {"address": tcp}))
    for seed in (0, 1):
        assert np.array_equal(near.reset(seed=seed)[0], far.reset(seed=seed)[0])
        before = tcp_bytes()
        for step in range(30):
            ids = [1] if step % 3 else [0, 1]
            actions = np.full(len(ids), step % 6)
            assert np.array_equal(near.step(actions, ids)[0], far.step(actions, ids)[0])
        assert 0 < tcp_bytes() - before < 40 * 84 * 84 / 3
        far.send(ZEROS)
        far._core.guard.open([0, 1])  # As a call that was cut short leaves it, with a reply unread.
