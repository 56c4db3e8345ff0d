"""Rollouts and branches that return every step, against single steps."""

import numpy as np
import pytest
from helpers import assert_same, random_actions

import envwire


@pytest.mark.parametrize(
    ("env", "options", "keys"),
    [
        ("pong", {}, ("obs", "ram", "frame_number")),
        ("pong", {"obs_type": "ram", "transport": "zmq"}, ("ram", "obs")),
        ("pong", {"info_keys": "ram,frame_actions"}, ("ram", "frame_actions")),
        ("CartPole-v1", {}, ("obs",)),
    ],
)
def test_a_trajectory_has_each_step_up_to_the_envs_length(make, env, options, keys):
    pool, order, lengths = make(env, 4, seed=0, **options), [3, 0, 2], np.array([6, 0, 2])
    pool.reset()
    start, actions = pool.clone_state(order), random_actions(pool, 6)[:, :3]
    for call in (pool.rollout, lambda *a, **k: pool.branch(pool.states_of(start), *a, **k)):
        last, rewards, *_, info = call(actions, order, lengths=lengths, trajectory=keys)
        assert info["steps"].tolist() == lengths.tolist()
        assert info["trajectory"].keys() == set(keys)
        pool.restore_state(start, order)
        for step, each in enumerate(actions):
            obs, reward, *_, own = pool.step(each, order)
            own |= {"obs": obs} | ({"ram": pool.get_ram(order)} if "ram" in keys else {})
            assert_same(rewards[step], reward * (step < lengths))
            assert_same(last[step + 1 == lengths], obs[step + 1 == lengths])
            for key, found in info["trajectory"].items():
                assert_same(found[step, step < lengths], own[key][step < lengths])
                assert not found[step, step >= lengths].any()
        pool.restore_state(start, order)


def test_snapshots_become_kept_states_and_come_back_the_same(make):
    pool = make(["pong", "breakout"], full_action_space=True, seed=0)
    pool.reset()
    snapshots = [each for _ in range(5) if pool.step([1, 1]) for each in pool.clone_state()]
    handles = pool.states_of(snapshots)  # More than the cache holds.
    assert [s.to_bytes() for s in pool.snapshots_of(handles)] == [s.to_bytes() for s in snapshots]
    with pytest.raises(envwire.SnapshotError, match="foreign"):
        pool.branch(handles[1], [[0]], [0])
    with pytest.raises(envwire.SnapshotError, match="foreign"):
        make("pong").states_of(snapshots[0])
    with pytest.raises(envwire.UsageError, match="Expected a Snapshot"):
        pool.states_of([b"bytes"])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"lengths": [1]}, "each of the 2"),
        ({"lengths": [1, 4]}, "0 to 3 steps"),
        ({"lengths": [1.0, 1.0]}, "integer"),
        ({"trajectory": "ram"}, "no Atari game"),
        ({"trajectory": ["observation"]}, "obs"),
        ({"trajectory": True}, "tuple"),
    ],
)
def test_bad_lengths_and_keys_are_refused(make, keywords, message):
    pool = make("mock", 2)
    pool.reset()
    with pytest.raises(envwire.UsageError, match=message):
        pool.rollout(np.zeros((3, 2), int), **keywords)
    assert pool.step([0, 0])[-1]["frame_number"].tolist() == [4, 4]
