"""The presets against Gymnasium's wrappers, and against a slow, obvious reference."""

import ale_py
import numpy as np
import pytest
from ale_py import roms
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation
from helpers import ALL_GAMES, random_actions

from envwire.atari.games.roms import bundled_roms

GAMES = [
    "pong",
    "breakout",
    "seaquest",
    "ms_pacman",
    "qbert",
    "space_invaders",
    "assault",  # What follows a reset depends on the play before it.
    "berzerk",
    "carnival",  # 214 rows
    "air_raid",  # 250 rows
    "amidar",  # 250 rows
]


def gymnasium_env(game, frames=108_000, skip=4, stack=4, **wrapper):
    env = ale_py.AtariEnv(
        game, frameskip=1, repeat_action_probability=0.0, max_num_frames_per_episode=frames
    )
    return FrameStackObservation(
        AtariPreprocessing(env, noop_max=0, frame_skip=skip, **wrapper), stack
    )


def compare(pool, env, steps):
    """Return how many episodes were terminated, and how many truncated."""
    ours, theirs = pool.reset(seed=3)[0], env.reset(seed=3)[0]
    assert ours.dtype == theirs.dtype
    assert np.array_equal(ours[0], theirs)
    ends = np.zeros(2, int)
    for step, action in enumerate(random_actions(pool, steps)):
        obs, reward, terminated, truncated, info = pool.step(action)
        expected, *signals, their_info = env.step(int(action[0]))
        assert [reward[0], terminated[0], truncated[0]] == signals, step
        assert info["lives"][0] == their_info["lives"]
        assert info["frame_number"][0] == their_info["episode_frame_number"]
        if terminated[0] or truncated[0]:
            # Gymnasium leaves stale pixels in an episode's last frame; the screen itself is right.
            assert np.array_equal(obs[0, :-1], expected[:-1])
            assert np.array_equal(pool.render()[0], env.unwrapped.ale.getScreenRGB())
            ends += terminated[0], truncated[0]
            obs, expected = pool.step(action)[0], env.reset()[0]
        assert np.array_equal(obs[0], expected), step
    return ends


@pytest.mark.parametrize("game", list(bundled_roms()) if ALL_GAMES else GAMES)
def test_machado_without_stickiness_equals_gymnasium_across_resets(make, game):
    pool = make(game, sticky_p=0.0, max_episode_frames=402)
    assert compare(pool, gymnasium_env(game, frames=402), 250).sum() >= 2


def test_the_games_include_one_of_250_rows(make):
    pool = make("air_raid")
    pool.reset()
    assert pool.render()[0].shape == (250, 160, 3)


def test_games_that_really_end_equal_gymnasium(make):
    terminated, _ = compare(make("breakout", sticky_p=0.0), gymnasium_env("breakout"), 700)
    assert terminated >= 2


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"grayscale": False}, {"grayscale_obs": False}),
        ({"screen_size": (105, 80)}, {"screen_size": (80, 105)}),
        ({"obs_dtype": "float32", "screen_size": 64}, {"scale_obs": True, "screen_size": 64}),
        ({"frame_skip": 1, "frame_stack": 2}, {"skip": 1, "stack": 2}),
        ({"frame_skip": 5, "frame_stack": 1}, {"skip": 5, "stack": 1}),
    ],
)
def test_options_equal_gymnasiums(make, ours, theirs):
    pool = make("seaquest", sticky_p=0.0, max_episode_frames=70, **ours)
    assert compare(pool, gymnasium_env("seaquest", frames=70, **theirs), 80).sum() >= 1


def test_life_loss_restart_equals_gymnasiums_terminal_on_life_loss(make):
    pool = make("breakout", sticky_p=0.0, life_loss="restart", frame_skip=1)
    env = gymnasium_env("breakout", skip=1, terminal_on_life_loss=True)
    assert compare(pool, env, 500)[0] >= 2


def test_ram_screen_mode_and_difficulty_are_ales(make):
    options = {"mode": 4, "difficulty": 1}
    pool = make("breakout", sticky_p=0.0, obs_type="ram", info_keys=("ram", "screen"), **options)
    env = ale_py.AtariEnv("breakout", frameskip=4, repeat_action_probability=0.0, **options)
    pool.reset(seed=0)
    env.reset(seed=0)
    for action in random_actions(pool, 60):
        obs, *_, info = pool.step(action)
        assert np.array_equal(info["screen"][0], env.step(int(action[0]))[0])
        assert np.array_equal(info["ram"][0], env.ale.getRAM())
        assert np.array_equal(obs[0, -1], env.ale.getRAM())


def test_native_frames_are_the_pooled_screens(make):
    pool = make("pong", sticky_p=0.0, screen_size=None, grayscale=False, frame_stack=1)
    env = ale_py.AtariEnv("pong", frameskip=1, repeat_action_probability=0.0)
    pool.reset(seed=0)
    env.reset(seed=0)
    for action in random_actions(pool, 30):
        frames = [env.step(int(action[0]))[0] for _ in range(4)]
        assert np.array_equal(pool.step(action)[0][0, 0], np.maximum(*frames[2:]))


def thrust_frame(first, second):
    gray = np.maximum(first, second).astype(np.float64) @ [0.299, 0.587, 0.114]

    def resized(line):
        places = (np.arange(84) + 0.5) * len(line) / 84 - 0.5
        return np.interp(places, np.arange(len(line)), line)  # Clamps to the edge.

    return np.apply_along_axis(resized, 0, np.apply_along_axis(resized, 1, gray)) / 255


@pytest.mark.parametrize("game", ["breakout", "air_raid"])
def test_thrust_equals_a_plain_reference(make, game):
    pool = make(game, preset="thrust")
    ale = ale_py.ALEInterface()
    ale.setFloat("repeat_action_probability", 0.0)
    ale.loadROM(roms.get_rom_path(game))
    codes = ale.getMinimalActionSet()

    def restart():
        ale.reset_game()
        return [thrust_frame(ale.getScreenRGB(), ale.getScreenRGB())] * 4

    obs, stack, previous, ends = pool.reset(seed=5)[0], restart(), 0, 0
    for action in random_actions(pool, 150):
        assert obs.dtype == np.float32
        np.testing.assert_allclose(obs[0], stack, rtol=0, atol=1e-5)
        obs, reward, terminated, truncated, info = pool.step(action)
        executed = info["executed_action"][0]
        assert executed in (action[0], previous)
        lives, total, screens, previous = ale.lives(), 0, [], executed
        while len(screens) < 4 and not ale.game_over():
            total += ale.act(codes[executed])
            screens.append(ale.getScreenRGB())
        stack = [*stack[1:], thrust_frame(screens[-1 if ale.game_over() else -2], screens[-1])]
        assert (reward[0], truncated[0]) == (total, False)
        assert terminated[0] == (ale.game_over() or ale.lives() < lives)
        if terminated[0]:
            np.testing.assert_allclose(obs[0], stack, rtol=0, atol=1e-5)
            obs, stack, previous, ends = pool.step(action)[0], restart(), 0, ends + 1
    assert ends or game != "breakout"


def test_an_episodes_last_frame_is_shown_unpooled(make):
    pool = make("ms_pacman", screen_size=None, grayscale=False, max_episode_frames=400)
    pool.reset(seed=0)
    pooled = []
    for action in random_actions(pool, 100):
        obs, _, _, truncated, _ = pool.step(action)
        pooled.append(not np.array_equal(obs[0, -1], pool.render()[0]))
    assert truncated[0]
    assert pooled[-5:] == [True] * 4 + [False]  # The ghosts flicker.
