"""Envs move to hosts that are added or come back, and away from slow workers. No byte changes."""

import contextlib
import itertools
import os
import signal
import sys
import time
from collections import Counter

import numpy as np
import pytest
import sample_envs
from daemon_tools import LOOPBACK, is_running, kill_server, status_of
from helpers import ALL_GAMES, assert_same, digest, play, random_actions, wait_until

import envwire
from envwire.client.recovery.packing import apportion
from envwire.testing import server_process, worker_thread

pytestmark = pytest.mark.filterwarnings("ignore::envwire.FaultWarning")


@pytest.fixture(autouse=True)
def frequent_reviews(monkeypatch):
    monkeypatch.setattr("envwire.client.engine.balancer.REVIEW_S", 0.1)
    monkeypatch.setattr("envwire.client.engine.balancer._PAUSE_PER_MOVE", 0)


def envs_by_host(pool):
    return Counter(w["address"] for w in pool.config["workers"] for _ in range(w["envs"]))


def play_until(pool, calm, condition):
    deadline = time.monotonic() + 60
    for seed in itertools.count():
        met, actions = condition(), random_actions(pool, 10, seed)
        assert_same(play(pool, actions), play(calm, actions))
        if met:
            return
        assert time.monotonic() < deadline, envs_by_host(pool)


@pytest.mark.parametrize(
    ("env", "size"), [("breakout", "auto"), ("mock", "auto"), ("breakout", 1), ("CartPole-v1", 1)]
)
def test_an_added_daemon_takes_its_share_even_while_steps_are_in_flight(make, ipc, tcp, env, size):
    count = 4 * len(os.sched_getaffinity(0))
    pool, calm = (make(env, count, seed=0, envs_per_worker=each) for each in (size, count))
    assert_same(pool.reset(), calm.reset())
    play_until(pool, calm, lambda: True)
    old, early, late = pool.worker_pids, np.arange(0, count, 2), np.arange(1, count, 2)
    for each in (pool, calm):
        each.send(early % 2, early)
    pool.add_server(tcp)
    assert_same(pool.step(late % 2, late), calm.step(late % 2, late))
    assert envs_by_host(pool) == {ipc: count // 2, tcp: count // 2}
    assert_same(pool.recv(early), calm.recv(early))
    wait_until(lambda: not any(map(is_running, set(old) - set(pool.worker_pids))))
    os.kill(pool.worker_pids[-1], signal.SIGKILL)
    play_until(pool, calm, lambda: pool.counters()["recoveries"])


@pytest.mark.parametrize(("env", "size"), [("breakout", "auto"), ("CartPole-v1", 1)])
def test_a_daemon_that_comes_back_gets_its_envs_again(make, ipc, monkeypatch, env, size):
    monkeypatch.setattr("envwire.client.transport.servers._RESTART_S", 0.0)
    count, flags = 4 * len(os.sched_getaffinity(0)), ("--allow", env)
    with server_process(*flags, bind=LOOPBACK) as first:
        pool = make(env, count, seed=0, envs_per_worker=size, address=[first.address, ipc])
        calm = make(env, count, seed=0, envs_per_worker=count)
        assert_same(pool.reset(), calm.reset())
        play_until(pool, calm, lambda: True)
        kill_server(first.process.pid, pool)
    play_until(pool, calm, lambda: envs_by_host(pool) == {ipc: count})
    with server_process(*flags, bind=first.address):
        play_until(pool, calm, lambda: envs_by_host(pool)[first.address] == count // 2)
        pool.close()


def test_the_worker_of_a_slow_game_gets_fewer_envs(make, ipc, tcp):
    games, options = ["pong"] * 16 + ["galaxian"] * 16, {"seed": 0, "full_action_space": True}
    pool, seen = make(games, envs_per_worker="auto", address=[ipc, tcp], **options), []
    actions, deadline = random_actions(pool, 10), time.monotonic() + 60
    pool.reset()
    while envs_by_host(pool)[tcp] >= 16 and time.monotonic() < deadline:
        seen.append(digest(play(pool, actions)))
    assert envs_by_host(pool)[tcp] < 16
    seen.append(digest(play(pool, actions)))
    calm = make(games, envs_per_worker=32, **options)
    calm.reset()
    assert [digest(play(calm, actions)) for _ in seen] == seen


def test_a_move_that_fails_leaves_the_envs_where_they_are(make, ipc, caplog):
    pool, calm = (make("breakout", 4, seed=0, envs_per_worker=each) for each in ("auto", 4))
    assert_same(pool.reset(), calm.reset())
    pids = pool.worker_pids
    with server_process("--allow", "pong", bind=LOOPBACK) as picky:
        pool.add_server(picky.address)
        play_until(pool, calm, lambda: True)
        assert (pool.worker_pids, status_of(picky.address)["workers"]) == (pids, 0)
        assert "The envs stay where they are" in caplog.text
        pool.close()


def test_add_server_refuses_what_it_cannot_use(make, ipc, tcp):
    with worker_thread() as alone:
        pool = make("mock", 2)
        for address, keys, told in [
            (ipc, {}, "already has"),
            (alone, {}, "single worker"),
            (tcp, {"key": "a.key_secret"}, "go together"),
        ]:
            with pytest.raises(envwire.UsageError, match=told):
                pool.add_server(address, **keys)
        pool.close()
    with pytest.raises(envwire.UsageError, match="private server"):
        make(sample_envs.Walk, 1, address=None).add_server(tcp)


def test_games_that_fall_back_to_ale_get_a_worker_for_each_core(make, tmp_path, monkeypatch):
    cores = len(os.sched_getaffinity(0))
    threaded = make("pong", cores, envs_per_worker="auto").config["workers"]
    assert sum(worker["threads"] for worker in threaded) == cores
    assert len(threaded) == -(-cores // 8)
    monkeypatch.setenv("ENVWIRE_NO_COMPILE", "1")
    workers = make("pong", cores, envs_per_worker="auto", address=None).config["workers"]
    assert [(worker["emulator"], worker["threads"]) for worker in workers] == [("ale", 1)] * cores


@pytest.mark.parametrize(
    ("count", "weights", "shares"),
    [
        (7, [1, 1], [4, 3]),
        (3, [100, 1, 1], [1, 1, 1]),
        (5, [90, 9, 1], [3, 1, 1]),
        (9, [2, 1], [6, 3]),
    ],
)
def test_everyone_gets_a_share_in_proportion(count, weights, shares):
    assert apportion(count, weights) == shares


@pytest.mark.parametrize("stride", [41 if ALL_GAMES else 797])
def test_ctrl_c_at_any_line_of_a_move_leaves_a_pool_that_a_reset_makes_usable(make, tcp, stride):
    calm, options = make("mock", 4, obs_type="ram"), {"obs_type": "ram", "step_timeout_s": 20}
    expected = [calm.reset(seed=1), calm.step([1] * 4)]

    def trace(frame, event, _):
        nonlocal left
        if not frame.f_globals["__name__"].startswith("envwire.client"):
            return None
        if event == "line" and (left := left - 1) == 0:
            raise KeyboardInterrupt
        return trace

    for line in itertools.count(1, stride):
        with make("mock", 4, envs_per_worker="auto", **options) as pool:
            pool.reset()
            pool.add_server(tcp)
            left = line
            with contextlib.suppress(KeyboardInterrupt):
                sys.settrace(trace)
                pool.step([0] * 4)
            sys.settrace(None)
            assert_same([pool.reset(seed=1), pool.step([1] * 4)], expected)
        if left > 0:
            break
    assert line > 1000
