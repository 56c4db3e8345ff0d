"""Stands in for EnvPool: `from envwire.compat import envpool`. EnvPool itself is not needed."""

from __future__ import annotations

import contextlib
import inspect
import numbers
import os
from typing import Any

import gymnasium
import numpy as np

from envwire import factory
from envwire.client.preprocessing.presets import plays_atari
from envwire.compat.adapters.envpool import EnvPool, EnvPoolBase
from envwire.compat.adapters.envpool_spec import EnvPoolSpec
from envwire.compat.pools import adapted_pool, envs_per_worker_for, game_ids
from envwire.protocol import checks, limits, reduction
from envwire.protocol.errors import UsageError
from envwire.system import extras
from envwire.workers.backends import names

__all__ = ["list_all_envs", "make", "make_dm", "make_gym", "make_gymnasium", "make_spec"]

_NO_LIMIT = 2**31 - 1
_COMMON: dict[str, Any] = {
    "num_envs": 1,
    "batch_size": 0,
    "num_threads": 0,
    "max_num_players": 1,
    "thread_affinity_offset": -1,
    "base_path": None,
    "seed": 42,
    "env_seed": (),
    "gym_reset_return_info": True,
    "max_episode_steps": None,
}
_ATARI: dict[str, Any] = {
    "max_episode_steps": 27_000,
    "stack_num": 4,
    "frame_skip": 4,
    "noop_max": 30,
    "zero_discount_on_life_loss": False,  # Only dm_env has a discount.
    "episodic_life": False,
    "reward_clip": False,
    "use_fire_reset": True,
    "img_height": 84,
    "img_width": 84,
    "task": None,
    "mode": -1,
    "difficulty": -1,
    "full_action_space": False,
    "repeat_action_probability": 0.0,
    "use_inter_area_resize": True,
    "gray_scale": True,
}


def make(task_id: str, env_type: str, **keywords: Any) -> Any:
    """Take EnvPool's keywords, and those of `envwire.make` that place workers or handle faults."""
    checks.choice("env_type", env_type, ("gym", "gymnasium", "dm"))
    face: type[EnvPoolBase] = EnvPool
    if env_type == "dm":
        extras.require("dm", "make_dm", "dm_env")
        from envwire.compat.adapters.envpool_dm import DMEnvPool as face
    render_mode, render_env_id = keywords.pop("render_mode", None), keywords.pop("render_env_id", 0)
    checks.choice("render_mode", render_mode or "rgb_array", ["rgb_array"])
    is_atari = isinstance(task_id, str | os.PathLike) and names.resolve(task_id).kind != "gym"
    defaults = _COMMON | _ATARI if is_atari else _COMMON
    if "sticky_p" in (of_id := names.settings_of_id(task_id)):
        defaults["repeat_action_probability"] = of_id["sticky_p"]
    config = {name: keywords.pop(name, default) for name, default in defaults.items()}
    config |= _sizes(config)
    count = config["num_envs"]
    checks.integer("max_num_players", config["max_num_players"], 1, 1)
    if not config["gym_reset_return_info"]:
        raise UsageError("reset() always returns an info. Leave gym_reset_return_info out.")

    fixed = {"autoreset_mode": "NextStep", "batch_size": config["batch_size"], "layout": None}
    seed = config["env_seed"] if np.size(config["env_seed"]) else config["seed"]
    fixed |= {"num_envs": count, "seed": _unsigned(seed)}
    options = {"envs_per_worker": envs_per_worker_for(config["num_threads"], count)}
    if is_atari:
        own = inspect.signature(factory.make).parameters.keys() - {"env", "options", "preset"}
        checks.keywords(f"make({task_id!r:.80})", keywords, own | config.keys())
        checks.integer("max_episode_steps", config["max_episode_steps"], 1, _NO_LIMIT)
        fixed |= _atari_settings(config)
        task_id = config["task"] or task_id
        config["task"] = names.resolve(task_id).name
        if config["base_path"] is not None:
            options["rom_dir"] = f"{config['base_path']}/atari/roms"
    else:
        given = {"max_episode_steps": config["max_episode_steps"], "render_mode": render_mode}
        options |= {name: value for name, value in given.items() if value is not None}
        spec = gymnasium.registry.get(task_id) if isinstance(task_id, str) else None
        config["reward_threshold"] = spec and spec.reward_threshold
        config["max_episode_steps"] = given["max_episode_steps"] or (
            spec and spec.max_episode_steps
        )
    with adapted_pool(task_id, options | keywords, **fixed) as pool:
        return face(pool, config, render_mode, render_env_id)


