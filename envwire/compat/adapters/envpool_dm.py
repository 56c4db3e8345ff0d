"""Wraps a pool in EnvPool's dm_env interface. Importing this module imports dm_env."""

from __future__ import annotations

from typing import Any

import dm_env
import numpy as np

from envwire.compat.adapters.envpool import EnvPoolBase
from envwire.compat.adapters.envpool_spec import dm_observation
from envwire.compat.adapters.pending import Columns
from envwire.protocol import spaces
from envwire.protocol.errors import UsageError


class DMEnvPool(EnvPoolBase, dm_env.Environment):  # type: ignore[misc]
    """A batched dm_env: each field of a `TimeStep` has a row per env. Specs describe one env."""

    def reset(self, env_id: Any = None) -> dm_env.TimeStep:
        return self._reset(self._env_ids(env_id), None)

    def observation_spec(self) -> Any:
        return self.spec.observation_spec()

    def action_spec(self) -> Any:
        return self.spec.action_spec()

    def reward_spec(self) -> dm_env.specs.Array:
        return dm_env.specs.Array((), np.float32, "reward")

    def discount_spec(self) -> dm_env.specs.BoundedArray:
        return dm_env.specs.BoundedArray((), np.float32, 0, 1, "discount")

    def unbatched(self) -> dm_env.Environment:
        """Return this pool of one env as a standard dm_env, without the batch axis."""
        if len(self) != 1:
            raise UsageError(f"This pool has {len(self)} envs. Make it with num_envs=1.")
        return _Unbatched(self)

    def close(self) -> None:
        self.pool.close()

    def _format(self, columns: Columns) -> dm_env.TimeStep:
        obs, step, info = self._split_columns(columns)
        ended = step["terminated"] | step["truncated"]
        kinds = np.where(ended, dm_env.StepType.LAST, np.where(step["first"], 0, 1))
        if self.config.get("zero_discount_on_life_loss"):
            ended = ended | step["lives_changed"]
        discount = (~ended).astype(np.float32)
        observation = dm_observation(obs, info)
        return dm_env.TimeStep(kinds.astype(np.int32), step["reward"], discount, observation)


class _Unbatched(dm_env.Environment):  # type: ignore[misc]
    """Adds the batch axis to each action, and removes it from each time step."""

    def __init__(self, envs: DMEnvPool) -> None:
        self._envs = envs
        self.reward_spec, self.discount_spec = envs.reward_spec, envs.discount_spec
        self.close = envs.close

    def observation_spec(self) -> Any:
        return self._envs.observation_spec()

    def action_spec(self) -> Any:
        return self._envs.action_spec()

    def reset(self) -> dm_env.TimeStep:
        return _unbatched_step(self._envs.reset())

    def step(self, action: Any) -> dm_env.TimeStep:
        space = self._envs.spec.action_space
        batch = spaces.join(space, ([part] for part in spaces.split(space, action)))
        return _unbatched_step(self._envs.step(batch))


def _unbatched_step(batch: dm_env.TimeStep) -> dm_env.TimeStep:
    kind, reward, discount, observation = _first_row(batch)
    if kind == dm_env.StepType.FIRST:
        return dm_env.restart(observation)
    return dm_env.TimeStep(dm_env.StepType(kind), reward, discount, observation)


def _first_row(batch: Any) -> Any:
    """Take row 0 of each array in a nest of dicts, tuples and named tuples."""
    if isinstance(batch, dict):
        return {key: _first_row(part) for key, part in batch.items()}
    if isinstance(batch, tuple):
        return getattr(batch, "_make", tuple)(map(_first_row, batch))
    return batch[0]
