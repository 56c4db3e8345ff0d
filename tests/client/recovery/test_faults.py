"""on_fault="truncate" and "raise", and Ctrl-C."""

import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import sample_envs
from helpers import ALL_GAMES, assert_same, play, random_actions

import envwire
from envwire import ErrorCode, FaultWarning, WorkerError

pytestmark = pytest.mark.filterwarnings("ignore::envwire.FaultWarning")

CODES = {
    "raise": ErrorCode.STEP_ERROR,
    "crash": ErrorCode.CRASH,
    "hang": ErrorCode.TIMEOUT,
    "garbage": ErrorCode.PROTOCOL,
}


def faulty(make, kind, **options):
    timeout = {"step_timeout_s": 1.5} if kind == "hang" else {}
    return make("mock", 3, seed=0, fault_envs=[1], **{f"{kind}_at": 2}, **timeout, **options)


@pytest.mark.parametrize("kind", CODES)
def test_a_fault_truncates_only_its_env_and_stays_latched(make, kind):
    pool = faulty(make, kind, on_fault="truncate", autoreset_mode="Disabled", fault_reward=-7)
    calm, actions = make("mock", 3, seed=0), random_actions(pool, 4)
    assert_same(pool.reset(), calm.reset())
    expected = play(calm, actions)
    with pytest.warns(FaultWarning, match=r"Env 1 \(mock\).*Truncated"):
        steps = play(pool, actions)
    for ours, theirs in zip(steps, expected, strict=True):
        assert_same([part[::2] for part in ours[:4]], [part[::2] for part in theirs[:4]])
    assert [step[1][1] for step in steps] == [1, -7, 0, 0]
    for obs, _, terminated, truncated, info in steps[1:]:
        assert np.array_equal(obs[1], expected[0][0][1])  # The last real observation.
        assert (terminated[1], truncated[1]) == (False, True)
        assert info["error_code"].tolist() == [0, CODES[kind], 0]
        assert info["_fault_id"].tolist() == [False, True, False]
        assert info["fault_id"][1] == steps[1][4]["fault_id"][1] != 0
        assert "game" not in info

    obs, info = pool.reset_faulted()
    assert (info["reset_count"], info["error_code"].any()) == (1, False)
    assert np.array_equal(obs[::2], expected[-1][0][::2])
    assert pool.reset_faulted()[1]["reset_count"] == 0
    assert pool.counters(clear=True) == {
        "recoveries": 0,
        "faults": 1,
        "fault_resets": 1,
        "overflows": 0,
    }
    assert not any(pool.counters().values())
    assert pool.step([0] * 3)[4]["frame_number"].tolist() == [20, 4, 20]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_autoreset_clears_a_fault(make, mode):
    pool = faulty(make, "crash", on_fault="truncate", autoreset_mode=mode)
    pool.reset()
    before, fault, after = play(pool, [[0] * 3] * 3)
    assert (fault[3][1], fault[4]["error_code"][1]) == (True, ErrorCode.CRASH)
    assert (after[3][1], after[4]["error_code"][1]) == (False, 0)
    assert after[4]["frame_number"][1] == (0 if mode == "NextStep" else 4)
    if mode == "SameStep":
        assert np.array_equal(fault[4]["final_obs"][1], before[0][1])


def test_the_fault_id_is_a_stable_function_of_env_episode_seed_step_and_code(make):
    def fault_ids(kind="raise", at=2, seed=(5, 5), resets=1):
        pool = make("mock", 2, seed=seed, on_fault="truncate", **{f"{kind}_at": at})
        for _ in range(resets):
            pool.reset()
        return play(pool, [[0, 0]] * at)[-1][4]["fault_id"].tolist()

    base = fault_ids()
    assert base == fault_ids()
    others = [fault_ids(kind="crash"), fault_ids(at=3), fault_ids(seed=(6, 6)), fault_ids(resets=2)]
    assert len({*base, *(ids[0] for ids in others)}) == 6


def test_an_exception_spares_packed_neighbours_and_a_crash_takes_idle_ones(make):
    pool = faulty(make, "raise", on_fault="truncate", envs_per_worker=2)
    pool.reset()
    assert play(pool, [[0] * 3] * 2)[-1][3].tolist() == [False, True, False]
    pool = faulty(make, "crash", on_fault="truncate", envs_per_worker=2)
    pool.reset()
    pool.step([0], [1])
    assert pool.step([0], [1])[3][0]
    assert pool.step([0] * 3)[4]["error_code"].tolist() == [ErrorCode.CRASH, 0, 0]
    assert not pool.step([0] * 3)[4]["error_code"].any()


