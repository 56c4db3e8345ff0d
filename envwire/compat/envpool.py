"""A replacement for EnvPool, which need not be installed: `from envwire.compat import envpool`."""

from __future__ import annotations

import contextlib
import inspect
import numbers
import os
from typing import TYPE_CHECKING, Any, cast

import gymnasium
import numpy as np

from envwire import factory
from envwire.client.preprocessing.presets import plays_atari
from envwire.compat.adapters.envpool import EnvPool
from envwire.compat.adapters.envpool_spec import EnvPoolSpec
from envwire.compat.pools import adapted_pool, envs_per_worker_for, game_ids
from envwire.protocol import checks, limits, reduction
from envwire.protocol.errors import UsageError
from envwire.system import extras
from envwire.workers.backends import names

if TYPE_CHECKING:
    from envwire.compat.adapters.envpool_dm import DMEnvPool

__all__ = ["list_all_envs", "make", "make_dm", "make_gym", "make_gymnasium", "make_spec"]

_NO_LIMIT = 2**31 - 1
# EnvPool's keywords with their defaults: those of every task, and those of Atari games.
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


def make(task_id: str, env_type: str, **keywords: Any) -> EnvPool | DMEnvPool:
    """Make a batch of envs with EnvPool's interface.

    Args:
        task_id: An Atari game such as `"Pong-v5"`, or the id of any Gymnasium env.
        env_type: `"gymnasium"` or `"gym"`, which both give Gymnasium's interface, or `"dm"` for
            dm_env's.
        **keywords: EnvPool's keywords, with EnvPool's defaults. For any task: `num_envs`,
            `batch_size`, `seed`, `env_seed`, `max_episode_steps`, `render_mode="rgb_array"`,
            `render_env_id`, `num_threads` (here the number of worker processes) and
            `thread_affinity_offset` (ignored). For Atari also: `stack_num`, `frame_skip`,
            `noop_max`, `episodic_life`, `reward_clip`, `use_fire_reset`, `img_height`, `img_width`,
            `gray_scale`, `use_inter_area_resize`, `full_action_space`, `repeat_action_probability`,
            `mode`, `difficulty`, `base_path` and `zero_discount_on_life_loss`. Other keywords, such
            as `address` or `on_fault`, go to `envwire.make`.

    Returns:
        The envs, with EnvPool's methods `reset`, `step`, `async_reset`, `send`, `recv`, `render`,
        `xla` and `close`, and its attributes `config` and `spec`. `pool` is the underlying pool.
        Each array of a result has one row per returned env. The info holds `env_id`, `players` and
        `elapsed_step`, and for Atari also `reward`, `terminated`, `lives` and `ram`.

    Raises:
        UsageError: The task is unknown, or a keyword is invalid.
        ImportError: `env_type` is `"dm"`, and the `dm` extra is not installed.

    Examples:
        >>> from envwire.compat import envpool
        >>> envs = envpool.make("Pong-v5", env_type="gymnasium", num_envs=2)
        >>> envs.reset()[0].shape
        (2, 4, 84, 84)
        >>> envs.close()
    """
    checks.choice("env_type", env_type, ("gym", "gymnasium", "dm"))
    adapter: type[EnvPool | DMEnvPool] = EnvPool
    if env_type == "dm":
        extras.require("dm", "make_dm", "dm_env")
        from envwire.compat.adapters.envpool_dm import DMEnvPool as adapter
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
        if not config["max_episode_steps"]:
            config["max_episode_steps"] = spec and spec.max_episode_steps
    with adapted_pool(task_id, options | keywords, **fixed) as pool:
        return adapter(pool, config, render_mode, render_env_id)


def make_gymnasium(task_id: str, **keywords: Any) -> EnvPool:
    """Call `make` with `env_type="gymnasium"`.

    Args:
        task_id: As for `make`.
        **keywords: As for `make`.

    Returns:
        Envs whose `step` returns `(obs, reward, terminated, truncated, info)`.
    """
    return cast(EnvPool, make(task_id, "gymnasium", **keywords))


def make_dm(task_id: str, **keywords: Any) -> DMEnvPool:
    """Call `make` with `env_type="dm"`.

    Args:
        task_id: As for `make`.
        **keywords: As for `make`.

    Returns:
        Envs whose `step` returns a `dm_env.TimeStep` with one row per env in each field. With
        `num_envs=1`, their `unbatched()` method gives a standard dm_env without that axis.
    """
    return cast("DMEnvPool", make(task_id, "dm", **keywords))


def make_spec(task_id: str, **keywords: Any) -> EnvPoolSpec:
    """Describe a task without keeping its envs. This briefly starts one env.

    Args:
        task_id: As for `make`.
        **keywords: As for `make`.

    Returns:
        The `spec` of the envs that `make` would return: `config`, the spaces, the array specs, and
        dm_env's `observation_spec()` and `action_spec()`.
    """
    sizes = _sizes({name: keywords.pop(name, _COMMON[name]) for name in ("num_envs", "batch_size")})
    seeds = {name: keywords.pop(name) for name in ("seed", "env_seed") if name in keywords}
    with contextlib.closing(make_gymnasium(task_id, **keywords)) as one:
        spaces = one.observation_space, one.action_space
        return EnvPoolSpec(one.config | sizes | seeds, *spaces, plays_atari(one.pool.config))


make_gym = make_gymnasium
"""Another name for `make_gymnasium`."""


def list_all_envs() -> list[str]:
    """List the task ids that `make` accepts.

    Returns:
        The ids of the Atari games, followed by the other ids in Gymnasium's registry.
    """
    others = [name for name in gymnasium.registry if not name.startswith("envwire/")]
    return list(dict.fromkeys([*game_ids(), *others]))


def _sizes(config: dict[str, Any]) -> dict[str, int]:
    """Check `num_envs` and `batch_size`. A `batch_size` of 0 becomes `num_envs`."""
    count = checks.integer("num_envs", config["num_envs"], 1, limits.MAX_ENVS_PER_POOL)
    batch_size = checks.integer("batch_size", config["batch_size"], 0, count)
    return {"num_envs": count, "batch_size": batch_size or count}


def _atari_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Translate EnvPool's Atari keywords to those of `envwire.make`."""

    def flag(name: str) -> bool:
        value = config[name]  # EnvPool takes 0 and 1 too.
        return checks.flag(name, bool(value) if type(value) is int and value in (0, 1) else value)

    def variant(name: str) -> int | None:
        value = checks.integer(name, config[name], -1, 255)  # -1 is the game's default.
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
        "max_episode_frames": None,  # The adapter limits games in steps instead.
        "info_keys": ("ram",),
    }


def _unsigned(seed: Any) -> Any:
    """Wrap negative seeds, which EnvPool accepts, into the pool's range.

    A value that is not an integer is returned unchanged, so that the pool reports the error.
    """
    if isinstance(seed, list | tuple | np.ndarray):
        return [_unsigned(each) for each in seed]
    return int(seed) % (limits.MAX_SEED + 1) if isinstance(seed, numbers.Integral) else seed
