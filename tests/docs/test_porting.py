"""The examples of docs/porting.md run, log whole games, and store only true transitions."""

import contextlib
import functools

import ale_py
import cv2
import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.spaces import Box
from helpers import ROOT, blocks_of
from stable_baselines3.common import atari_wrappers

import envwire
from envwire.compat import pools

PPO, DQN, PPO_ENVPOOL, SKIPPING = blocks_of(ROOT / "docs" / "porting.md")
# One no-op and 70 whole steps: time to lose some lives, but not all of them.
FRAME_LIMIT = 1 + 4 * 70


@pytest.fixture
def run(ipc, monkeypatch):
    """Run an example on the shared daemon, with further keywords, and return its variables."""

    def run(example, **keywords):
        for module in (envwire, pools):  # The adapters make their pools through `pools`.
            monkeypatch.setattr(
                module, "make", functools.partial(module.make, address=ipc, **keywords)
            )
        exec(example, variables := {})
        return variables

    return run


def to_gray(frame):
    """As Gymnasium 0.29 does, which the scripts are written for. 1.x has other weights."""
    return cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)


def wrapped_breakout():
    """ALE under the wrappers that CleanRL's scripts use, with one no-op after each reset."""
    gymnasium.register_envs(ale_py)
    env = gymnasium.make("BreakoutNoFrameskip-v4", max_num_frames_per_episode=FRAME_LIMIT)
    env = atari_wrappers.MaxAndSkipEnv(atari_wrappers.NoopResetEnv(env, noop_max=1))
    env = atari_wrappers.FireResetEnv(atari_wrappers.EpisodicLifeEnv(env))
    env = wrappers.ResizeObservation(atari_wrappers.ClipRewardEnv(env), (84, 84))
    env = wrappers.TransformObservation(env, to_gray, Box(0, 255, (84, 84), np.uint8))
    return wrappers.FrameStackObservation(env, 4)


def assert_same_pixels(ours, theirs):
    """The two convert to gray and resize in opposite orders, and so round differently."""
    assert np.abs(ours.astype(int) - theirs).max() <= 1


@pytest.mark.parametrize("example", [DQN, SKIPPING], ids=["SameStep", "NextStep"])
def test_the_stored_transitions_are_those_of_a_plain_loop_over_ale(run, example):
    replay = run(example, noop_max=1, max_episode_frames=FRAME_LIMIT)["replay"]
    endings = set()
    with contextlib.closing(wrapped_breakout()) as env:
        expected_obs, _ = env.reset()
        for obs, action, reward, successor, terminal in replay:
            assert_same_pixels(obs, expected_obs)
            expected_obs, expected_reward, terminated, truncated, _ = env.step(action)
            assert (reward, terminal) == (expected_reward, terminated)
            if truncated:  # A game's last frame is the screen itself, without max-pooling.
                screen = to_gray(env.unwrapped.ale.getScreenRGB())
                expected_obs[-1] = cv2.resize(screen, (84, 84), interpolation=cv2.INTER_AREA)
            if not terminated:
                assert_same_pixels(successor, expected_obs)
            endings.add((terminated, truncated))
            if terminated or truncated:
                expected_obs, _ = env.reset()
    assert endings >= {(True, False), (False, True)}
    assert any(reward for _, _, reward, _, _ in replay)


def test_without_same_step_the_dqn_loop_stores_resets_as_the_page_warns(run):
    replay = run(DQN.replace('"SameStep"', '"NextStep"'))["replay"]
    ends = [step for step, (*_, terminal) in enumerate(replay[:-1]) if terminal]
    assert ends
    for end in ends:
        obs, _, reward, _, terminal = replay[end + 1]
        assert (obs == replay[end][3]).all()  # It starts from a terminal observation.
        assert (reward, terminal) == (0, False)


@pytest.mark.parametrize("example", [PPO, DQN, PPO_ENVPOOL], ids=["ppo", "dqn", "ppo_envpool"])
def test_the_logged_scores_are_those_of_whole_games_without_clipping(run, example):
    on_mock = example.replace("BreakoutNoFrameskip-v4", "mock").replace("Breakout-v5", "mock")
    script = {"episode_length": 20, "lives": [2] * 10 + [1] * 10 + [0]}
    scores = run(on_mock, rewards=[0] * 5 + [7] + [0] * 9 + [3] + [0] * 4, **script)["scores"]
    assert set(scores) == {10}


@pytest.mark.parametrize("example", [PPO, PPO_ENVPOOL], ids=["ppo", "ppo_envpool"])
def test_the_ppo_examples_finish_games_of_breakout(run, example):
    assert run(example)["scores"]
