"""Stickiness, prologues, lives, scores and autoreset modes, mostly on the scripted mock."""

import json

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, VectorEnv
from helpers import assert_same, play, random_actions

PACKED = {"envs_per_worker": "auto"}


def windows(pool, actions):
    """Return the ALE code of each frame, (steps, envs, 4): the mock echoes them in its RAM."""
    return np.array([pool.step(each)[4]["ram"][:, :4] for each in actions])


def alternating(steps, envs):
    return np.repeat(np.arange(steps)[:, None] % 17 + 1, envs, axis=1)


def sticky_pool(make, envs=16, **options):
    options = {"episode_length": 10**6, "num_actions": 18, "info_keys": "ram"} | options
    return make("mock", envs, seed=0, obs_type="ram", **PACKED, **options)


@pytest.mark.parametrize("sticky_p", [0.25, 0.6])
def test_each_frame_repeats_the_one_before_with_sticky_p(make, sticky_p):
    pool, actions = sticky_pool(make, sticky_p=sticky_p), alternating(600, 16)
    pool.reset()
    frames = windows(pool, actions).transpose(1, 0, 2).reshape(16, -1)
    asked = np.repeat(actions.T, 4, axis=1)[:, 1:]
    now, before = frames[:, 1:], frames[:, :-1]
    assert ((now == asked) | (now == before)).all()
    visible = asked != before
    assert (now != asked)[visible].mean() == pytest.approx(sticky_p, abs=0.015)


def test_thrust_sticks_whole_steps(make):
    pool, actions = sticky_pool(make, preset="thrust"), alternating(600, 16)
    pool.reset()
    frames = windows(pool, actions)
    assert (frames == frames[..., :1]).all()
    stuck = frames[1:, :, 0] != actions[1:]
    assert (frames[1:, :, 0] == frames[:-1, :, 0])[stuck].all()
    assert stuck.mean() == pytest.approx(0.25, abs=0.015)


def test_stickiness_differs_between_envs_and_episodes_and_repeats_with_the_seed(make):
    pool, actions = sticky_pool(make, 3), alternating(40, 3)
    episodes = []
    for seed in (0, None, 0, 1):
        pool.reset(seed=seed)
        episodes.append(windows(pool, actions))
    first, second, again, shifted = episodes
    assert not np.array_equal(first[:, 0], first[:, 1])
    assert not np.array_equal(first, second)
    assert np.array_equal(first, again)
    assert np.array_equal(shifted[:, 0], first[:, 1])  # Env i gets seed + i.


def test_a_reset_makes_noop_the_previous_action(make):
    pool = sticky_pool(make, 1, sticky_p=1.0, fire_on_reset=True)
    pool.reset()
    assert pool.step([5])[4]["executed_action"][0] == 0


def test_noops_are_drawn_from_one_to_noop_max(make):
    pool = make("mock", 16, seed=0, noop_max=5, **PACKED)
    counts = np.concatenate([pool.reset()[1]["frame_number"] for _ in range(10)])
    assert set(counts) == {1, 2, 3, 4, 5}


@pytest.mark.parametrize(
    ("options", "played"),
    [
        ({"fire_on_reset": True}, [1] * 4 + [2] * 4),
        ({"fire_on_reset": True, "noop_max": 1}, [0] + [1] * 4 + [2] * 4),
        ({"fire_on_reset": "frame", "noop_max": 1}, [1]),
        ({"fire_on_reset": True, "num_actions": 1}, []),
    ],
)
def test_fire_on_reset_plays_its_frames(make, options, played):
    _, info = make("mock", info_keys="ram", **options).reset()
    assert list(info["ram"][0, : len(played) + 1]) == [*played, 255]
    assert info["frame_number"][0] == len(played)


def test_the_stack_is_oldest_first_and_padded_as_set(make):
    frames = np.arange(1, 9).reshape(8, 1, 1)
    for padding, first in [("first", [1, 1, 1, 1]), ("zero", [0, 0, 0, 1])]:
        pool = make("mock", frames=frames, screen_size=None, stack_padding=padding)
        assert pool.reset()[0].ravel().tolist() == first
        seen = [pool.step([0])[0].ravel().tolist() for _ in range(5)]
        assert (seen[0], seen[4]) == ([*first[1:], 2], [3, 4, 5, 6])


def test_clipping_keeps_the_raw_reward_and_the_games_score(make):
    pool = make("mock", rewards=[5, -3, 0], episode_length=3, reward_clip=True)
    pool.reset()
    steps = play(pool, [[0]] * 3)
    assert [step[1][0] for step in steps] == [1, -1, 0]
    assert [step[4]["raw_reward"][0] for step in steps] == [5, -3, 0]
    assert (steps[-1][4]["game"]["r"][0], steps[-1][4]["game"]["l"][0]) == (2, 3)


