"""An env behaves in our Stable-Baselines3 adapter as it does in `DummyVecEnv`."""

import contextlib
import copy
import functools
import warnings

import generated_envs as g
import gymnasium
import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from helpers import assert_same
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from stable_baselines3.common import env_util
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from envwire.compat import sb3 as ours

KEYS = st.sampled_from(["speed", "hits", "env_id", "error_code", "legal_mask"])
INFOS = st.dictionaries(KEYS, st.lists(st.sampled_from(g.INFO_VALUES), min_size=1, max_size=3))
BOX, IMAGE = spaces.Box(-1, 1, (2,)), spaces.Box(0, 255, (36, 36, 1), np.uint8)


def assert_infos_alike(found, expected):
    for mine, theirs in zip(found, expected, strict=True):
        assert mine.keys() - theirs.keys() <= {"error_code"}
        for key, value in theirs.items():
            if key == "episode":
                assert (mine[key]["r"], mine[key]["l"]) == (value["r"], value["l"])
                continue
            assert_same(mine[key], value)
            assert key == "terminal_observation" or type(mine[key]) is type(value)


@settings(max_examples=15, phases=[Phase.generate])  # Each starts a server: no shrinking.
@given(
    observed=g.ARRAYS | g.dicts(g.ARRAYS),
    acted=g.ARRAYS,
    infos=INFOS,
    floats=st.booleans(),
    seed=st.integers(0, 2**31),
    first=st.integers(0, 2),
)
def test_results_and_samples_are_the_same(observed, acted, infos, floats, seed, first):
    def factory():
        return g.Generated(copy.deepcopy(observed), copy.deepcopy(acted), infos)

    dummy = env_util.make_vec_env(factory, 3, seed, first)
    with contextlib.closing(ours.make_vec_env(factory, 3, seed, first, envs_per_worker=2)) as pool:
        assert_same(pool.reset(), dict(obs) if isinstance(obs := dummy.reset(), dict) else obs)
        for _ in range(15):
            assert_infos_alike(pool.reset_infos, dummy.reset_infos)
            samples = [[each.action_space.sample() for _ in range(3)] for each in (pool, dummy)]
            assert_same(*samples)
            actions = np.array(samples[0], np.float32 if floats else None)
            (*found, found_infos), (*expected, infos) = pool.step(actions), dummy.step(actions)
            assert_same(found, expected)
            assert_infos_alike(found_infos, infos)


@pytest.mark.parametrize("name", ["CartPole-v1", "PongNoFrameskip-v4"])
def test_a_seed_also_seeds_the_actions_of_an_env_made_by_its_id(ipc, name):
    maker = (
        ours.make_atari_env
        if "Pong" in name
        else functools.partial(ours.make_vec_env, address=None)
    )
    with contextlib.closing(
        maker(name, 2, 5, 1, **{"address": ipc} if "Pong" in name else {})
    ) as pool:
        expected = spaces.Discrete(pool.action_space.n, seed=6)
        assert [pool.action_space.sample() for _ in range(30)] == [
            expected.sample() for _ in range(30)
        ]


