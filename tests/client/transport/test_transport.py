"""How messages, tasks and rows travel between a pool and its workers."""

import contextlib
import sys
import time

import gymnasium
import numpy as np
import pytest
from helpers import assert_same

from envwire.bench.harness.usage import tcp_bytes
from envwire.client.transport.connection import Connection
from envwire.protocol import messages as m
from envwire.protocol.addresses import parse_address

ZEROS = np.zeros(2, np.int64)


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


@pytest.mark.parametrize(
    ("beyond_reach", "transport"),
    [
        ("envwire.client.transport.memory.hand_over", "frames"),
        ("envwire.client.engine.engine.hand_over", "shared_memory"),
    ],
)
def test_a_local_pool_does_without_what_it_cannot_hand_over(
    make, monkeypatch, beyond_reach, transport
):
    def play(pool):
        pool.reset()
        kinds = {worker["transport"] for worker in pool.config["workers"]}
        return kinds, [pool.step(ZEROS)[0].tobytes() for _ in range(5)]

    def out_of_reach(*_):
        raise FileNotFoundError

    kinds, expected = play(make("mock", 2, seed=0))
    assert kinds == {"shared_memory"}
    monkeypatch.setattr(beyond_reach, out_of_reach)
    assert play(make("mock", 2, seed=0)) == ({transport}, expected)


@pytest.mark.parametrize("transport", ["auto", "zmq"])
def test_a_late_client_blames_no_worker(make, transport):
    pool, calm = (
        make("mock", 2, seed=0, step_timeout_s=1, on_fault="raise", transport=transport)
        for _ in range(2)
    )
    for each in (pool, calm):
        each.reset()
        each.send(ZEROS)
    expected = calm.recv()
    time.sleep(1.5)
    assert_same(pool.recv(), expected)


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
