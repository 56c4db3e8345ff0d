"""The scripts that measure training."""

import contextlib

import compare_training
import gpu_checks
import numpy as np


def test_the_gymnasium_side_of_the_comparison_plays_the_same_game(make):
    pool = make("pong", 1, seed=0, frame_stack=1)
    with contextlib.closing(compare_training.GymnasiumBatches("pong", 1)) as theirs:
        assert theirs.single_observation_space == pool.single_observation_space
        assert theirs.single_action_space == pool.single_action_space
        pool.reset()
        rewards = 0
        for _ in range(70):  # Sticky or not, doing nothing is the same.
            obs, reward, *_ = pool.step([0])
            theirs.send(0, np.array([0]))
            data = theirs.take().arrays()
            assert np.abs(data.obs.astype(int) - obs).max() <= 1
            assert (data.reward, data.valid) == (reward, True)
            rewards += reward
    assert rewards == -1


def test_the_gpu_checks_count_the_time_between_updates_too():
    rows = [
        {"steps": 100, "clock": 11, "seconds": 5, "share/learning": 1},
        {"steps": 200, "clock": 13, "seconds": 6, "share/learning": 0.5},
        {"steps": 300, "clock": 16, "seconds": 8, "share/learning": 0.25},
    ]
    assert gpu_checks.speed_of(rows) == {"steps_per_second": 40, "share/learning": 0.2}


def test_the_gpu_checks_name_each_target_that_is_missed():
    good = {"tests_passed": True, "evaluation": {"mean": 19}, "updates_repeated": 9}
    good |= {"seconds_to_target": 300, "share_of_pool": 0.7}
    assert gpu_checks.missed(good) == []
    for name, value in [
        *dict.fromkeys(good).items(),
        ("seconds_to_target", 301),
        ("share_of_pool", 0.69),
    ]:
        assert len(gpu_checks.missed(good | {name: value})) == 1