def make_gymnasium(task_id: str, **keywords: Any) -> EnvPool:
    """`make` with Gymnasium's interface."""
    envs: EnvPool = make(task_id, "gymnasium", **keywords)
    return envs


def make_dm(task_id: str, **keywords: Any) -> Any:
    """`make` with dm_env's interface."""
    return make(task_id, "dm", **keywords)


def make_spec(task_id: str, **keywords: Any) -> EnvPoolSpec:
    """Return the `spec` that `make` would give. It starts one env to find that out."""
    sizes = _sizes({name: keywords.pop(name, _COMMON[name]) for name in ("num_envs", "batch_size")})
    seeds = {name: keywords.pop(name) for name in ("seed", "env_seed") if name in keywords}
    with contextlib.closing(make_gymnasium(task_id, **keywords)) as one:
        spaces = one.observation_space, one.action_space
        return EnvPoolSpec(one.config | sizes | seeds, *spaces, plays_atari(one.pool.config))


make_gym = make_gymnasium
"""`make` with Gymnasium's interface."""


def list_all_envs() -> list[str]:
    """Return the ids of the games, and those that Gymnasium has registered."""
    others = [name for name in gymnasium.registry if not name.startswith("envwire/")]
    return list(dict.fromkeys([*game_ids(), *others]))


def _sizes(config: dict[str, Any]) -> dict[str, int]:
    count = checks.integer("num_envs", config["num_envs"], 1, limits.MAX_ENVS_PER_POOL)
    batch_size = checks.integer("batch_size", config["batch_size"], 0, count)
    return {"num_envs": count, "batch_size": batch_size or count}


def _atari_settings(config: dict[str, Any]) -> dict[str, Any]:
    def flag(name: str) -> bool:
        value = config[name]  # EnvPool takes 0 and 1 too.
        return checks.flag(name, bool(value) if type(value) is int and value in (0, 1) else value)

    def variant(name: str) -> int | None:
        value = checks.integer(name, config[name], -1, 255)
        return None if value < 0 else value

    return {
        "preset": "envpool",
        "frame_stack": checks.integer("stack_num", config["stack_num"], 1, 64),
        "frame_skip": config["frame_skip"],
        "noop_max": config["noop_max"],
        "life_loss": "resume" if flag("episodic_life") else "ignore",
        "reward_clip": flag("reward_clip"),
        "fire_on_reset": flag("use_fire_reset") and "frame",
        "screen_size": tuple(
            checks.integer(side, config[side], 1, reduction.MAX_SIDE)
            for side in ("img_height", "img_width")
        ),
        "mode": variant("mode"),
        "difficulty": variant("difficulty"),
        "full_action_space": flag("full_action_space"),
        "sticky_p": checks.number(
            "repeat_action_probability", config["repeat_action_probability"], 0, 1
        ),
        "resize": "area" if flag("use_inter_area_resize") else "bilinear",
        "grayscale": flag("gray_scale"),
        "max_episode_frames": None,
        "info_keys": ("ram",),
    }


def _unsigned(seed: Any) -> Any:
    """EnvPool's seeds may be negative. What is no seed at all is left for the pool to refuse."""
    if isinstance(seed, list | tuple | np.ndarray):
        return [_unsigned(each) for each in seed]
    return int(seed) % (limits.MAX_SEED + 1) if isinstance(seed, numbers.Integral) else seed