@pytest.mark.parametrize("how", ["exception", "kill"])
def test_a_slot_that_cannot_be_rebuilt_gives_zeros_and_its_code(make, tmp_path, monkeypatch, how):
    blocker = tmp_path / "down"
    options = {"on_fault": "truncate", "fault_reward": -1, "layout": envwire.Layout(legal="mask")}
    pool = make(sample_envs.Brittle, 2, address=None, blocker=str(blocker), **options)
    pool.reset(seed=0)
    blocker.touch()
    if how == "kill":
        os.kill(pool.worker_pids[1], signal.SIGKILL)
    steps = play(pool, [[1, 4]] * 3)
    for obs, _, terminated, truncated, info in steps:
        assert obs in pool.observation_space
        assert (obs[1].tolist(), terminated[1], truncated[1]) == ([0, 0], False, True)
        assert info["legal_mask"][1].all()
    codes = (
        [ErrorCode.CRASH] * 3
        if how == "kill"
        else [ErrorCode.STEP_ERROR] + [ErrorCode.RESET_ERROR] * 2
    )
    assert [step[4]["error_code"][1] for step in steps] == codes
    assert [step[1].tolist() for step in steps] == [[1, -1], [1, 0], [1, 0]]
    blocker.unlink()
    monkeypatch.setattr("envwire.client.recovery.recovery._REST_S", 0)  # As if that had passed.
    assert not pool.reset_faulted()[1]["error_code"].any()
    assert pool.step([1, 1])[0][:, 1].tolist() == [-4, -1]


def test_a_fault_in_a_reset_is_reported_as_such(make):
    pool = make(
        "mock",
        2,
        on_fault="truncate",
        faults=[{"kind": "raise", "during": "reset", "at": 2, "envs": [0]}],
    )
    pool.reset()
    assert pool.reset()[1]["error_code"].tolist() == [ErrorCode.RESET_ERROR, 0]


def test_restarts_back_off_and_stop_at_their_budget(make, monkeypatch):
    pauses = []
    monkeypatch.setattr("envwire.client.recovery.recovery.time.sleep", pauses.append)
    always = [{"kind": "crash", "at": 1, "envs": [1], "generations": None}]
    pool = make("mock", 2, on_fault="truncate", faults=always, max_restarts=4)
    pool.reset()
    pids = set()
    for _ in range(20):
        obs, reward, *_, info = pool.step([0, 0])
        pids.add(pool.worker_pids[1])
    assert len(pids - {0}) == 4
    assert pauses == [0.02, 0.04, 0.08]
    assert (obs[1].any(), reward[0], info["error_code"].tolist()) == (
        False,
        1,
        [0, ErrorCode.CRASH],
    )


def test_a_pool_with_a_latched_fault_saves_and_goes_on_alike(make, tmp_path):
    pool, other = faulty(make, "crash", on_fault="truncate"), make("mock", 3)
    actions = random_actions(pool, 6)
    pool.reset()
    play(pool, actions[:2])
    pool.save(tmp_path / "pool")
    assert other.load(tmp_path / "pool")[1]["error_code"][1] == ErrorCode.CRASH
    assert_same(play(other, actions), play(pool, actions))


@pytest.mark.parametrize(
    ("kind", "said"),
    [
        ("raise", "RuntimeError"),
        ("crash", "killed by SIGKILL"),
        ("hang", "within 1.5 s"),
        ("garbage", "garbage"),
    ],
)
def test_raise_names_the_env_and_a_reset_of_it_makes_the_pool_usable(make, kind, said):
    pool = faulty(make, kind, on_fault="raise")
    pool.reset()
    pool.step([0] * 3)
    with pytest.raises(WorkerError, match=rf"Env 1 \(mock\).*{said}.*Reset") as caught:
        pool.step([0] * 3)
    assert (caught.value.code, caught.value.envs) == (CODES[kind], (1,))
    with pytest.raises(ValueError, match=r"Env 1 \(mock\): no episode"):
        pool.step([0] * 3)
    pool.reset_indices([1])
    assert pool.step([0] * 3)[4]["frame_number"].tolist() == [12, 4, 12]


def test_raise_names_the_signal_of_a_real_game(make):
    pool = make("pong", 2, on_fault="raise")
    pool.reset()
    os.kill(pool.worker_pids[1], signal.SIGTERM)
    with pytest.raises(WorkerError, match=r"Env 1 \(pong\).*SIGTERM"):
        play(pool, [[0, 0]] * 1000)


