"""The presets "sb3" and "envpool" against the libraries that they are named after."""

import ale_py
import envpool
import gymnasium
import numpy as np
import pytest
from helpers import assert_same
from numpy.testing import assert_array_equal
from stable_baselines3.common.atari_wrappers import AtariWrapper, NoopResetEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

import envwire

gymnasium.register_envs(ale_py)

# Asterix has no FIRE, and what follows a reset in Berzerk depends on the game before.
GAMES = ["Breakout", "Asterix", "Berzerk"]


def random_actions(pool, endings):
    """Yield actions until `endings` has an entry, and then some for the game that follows."""
    random, more = np.random.default_rng(0), 30
    while more := more - bool(endings):
        yield random.integers(pool.single_action_space.n, size=1)


def own_frames(make, game):
    """Count the frames that the game's reset plays by itself, before any prologue."""
    return make(game).reset()[1]["frame_number"][0]


@pytest.mark.parametrize("game", GAMES)
def test_sb3_preset_equals_its_wrappers_across_lost_lives_and_games(make, game):
    pool = make(game, preset="sb3", autoreset_mode="SameStep")
    wrapped = noops = AtariWrapper(gymnasium.make(f"{game}NoFrameskip-v4"))
    while not isinstance(noops, NoopResetEnv):
        noops = noops.env
    peer = VecFrameStack(DummyVecEnv([lambda: wrapped]), 4)
    other_frames = 8 * ("FIRE" in pool.action_meanings) + own_frames(make, game)

    obs, info = pool.reset(seed=0)
    noops.override_num_noops = info["frame_number"][0] - other_frames
    peer.seed(0)
    assert_array_equal(obs, np.moveaxis(peer.reset(), -1, 1))
    endings, lives_lost = [], 0
    for actions in random_actions(pool, endings):
        obs, reward, terminated, _, info = pool.step(actions)
        if info["game_over"][0]:
            endings.append(info)
            noops.override_num_noops = info["frame_number"][0] - other_frames
            assert 1 <= noops.override_num_noops <= noops.noop_max
        peer_obs, peer_reward, peer_done, (peer_info,) = peer.step(actions)
        assert (reward[0], terminated[0]) == (peer_reward[0], peer_done[0])
        assert_array_equal(obs, np.moveaxis(peer_obs, -1, 1))
        if terminated[0] and not info["game_over"][0]:  # At a game's end theirs has stale pixels.
            lives_lost += 1
            final = np.moveaxis(peer_info["terminal_observation"], -1, 0)
            assert_array_equal(info["final_obs"][0], final)
    assert lives_lost >= 2


def envpool_prologues(seed):
    """Yield the frames of each reset: std::mt19937 through libstdc++'s uniform 1 to 30."""
    twister = np.random.RandomState(seed)
    while True:
        yield (int(twister.randint(2**32, dtype=np.uint32)) * 30 >> 32) + 1


def reset_with_prologue(reset, frames, own):
    """Try random streams until one draws a prologue of this length."""
    for seed in range(1000):
        obs, info = reset(seed)
        assert 1 <= info["frame_number"][0] - own <= 30
        if info["frame_number"][0] - own == frames:
            return obs
    raise AssertionError(f"No prologue had {frames} frames.")


@pytest.mark.parametrize("place", ["client", "worker"])
def test_envpool_preset_resizes_only_the_rows_that_envpool_does(make, place):
    pool = make("AirRaid", preset="envpool", noop_max=1, preprocess_at=place)  # 250 rows high.
    peer = envpool.make_gymnasium("AirRaid-v5", num_envs=1, noop_max=1)
    assert_array_equal(pool.reset()[0], peer.reset()[0])
    for actions in np.random.default_rng(0).integers(6, size=(50, 1)):
        assert_array_equal(pool.step(actions)[0], peer.step(actions)[0])

    whole = make("AirRaid", preset="envpool", noop_max=1, screen_rows=None)
    with pytest.raises(envwire.SnapshotError, match="screen_rows=210"):
        whole.restore_state(pool.clone_state())


@pytest.mark.parametrize("game", GAMES)
def test_envpool_preset_equals_its_defaults_across_games(make, game):
    pool = make(game, preset="envpool", autoreset_mode="Disabled")
    peer = envpool.make_gymnasium(f"{game}-v5", num_envs=1, seed=7)
    prologues, own = envpool_prologues(7), own_frames(make, game)

    obs = reset_with_prologue(lambda seed: pool.reset(seed=seed), next(prologues), own)
    assert_array_equal(obs, peer.reset()[0])
    endings = []
    for actions in random_actions(pool, endings):
        obs, reward, terminated, _, info = pool.step(actions)
        peer_obs, peer_reward, peer_terminated, _, peer_info = peer.step(actions)
        assert (reward[0], terminated[0]) == (peer_reward[0], peer_terminated[0])
        assert info["lives"][0] == peer_info["lives"][0]
        if not terminated[0]:
            assert_array_equal(obs, peer_obs)
            continue
        assert_array_equal(obs[:, :-1], peer_obs[:, :-1])  # Their last frame can be a stale one.
        endings.extend(pool.clone_state())

        def next_game(seed):
            pool.restore_state(endings[-1], seeds=[seed])
            return pool.reset_done([True])

        assert_array_equal(
            reset_with_prologue(next_game, next(prologues), own), peer.step(actions)[0]
        )


def test_envpool_preset_with_resume_equals_its_episodic_life(make):
    pool = make("breakout", preset="envpool", life_loss="resume", autoreset_mode="Disabled")
    peer = envpool.make_gymnasium("Breakout-v5", num_envs=1, seed=7, episodic_life=True)
    prologues, own = envpool_prologues(7), own_frames(make, "breakout")

    obs = reset_with_prologue(lambda seed: pool.reset(seed=seed), next(prologues), own)
    assert_array_equal(obs, peer.reset()[0])
    for lives in (4, 3, 2):
        actions, terminated = np.array([lives % 4]), [False]
        while not terminated[0]:
            obs, reward, terminated, _, info = pool.step(actions)
            assert_same((obs, reward.astype(np.float32), terminated), peer.step(actions)[:3])
        assert info["lives"][0] == lives
        lost = pool.clone_state()

        def next_life(seed, lost=lost):
            pool.restore_state(lost, seeds=[seed])
            return pool.reset_done([True])

        obs = reset_with_prologue(next_life, next(prologues), info["frame_number"][0])
        assert_array_equal(obs, peer.step(actions)[0])
