"""A single `gymnasium.Env`, and the ids for `gymnasium.make` and `gymnasium.make_vec`.

Importing this module registers the ids.
"""

from __future__ import annotations

from typing import Any

import gymnasium

from envwire.compat.adapters.gymnasium import SingleEnv
from envwire.compat.pools import adapted_pool, game_ids
from envwire.env_specs import EnvName

__all__ = ["make_env"]


def make_env(env: EnvName | None = None, **options: Any) -> SingleEnv:
    """Return one env in a worker of its own. The arguments are those of `envwire.make`."""
    with adapted_pool(env, options, num_envs=1) as pool:
        return SingleEnv(pool)


def _register(name: str, env: str | None, **traits: Any) -> None:
    gymnasium.register(
        f"envwire/{name}",
        entry_point=f"{__name__}:make_env",
        vector_entry_point="envwire:make",
        kwargs={"env": env},
        **traits,
    )


def _register_all() -> None:
    for spec in list(gymnasium.registry.values()):
        if spec.namespace is None and str(spec.entry_point).startswith("gymnasium."):
            _register(spec.id, spec.id, reward_threshold=spec.reward_threshold)
    for name, game in game_ids().items():
        _register(name, game)
    _register("Env-v0", None)


_register_all()