def episode_ends(pool, steps, mode):
    """Return (terminated, truncated, game_over, game) at each episode's end."""
    pool.reset()
    ends = []
    for _ in range(steps):
        _, _, terminated, truncated, info = pool.step([0])
        game = (info["game"]["r"][0], info["game"]["l"][0]) if "game" in info else None
        if terminated[0] or truncated[0]:
            ends.append((terminated[0], truncated[0], info["game_over"][0], game))
            if mode == "Disabled":
                assert "game" not in pool.step([0])[4]
                assert "game" not in pool.reset_done(terminated | truncated)[1]
        else:
            assert game is None
    return ends


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"life_loss": "ignore"}, [(True, False, True, (6, 6))] * 2),
        ({"life_loss": "restart"}, [(True, False, False, (2, 2))] * 2),
        (
            {"life_loss": "continue"},
            [(True, False, False, None)] * 2
            + [(True, False, True, (6, 6)), (True, False, False, None)],
        ),
        ({"max_episode_frames": 10}, [(False, True, False, (3, 3))] * 2),
        (
            {"life_loss": "continue", "max_episode_frames": 16},
            [(True, False, False, None), (False, True, False, (3, 3))] * 2,
        ),
    ],
)
def test_game_comes_once_per_game(make, mode, options, expected):
    pool = make(
        "mock", lives=[3, 3, 2, 2, 1, 1, 0], episode_length=6, autoreset_mode=mode, **options
    )
    assert episode_ends(pool, 14, mode)[: len(expected)] == expected


def test_after_a_lost_life_only_autoreset_and_reset_done_go_on_with_the_game(make):
    pool = make("breakout", life_loss="continue", autoreset_mode="Disabled", seed=0)
    pool.reset()
    while not pool.step([1])[2][0]:
        pass
    lost = pool.clone_state()
    assert pool.reset_done([True])[1]["lives"][0] == 4
    for reset in (pool.reset, lambda: pool.reset_indices([0])):
        pool.restore_state(lost)
        assert reset()[1]["lives"][0] == 5


def test_the_autoreset_modes_show_the_same_episodes(make):
    pools = {
        mode: make("breakout", seed=1, life_loss="restart", autoreset_mode=mode)
        for mode in ("NextStep", "SameStep", "Disabled")
    }
    for mode, pool in pools.items():
        assert pool.metadata["autoreset_mode"] is AutoresetMode(mode)
        pool.reset()
    ends = 0
    for action in random_actions(pools["NextStep"], 200):
        later, same, disabled = (pool.step(action) for pool in pools.values())
        assert_same(disabled, later)
        assert_same(same[1:4], later[1:4])
        if later[2][0]:
            ends += 1
            assert same[4]["_final_obs"][0]
            assert np.array_equal(same[4]["final_obs"][0], later[0][0])
            assert same[4]["final_info"]["lives"][0] == 4
            later = pools["NextStep"].step(action)
            assert (later[1][0], later[2][0], later[3][0]) == (0, False, False)
            assert np.array_equal(pools["Disabled"].reset_done([True])[0], later[0])
        assert np.array_equal(same[0], later[0])
    assert ends >= 2


def test_the_pool_is_a_vector_env_with_the_promised_info_and_config(make):
    pool = make("pong", 3, seed=4)
    assert isinstance(pool, VectorEnv)
    obs, info = pool.reset()
    assert obs in pool.observation_space
    assert (obs.shape, obs.dtype) == ((3, 4, 84, 84), np.uint8)
    keys = {"error_code", "lives", "frame_number", "executed_action", "raw_reward", "game_over"}
    assert (
        info.keys()
        == pool.step(pool.action_space.sample())[4].keys()
        == keys | {f"_{k}" for k in keys}
    )
    assert pool.action_meanings == ["NOOP", "FIRE", "RIGHT", "LEFT", "RIGHTFIRE", "LEFTFIRE"]
    assert len(set(pool.worker_pids)) == 3
    config = json.loads(json.dumps(pool.config))
    assert (config["seeds"], config["sticky_p"], config["preset"]) == ([4, 5, 6], 0.25, "machado")


def test_render_gives_all_or_chosen_envs(make):
    pool = make("pong", 3, **PACKED)
    pool.reset(seed=0)
    play(pool, random_actions(pool, 30))
    frames = pool.render()
    assert not np.array_equal(frames[0], frames[2])
    assert_same(pool.render([2, 0]), (frames[2], frames[0]))


def test_results_are_the_callers_unless_copy_is_off(make):
    for copy in (True, False):
        pool = make("mock", copy=copy)
        pool.reset()
        first, second = pool.step([0]), pool.step([0])
        assert np.shares_memory(first[0], second[0]) is not copy
        assert first[4]["frame_number"][0] == (4 if copy else 8)
        second[0][:] = 255  # Not the pool's own stack.
        assert pool.step([0])[0][0, :, 0, 0].tolist() == [0, 1, 2, 3]


def test_mixed_games_each_equal_their_own_pool(make):
    games = ["pong", "air_raid", "breakout"]
    options = {"full_action_space": True, "preprocess_at": "client"}
    mixed = make(games, seed=0, envs_per_worker=2, **options)
    actions = random_actions(mixed, 30)
    mixed.reset()
    together = np.array([step[0] for step in play(mixed, actions)])
    for slot, game in enumerate(games):
        alone = make(game, seed=slot, full_action_space=True)
        alone.reset()
        assert np.array_equal([s[0][0] for s in play(alone, actions[:, [slot]])], together[:, slot])
