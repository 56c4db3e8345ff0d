"""Stands in for TorchRL's `ParallelEnv` of `GymEnv`s."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from envwire.compat.pools import adapted_pool
from envwire.env_specs import EnvName
from envwire.protocol import checks
from envwire.system import extras

extras.require("torchrl", __name__, "torchrl")

from envwire.compat.adapters.torchrl import PoolEnv  # noqa: E402

__all__ = ["make"]


def make(
    env: EnvName | Sequence[EnvName] | None,
    num_envs: int | None = None,
    *,
    device: Any = None,
    categorical_action_encoding: bool = False,
    **options: Any,
) -> PoolEnv:
    """Return a TorchRL env of batch size (num_envs,). `options` go to `envwire.make`."""
    categorical = checks.flag("categorical_action_encoding", categorical_action_encoding)
    with adapted_pool(env, options, num_envs=num_envs) as pool:
        return PoolEnv(pool, device, categorical)
