"""on_fault="recover": a lost worker costs a warning, and no byte."""

import math
import os
import signal
import warnings

import chaos
import numpy as np
import pytest
import sample_envs
from daemon_tools import kill_server
from helpers import assert_same, play, random_actions, wait_until

import envwire
from envwire import ErrorCode, FaultWarning, WorkerError
from envwire.client.inspection import workers_of
from envwire.client.recovery import journal, pace
from envwire.testing import server_process, worker_process

pytestmark = pytest.mark.filterwarnings("ignore::envwire.FaultWarning")

MOCK = {"seed": 0, "episode_length": 6, "echo": True, "noop_max": 3, "envs_per_worker": 2}
QUICK = {"step_timeout_s": 1.5}
CAUSES = {
    "crash": "killed by SIGKILL",
    "hang": "did not answer .* within 1.5 s",
    "garbage": "answered garbage",
}


def kill(pool, env, how=signal.SIGKILL):
    os.kill(pool.worker_pids[env], how)


def step_past_a_checkpoint(pool, actions):
    """Return the last step's results. A Gymnasium env's first checkpoint precedes its reset."""
    before = 0
    while True:
        results, length = pool.step(actions), workers_of(pool)[-1].journal_length
        if length <= before:
            return results
        before = length


def programme(pool):
    """Every kind of operation, and what each returns."""
    actions = random_actions(pool, 9)
    seen = [pool.reset(), play(pool, actions)]
    snapshots = pool.clone_state()
    seen += [
        play(pool, actions[:2]),
        pool.restore_state(snapshots[::-1]),
        pool.rollout(actions[:2]),
    ]
    return [*seen, pool.render(), play(pool, actions)]


@pytest.mark.parametrize("kind", CAUSES)
@pytest.mark.parametrize(
    ("during", "at"), [("step", 4), ("reset", 1), ("reset", 2), ("clone", 1), ("restore", 1)]
)
def test_a_fault_in_any_operation_changes_no_byte(make, kind, during, at):
    fault = {"kind": kind, "during": during, "at": at, "envs": [1]}
    pool = make("mock", 3, faults=[fault], **MOCK, **(QUICK if kind == "hang" else {}))
    with pytest.warns(FaultWarning, match=rf"Envs 0, 1 \(mock\).*{CAUSES[kind]}"):
        assert_same(programme(pool), programme(make("mock", 3, **MOCK)))
    assert pool.counters()["recoveries"] >= 1


@pytest.mark.parametrize("restored", [[1], [0, 1], [1, 2, 3]])
def test_a_replay_goes_through_restores_of_some_or_all_of_a_workers_consoles(make, restored):
    pool, calm = (make("breakout", 4, seed=0, envs_per_worker=2) for _ in range(2))
    actions, results = random_actions(pool, 12), []
    for each in (pool, calm):
        each.reset()
        snapshots = each.clone_state(restored)
        for _ in range(3):
            play(each, actions)
            each.rollout(actions[:3])
            play(each, actions[:2])
            snapshots, _ = each.clone_state(restored), each.restore_state(snapshots, restored)
        play(each, actions[:5])
        for env in (0, 2) if each is pool else ():
            kill(pool, env)
        results.append(play(each, actions))
    assert_same(*results)
    assert pool.counters()["recoveries"] == 2


def test_faults_during_recovery_itself_change_no_byte(make, tcp):
    faults = [
        {"kind": "crash", "during": "restore", "generations": [0]},
        {"kind": "garbage", "during": "step", "at": 2, "generations": [1]},
        {"kind": "crash", "during": "reset", "at": 2, "generations": [2]},
    ]
    pool = make("mock", 2, address=tcp, faults=faults, **MOCK)
    assert_same(programme(pool), programme(make("mock", 2, **MOCK)))
    assert workers_of(pool)[0].generation == 3


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qbert", {"max_episode_frames": 500}),
        ("mock", {"preprocess_at": "client"}),
        ("CartPole-v1", {}),
    ],
)
def test_kills_before_and_after_checkpoints_change_no_byte(make, name, options):
    pool, calm = (make(name, 3, seed=0, envs_per_worker=2, **options) for _ in range(2))
    kill(pool, 0)
    assert_same(pool.reset(), calm.reset())
    kills = []
    for step, actions in enumerate(random_actions(pool, 2400)):
        first = workers_of(pool)[0]
        if step in (3, 4) or (
            first.has_checkpoint and first.journal_length >= 5 * (len(kills) - 1)
        ):
            kills.append(step)
            kill(pool, 1)
        assert_same(pool.step(actions), calm.step(actions))
        if len(kills) == 4:
            break
    assert pool.counters()["recoveries"] == 5


