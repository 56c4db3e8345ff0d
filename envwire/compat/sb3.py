"""Stands in for Stable-Baselines3's `make_vec_env`, `make_atari_env` and `SubprocVecEnv`."""

from __future__ import annotations

import functools
import inspect
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium

from envwire.compat.pools import adapted_pool, renamed_keywords, with_seeded_actions
from envwire.env_specs import EnvName, settings_of_ids
from envwire.factory import make
from envwire.protocol import checks, limits
from envwire.protocol.errors import DeniedError, UsageError
from envwire.system import extras
from envwire.workers.backends import names

extras.require("sb3", __name__, "stable_baselines3")

from stable_baselines3.common.monitor import Monitor, ResultsWriter  # noqa: E402

from envwire.compat.adapters.sb3 import PoolVecEnv  # noqa: E402

__all__ = ["VecEnv", "make_atari_env", "make_vec_env"]

Keywords = dict[str, Any] | None
Folder = str | os.PathLike[str] | None

_ATARI_WRAPPER = {
    "noop_max": "noop_max",
    "frame_skip": "frame_skip",
    "screen_size": "screen_size",
    "terminal_on_life_loss": "life_loss",
    "clip_reward": "reward_clip",
    "action_repeat_probability": "sticky_p",
}
_ALE = {
    "repeat_action_probability": "sticky_p",
    "max_num_frames_per_episode": "max_episode_frames",
    **{name: name for name in ("full_action_space", "mode", "difficulty", "render_mode")},
}


class VecEnv(PoolVecEnv):
    """Takes a list of callables, as `SubprocVecEnv` does, or anything that `envwire.make` takes."""

    def __init__(
        self, env: EnvName | Sequence[EnvName] | None, num_envs: int | None = None, **options: Any
    ) -> None:
        with adapted_pool(env, options, num_envs=num_envs, layout=None) as pool:
            super().__init__(pool)


def make_vec_env(
    env_id: EnvName,
    n_envs: int = 1,
    seed: int | None = None,
    start_index: int = 0,
    monitor_dir: Folder = None,
    wrapper_class: Callable[..., gymnasium.Env[Any, Any]] | None = None,
    env_kwargs: Keywords = None,
    vec_env_cls: Any = None,
    vec_env_kwargs: Keywords = None,
    monitor_kwargs: Keywords = None,
    wrapper_kwargs: Keywords = None,
    **options: Any,
) -> PoolVecEnv:
    """As its namesake, but `vec_env_*` have no effect. `options` go to `envwire.make`."""
    wrapped, first_seed = bool(wrapper_class or monitor_kwargs), _first_seed(seed, start_index)

    def start(keywords: dict[str, Any]) -> Any:
        clash = keywords.keys() & inspect.signature(make).parameters.keys()
        if not (wrapped or clash or callable(env_id)):
            return with_seeded_actions(
                lambda: VecEnv(env_id, n_envs, **keywords | options), first_seed
            )
        factory = functools.partial(_factory(env_id), **keywords)

        def of_rank(rank: int) -> Callable[[], gymnasium.Env[Any, Any]]:
            own = (
                factory
                if seed is None
                else functools.partial(with_seeded_actions, factory, seed + rank)
            )
            if not wrapped:
                return own
            return functools.partial(
                _monitored, own, monitor_kwargs or {}, wrapper_class, wrapper_kwargs or {}
            )

        ranks = range(
            start_index, start_index + checks.integer("n_envs", n_envs, 1, limits.MAX_ENVS_PER_POOL)
        )
        return VecEnv(of_rank(0) if seed is None else [*map(of_rank, ranks)], n_envs, **options)

    given = env_kwargs or {}
    if callable(env_id) or "render_mode" in given | options:
        vec_env = start(given)
    else:
        try:
            vec_env = start(given | {"render_mode": "rgb_array"})
        except (UsageError, DeniedError):  # Not every env or daemon takes that option.
            vec_env = start(given)
    extra_keys = tuple((monitor_kwargs or {}).get("info_keywords", ()))
    return _seeded_and_logged(vec_env, seed, monitor_dir, start_index, extra_keys)


