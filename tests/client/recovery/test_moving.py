"""Envs whose daemon is gone move to the pool's other daemons."""

import contextlib
import os
import signal
import threading
import time

import pytest
from daemon_tools import LOOPBACK, kill_server, status_of
from helpers import assert_same, play, random_actions

from envwire import WorkerError
from envwire.client.inspection import workers_of
from envwire.client.transport import servers
from envwire.testing import server_process, worker_thread

pytestmark = pytest.mark.filterwarnings("ignore::envwire.FaultWarning")

MOCK = {"seed": 0, "episode_length": 6, "echo": True, "noop_max": 3}


def homes(pool):
    return [str(worker.server.address) for worker in workers_of(pool) for _ in worker.slots]


def assert_alike(pool, calm):
    actions = random_actions(pool, 15)
    assert_same(play(pool, actions), play(calm, actions))


def both(make, env, count, address, options=MOCK, **others):
    pool, calm = make(env, count, address=address, **options, **others), make(env, count, **options)
    assert_same(pool.reset(), calm.reset())
    assert_alike(pool, calm)
    return pool, calm


def test_envs_of_a_killed_daemon_spread_over_the_others_and_change_no_byte(
    make, ipc, tcp, monkeypatch, caplog
):
    monkeypatch.setattr("envwire.client.transport.servers._RESTART_S", 0.2)
    with server_process(bind=LOOPBACK) as doomed, worker_thread() as alone:
        pool, calm = both(make, "breakout", 6, [ipc, doomed.address, tcp], {"seed": 0})
        mixed, calm_mocks = both(make, "mock", 3, [doomed.address, alone, ipc])
        kill_server(doomed.process.pid, pool, mixed)
        assert_alike(pool, calm)
        assert_alike(mixed, calm_mocks)
        assert sorted(homes(pool)) == [ipc] * 3 + [tcp] * 3
        assert homes(mixed) == [ipc, alone, ipc]
        assert f"moved from {doomed.address} to {tcp}" in caplog.text
        os.kill(pool.worker_pids[2], signal.SIGKILL)
        assert_alike(pool, calm)
        mixed.close()


def test_a_silent_daemon_is_waited_for_once_and_not_for_each_worker(make, ipc, monkeypatch):
    asked, ask = [], servers.Connection.ask
    with server_process(bind=LOOPBACK) as frozen:
        timeouts = {"connect_timeout_s": 2, "reconnect_timeout_s": 0}
        pool, calm = both(make, "mock", 8, [frozen.address, ipc], **timeouts)

        def noted(connection, *rest):
            if threading.current_thread() is threading.main_thread():  # Others hold up no step.
                asked.append(str(connection.address))
            return ask(connection, *rest)

        monkeypatch.setattr(servers.Connection, "ask", noted)
        frozen.process.send_signal(signal.SIGSTOP)
        for pid in pool.worker_pids[:4]:
            os.kill(pid, signal.SIGKILL)
        assert_alike(pool, calm)
        assert homes(pool) == [ipc] * 8
        assert asked.count(frozen.address) == 2  # One Release and one Hello.


def test_a_daemon_that_is_back_within_its_grace_keeps_its_envs(make, ipc, monkeypatch):
    monkeypatch.setattr("envwire.client.transport.servers._RESTART_S", 60.0)
    with server_process(bind=LOOPBACK) as first:
        pool, calm = both(make, "mock", 2, [first.address, ipc])
        kill_server(first.process.pid, pool)
    sleep = time.sleep
    with contextlib.ExitStack() as later:

        def restart(_):  # Once the pool has found the daemon gone.
            monkeypatch.setattr(time, "sleep", sleep)
            later.enter_context(server_process(bind=first.address))

        monkeypatch.setattr(time, "sleep", restart)
        assert_alike(pool, calm)
        assert homes(pool) == [first.address, ipc]
        pool.close()


def test_a_daemon_that_does_not_serve_the_env_is_passed_over(make, ipc):
    with (
        server_process("--allow", "pong", bind=LOOPBACK) as picky,
        server_process(bind=LOOPBACK) as doomed,
    ):
        games, options = ["pong", "breakout", "breakout"], {"seed": 0, "full_action_space": True}
        addresses = [picky.address, doomed.address, ipc]
        pool, calm = both(make, games, 3, addresses, options, reconnect_timeout_s=0)
        stranded = make(games[:2], address=addresses[:2], reconnect_timeout_s=0, **options)
        stranded.reset()
        kill_server(doomed.process.pid, pool, stranded)

        assert_alike(pool, calm)
        assert homes(pool) == [picky.address, ipc, ipc]
        with pytest.raises(WorkerError, match=rf"Env 1 .*Cannot reach {doomed.address}"):
            stranded.step([0, 0])
        assert status_of(picky.address)["workers"] == 2
        pool.close()
        stranded.close()