def journals_cleared(pool, actions):
    """Return how many requests each checkpoint replaced. Steps go on while its reply travels."""
    pool.reset()
    lengths = [workers_of(pool)[0].journal_length]
    for each in actions:
        pool.step(each)
        lengths.append(workers_of(pool)[0].journal_length)
    return [1 - change for change in np.diff(lengths).tolist() if change < 1]


def test_the_journal_is_bounded(make, monkeypatch):
    monkeypatch.setattr(journal, "_SECONDS", math.inf)  # So that only the caps ask for checkpoints.
    pool = make("mock", obs_type="ram", episode_length=10**6)
    assert journals_cleared(pool, random_actions(pool, 6000)) == [1 + 2048, 2048]  # With the reset.


def test_so_is_that_of_a_gymnasium_env(make, monkeypatch):
    monkeypatch.setattr(pace, "_MIN_INTERVAL_S", math.inf)
    monkeypatch.setattr(journal, "_MAX_PACED_STEPS", 2048)
    pool = make("CartPole-v1")
    assert journals_cleared(pool, random_actions(pool, 6000)) == [1 + 2048, 2048]


def test_the_journal_is_bounded_in_bytes_too(make, monkeypatch):
    monkeypatch.setattr(pace, "_MIN_INTERVAL_S", math.inf)
    pool, actions = make(sample_envs.Wide, address=None), np.zeros((1, 10_000))
    fitting = (32 << 20) // actions.nbytes
    assert fitting < 1000
    cleared = journals_cleared(pool, [actions] * 1000)
    assert len(cleared) == 2
    assert all(0.9 * fitting < each <= fitting + 2 for each in cleared)


def test_the_caller_may_reuse_its_action_array(make):
    pool, calm = (make("Pendulum-v1", 2, seed=0) for _ in range(2))
    assert_same(pool.reset(), calm.reset())
    actions = np.zeros((2, 1), np.float32)
    for step in range(6):
        actions[:] = step / 4
        if step == 4:
            kill(pool, 0)
        assert_same(pool.step(actions), calm.step(actions))


def test_async_steps_under_way_survive(make):
    pool, calm = make("mock", 4, batch_size=1, **MOCK), make("mock", 4, **MOCK)
    actions = random_actions(calm, 400)
    assert_same(pool.reset(), calm.reset())
    expected, done = play(calm, actions), np.zeros(4, int)
    for env in range(4):
        pool.send(actions[0, [env]], [env])
    kills = 0
    while done.min() < 40:
        if done.sum() in (5, 30):
            kill(pool, kills * 2)
            kills += 1
        obs, reward, *_, info = pool.recv()
        (env,) = info["env_id"]
        assert_same((obs[0], reward[0]), tuple(part[env] for part in expected[done[env]][:2]))
        done[env] += 1
        if done[env] < 40:
            pool.send(actions[done[env], [env]], [env])
    assert pool.counters()["recoveries"] == 2


def test_a_hung_worker_is_found_while_the_others_keep_answering(make):
    pool = make("mock", 2, batch_size=1, hang_at=1, fault_envs=[0], **QUICK)
    pool.reset()
    pool.send([0, 0])

    def answered():
        (env,) = pool.recv()[4]["env_id"]
        pool.send([0], [env])
        return env == 0

    wait_until(answered)


def test_attributes_that_were_set_survive(make):
    pool = make(sample_envs.Walk, 2, address=None, length=10**6)
    pool.set_attr("stride", [2, 3])
    pool.reset(seed=0)
    before = step_past_a_checkpoint(pool, [1, 1])[0]
    kill(pool, 1)
    obs, _, _, truncated, _ = pool.step([1, 1])
    assert (obs[1, 1], truncated[1]) == (before[1, 1] - 3, False)


def test_an_assignment_and_a_call_before_the_first_reset_survive_in_their_order(make):
    pool = make(sample_envs.Levels, 2, address=None, length=40)
    pool.set_attr("stride", 2)
    pool.call("next_level")
    kill(pool, 0)
    pool.reset(seed=[0, 0])
    for obs, *_ in play(pool, [[1, 1]] * 3):
        assert np.array_equal(obs[0], obs[1])
    assert pool.counters()["recoveries"] == 1


