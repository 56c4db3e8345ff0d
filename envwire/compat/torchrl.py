"""A replacement for TorchRL's `ParallelEnv` of `GymEnv`s."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from envwire.compat.pools import adapted_pool
from envwire.env_specs import EnvName
from envwire.protocol import checks
from envwire.system import extras

extras.require("torchrl", __name__, "torchrl")

import torch  # noqa: E402

from envwire.compat.adapters.torchrl import PoolEnv  # noqa: E402

__all__ = ["make"]


def make(
    env: EnvName | Sequence[EnvName] | None,
    num_envs: int | None = None,
    *,
    device: torch.device | str | None = None,
    categorical_action_encoding: bool = False,
    **options: Any,
) -> PoolEnv:
    """Make a batched TorchRL env that runs its envs in a pool.

    Args:
        env: Any `env` that `envwire.make` accepts, such as a game or a Gymnasium id.
        num_envs: The number of envs. By default 1, or the length of the list in `env`.
        device: The device of the returned tensors, as in `GymEnv`.
        categorical_action_encoding: Encode `Discrete` spaces as indices. By default they are
            one-hot, as in `GymEnv`.
        **options: Keywords for `envwire.make`, except `autoreset_mode`, `batch_size` and `copy`.

    Returns:
        An `EnvBase` of batch size `(num_envs,)`. Its `pool` attribute is the underlying pool.

    Raises:
        UsageError: The env is unknown, or an option is invalid.

    Examples:
        >>> from envwire.compat import torchrl
        >>> env = torchrl.make("CartPole-v1", 2, seed=0)
        >>> env.reset()["observation"].shape
        torch.Size([2, 4])
        >>> env.close()
    """
    categorical = checks.flag("categorical_action_encoding", categorical_action_encoding)
    with adapted_pool(env, options, num_envs=num_envs) as pool:
        return PoolEnv(pool, device, categorical)
