"""`envwire.compat.sb3` under Stable-Baselines3's algorithms, and beside its own VecEnvs."""

import contextlib

import ale_py
import gymnasium
import numpy as np
import pytest
import torch
from helpers import assert_same
from sample_envs import Nested, Walk, walk_mask
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common import env_util
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

import envwire
from envwire.compat import sb3

gymnasium.register_envs(ale_py)


@pytest.fixture
def closing():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with contextlib.ExitStack() as stack:
        yield lambda env: stack.enter_context(contextlib.closing(env))
    torch.set_num_threads(threads)


def assert_same_step(ours, theirs):
    for info in [*ours[3], *theirs[3]]:
        info.pop("error_code", None)
        if "episode" in info:
            assert info["episode"].pop("t") >= 0
    assert_same(ours, theirs)


def monitor_rows(folder):
    return {
        path.name: [line.split(",")[:2] for line in path.read_text().splitlines()[1:]]
        for path in folder.iterdir()
    }


@pytest.mark.parametrize("wrapper", [None, gymnasium.wrappers.ClipReward])
def test_make_vec_env_equals_its_namesake(closing, tmp_path, wrapper):
    def make(maker, folder, **own):
        limit, clip = {"max_episode_steps": 15}, {"max_reward": 0.5}
        arguments = ("CartPole-v1", 3, 7, 2, tmp_path / folder, wrapper, limit)
        return closing(maker.make_vec_env(*arguments, wrapper_kwargs=clip, **own))

    ours, theirs = make(sb3, "ours", envs_per_worker=3), make(env_util, "theirs")
    assert (ours.observation_space, ours.action_space, ours.render_mode) == (
        theirs.observation_space,
        theirs.action_space,
        theirs.render_mode,
    )
    for kind in (gymnasium.wrappers.ClipReward, gymnasium.wrappers.TimeLimit, env_util.Monitor):
        assert ours.env_is_wrapped(kind) == theirs.env_is_wrapped(kind)
    assert_same(ours.reset(), theirs.reset())
    endings = set()
    for actions in np.random.default_rng(0).integers(2, size=(100, 3)):
        result = ours.step(actions)
        assert_same_step(result, theirs.step(actions))
        endings |= {info["TimeLimit.truncated"] for info in result[3] if "episode" in info}
    assert endings == {False, True}
    assert monitor_rows(tmp_path / "ours") == monitor_rows(tmp_path / "theirs")


def test_seeds_options_attributes_and_images_equal_a_dummy_vec_envs(closing):
    def factory():
        env = Nested()
        env.observation_space = env.observation_space["position"]
        env._observe = lambda *_: env.position
        env.render_mode, env.render = "rgb_array", lambda: np.full((2, 2, 3), env.scale, np.uint8)
        return env

    ours, theirs = closing(sb3.VecEnv([factory] * 3, envs_per_worker=2)), DummyVecEnv([factory] * 3)
    for env in (ours, theirs):
        assert env.seed(5) == [5, 6, 7]
        env.set_options([{"shift": 10}, {}, {"shift": 30}])
        env.set_attr("scale", 4.0, indices=[2, 0])
        env.set_attr("scale", 9.0, indices=-1)
        assert env.get_attr("scale", [2, 1]) == [9.0, 1.0]
        assert env.env_method("add", 1, right=2, indices=0) == [(3, 4.0)]
        assert [env.has_attr(name) for name in ("add", "absent")] == [True, False]
        with pytest.raises(AttributeError, match="absent"):
            env.get_attr("absent")
    for _ in range(2):  # Seeds and options serve once.
        assert_same(ours.reset(), theirs.reset())
        assert [info["fresh"] for info in ours.reset_infos] == [True] * 3
    assert_same(ours.render(), theirs.render())


