"""The presets of papers against plain loops on ale-py, written from each protocol."""

import collections

import ale_py
import cv2
import numpy as np
import pytest
from helpers import assert_same
from PIL import Image

from envwire.atari.games import roms

# In Asterix and Breakout, lives and games end soon. Air Raid has a taller screen.
GAMES = ["breakout", "asterix", "air_raid"]


class Reference:
    """Random choices are given to it: the no-ops of a reset, and each frame's action."""

    def __init__(self, game, most_frames):
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self.ale, self.most_frames = ale_py.ALEInterface(), most_frames
        self.ale.setFloat("repeat_action_probability", 0)
        self.ale.loadROM(roms.bundled_roms()[game])
        self.actions = self.ale.getMinimalActionSet()

    def new_game(self, noops):
        self.ale.reset_game()
        for _ in range(noops):
            self.ale.act(ale_py.Action.NOOP)
        self.frames = 0
        return self.resized(self.screen())

    def four_frames(self, action):
        reward, screens = 0, []
        while len(screens) < 4 and not self.ale.game_over():
            reward += self.ale.act(action)
            screens.append(self.screen())
        self.frames += len(screens)
        return self.resized(np.max(screens[-2:], axis=0)), reward

    def screen(self):
        return self.ale.getScreenGrayscale()

    def resized(self, screen):
        return cv2.resize(screen, (84, 84), interpolation=cv2.INTER_AREA)


class Dopamine(Reference):
    noops = range(1)

    def reset(self, noops):
        frame = self.new_game(noops)
        self.stack = collections.deque([0 * frame] * 3 + [frame], 4)
        return np.array(self.stack)

    def step(self, action):
        frame, reward = self.four_frames(self.actions[action])
        self.stack.append(frame)
        over = self.ale.game_over()
        return np.array(self.stack), np.clip(reward, -1, 1), over, self.frames >= self.most_frames


class Atari100k(Reference):
    noops, lost = range(1, 31), False

    def reset(self, noops):
        frame = self.four_frames(ale_py.Action.NOOP)[0] if self.lost else self.new_game(noops)
        self.stack = collections.deque([frame] * 4, 4)
        return np.array(self.stack)

    def step(self, action):
        lives = self.ale.lives()
        frame, reward = self.four_frames(self.actions[action])
        self.stack.append(frame)
        self.lost = 0 < self.ale.lives() < lives and not self.ale.game_over()
        return np.array(self.stack), np.sign(reward), self.ale.game_over() or self.lost, False


class DreamerV3(Reference):
    noops = range(31)

    def reset(self, noops):
        return self.new_game(noops)[None]

    def step(self, action):
        frame, reward = self.four_frames(self.actions[action])
        return frame[None], reward, self.ale.game_over(), self.frames >= self.most_frames

    def screen(self):
        return self.ale.getScreenRGB()

    def resized(self, screen):
        return np.array(Image.fromarray(screen).resize((64, 64), Image.BILINEAR))


@pytest.mark.parametrize("game", GAMES)
@pytest.mark.parametrize("kind", [Dopamine, Atari100k, DreamerV3])
def test_a_preset_equals_its_protocol(make, kind, game):
    most_frames = 108_000 if kind is Atari100k else 1000
    options = {"preset": kind.__name__.lower(), "max_episode_frames": most_frames}
    pool, reference = make(game, sticky_p=0, **options), kind(game, most_frames)
    assert make(game, **options).config["sticky_p"] == 0.25 * (kind is Dopamine)
    own = make(game).reset()[1]["frame_number"][0]
    obs, info = pool.reset(seed=0)
    ended, episodes = True, 0
    for action in np.random.default_rng(0).integers(len(reference.actions), size=500):
        if ended:
            noops, episodes = info["frame_number"][0] - own, episodes + 1
            assert noops in kind.noops or reference.lost
            assert_same(obs[0], reference.reset(noops))
        obs, reward, terminated, truncated, info = pool.step([action])
        expected, *outcome = reference.step(action)
        assert [reward[0], terminated[0], truncated[0]] == outcome
        # None of the protocols learns from a game's last frame, which we show unpooled.
        known = slice(-1 if info["game_over"][0] or truncated[0] else None)
        assert_same(obs[0, known], expected[known])
        if ended := terminated[0] or truncated[0]:
            obs, *_, info = pool.step([0])
    assert episodes > 1


@pytest.mark.parametrize(
    ("preset", "expected"), [("dreamerv3", range(31)), ("atari100k", range(1, 31))]
)
def test_every_number_of_noops_occurs(make, preset, expected):
    pool = make("breakout", 64, envs_per_worker=64, preset=preset)
    drawn = {n for seed in range(0, 320, 64) for n in pool.reset(seed=seed)[1]["frame_number"]}
    assert drawn == set(expected)


@pytest.mark.parametrize("place", ["client", "worker"])
@pytest.mark.parametrize("size", [(64, 64), (84, 84), (210, 7), (300, 160), (250, 333), (1, 1)])
def test_the_resize_is_pillows_at_any_size(make, monkeypatch, place, size):
    monkeypatch.setenv("ENVWIRE_NO_COMPILE", "1" if place == "client" else "0")
    options = {
        "screen_size": size,
        "max_pool": False,
        "info_keys": "screen",
        "preprocess_at": place,
    }
    pool = make("seaquest", preset="dreamerv3", **options)
    pool.reset(seed=0)
    for action in range(18):
        obs, *_, info = pool.step([action])
        expected = Image.fromarray(info["screen"][0]).resize(size[::-1], Image.BILINEAR)
        assert_same(obs[0, 0], np.array(expected))