def test_a_killed_private_server_is_started_again(make):
    pool, calm = make("mock", 3, address=None, **MOCK), make("mock", 3, **MOCK)
    assert_same(programme(pool), programme(calm))
    kill_server(workers_of(pool)[0].server.welcome.pid, pool)
    assert_same(programme(pool), programme(calm))
    assert pool.counters()["recoveries"] == 2


@pytest.mark.parametrize(
    ("start", "bind"), [(server_process, "tcp://127.0.0.1:0"), (worker_process, None)]
)
def test_a_restarted_daemon_changes_no_byte(make, start, bind, tmp_path_factory):
    calm, bind = make("mock", 3, **MOCK), bind or f"ipc://{tmp_path_factory.mktemp('w')}/w"
    with start(bind=bind) as first:
        pool = make("mock", 3, address=first.address, reconnect_timeout_s=30, **MOCK)
        assert_same(programme(pool), programme(calm))
        first.process.kill()
    with start(bind=first.address):
        assert_same(programme(pool), programme(calm))
        pool.close()


def test_a_daemon_that_stays_away_raises_and_a_reset_finds_it_again(make):
    with server_process(bind="tcp://127.0.0.1:0") as daemon:
        pool = make("mock", 2, address=daemon.address, reconnect_timeout_s=0.3)
        pool.reset()
    with pytest.raises(WorkerError, match=r"Env 0 \(mock\).*nobody is listening"):
        pool.step([0, 0])
    with server_process(bind=daemon.address):
        pool.reset()
        assert pool.step([0, 0])[1].tolist() == [1, 1]
        pool.close()


@pytest.mark.parametrize("kind", ["crash", "garbage"])
def test_a_fault_that_comes_back_on_replay_is_raised(make, kind):
    pool = make("mock", 2, faults=[{"kind": kind, "at": 3, "envs": [1], "generations": None}])
    pool.reset()
    play(pool, [[0, 0]] * 2)
    with pytest.raises(WorkerError, match=rf"Env 1 \(mock\).*{CAUSES[kind]}.*came back") as caught:
        pool.step([0, 0])
    assert caught.value.envs == (1,)
    pool.reset_indices([1])
    assert pool.step([0, 0])[4]["frame_number"].tolist() == [16, 4]


def test_an_envs_own_exception_reaches_the_caller_with_its_traceback(make):
    pool = make(sample_envs.Brittle, 2, address=None, envs_per_worker=2)
    pool.reset()
    pids = pool.worker_pids
    with pytest.raises(
        WorkerError, match=r"Env 1 \(Brittle\): ZeroDivisionError: the env's own"
    ) as caught:
        pool.step([0, 4])
    assert (caught.value.code, caught.value.envs) == (ErrorCode.STEP_ERROR, (1,))
    assert "sample_envs.py" in caught.value.remote_traceback
    pool.reset_indices([1])
    assert pool.worker_pids == pids
    kill(pool, 0)  # The replay meets the exception again, and gets past it.
    obs, _, _, truncated, _ = pool.step([0, 0])
    assert (obs[:, 1].tolist(), truncated.any()) == ([-2, -1], False)


def test_a_replacement_that_cannot_make_its_env_raises_with_the_traceback(make, tmp_path):
    pool = make(sample_envs.Brittle, address=None, blocker=str(tmp_path / "down"))
    pool.reset()
    (tmp_path / "down").touch()
    kill_server(workers_of(pool)[0].server.welcome.pid, pool)  # Or a standby would take over.
    with pytest.raises(WorkerError, match=r"(?s)Env 0.*was lost.*licence server.*Traceback"):
        pool.step([0])


def test_an_env_that_is_not_deterministic_is_truncated_and_its_neighbour_is_not(make):
    def tame():
        return sample_envs.Walk()

    pool = make([sample_envs.Wild, tame], address=None, envs_per_worker=2)
    pool.reset()
    before = play(pool, [[1, 1]] * 3)[-1][0]
    kill(pool, 0)
    with pytest.warns(FaultWarning) as caught:
        obs, _, terminated, truncated, info = pool.step([1, 1])
    assert any(
        "Env 0 (Wild)" in str(w.message) and "not be replayed" in str(w.message) for w in caught
    )
    assert (terminated.tolist(), truncated.tolist()) == ([False, False], [True, False])
    assert info["error_code"].tolist() == [ErrorCode.CRASH, 0]
    assert (obs[0].tolist(), obs[1, 1]) == (before[0].tolist(), -4)
    obs, *_, info = pool.step([1, 1])
    assert (obs[:, 1].tolist(), info["error_code"].any()) == ([0, -5], False)