@pytest.mark.parametrize("on_fault", ["recover", "raise"])
def test_ctrl_c_while_waiting_leaves_a_pool_that_a_reset_makes_usable(make, on_fault):
    pool, calm = make("mock", 3, on_fault=on_fault, envs_per_worker=2), make("mock", 3)
    pool.reset()
    os.kill(pool.worker_pids[0], signal.SIGSTOP)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        pool.step([0, 0], [0, 2])
    os.kill(pool.worker_pids[0], signal.SIGCONT)
    with pytest.raises(ValueError, match=r"Envs 0, 2 .*interrupt"):
        pool.step([0] * 3)
    assert pool.step([0], [1])[4]["frame_number"][0] == 4
    actions = random_actions(pool, 3)
    assert_same(
        [pool.reset(seed=1), play(pool, actions)], [calm.reset(seed=1), play(calm, actions)]
    )


@pytest.mark.parametrize(
    ("during_recovery", "transport", "stride"),
    [
        (False, "auto", 3),
        (True, "auto", 13 if ALL_GAMES else 53),
        (False, "zmq", 5),
        (True, "zmq", 3 if ALL_GAMES else 293),
    ],
)
def test_ctrl_c_at_any_line_of_a_step_leaves_a_pool_that_a_reset_makes_usable(
    make, during_recovery, transport, stride
):
    options = {"episode_length": 1, "autoreset_mode": "SameStep", "obs_type": "ram"}
    pool, calm = (
        make("mock", 2, step_timeout_s=20, transport=transport, **options) for _ in range(2)
    )
    expected = [calm.reset(seed=1), calm.step([1, 2])]

    def interrupted_at(line):
        def trace(frame, event, _):
            nonlocal line
            if not frame.f_globals["__name__"].startswith("envwire.client"):
                return None
            if event == "line" and (line := line - 1) == 0:
                raise KeyboardInterrupt
            return trace

        if during_recovery:
            os.kill(pool.worker_pids[0], signal.SIGKILL)
        sys.settrace(trace)
        try:
            pool.step([3, 4])
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    line = 1
    pool.reset()
    while interrupted_at(line):
        assert_same([pool.reset(seed=1), pool.step([1, 2])], expected)
        line += stride
    assert line > 300


def test_a_fault_in_a_same_step_reset_is_paid_and_costs_no_action(make):
    faults = [{"kind": "crash", "during": "reset", "at": 2}]
    options = {"on_fault": "truncate", "autoreset_mode": "SameStep", "fault_reward": -9}
    pool = make("mock", episode_length=2, faults=faults, **options)
    pool.reset()
    _, ended, after = play(pool, [[0]] * 3)
    assert (ended[1][0], ended[2][0], ended[4]["error_code"][0]) == (-8, True, ErrorCode.CRASH)
    assert (after[4]["frame_number"][0], after[4]["error_code"][0]) == (4, 0)


@pytest.mark.parametrize("on_fault", ["truncate", "raise"])
def test_reset_faulted_also_takes_envs_whose_fault_was_raised(make, on_fault):
    faults = [
        {"kind": "crash", "during": "clone", "envs": [1]},
        {"kind": "raise", "at": 2, "envs": [0]},
    ]
    pool = make("mock", 2, on_fault=on_fault, faults=faults, info_keys="ram", obs_type="ram")
    pool.reset()
    with pytest.raises(WorkerError, match="Env 1"):
        pool.clone_state()
    assert pool.reset_faulted()[1]["reset_count"] == 1
    pool.step([0, 0])
    if on_fault == "raise":
        with pytest.raises(WorkerError, match="Env 0"):
            pool.step([0, 0])
    else:
        obs, *_, info = pool.step([0, 0])
        assert np.array_equal(info["ram"], obs[:, -1])
    assert pool.reset_faulted()[1]["reset_count"] == 1
    assert pool.step([0, 0])[4]["frame_number"].tolist() == [4, 12]


def test_a_clone_that_was_interrupted_cannot_pass_for_the_next_step(make, monkeypatch):
    pool, calm = (make("pong", 1, seed=0) for _ in range(2))
    assert_same(*([each.reset(), each.step([2])] for each in (pool, calm)))
    os.kill(pid := pool.worker_pids[0], signal.SIGSTOP)
    monkeypatch.setattr(pool._core.engine, "wait", lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        pool.clone_state()
    monkeypatch.undo()
    threading.Timer(0.3, os.kill, [pid, signal.SIGCONT]).start()
    assert_same(*(play(each, [[3]] * 3) for each in (pool, calm)))


def test_the_garbage_collector_does_not_wait_for_a_socket_that_an_interrupt_left_open():
    program = """
import gc
from envwire.client.transport.router_socket import RouterSocket, new_context
cycle = [RouterSocket(new_context())]
cycle.append(cycle)
del cycle
gc.collect()
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=30).returncode == 0
