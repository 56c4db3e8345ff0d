"""The scripts that measure training."""

import contextlib

import compare_training
import gpu_checks
import pytest


@pytest.mark.parametrize("env", ["PongNoFrameskip-v4", "CartPole-v1"])
def test_both_sides_of_the_comparison_do_as_much_work(env):
    plan = compare_training.plan_for(env, "cleanrl", num_envs=2, rollout_steps=4)
    theirs = compare_training.sb3_ppo(plan, "DummyVecEnv")
    with compare_training.start_ppo(plan) as (ours, _), contextlib.closing(theirs.env):
        assert compare_training.iterate(ours) == compare_training.learn(theirs) == 8
    sizes = [sum(w.numel() for w in each.parameters()) for each in (ours.agent, theirs.policy)]
    assert sizes[0] == sizes[1]
    steps = [
        next(iter(a.state.values()))["step"] for a in (ours._optimizer, theirs.policy.optimizer)
    ]
    assert steps == [16, 16]


def test_the_gpu_checks_count_the_time_between_updates_too():
    rows = [
        {"steps": 100, "clock": 11, "seconds": 5, "share/learning": 1},
        {"steps": 200, "clock": 13, "seconds": 6, "share/learning": 0.5},
        {"steps": 300, "clock": 16, "seconds": 8, "share/learning": 0.25},
    ]
    assert gpu_checks.speed_of(rows) == {"steps_per_second": 40, "share/learning": 0.2}


def test_the_gpu_checks_name_each_target_that_is_missed():
    good = {"tests_passed": True, "benchmarked": True, "updates_repeated": 9}
    runs = {"plain": {"seconds_to_target": 60}, "sticky": {"seconds_to_target": 180}}
    assert gpu_checks.missed(good | runs) == []
    late = [("plain", {"seconds_to_target": 61}), ("sticky", {"seconds_to_target": None})]
    for name, value in [*dict.fromkeys(good).items(), *late]:
        assert len(gpu_checks.missed(good | runs | {name: value})) == 1
