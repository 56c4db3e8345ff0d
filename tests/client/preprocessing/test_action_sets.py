"""Games with different action sets in one pool, and continuous actions."""

import os
import signal

import ale_py
import numpy as np
import pytest
from helpers import assert_same, play, random_actions

import envwire

GAMES = ["breakout", "seaquest", "asterix", "pong"]  # Asterix has no FIRE.
WAYS = [{}, {"transport": "zmq", "preprocess_at": "client"}, {"emulator": "ale"}]


def row_of(result, row):
    *arrays, info = result
    keys = ("lives", "frame_number", "executed_action", "raw_reward")
    return [each[row] for each in (*arrays, *map(info.get, keys))]


@pytest.mark.parametrize("preset", ["machado", "sb3", "ale"])
@pytest.mark.parametrize("way", WAYS[:2])
def test_each_row_of_a_mixed_pool_equals_its_solo_run(make, preset, way):
    options = {"preset": preset, "max_episode_frames": 200}
    pool = make(GAMES, seed=0, envs_per_worker=2, **options, **way)
    sizes = pool.action_mask.sum(1)
    assert (sizes.tolist(), pool.single_action_space.n) == ([4, 18, 9, 6], 18)
    actions = random_actions(pool, 70) % sizes
    mixed = [pool.reset(), *play(pool, actions)]
    for row, game in enumerate(GAMES):
        solo = make(game, seed=row, **options)
        assert pool.action_sets[row] == solo.action_meanings
        alone = [solo.reset(), *play(solo, actions[:, [row]])]
        assert_same([row_of(each, row) for each in mixed], [row_of(each, 0) for each in alone])
        solo.restore_state(pool.clone_state([row]))


def test_an_action_that_a_row_lacks_is_masked_and_is_noop_or_refused(make):
    pool = make(GAMES, sticky_p=0, layout=envwire.Layout(legal="mask"))
    assert_same(pool.reset()[1]["legal_mask"], pool.action_mask)
    assert pool.step([17] * 4)[4]["executed_action"].tolist() == [0, 17, 0, 0]
    strict = make(GAMES, illegal_action="refuse")
    strict.reset()
    with pytest.raises(envwire.UsageError, match="action 4 is not legal in env 0"):
        strict.step(np.full(4, 4))
    with pytest.raises(envwire.UsageError, match="different action sets"):
        make(GAMES, illegal_action="replace")


def continuous_actions(pool, steps):
    """Some lie outside the space, as a normal distribution's do."""
    return np.random.default_rng(0).normal(0, 1.2, (steps, pool.num_envs, 3)).astype(np.float32)


@pytest.mark.parametrize("game", ["breakout", "pong", "kaboom", "seaquest"])
def test_continuous_actions_play_as_in_ales_env(make, game):
    options = {"continuous": True, "continuous_action_threshold": 0.3}
    pool = make(game, sticky_p=0, obs_type="ram", info_keys="screen", frame_stack=1, **options)
    peer = ale_py.AtariEnv(game, obs_type="ram", repeat_action_probability=0, **options)
    assert pool.single_action_space == peer.action_space
    pool.reset(seed=0), peer.reset(seed=0)
    for actions in continuous_actions(pool, 100):
        obs, *_, info = pool.step(actions)
        assert_same(obs[0, 0], peer.step(actions[0])[0])
        assert_same(info["screen"][0], peer.ale.getScreenRGB())


@pytest.mark.parametrize("way", WAYS)
def test_sticky_strengths_survive_snapshots_rollouts_and_kills_anywhere(make, way):
    first, other = (make("breakout", 2, continuous=True, sticky_p=0.8, **x) for x in ({}, way))
    actions = continuous_actions(first, 40)
    first.reset(seed=0)
    play(first, actions[:20])
    saved = [envwire.Snapshot.from_bytes(each.to_bytes()) for each in first.clone_state()]
    screens, expected = first.render(), play(first, actions[20:])
    other.restore_state(saved)
    assert_same(other.render(), screens)
    assert_same(other.rollout(actions[20:30])[0], expected[9][0])
    os.kill(other.worker_pids[0], signal.SIGKILL)
    with pytest.warns(envwire.FaultWarning, match="took over"):
        assert_same(play(other, actions[30:]), expected[10:])
    with pytest.raises(envwire.SnapshotError, match="continuous=True"):
        make("breakout", 2, sticky_p=0.8).restore_state(saved)


def test_games_with_seats_refuse_what_only_one_player_has():
    with pytest.raises(envwire.UsageError, match="Only games of one player"):
        envwire.make_multi_agent("pong", continuous=True)
