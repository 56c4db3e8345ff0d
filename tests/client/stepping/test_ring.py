"""Results lie in memory that workers wrote, and are the caller's all the same."""

import gc
import os
import signal
import warnings

import numpy as np
import pytest
from daemon_tools import state_of
from helpers import assert_same, random_actions, wait_until

import envwire
from envwire.client.inspection import workers_of
from envwire.client.transport.servers import ServerConnection

MOCK = {"seed": 0, "echo": True, "episode_length": 7, "envs_per_worker": 2}


@pytest.fixture
def pools(make):
    """A pool, and one that copies everything."""

    def start(count=4, **options):
        both = [
            make("mock", count, **MOCK | options | way) for way in ({}, {"preprocess_at": "client"})
        ]
        assert_same(*(pool.reset() for pool in both))
        return both

    return start


def address_of(array):
    return array.__array_interface__["data"][0]


def test_results_that_were_let_go_are_used_again(pools):
    pool, _ = pools()
    seen = set()
    for actions in random_actions(pool, 20):
        obs = pool.step(actions)[0]
        seen.add(address_of(obs))
    assert len(seen) == 2


@pytest.mark.parametrize(
    "hold",
    [lambda obs: obs, lambda obs: obs[1, ::2].T, memoryview, np.from_dlpack],
)
def test_what_is_kept_never_changes_however_much_and_however_long(pools, hold):
    pool, plain = pools()
    kept = [[hold(each.step(a)[0]) for each in (pool, plain)] for a in random_actions(pool, 150)]
    pool.close()
    gc.collect()
    for ours, theirs in kept:
        assert np.array_equal(ours, theirs)


def test_writing_into_results_disturbs_nothing(pools):
    pool, plain = pools()
    for actions in random_actions(pool, 20):
        *arrays, info = result = pool.step(actions)
        assert_same(result, plain.step(actions))
        for array in (*arrays, *(each for each in info.values() if isinstance(each, np.ndarray))):
            array[...] = 77


def test_after_a_fork_each_process_has_its_own_results(pools):
    pool, plain = pools()
    plan = random_actions(pool, 12)
    (first, expected), (second, also) = (
        [each.step(a)[0] for each in (pool, plain)] for a in plan[:2]
    )
    for each in (pool, plain):
        each.send(plan[2])
    go_on, signal_child = os.pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if not (child := os.fork()):
            second[:] = 1
            os.read(go_on, 1)
            os._exit(not np.array_equal(first, expected))
    first[:] = 2
    del first
    assert_same(pool.recv(), plain.recv())
    for actions in plan[3:]:
        assert_same(pool.step(actions), plain.step(actions))
    os.write(signal_child, b"x")
    assert os.waitpid(child, 0)[1] == 0
    assert np.array_equal(second, also)
    os.close(go_on)
    os.close(signal_child)


def stop_amid_a_write(pool, plain, plan):
    """Leave the first worker stopped, with a step under way whose frames it has half written."""
    assert_same(pool.step(plan[0]), plain.step(plan[0]))
    for actions in plan:
        pool.render()  # A round trip, so that no earlier request's reply is stopped with it.
        worker = workers_of(pool)[0]
        pool.send(actions)
        for _ in range(200_000):
            if worker.is_writing():
                break
        os.kill(worker.pid, signal.SIGSTOP)
        wait_until(lambda: state_of(worker.pid) == "T")  # noqa: B023
        if worker.is_writing():
            return worker.pid, actions
        os.kill(worker.pid, signal.SIGCONT)
        assert_same(pool.recv()[:4], plain.step(actions)[:4])
    raise AssertionError("no stop landed in a write")


LARGE = {"screen_size": None, "grayscale": False, "obs_dtype": "float32", "frame_stack": 64}


@pytest.mark.parametrize("on_fault", ["recover", "truncate"])
def test_a_kill_amid_a_write_loses_nothing_of_that_step(pools, on_fault):
    pool, plain = pools(2, on_fault=on_fault, **LARGE)
    pid, actions = stop_amid_a_write(pool, plain, random_actions(pool, 200))
    os.kill(pid, signal.SIGKILL)
    expected = plain.step(actions)
    with warnings.catch_warnings(action="ignore", category=envwire.FaultWarning):
        assert_same(pool.recv()[:4], expected[:4])
        after = pool.step(actions)
    if on_fault == "recover":
        assert_same(after, plain.step(actions))
    else:
        assert after[3].all()
        assert (expected[2] | (after[0] == expected[0]).all(axis=(1, 2, 3, 4))).all()


@pytest.mark.parametrize("amid_a_write", [False, True])
def test_a_worker_that_was_given_up_but_lives_on_changes_nothing(pools, monkeypatch, amid_a_write):
    pool, plain = pools(2, step_timeout_s=2, **LARGE)
    plan = random_actions(pool, 200)
    monkeypatch.setattr(ServerConnection, "release", lambda *_, **__: "")  # As if it were away.
    launch = ServerConnection.launch
    monkeypatch.setattr(
        ServerConnection, "launch", lambda server, orders, _: launch(server, orders)
    )
    if amid_a_write:
        pid, actions = stop_amid_a_write(pool, plain, plan)
    else:
        assert_same(pool.step(plan[0]), plain.step(plan[0]))
        os.kill(pid := pool.worker_pids[0], signal.SIGSTOP)
        pool.send(actions := plan[1])
    with pytest.warns(envwire.FaultWarning, match="did not answer Step"):
        kept = [(pool.recv()[0], plain.step(actions)[0])]
    kept += [(pool.step(a)[0], plain.step(a)[0]) for a in plan[:3]]
    os.kill(pid, signal.SIGCONT)
    wait_until(lambda: state_of(pid) == "S")
    kept += [(pool.step(a)[0], plain.step(a)[0]) for a in plan[:3]]
    assert all(np.array_equal(*pair) for pair in kept)
