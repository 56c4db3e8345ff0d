"""Chosen envs, rollouts, and send/recv: each env's trajectory equals its sync one."""

import os
import signal

import numpy as np
import pytest
from helpers import assert_same, play, random_actions

CASES = [
    ("breakout", {"life_loss": "continue", "noop_max": 4, "max_episode_frames": 150}),
    ("CartPole-v1", {}),
]


def row(result, index):
    obs, reward, terminated, truncated, info = result
    final = info["final_obs"][index] if "final_obs" in info else None
    game = info["game"]["r"][index] if "game" in info and info["_game"][index] else None
    return obs[index], reward[index], terminated[index], truncated[index], final, game


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize(("name", "options"), CASES)
def test_async_trajectories_equal_sync_ones_and_none_starves(make, name, options, mode):
    options = options | {"seed": 0, "autoreset_mode": mode}
    sync, pool = make(name, 5, **options), make(name, 5, batch_size=2, envs_per_worker=2, **options)
    actions = random_actions(sync, 50)
    assert_same(pool.reset(), sync.reset())
    expected = play(sync, actions)
    done = np.zeros(5, int)
    pool.send(actions[0])
    for _ in range(50_000):
        result = pool.recv()
        ids = result[4]["env_id"]
        assert len(ids) == len(result[0]) == 2
        for index, env in enumerate(ids):
            if done[env] < 50:
                assert_same(row(result, index), row(expected[done[env]], env))
        done[ids] += 1
        if done.min() >= 50:
            break
        pool.send(actions[done[ids] % 50, ids], ids)
    assert done.min() >= 50


def test_recv_returns_the_ready_envs_and_the_longest_waiting_first(make):
    pool = make("mock", 3, batch_size=1)
    pool.reset()
    os.kill(pool.worker_pids[0], signal.SIGSTOP)
    pool.send([0, 0, 0])
    assert {pool.recv()[4]["env_id"][0] for _ in range(2)} == {1, 2}
    pool.send([0], [1])
    pool.step([0], [2])
    with pytest.raises(ValueError, match="Env 0 is stepping"):
        pool.clone_state()
    with pytest.raises(ValueError, match="Env 1 is stepping"):
        pool.send([0, 0], [2, 1])
    os.kill(pool.worker_pids[0], signal.SIGCONT)
    assert {pool.recv()[4]["env_id"][0] for _ in range(2)} == {0, 1}


def test_envs_that_are_always_ready_take_turns(make):
    pool = make("mock", 4, batch_size=1, envs_per_worker=4)
    pool.reset()
    pool.send([0] * 4)
    order = []
    for _ in range(12):
        order += pool.recv()[4]["env_id"].tolist()
        pool.send([0], order[-1:])
    assert order == [0, 1, 2, 3] * 3


def test_halves_step_in_turn_and_a_reset_drops_steps_under_way(make):
    sync, pool = make("mock", 4, seed=0), make("mock", 4, seed=0, envs_per_worker=3)
    actions, halves = random_actions(sync, 5), [[0, 1], [3, 2]]
    first = sync.reset()
    expected = play(sync, actions)
    for _ in range(2):
        assert_same(pool.reset(seed=0), first)
        for half in halves:
            pool.send(actions[0, half], half)
        for step in range(4):
            for half in halves:
                obs, *_, info = pool.recv(half)
                assert info["env_id"].tolist() == half
                assert np.array_equal(obs, expected[step][0][half])
                pool.send(actions[step + 1, half], half)


def test_a_step_of_chosen_envs_leaves_the_others(make):
    pool = make("mock", 4, echo=True, sticky_p=0.0, envs_per_worker=3)
    pool.reset()
    obs, reward, _, _, info = pool.step([5, 2], env_ids=[3, 0])
    assert (len(obs), reward.tolist(), info["env_id"].tolist()) == (2, [5, 2], [3, 0])
    assert len(pool.step([], env_ids=[])[0]) == 0
    assert pool.step([0] * 4)[4]["frame_number"].tolist() == [8, 4, 4, 8]


@pytest.mark.parametrize("placing", [{}, {"envs_per_worker": 2}])
@pytest.mark.parametrize(("name", "options"), CASES)
def test_a_rollout_equals_its_steps_up_to_each_episodes_end(make, name, options, placing):
    pool = make(name, 3, seed=0, autoreset_mode="Disabled", **options, **placing)
    actions = random_actions(pool, 45)
    pool.reset()
    start = pool.clone_state()
    steps = play(pool, actions)
    ends = np.array([step[2] | step[3] for step in steps])
    later = [pool.reset_done(ends[-1])[0], play(pool, actions[:5])]
    pool.restore_state(start)

    ids = [2, 0, 1]
    obs, rewards, *_, info = pool.rollout(actions[:6, ids], ids)
    assert np.array_equal(obs, steps[5][0][ids])
    assert info["steps"].tolist() == [6] * 3
    obs, more, terminated, truncated, info = pool.rollout(actions[6:])
    assert ends[-1].any()
    assert_same((obs, terminated, truncated), (steps[-1][0], *steps[-1][2:4]))
    assert np.array_equal(
        np.concatenate([rewards[:, np.argsort(ids)], more]), [s[1] for s in steps]
    )
    assert np.array_equal(info["steps"] + 6, np.where(ends[-1], ends.argmax(0) + 1, 45))
    assert not pool.rollout(actions[:2, ends[-1]], np.flatnonzero(ends[-1]))[4]["steps"].any()
    assert_same([pool.reset_done(ends[-1])[0], play(pool, actions[:5])], later)
