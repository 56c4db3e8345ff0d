"""A single `gymnasium.Env` in a worker, and envwire's ids for Gymnasium's registry.

Importing this module registers the ids, such as `envwire/Pong-v5`. For these, `gymnasium.make`
returns a single env and `gymnasium.make_vec` returns a pool.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import gymnasium

from envwire.compat.adapters.gymnasium import SingleEnv
from envwire.compat.pools import adapted_pool, game_ids
from envwire.env_specs import EnvName

__all__ = ["make_env"]


def make_env(env: EnvName | None = None, **options: Any) -> SingleEnv:
    """Make one env that runs in a worker process, as a plain `gymnasium.Env`.

    Args:
        env: An Atari game, a ROM's path, a Gymnasium id, `"mock"`, or a callable that returns an
            env. It may be left out if `address` is that of an `envwire worker`.
        **options: Keywords for `envwire.make`, except `num_envs`, `autoreset_mode`, `batch_size`
            and `copy`.

    Returns:
        An env whose observations and actions have no batch axis. It never resets by itself. Its
        `pool` attribute is the underlying pool of one, which offers snapshots. Its `spec`
        makes another env like it.

    Raises:
        UsageError: The env is unknown, or an option is invalid.

    Examples:
        >>> import envwire
        >>> with envwire.make_env("breakout") as env:
        ...     obs, info = env.reset(seed=0)
        >>> obs.shape, info["lives"]
        ((4, 84, 84), 5)
    """
    with adapted_pool(env, options, num_envs=1) as pool:
        single = SingleEnv(pool)
        keywords = {name: value for name, value in options.items() if name != "record"}
        single.spec = dataclasses.replace(
            gymnasium.spec("envwire/Env-v0"),
            kwargs={"env": env, **keywords},
            order_enforce=False,
            disable_env_checker=True,
        )
        return single


def _register(name: str, env: str | None, **traits: Any) -> None:
    gymnasium.register(
        f"envwire/{name}",
        entry_point=f"{__name__}:make_env",
        vector_entry_point="envwire:make",
        kwargs={"env": env},
        **traits,
    )


def _register_all() -> None:
    """Register Gymnasium's own envs, each game, and `Env-v0`, which takes any `env=`."""
    for spec in list(gymnasium.registry.values()):
        if spec.namespace is None and str(spec.entry_point).startswith("gymnasium."):
            _register(spec.id, spec.id, reward_threshold=spec.reward_threshold)
    for name, game in game_ids().items():
        _register(name, game)
    _register("Env-v0", None)


_register_all()