def test_make_atari_env_equals_its_namesake_and_scores_whole_games(closing, ipc):
    keywords = {"seed": 0, "wrapper_kwargs": {"noop_max": 1, "frame_skip": 8}}
    ours = closing(sb3.make_atari_env("AsterixNoFrameskip-v4", address=ipc, **keywords))
    theirs = env_util.make_atari_env("AsterixNoFrameskip-v4", **keywords)
    ours, theirs = VecFrameStack(ours, 4), VecFrameStack(theirs, 4)
    assert ours.observation_space == theirs.observation_space

    class Recorder:
        def __init__(self):
            self.random, self.seen = np.random.default_rng(0), []

        def predict(self, obs, **_):
            self.seen.append(obs.copy())
            return self.random.integers(9, size=1), None

    def evaluate(env):
        policy, steps = Recorder(), []
        scores = evaluate_policy(
            policy,
            env,
            1,
            return_episode_rewards=True,
            callback=lambda local, _: steps.append((local["reward"], local["done"])),
        )
        return scores, policy.seen, steps

    result = evaluate(ours)
    assert_same(result, evaluate(theirs))
    rewards, dones = np.sum(result[2], axis=0)
    assert dones > 1  # Several lives.
    assert result[0][0][0] > rewards > 0  # Not clipped.


def test_cnn_policy_trains_on_atari(closing, ipc):
    env = closing(sb3.make_atari_env("breakout", 2, 0, frame_stack=4, address=ipc))
    model = PPO("CnnPolicy", env, n_steps=16, batch_size=32, n_epochs=1, seed=0)
    before = [weights.clone() for weights in model.policy.parameters()]
    model.learn(32)
    assert model.observation_space.shape == (4, 84, 84)
    assert not any(map(torch.equal, before, model.policy.parameters()))
    assert env.render().shape == (2 * 210, 160, 3)
    assert not env.has_attr("ale")


def test_ppo_learns_cartpole(closing, ipc):
    env = closing(sb3.make_vec_env("CartPole-v1", 16, 0, envs_per_worker=16, address=ipc))
    model = PPO(
        "MlpPolicy", env, 3e-3, n_steps=32, batch_size=512, gamma=0.98, gae_lambda=0.8, seed=0
    )
    # Another CPU rounds otherwise, and may need longer. Random play scores 22.
    assert any(evaluate_policy(model.learn(10_000), env, 16)[0] > 400 for _ in range(8))
    assert len(model.ep_info_buffer) > 16


@pytest.mark.parametrize("source", ["method", "info"])
def test_maskable_ppo_gets_the_masks_of_its_observations(closing, ipc, source):
    if source == "method":
        env, mask_of = sb3.VecEnv(Walk, 2), lambda obs: walk_mask(obs[0])
    else:
        taxi = gymnasium.make("Taxi-v4").unwrapped
        env, mask_of = sb3.VecEnv("Taxi-v4", 2, address=ipc), lambda obs: taxi.action_mask(obs[0])
    model = MaskablePPO("MlpPolicy", closing(env), n_steps=32, batch_size=64, n_epochs=1, seed=0)
    played = model.learn(64).rollout_buffer
    assert_same(played.action_masks > 0, np.array([mask_of(o) for o in played.observations]) > 0)
    assert played.action_masks[range(64), played.actions[:, 0].astype(int)].all()
    assert not played.action_masks.all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "keywords", "sticky_p"),
    [
        ("pong", {}, 0),
        ("PongNoFrameskip-v4", {}, 0),
        ("PongNoFrameskip-v0", {}, 0.25),
        ("ALE/Pong-v5", {"env_kwargs": {"frameskip": 1}}, 0.25),
        ("ALE/Pong-v5", {"env_kwargs": {"repeat_action_probability": 0}}, 0),
    ],
)
def test_an_id_sticks_as_in_gymnasium(closing, ipc, name, keywords, sticky_p):
    env = closing(sb3.make_atari_env(name, address=ipc, **keywords))
    assert env.pool.config["sticky_p"] == sticky_p


def test_an_id_for_ram_is_not_given_pixels(ipc):
    with pytest.raises(envwire.UsageError, match="make_vec_env"):
        sb3.make_atari_env("Pong-ram-v4", address=ipc)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"wrapper_kwargs": {"clip_rewards": False}}, "Did you mean 'clip_reward'"),
        ({"env_kwargs": {"frameskip": 4}}, "frame_skip"),
        ({"autoreset_mode": "NextStep"}, "sets autoreset_mode itself"),
        ({"monitor_dir": __file__}, "monitor_dir"),
    ],
)
def test_what_cannot_be_honoured_is_refused(ipc, keywords, message):
    with pytest.raises(envwire.UsageError, match=message):
        sb3.make_atari_env("mock", address=ipc, **keywords)
