"""The single env and the registered ids, against Gymnasium's own envs and checker."""

import os
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import assert_same
from sample_envs import Nested

import envwire

IDS = "envwire.compat.gymnasium:envwire/"


@pytest.mark.parametrize("name", ["Pong-v5", "Taxi-v4", "Pendulum-v1"])
def test_a_remote_env_passes_check_env(tcp, name):
    with gymnasium.make(IDS + name, address=tcp) as env, warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", ".*symmetric and normalized")  # Pendulum's own.
        check_env(env.unwrapped)
        assert env.unwrapped.pool.worker_pids[0] != os.getpid()


def test_a_single_env_returns_what_the_env_itself_does():
    peer = Nested()
    peer.action_space.seed(0)
    with envwire.make_env(Nested) as env:
        asked, resets = {"seed": 3, "options": {"shift": 5}}, 0
        for _ in range(60):
            if asked is not None:
                *ours, info = env.reset(**asked)
                *theirs, peer_info = peer.reset(**asked)
                asked, resets = None, resets + 1
            else:
                action = peer.action_space.sample()
                *ours, info = env.step(action)
                *theirs, peer_info = peer.step(action)
                asked = {} if any(theirs[2:]) else None
            assert_same(ours, theirs)
            assert_same(info, peer_info | {"error_code": 0})
        assert resets > 3
        env.reset()
        with pytest.raises(envwire.UsageError, match="parts"):
            env.step(1)


def test_only_a_seeded_reset_starts_a_new_game_after_a_lost_life(ipc):
    with envwire.make_env("breakout", preset="sb3", seed=0, address=ipc) as env:
        env.reset()
        for asked, lives in [({}, 4), ({"seed": 1}, 5)]:
            while not env.step(0)[2]:
                pass
            assert env.reset(**asked)[1]["lives"] == lives
        assert env.render().shape == (210, 160, 3)


def test_make_vec_returns_a_pool_that_equals_gymnasiums_own(ipc):
    peer = gymnasium.make_vec("CartPole-v1", 3, "sync")
    with gymnasium.make_vec(IDS + "CartPole-v1", 3, address=ipc) as pool:
        assert isinstance(pool, envwire.Pool)
        assert pool.spec.reward_threshold == peer.spec.reward_threshold
        assert_same(pool.reset(seed=1)[0], peer.reset(seed=1)[0])
        for actions in np.ones((30, 3), int):
            assert_same(pool.step(actions)[:4], peer.step(actions)[:4])


def test_the_general_id_takes_any_env_also_under_wrappers(ipc):
    wrappers = [gymnasium.wrappers.RecordEpisodeStatistics]
    envs = gymnasium.make_vec(
        IDS + "Env-v0", 2, "sync", wrappers=wrappers, env="mock", episode_length=1, address=ipc
    )
    envs.reset(seed=0)
    assert envs.step([0, 0])[4]["episode"]["l"].tolist() == [1, 1]
    envs.close()


def test_a_keyword_that_an_adapter_sets_itself_is_refused():
    with pytest.raises(envwire.UsageError, match="sets num_envs itself"):
        envwire.make_env("pong", num_envs=2)