@pytest.mark.parametrize("render_mode", [None, "rgb_array"])
def test_every_public_attribute_is_the_same(render_mode):
    def factory():
        return Monitor(g.Generated(spaces.Discrete(3), spaces.Discrete(2), render_mode=render_mode))

    objects, actions = np.array([{"a": 1}, {}]), np.array([1, 0])
    uses = {
        "seed": lambda env: env.seed(3),
        "set_options": lambda env: env.set_options([{"shift": 1}, {}]),
        "reset": lambda env: env.reset(),
        "step_async": lambda env: env.step_async(actions),
        "step_wait": lambda env: env.step_wait()[:3],
        "step": lambda env: env.step(actions)[:3],
        "get_images": lambda env: env.get_images(),
        "render": lambda env: env.render(),
        "set_attr": lambda env: env.set_attr("note", [1, 2], [-1, 0]),
        "get_attr": lambda env: env.get_attr("note", [1, 1]) + env.get_attr("gain", 0),
        "has_attr": lambda env: [env.has_attr(name) for name in ("gain", "echo", "none")],
        "env_method": lambda env: env.env_method("echo", objects, key=(1,), indices=[1]),
        "env_is_wrapped": lambda env: (
            env.env_is_wrapped(Monitor) + env.env_is_wrapped(gymnasium.wrappers.TimeLimit)
        ),
        "getattr_depth_check": lambda env: env.getattr_depth_check("num_envs", False),
        "unwrapped": lambda env: env.unwrapped is env,
        "reset_infos": lambda env: len(env.reset_infos),
        "close": lambda env: env.close(),
    }
    pool, dummy = ours.VecEnv([factory] * 2), DummyVecEnv([factory] * 2)
    public = {name for name in dir(VecEnv) if name[0] != "_"}
    public |= {"num_envs", "observation_space", "action_space", "render_mode", "metadata"}
    with warnings.catch_warnings(action="ignore"):  # Both warn that there is nothing to render.
        for name in sorted(public - uses.keys()):
            assert getattr(pool, name) == getattr(dummy, name), name
        for name, use in uses.items():
            assert_same(use(pool), use(dummy), name)


OBSERVED = [BOX, spaces.Discrete(3), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3), IMAGE]
OBSERVED += [spaces.Dict(z=BOX, a=spaces.Discrete(2), sort_keys=False)]
ACTED = [BOX, spaces.Discrete(3), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)]
ACTED += [spaces.Box(0, 5, (2,), np.int64)]
ON_POLICY, OFF_POLICY = {"n_steps": 4}, {"learning_starts": 4, "buffer_size": 50, "batch_size": 4}
ALGORITHMS = {
    sb3.PPO: (ACTED, ON_POLICY | {"batch_size": 8, "n_epochs": 1}),
    sb3.A2C: (ACTED, ON_POLICY),
    sb3.DQN: (ACTED[1:2], OFF_POLICY),
    sb3.SAC: ([BOX, ACTED[-1]], OFF_POLICY),
    **dict.fromkeys((sb3.TD3, sb3.DDPG), ([BOX], OFF_POLICY)),
}


def weights_after(algorithm, policy, env, **options):
    model = algorithm(policy, env, seed=0, policy_kwargs={"net_arch": [4]}, **options).learn(16)
    return [each.detach().numpy() for each in model.policy.parameters()]


@pytest.mark.parametrize("case", range(len(OBSERVED)))
def test_each_algorithm_learns_the_same_weights_on_each_kind_of_space(case):
    """Each kind of observation meets one kind of action, with every algorithm that takes it."""
    observed, turn = OBSERVED[case], ACTED[case % len(ACTED)]
    policy = {spaces.Dict: "MultiInputPolicy"}.get(
        type(observed), "CnnPolicy" if observed is IMAGE else "MlpPolicy"
    )
    for acted in dict.fromkeys(map(ACTED.index, [turn, *ACTED[:2]])):
        factories = [functools.partial(g.Generated, observed, ACTED[acted])] * 2
        with contextlib.closing(ours.VecEnv(factories, envs_per_worker=2)) as pool:
            for algorithm, (takes, options) in ALGORITHMS.items():
                if ACTED[acted] in takes:
                    both = (pool, DummyVecEnv(factories))
                    assert_same(*(weights_after(algorithm, policy, env, **options) for env in both))


def test_hindsight_replay_gets_its_infos_and_leaves_the_envs_cloneable():
    options = OFF_POLICY | {"learning_starts": 10, "train_freq": 1}
    options |= {
        "replay_buffer_class": sb3.HerReplayBuffer,
        "replay_buffer_kwargs": {"copy_info_dict": True},
    }
    with contextlib.closing(ours.VecEnv(g.Goal)) as pool:
        both = (pool, DummyVecEnv([g.Goal]))
        assert_same(*(weights_after(sb3.DQN, "MultiInputPolicy", env, **options) for env in both))
        assert b"compute_reward" not in pool.pool.clone_state()[0]._state.tobytes()