def make_atari_env(
    env_id: EnvName,
    n_envs: int = 1,
    seed: int | None = None,
    start_index: int = 0,
    monitor_dir: Folder = None,
    wrapper_kwargs: Keywords = None,
    env_kwargs: Keywords = None,
    vec_env_cls: Any = None,
    vec_env_kwargs: Keywords = None,
    monitor_kwargs: Keywords = None,
    **options: Any,
) -> PoolVecEnv:
    """As its namesake: the preset "sb3", in single frames shaped (height, width, 1)."""
    checks.keywords("monitor_kwargs for Atari", monitor_kwargs or {}, [])
    ale = dict(env_kwargs or {})
    if ale.pop("frameskip", 1) != 1:
        raise UsageError("frameskip must be 1. Skip frames with wrapper_kwargs={'frame_skip': n}.")
    chosen = renamed_keywords("wrapper_kwargs", wrapper_kwargs or {}, _ATARI_WRAPPER)
    if "life_loss" in chosen:
        ends = checks.flag("terminal_on_life_loss", chosen["life_loss"])
        chosen["life_loss"] = "continue" if ends else "ignore"
    chosen = renamed_keywords("env_kwargs", ale, _ALE) | chosen | options
    if not chosen.keys() & {"sticky_p", "preset"}:
        chosen |= settings_of_ids(env_id, {"sticky_p": 0.0})
    if settings_of_ids(env_id, {"obs_type": "pixels"})["obs_type"] == "ram":
        raise UsageError(f"make_atari_env gives pixels, and {env_id!r} is RAM. Use make_vec_env.")
    chosen = {"preset": "sb3", "frame_stack": 1} | chosen
    with adapted_pool(env_id, chosen, num_envs=n_envs, layout=None, obs_type="pixels") as pool:
        vec_env = PoolVecEnv(pool, channels_last=True)
        vec_env.action_space.seed(_first_seed(seed, start_index))
    return _seeded_and_logged(vec_env, seed, monitor_dir, start_index, ())


def _factory(env_id: EnvName) -> Callable[..., gymnasium.Env[Any, Any]]:
    if callable(env_id):
        return env_id
    name = os.fspath(env_id)
    if name not in gymnasium.registry:
        raise names.unknown_env(name, list(gymnasium.registry))
    return functools.partial(gymnasium.make, gymnasium.spec(name))


def _first_seed(seed: int | None, start_index: int) -> int | None:
    return None if seed is None else checks.integer("seed", seed, 0, limits.MAX_SEED) + start_index


def _monitored(
    factory: Callable[[], gymnasium.Env[Any, Any]],
    monitor_kwargs: dict[str, Any],
    wrapper_class: Callable[..., gymnasium.Env[Any, Any]] | None,
    wrapper_kwargs: dict[str, Any],
) -> gymnasium.Env[Any, Any]:
    """Only a Monitor beneath the wrapper sees the env's own rewards and endings."""
    env = Monitor(factory(), **monitor_kwargs)
    return env if wrapper_class is None else wrapper_class(env, **wrapper_kwargs)


def _seeded_and_logged(
    vec_env: PoolVecEnv, seed: int | None, folder: Folder, first: int, extra_keys: tuple[str, ...]
) -> PoolVecEnv:
    """The files are written here, since a worker may be on another host, or be replaced."""
    vec_env.seed(seed)
    if folder is None:
        return vec_env
    try:
        for rank, name in enumerate(vec_env.pool.config["envs"], first):
            path, header = os.path.join(folder, str(rank)), {"t_start": time.time(), "env_id": name}
            vec_env.writers.append(ResultsWriter(path, header, extra_keys))
    except OSError as error:
        vec_env.close()
        raise UsageError(f"Cannot write in monitor_dir: {error}. Choose another folder.") from None
    return vec_env
