"""Replacements for Stable-Baselines3's `make_vec_env`, `make_atari_env` and `SubprocVecEnv`."""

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

# The keywords of SB3's `AtariWrapper` and of ALE's `AtariEnv`, each with its name in envwire.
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
    """A Stable-Baselines3 `VecEnv` that runs its envs in a pool, in place of `SubprocVecEnv`.

    The `pool` attribute is the underlying pool.

    Args:
        env: A list of callables that each return an env, as for `SubprocVecEnv`, or any `env` that
            `envwire.make` accepts.
        num_envs: The number of envs. By default 1, or the length of the list.
        **options: Keywords for `envwire.make`, except `autoreset_mode`, `batch_size`, `copy` and
            `layout`.

    Raises:
        UsageError: The env is unknown, or an option is invalid.
    """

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
    """Make a monitored `VecEnv`, like Stable-Baselines3's function of this name.

    A callable `env_id`, `wrapper_class` and `monitor_kwargs` send code to the workers, so they
    cannot be used with a daemon's `address`.

    Args:
        env_id: A Gymnasium id, or a callable that returns an env. An Atari game comes preprocessed,
            as from `envwire.make`.
        n_envs: The number of envs.
        seed: Env `i` gets `seed + i` at the first reset. This also seeds the action space.
        start_index: The number of the first env, which SB3 calls its rank. The envs' numbers name
            the monitor files, and are added to the action space's seed.
        monitor_dir: A folder for SB3's `monitor.csv` files, one per env.
        wrapper_class: A wrapper to put around each env.
        env_kwargs: Keywords for the env's constructor.
        vec_env_cls: Ignored, because the envs always run in a pool.
        vec_env_kwargs: Ignored.
        monitor_kwargs: Keywords for each env's `Monitor`.
        wrapper_kwargs: Keywords for `wrapper_class`.
        **options: Keywords for `envwire.make`, such as `envs_per_worker`.

    Returns:
        The envs, with the methods of `VecEnv`.

    Raises:
        UsageError: The env is unknown, an argument is invalid, or `monitor_dir` is not writable.

    Examples:
        >>> from envwire.compat.sb3 import make_vec_env
        >>> env = make_vec_env("CartPole-v1", n_envs=2, seed=0)
        >>> env.reset().shape
        (2, 4)
        >>> env.close()
    """
    wrapped, first_seed = bool(wrapper_class or monitor_kwargs), _first_seed(seed, start_index)

    def start(keywords: dict[str, Any]) -> Any:
        # Send only the env's id where possible, because a daemon accepts no callable. A callable
        # is also needed if an env keyword has the same name as a parameter of `envwire.make`.
        clash = keywords.keys() & inspect.signature(make).parameters.keys()
        if not (wrapped or clash or callable(env_id)):
            by_id = VecEnv(env_id, n_envs, **keywords | options)
            by_id.action_space.seed(first_seed)
            return by_id
        factory = functools.partial(_factory(env_id), **keywords)
        count = checks.integer("n_envs", n_envs, 1, limits.MAX_ENVS_PER_POOL)
        # Without a seed all envs are alike, and share one factory.
        seeds = () if first_seed is None else range(first_seed, first_seed + count)
        factories = [functools.partial(with_seeded_actions, factory, s) for s in seeds] or [factory]
        if wrapped:
            wrapping = monitor_kwargs or {}, wrapper_class, wrapper_kwargs or {}
            factories = [functools.partial(_monitored, each, *wrapping) for each in factories]
        return VecEnv(factories[0] if seed is None else factories, n_envs, **options)

    given = env_kwargs or {}
    if callable(env_id) or "render_mode" in given | options:
        vec_env = start(given)
    else:
        try:  # As SB3 does, ask for rendering by default.
            vec_env = start(given | {"render_mode": "rgb_array"})
        except (UsageError, DeniedError):  # Not every env or daemon takes that option.
            vec_env = start(given)
    extra_keys = tuple((monitor_kwargs or {}).get("info_keywords", ()))
    return _seed_and_add_logs(vec_env, seed, monitor_dir, start_index, extra_keys)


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
    """Make a `VecEnv` of Atari games, like Stable-Baselines3's function of this name.

    The games use the preset `"sb3"`, which reproduces `AtariWrapper`.

    Args:
        env_id: A game's name or id, such as `"BreakoutNoFrameskip-v4"`.
        n_envs: The number of envs.
        seed: Env `i` gets `seed + i` at the first reset. This also seeds the action space.
        start_index: The number of the first env, which SB3 calls its rank. The envs' numbers name
            the monitor files, and are added to the action space's seed.
        monitor_dir: A folder for SB3's `monitor.csv` files, one per env.
        wrapper_kwargs: Keywords of `AtariWrapper`: `noop_max`, `frame_skip`, `screen_size`,
            `terminal_on_life_loss`, `clip_reward` and `action_repeat_probability`.
        env_kwargs: Keywords of ALE's env: `mode`, `difficulty`, `full_action_space`,
            `repeat_action_probability`, `max_num_frames_per_episode`, `render_mode`, and
            `frameskip`, which must be 1.
        vec_env_cls: Ignored, because the envs always run in a pool.
        vec_env_kwargs: Ignored.
        monitor_kwargs: Must be empty.
        **options: Keywords for `envwire.make`. `frame_stack=4` does the work of `VecFrameStack`.

    Returns:
        The envs, with the methods of `VecEnv`. Observations are uint8, and by default shaped
        `(n_envs, 84, 84, 1)`.

    Raises:
        UsageError: The game is unknown, its id asks for RAM observations, an argument is invalid,
            or `monitor_dir` is not writable.

    Examples:
        >>> from envwire.compat.sb3 import make_atari_env
        >>> env = make_atari_env("BreakoutNoFrameskip-v4", n_envs=2, frame_stack=4)
        >>> env.reset().shape
        (2, 84, 84, 4)
        >>> env.close()
    """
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
    return _seed_and_add_logs(vec_env, seed, monitor_dir, start_index, ())


def _factory(env_id: EnvName) -> Callable[..., gymnasium.Env[Any, Any]]:
    """Return a callable that makes the env, and works in a worker that lacks its registration."""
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
    """Make an env in a `Monitor`, and put `wrapper_class` around both.

    The `Monitor` goes inside, so that it records the env's own rewards and episode ends.
    """
    env = Monitor(factory(), **monitor_kwargs)
    return env if wrapper_class is None else wrapper_class(env, **wrapper_kwargs)


def _seed_and_add_logs(
    vec_env: PoolVecEnv, seed: int | None, folder: Folder, first: int, extra_keys: tuple[str, ...]
) -> PoolVecEnv:
    """Seed the envs, and open a monitor file for each if `folder` is given.

    The client writes these files, because a worker may be on another host or may be replaced.
    """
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
