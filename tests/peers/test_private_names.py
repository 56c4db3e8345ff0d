"""Each private name of another library that we use is still there, and does what we need."""

import ast
import ctypes
import sys

import cloudpickle
import gymnasium
import numpy as np
import pytest
from helpers import SOURCE_FILES


def ray_state():
    from ray._private.state import available_resources_per_node

    assert callable(available_resources_per_node)  # tests/api/test_ray.py calls it on a cluster.


def add_info():
    env = gymnasium.vector.VectorEnv()
    env.num_envs = 2
    info = env._add_info({}, {"a": 3}, 1)
    assert (info["a"].tolist(), info["_a"].tolist()) == ([0, 3], [False, True])


def generators():
    env, space = gymnasium.make("CartPole-v1").unwrapped, gymnasium.spaces.Discrete(2)
    assert env._np_random is space._np_random is None
    assert env.np_random is env._np_random
    assert env._np_random_seed >= 2**64
    env.reset(seed=5)
    space.seed(5)
    assert (env._np_random_seed, type(space._np_random)) == (5, np.random.Generator)


def time_limit():
    env = gymnasium.make("Pendulum-v1", max_episode_steps=9)
    env.reset()
    assert (env._max_episode_steps, env._elapsed_steps) == (9, 0)
    env._elapsed_steps = 8
    assert env.step([0.0])[3]


def vec_env():
    from stable_baselines3.common.env_util import make_vec_env

    env = make_vec_env("CartPole-v1", 2, seed=3)
    env.set_options({"low": 0})
    assert (env._seeds, env._options) == ([3, 4], [{"low": 0}] * 2)
    env._reset_seeds()
    env._reset_options()
    assert (env._seeds, env._options) == ([None] * 2, [{}] * 2)


def trees():
    from torch.utils import _pytree

    leaves, form = _pytree.tree_flatten({"a": (1, 2)})
    assert form.flatten_up_to(_pytree.tree_unflatten(leaves, form)) == [1, 2]


def pickled_classes():
    class Local:
        pass

    cloudpickle.dumps(Local)
    assert Local in cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS


def python():
    assert issubclass(ctypes.POINTER(ctypes.c_int), ctypes._Pointer)
    assert sys._getframe().f_code.co_name == "python"


def ale():
    import ale_py

    assert ale_py.AtariEnv("pong")._ezpickle_kwargs["game"] == "pong"
    assert ale_py._ale_py.__file__.endswith(".so")


CHECKS = {
    ale: ["_ezpickle_kwargs", "_ale_py"],
    ray_state: ["_private"],
    add_info: ["_add_info"],
    generators: ["_np_random", "_np_random_seed"],
    time_limit: ["_max_episode_steps", "_elapsed_steps"],
    vec_env: ["_seeds", "_options", "_reset_seeds", "_reset_options"],
    trees: ["_pytree"],
    pickled_classes: ["_DYNAMIC_CLASS_TRACKER_BY_CLASS"],
    python: ["_Pointer", "_getframe"],
}
DOCUMENTED = {"_exit", "_replace", "_asdict", "_fields", "_fields_", "_length_", "_type_"}


@pytest.mark.parametrize("check", CHECKS)
def test_it_is_still_there(check):
    check()


def test_no_other_is_used():
    """A private name is foreign if the source reads it, and nowhere defines it."""
    used, defined = set(), set()
    for path in SOURCE_FILES:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                (used if isinstance(node.ctx, ast.Load) else defined).add(node.attr)
            elif isinstance(node, ast.ImportFrom) and not node.module.startswith("envwire"):
                used.update(node.module.split("."), (alias.name for alias in node.names))
            elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined.add(node.id)
            elif isinstance(node, ast.keyword):
                defined.add(node.arg)
    foreign = {name for name in used - defined if name[0] == "_" and not name.endswith("__")}
    assert "_add_info" in foreign
    assert foreign - DOCUMENTED <= {name for names in CHECKS.values() for name in names}
