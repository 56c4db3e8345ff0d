"""Wraps a pool as a batched TorchRL env."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict, TensorDictBase
from torchrl import data as specs
from torchrl.envs import EnvBase

from envwire.client.pool import Pool
from envwire.client.preprocessing.presets import plays_atari
from envwire.client.state import selection
from envwire.client.stepping.results import Info
from envwire.protocol import ragged
from envwire.protocol.errors import UsageError

_FLAGS = ("done", "terminated", "truncated")
_ATARI_INFO = {"lives": torch.int64, "raw_reward": torch.float32, "game_over": torch.bool}


class PoolEnv(EnvBase):  # type: ignore[misc]
    """A TorchRL env of batch size `(num_envs,)`, over a pool with autoreset disabled.

    Keys and encodings are those of TorchRL's `GymEnv`. The entries of a `Dict` space are top-level
    keys, and any other space is under "observation" or "action". `Discrete` is one-hot unless
    `categorical` is set.
    """

    def __init__(self, pool: Pool, device: Any, categorical: bool) -> None:
        ragged.refuse_in(pool, "The TorchRL adapter")
        super().__init__(device=device, batch_size=(pool.num_envs,))
        self.pool, self._categorical = pool, categorical
        self._seeds: list[int | None] | None = None

        observed = self._root_spec(pool.single_observation_space, "observation")
        self._info_keys = list(_ATARI_INFO) if plays_atari(pool.config) else []
        for key in self._info_keys:
            observed[key] = _column_spec(_ATARI_INFO[key])
        self._masked = pool.config["layout"]["legal"] == "mask"
        if self._masked:
            count = int(pool.single_action_space.n)  # type: ignore[attr-defined]
            observed["action_mask"] = specs.Binary(count, dtype=torch.bool)
        self.observation_spec = self._batched(observed)
        self.full_action_spec = self._batched(self._root_spec(pool.single_action_space, "action"))
        self.reward_spec = self._batched(_column_spec(torch.float32))
        flags = specs.Composite({key: _column_spec(torch.bool) for key in _FLAGS})
        self.done_spec = self._batched(flags)
        self.is_closed = False

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        """Reset all envs, or those in the tensordict's "_reset" mask.

        A masked reset without seeds or options acts as an autoreset: under `life_loss="continue"`,
        it continues the game after a lost life.
        """
        asked = None if tensordict is None else tensordict.get("_reset", None)
        options = dict(kwargs.get("options") or {})
        if asked is not None:
            options["reset_mask"] = asked.reshape(-1).numpy(force=True)
        seeds = self._seeds if kwargs.get("seed") is None else kwargs["seed"]
        if seeds is None and list(options) == ["reset_mask"]:
            obs, info = self.pool.reset_done(options["reset_mask"])
        else:
            obs, info = self.pool.reset(seed=seeds, options=options)
        if self._seeds is not None:  # Keep the seeds of the envs that this reset left out.
            used = info["_error_code"].tolist()  # This mask marks the envs that were reset.
            left = [None if done else seed for seed, done in zip(self._seeds, used, strict=True)]
            self._seeds = left if any(seed is not None for seed in left) else None
        return self._tensordict(obs, info, {})

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        space = self.pool.single_action_space
        actions = tensordict if isinstance(space, spaces.Dict) else tensordict["action"]
        obs, reward, terminated, truncated, info = self.pool.step(self._decode(space, actions))
        flags = zip(_FLAGS, (terminated | truncated, terminated, truncated), strict=True)
        return self._tensordict(obs, info, {"reward": reward.astype(np.float32), **dict(flags)})

    def _set_seed(self, seed: int | None) -> None:
        self._seeds = None if seed is None else selection.seeds_for(seed, self.pool.num_envs)

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        """Give env i the seed `seed + i` at its next reset. Return the first unused seed."""
        self._set_seed(seed)
        return seed if seed is None or static_seed else seed + self.pool.num_envs

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.pool.close()
        super().close(raise_if_closed=raise_if_closed)

    def _tensordict(self, obs: Any, info: Info, scalars: dict[str, np.ndarray]) -> TensorDictBase:
        space = self.pool.single_observation_space
        encoded = self._encode(space, obs)
        entries = encoded if isinstance(space, spaces.Dict) else {"observation": encoded}
        for key, values in scalars.items():
            entries[key] = torch.from_numpy(values[:, None])
        for key in self._info_keys:
            entries[key] = torch.from_numpy(info[key][:, None]).to(_ATARI_INFO[key])
        if self._masked:
            entries["action_mask"] = torch.from_numpy(info["legal_mask"])
        return TensorDict(entries, batch_size=self.batch_size, device=self.device)

    def _batched(self, spec: Any) -> Any:
        return spec.expand(*self.batch_size, *spec.shape).to(self.device)

    # Conversions between Gymnasium's spaces and TorchRL's specs. TorchRL counts categories from 0,
    # so a space's `start` is subtracted from observations and added to actions.

    def _root_spec(self, space: gymnasium.Space[Any], key: str) -> Any:
        """Return the spec of `space`, nested under `key` unless the space is a `Dict`."""
        spec = self._spec(space)
        return spec if isinstance(space, spaces.Dict) else specs.Composite({key: spec})

    def _spec(self, space: gymnasium.Space[Any]) -> Any:
        if children := _children(space):
            return specs.Composite({str(key): self._spec(child) for key, child in children})
        dtype = torch.from_numpy(np.empty(0, space.dtype)).dtype
        if isinstance(space, spaces.Discrete):
            kind = specs.Categorical if self._categorical else specs.OneHot
            return kind(int(space.n), dtype=torch.int64)
        if isinstance(space, spaces.MultiDiscrete):
            return specs.MultiCategorical(torch.tensor(space.nvec.tolist()), dtype=torch.int64)
        if isinstance(space, spaces.MultiBinary):
            return specs.Binary(shape=space.shape, dtype=dtype)
        assert isinstance(space, spaces.Box)
        if not (space.bounded_below.any() or space.bounded_above.any()):
            return specs.Unbounded(space.shape, dtype=dtype)
        low, high = torch.tensor(space.low), torch.tensor(space.high)
        return specs.Bounded(low, high, space.shape, dtype=dtype)

    def _encode(self, space: gymnasium.Space[Any], batch: Any) -> Any:
        """Convert a batch of observations from numpy to tensors that match `_spec(space)`."""
        if children := _children(space):
            return {str(key): self._encode(child, batch[key]) for key, child in children}
        if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            return torch.from_numpy(batch)
        indices = torch.from_numpy((batch - space.start).astype(np.int64))
        if isinstance(space, spaces.Discrete) and not self._categorical:
            return torch.nn.functional.one_hot(indices, int(space.n))
        return indices

    def _decode(self, space: gymnasium.Space[Any], batch: Any) -> Any:
        """Convert a batch of actions from tensors to the arrays that the pool takes."""
        if children := _children(space):
            parts = {key: self._decode(child, batch[str(key)]) for key, child in children}
            return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
        values = batch.numpy(force=True)
        if isinstance(space, spaces.Discrete) and not self._categorical:
            if values.shape != (*self.batch_size, space.n):
                raise UsageError(
                    f"Actions must be one-hot, shaped {(*self.batch_size, int(space.n))}, not "
                    f"{values.shape}. For indices, pass categorical_action_encoding=True."
                )
            values = values.argmax(-1)
        return values + space.start if hasattr(space, "start") else values


def _children(space: gymnasium.Space[Any]) -> list[tuple[Any, gymnasium.Space[Any]]]:
    if isinstance(space, spaces.Dict):
        return list(space.items())
    return list(enumerate(space)) if isinstance(space, spaces.Tuple) else []


def _column_spec(dtype: torch.dtype) -> Any:
    """Return the spec of one number per env, which TorchRL shapes (1,)."""
    if dtype == torch.bool:
        return specs.Categorical(2, shape=(1,), dtype=dtype)
    return specs.Unbounded((1,), dtype=dtype)
