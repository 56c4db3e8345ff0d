"""Ctrl-C at every wait leaves a pool that a reset revives, and leaks nothing."""

import contextlib
import gc
import itertools
import os
import signal
import sys

import pytest
from daemon_tools import is_running
from helpers import ALL_GAMES, assert_same, wait_until

import envwire
from envwire.bench.harness.usage import process_tree
from envwire.testing import server_process

pytestmark = pytest.mark.filterwarnings("ignore::envwire.FaultWarning")

# By the end of the module's name. Each blocks, or hands something to another process.
WAITS = {
    "poller": {"pump", "catch_up"},
    "router_socket": {"receive", "send", "close"},
    "memory": {"hand_over"},
    "connection": {"poll", "recv", "send"},  # Of multiprocessing.
    "subprocess": {"wait", "_execute_child"},
}
OPTIONS = {"episode_length": 3, "obs_type": "ram", "reconnect_timeout_s": 3}


def interrupted(call, place):
    """Raise at a wait's start or end, each counted the first time that its callers lead there.

    Say whether there were so many places.
    """
    seen = set()

    def watch(frame, event, _):
        module = frame.f_globals["__name__"].rpartition(".")[2]
        if event in ("call", "return") and frame.f_code.co_name in WAITS.get(module, ()):
            path, each = [event], frame
            while each := each.f_back:
                path.append((each.f_code, each.f_lineno))
            seen.add(tuple(path))
            if len(seen) > place:
                raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def places(starts_a_server):
    """`make sweep` interrupts at every place. Elsewhere it is fewer, since each takes long."""
    return itertools.count(step=1 if ALL_GAMES else 7 if starts_a_server else 3)


def holdings():
    gc.collect()
    tasks, files = (len(os.listdir(f"/proc/self/{each}")) for each in ("task", "fd"))
    return tasks, files, [pid for pid in process_tree(os.getpid()) if is_running(pid)]


def assert_back_to(before):
    with contextlib.suppress(AssertionError):
        wait_until(lambda: holdings() == before, 10)
    assert holdings() == before


@pytest.fixture(scope="module")
def full_daemon():
    """A pool of two fills it, so that one leaked worker would block all recovery."""
    with server_process("--max-envs", "2") as daemon:
        with envwire.make("mock", 2, address=daemon.address, **OPTIONS) as pool:
            expected = [pool.reset(seed=1), pool.step([1, 2])]
        yield daemon.address, expected


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize("closing", [False, True])
def test_a_start_or_a_close_leaves_nothing(full_daemon, capfd, private, closing):
    address, pools = None if private else full_daemon[0], []

    def start():
        pools.append(envwire.make("mock", 2 - private, address=address, **OPTIONS))

    before = holdings()
    for place in places(private):
        if closing:
            start()
        cut = interrupted(pools[-1].close if closing else start, place)
        while pools:
            pools.pop().close()
        assert_back_to(before)
        if not cut:
            break
    assert place > 8
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("victim", [None, "worker", "server"])
def test_a_step_or_a_recovery_leaves_a_pool_that_a_reset_revives(full_daemon, capfd, victim):
    address, expected = full_daemon
    before, packing = holdings(), 2 if victim == "server" else 1
    where = None if victim == "server" else address
    with envwire.make("mock", 2, address=where, envs_per_worker=packing, **OPTIONS) as pool:
        pool.reset()
        for place in places(victim == "server"):
            if victim is not None:
                pid = pool.worker_pids[0]
                os.kill(
                    pid if victim == "worker" else pool._core.engine.workers[0].server.welcome.pid,
                    signal.SIGKILL,
                )
                wait_until(lambda: not is_running(pid))  # noqa: B023
            cut = interrupted(lambda: pool.step([3, 4]), place)
            assert_same([pool.reset(seed=1), pool.step([1, 2])], expected)
            if not cut:
                break
        assert place > (20 if victim else 0)
    assert_back_to(before)
    assert capfd.readouterr().err == ""
