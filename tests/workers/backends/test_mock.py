"""The mock does what its script says."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import envwire
from envwire import ErrorCode

PLAIN = {"sticky_p": 0.0, "frame_stack": 1, "screen_size": None}


def steps(pool, count, action=0):
    return [pool.step([action] * pool.num_envs) for _ in range(count)]


def test_make_needs_only_its_name():
    with envwire.make("mock") as pool:
        assert pool.reset()[0].shape == (1, 4, 84, 84)
        assert pool.action_meanings == ["NOOP", "FIRE", "UP", "RIGHT", "LEFT", "DOWN"]
        played = steps(pool, 100)
    assert [step[2][0] for step in played] == [False] * 99 + [True]
    assert (played[-1][4]["game"]["r"][0], played[-1][4]["lives"][0]) == (100, 0)


def test_frames_are_shown_in_turn_from_the_reset_on(make):
    frames = np.random.default_rng(0).integers(256, size=(3, 5, 7))
    pool = make("mock", frames=frames, **PLAIN)
    shown = [pool.reset()[0], *(step[0] for step in steps(pool, 4))]
    assert_array_equal(np.array(shown)[:, 0, 0], frames[[0, 1, 2, 0, 1]])
    assert_array_equal(pool.render()[0], np.dstack([frames[1]] * 3))


def test_default_screen_and_ram_show_step_action_and_game(make):
    pool = make("mock", episode_length=2, info_keys=("ram",), **PLAIN)
    pool.reset(seed=0)
    obs, *_, info = steps(pool, 5, action=3)[-1]
    assert_array_equal(obs[0, 0], np.repeat([2, 30, 1], 70 * 160).reshape(210, 160))
    assert info["ram"][0, :5].tolist() == [3, 3, 3, 3, 255]
    assert info["ram"][0, 64:88].view("<u8").tolist() == [1, 2, 8]
    assert not pool.reset(seed=0)[0].any()


def test_rewards_repeat_and_start_again_with_each_game(make):
    pool = make("mock", rewards=[1, -2.5, 0], episode_length=4)
    pool.reset()
    played = steps(pool, 7)
    assert [step[1][0] for step in played] == [1, -2.5, 0, 1, 0, 1, -2.5]
    assert [step[2][0] for step in played] == [False] * 3 + [True] + [False] * 3


def test_lives_follow_the_list_and_keep_its_last_value(make):
    pool = make("mock", lives=[3, 3, 2, 1])
    infos = [pool.reset()[1], *(step[4] for step in steps(pool, 5))]
    assert [info["lives"][0] for info in infos] == [3, 3, 2, 1, 1, 1]


def test_frames_of_a_reset_are_no_step_of_the_script(make):
    pool = make("mock", preset="sb3", episode_length=3, lives=[2, 1], autoreset_mode="SameStep")
    assert pool.reset()[1]["frame_number"][0] > 8
    played = steps(pool, 3)
    assert [step[2][0] for step in played] == [True, False, True]
    assert (played[-1][4]["game"]["r"][0], played[-1][4]["game"]["l"][0]) == (3, 3)


def test_echo_pays_the_action_that_was_executed(make):
    pool = make("mock", echo=True, num_actions=18, sticky_p=0.5, sticky_per="step")
    pool.reset(seed=0)
    played = [pool.step([action]) for action in range(18)]
    paid = [step[1][0] for step in played]
    assert paid == [step[4]["executed_action"][0] for step in played]
    assert all(paid[action] in (action, paid[action - 1]) for action in range(1, 18))
    assert 0 < sum(paid[action] == action for action in range(1, 18)) < 17


@pytest.mark.parametrize(
    ("kind", "code", "cause"),
    [
        ("raise", ErrorCode.STEP_ERROR, "scripted fault in step 3"),
        ("hang", ErrorCode.TIMEOUT, "did not answer Step"),
        ("crash", ErrorCode.CRASH, "SIGKILL"),
        ("garbage", ErrorCode.PROTOCOL, "answered garbage"),
    ],
)
def test_fault_strikes_the_chosen_env_at_its_step(make, kind, code, cause):
    timeout_s = 3 if kind == "hang" else 60
    script = {f"{kind}_at": 3, "fault_envs": [1], "preprocess_at": "client"}
    pool = make("mock", 2, on_fault="raise", step_timeout_s=timeout_s, **script)
    pool.reset()
    steps(pool, 2)
    with pytest.raises(envwire.WorkerError, match=cause) as caught:
        steps(pool, 1)
    assert (caught.value.code, caught.value.envs) == (code, (1,))


def test_crash_in_a_thread_closes_the_socket_and_spares_the_process(envwire_worker, envwire_make):
    pool = envwire_make(address=envwire_worker(), crash_at=1, on_fault="raise")
    pool.reset()
    with pytest.raises(envwire.WorkerError) as caught:
        steps(pool, 1)
    assert caught.value.code == ErrorCode.CRASH


@pytest.mark.parametrize("during", ["reset", "clone", "restore"])
def test_fault_can_strike_the_second_call_of_another_kind(make, during):
    pool = make("mock", on_fault="raise", faults=[{"kind": "raise", "during": during, "at": 2}])

    def call_each():
        pool.reset()
        pool.restore_state(pool.clone_state())

    call_each()
    with pytest.raises(envwire.WorkerError, match=f"scripted fault in {during} 2"):
        call_each()


@pytest.mark.filterwarnings("ignore::envwire.FaultWarning")
@pytest.mark.parametrize(("generations", "recovers"), [({}, True), ({"generations": None}, False)])
def test_fault_spares_a_replacement_unless_told_otherwise(make, generations, recovers):
    pool = make("mock", faults=[{"kind": "crash", "at": 2} | generations])
    pool.reset()
    if recovers:
        assert [step[1][0] for step in steps(pool, 3)] == [1, 1, 1]
        assert pool.counters()["recoveries"] == 1
    else:
        with pytest.raises(envwire.WorkerError, match="SIGKILL"):
            steps(pool, 3)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ({"episode_lenght": 3}, "Did you mean 'episode_length'"),
        ({"episode_length": 0}, "episode_length must be from 1"),
        ({"rewards": []}, "rewards is empty"),
        ({"rewards": [float("nan")]}, "rewards must be from"),
        ({"lives": "three"}, "lives must be an integer"),
        ({"num_actions": 19}, "num_actions must be from 1 to 18"),
        ({"frames": np.zeros((2, 2), int)}, "frames must be"),
        ({"frames": [[[256]]]}, "frames must be"),
        ({"frames": [[[1], [1, 2]]]}, "frames must be"),
        ({"echo": 1}, "echo must be True or False"),
        ({"hang_at": 0}, "hang_at must be from 1"),
        ({"fault_envs": [0]}, "fault_envs goes with"),
        ({"faults": ["hang"]}, "is a dict"),
        ({"faults": np.zeros(2)}, "is a dict"),
        ({"faults": [{"kind": "hung"}]}, "Did you mean 'hang'"),
        ({"faults": [{"kind": "hang", "step": 1}]}, "no option 'step'"),
    ],
)
def test_bad_script_is_refused_by_name(make, script, message):
    with pytest.raises(envwire.UsageError, match=message):
        make("mock", **script)