@pytest.mark.parametrize(
    ("env", "lost"), [(sample_envs.Wide, False), (sample_envs.WideAndOpaque, True)]
)
def test_an_env_past_the_logs_cap_is_truncated_only_if_it_needs_a_replay(make, env, lost):
    pool = make(env, address=None)
    pool.reset()
    actions = np.zeros((1, 10_000))
    play(pool, [actions] * 15)
    steps = step_past_a_checkpoint(pool, actions)[0][0, 1]
    kill_server(workers_of(pool)[0].server.welcome.pid, pool)
    assert pool.step(actions)[3][0] == lost
    assert pool.step(actions)[0][0, 1] == (0 if lost else steps - 2)


def test_a_warning_turned_into_an_error_leaves_the_pool_whole(make):
    pool = make("mock", crash_at=2)
    pool.reset()
    pool.step([0])
    with warnings.catch_warnings(action="error"), pytest.raises(FaultWarning):
        pool.step([0])
    assert pool.step([0])[4]["frame_number"][0] == 12


def test_random_kills_and_stops_leave_breakouts_trajectory_as_it_was():
    disturbed, calm, _, strikes, recoveries = chaos.run(30)
    signals = [signal_number for signal_number, _ in strikes]
    assert disturbed == calm
    assert {signal.SIGKILL, signal.SIGSTOP} == set(signals)
    assert recoveries >= 10


def test_and_likewise_that_of_an_env_under_running_statistics():
    disturbed, calm, _, _, recoveries = chaos.run(10, case="CartPole")
    assert disturbed == calm
    assert recoveries >= 3


def test_what_call_and_set_attr_changed_survives_checkpoints_kills_and_restores(make):
    pool = make(sample_envs.Levels, 2, address=None, length=40)
    pool.reset(seed=[0, 0])
    pool.call("next_level")  # Shows only after the next reset.
    actions = [[1, 1]]
    step_past_a_checkpoint(pool, actions[0])
    for stride in (2, 3):
        pool.set_attr("stride", stride)
        pool.set_attr("weights", np.ones(2))
        play(pool, actions * 2)
    early = pool.clone_state([1])
    kill(pool, 0)
    expected = play(pool, actions * 50)
    for obs, *_, info in expected:
        assert np.array_equal(obs[0], obs[1])
        assert not info["error_code"].any()
    pool.call("next_level")
    pool.set_attr("length", 3)
    pool.restore_state(early)
    assert_same(play(pool, actions * 50), expected)
    assert pool.get_attr("level") == (1, 1)


def test_a_snapshot_cannot_do_on_a_daemon_what_its_client_may_not(make):
    private, served = make("CartPole-v1", address=None), make("CartPole-v1")
    before = served.reset()[0]
    private.reset(options={"low": 0.0})
    with pytest.raises(envwire.Error, match="--allow-option"):
        served.restore_state(private.clone_state())
    private.reset()
    private.set_attr("gravity", 1.0)
    with pytest.raises(envwire.Error, match="--allow-attribute"):
        served.restore_state(private.clone_state())
    assert_same(served.restore_state(served.clone_state())[0], before)


@pytest.mark.parametrize("env", [sample_envs.Unseeded, sample_envs.Legacy])
def test_envs_that_use_np_random_oddly_or_not_at_all_recover(make, env):
    pool = make(env, 2, address=None, seed=[3, 3], length=2, layout=envwire.Layout(debug=True))
    pool.reset()
    play(pool, [[1, 1]] * 4)
    pool.restore_state(pool.clone_state(), seeds=[2**63, 2**63])
    kill(pool, 0)
    for *_, info in play(pool, [[1, 1]] * 4):
        assert info["fingerprint"][0] == info["fingerprint"][1]


def test_a_replay_may_take_longer_than_one_steps_timeout(make):
    pool = make(sample_envs.Slow, address=None, length=1000, step_timeout_s=1.5)
    pool.reset()
    play(pool, [[1]] * 130)
    kill(pool, 0)
    assert pool.step([1])[0][0, 1] == -131
