"""`envwire.compat.ale` beside ALE's own vector env, with the same seeds."""

import contextlib
import inspect

import numpy as np
import pytest
from ale_py import vector_env
from helpers import assert_same

import envwire
from envwire.compat import ale

STICKY = {"repeat_action_probability": 0.7}


@pytest.fixture
def pair(ipc):
    def make(*arguments, emulator="console", **keywords):
        envs = ale.AtariVectorEnv(*arguments, address=ipc, emulator=emulator, **keywords)
        peer = vector_env.AtariVectorEnv(*arguments, **keywords)
        return stack.enter_context(contextlib.closing(envs)), peer

    with contextlib.ExitStack() as stack:
        yield make


def without_stale_frames(result, same_step=False):
    """ALE's last frame of an episode is stale, and its other rows of `final_obs` are unset."""
    obs, _, terminated, truncated, info = result
    if "final_obs" in info:
        info["final_obs"] = info["final_obs"][
            (terminated | truncated) & (info["episode_frame_number"] <= 30), :-1
        ]
    if not same_step:
        obs[terminated | truncated, -1] = 0
    return result


def test_the_arguments_and_their_defaults_are_ales():
    def described(kind):
        return [(p.name, p.kind, p.default) for p in inspect.signature(kind).parameters.values()]

    assert described(ale.AtariVectorEnv)[:-1] == described(vector_env.AtariVectorEnv)


@pytest.mark.parametrize(
    ("game", "keywords"),
    [
        ("breakout", {"repeat_action_probability": 0.25, "frameskip": 16}),
        (
            "breakout",
            {"autoreset_mode": "SameStep", "life_loss_info": True, "num_threads": 1} | STICKY,
        ),
        ("breakout", {"episodic_life": True, "maxpool": False, "continuous": True} | STICKY),
        ("breakout", {"episodic_life": True, "continuous": True, "emulator": "ale"}),
        ("asterix", {"episodic_life": True, "reward_clipping": False, "frameskip": 7}),
        (
            "air_raid",
            {"max_num_frames_per_episode": 250, "grayscale": False, "img_width": 50} | STICKY,
        ),
        (
            "berzerk",
            {"life_loss_info": True, "noop_max": 0, "frameskip": 9, "stack_num": 2} | STICKY,
        ),
        ("surround", {"use_fire_reset": False, "max_num_frames_per_episode": 99, "frameskip": 1}),
        ("double_dunk", {"max_num_frames_per_episode": 300, "full_action_space": True}),
        ("pong", {"continuous": True, "continuous_action_threshold": 0.2, "frameskip": 16}),
    ],
)
def test_steps_are_ales_across_episodes(pair, game, keywords):
    envs, peer = pair(game, 2, **keywords)
    for name in ("observation_space", "action_space", "single_action_space", "autoreset_mode"):
        assert getattr(envs, name) == getattr(peer, name)
    assert_same(envs.reset(seed=5), peer.reset(seed=5))
    peer.action_space.seed(0)
    endings, same_step = 0, "autoreset_mode" in keywords
    for _ in range(300):
        actions = peer.action_space.sample()
        results = [without_stale_frames(each.step(actions), same_step) for each in (envs, peer)]
        assert_same(*results)
        endings += (results[0][2] | results[0][3]).sum()
    assert endings >= 2


def test_resets_of_some_envs_and_with_seeds_of_their_own_are_ales(pair):
    envs, peer = pair("seaquest", 3)
    mask = {"reset_mask": np.array([True, False, True])}
    for arguments in [
        {"seed": np.array([9, 2, 7])},
        {},
        {"options": mask},
        {"options": mask, "seed": 4},
        {"seed": np.array([-1, 3, -1])},
    ]:
        assert_same(envs.reset(**arguments), peer.reset(**arguments))
        for _ in range(3):
            assert_same(envs.step(np.array([1, 2, 3])), peer.step(np.array([1, 2, 3])))


def test_each_env_of_an_async_pool_plays_as_in_ales(pair):
    histories = []
    for envs in pair("breakout", 5, batch_size=2, max_num_frames_per_episode=60):
        obs, info = envs.reset(seed=1)
        histories.append(history := [[] for _ in range(5)])
        while min(map(len, history)) < 40:
            for row, env in enumerate(info["env_id"]):
                history[env].append((obs[row], info["frame_number"][row]))
            actions = np.array([len(history[env]) % 4 for env in info["env_id"]])
            obs, *_, info = without_stale_frames(envs.step(actions))
    assert_same(*([own[:40] for own in history] for history in histories))


def test_mistakes_are_named(ipc):
    with pytest.raises(envwire.UsageError, match="autoreset_mode"):
        ale.AtariVectorEnv("pong", 1, autoreset_mode="Disabled")
    with pytest.raises(TypeError, match="sets preset itself"):
        ale.AtariVectorEnv("pong", 1, preset="sb3")
    with contextlib.closing(ale.AtariVectorEnv("pong", 1, address=ipc)) as envs:
        with pytest.raises(envwire.Error, match=r"reset\(\) first"):
            envs.step(np.zeros(1, int))
        with pytest.raises(envwire.UsageError, match="seed"):
            envs.reset(seed=2**32)
