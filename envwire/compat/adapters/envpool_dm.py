"""EnvPool's face for dm_env. Importing this module imports dm_env."""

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
    """Each part of a `TimeStep` has a row for each env. The specs are those of one."""

    def reset(self, env_id: Any = None) -> dm_env.TimeStep:
        return self._reset(self._chosen(env_id), None)

    def observation_spec(self) -> Any:
        return self.spec.observation_spec()

    def action_spec(self) -> Any:
        return self.spec.action_spec()

    def reward_spec(self) -> dm_env.specs.Array:
        return dm_env.specs.Array((), np.float32, "reward")

    def discount_spec(self) -> dm_env.specs.BoundedArray:
        return dm_env.specs.BoundedArray((), np.float32, 0, 1, "discount")

    def unbatched(self) -> dm_env.Environment:
        """Return a pool of one without its batch axis, as dm_env itself defines an environment."""
        if len(self) != 1:
            raise UsageError(f"This pool has {len(self)} envs. Make it with num_envs=1.")
        return _Unbatched(self)

    def close(self) -> None:
        self.pool.close()

    def _formatted(self, columns: Columns) -> dm_env.TimeStep:
        obs, step, info = self._parts(columns)
        ended = step["terminated"] | step["truncated"]
        kinds = np.where(ended, dm_env.StepType.LAST, np.where(step["first"], 0, 1))
        if self.config.get("zero_discount_on_life_loss"):
            ended = ended | step["lives_changed"]
        discount = (~ended).astype(np.float32)
        observation = dm_observation(obs, info)
        return dm_env.TimeStep(kinds.astype(np.int32), step["reward"], discount, observation)


class _Unbatched(dm_env.Environment):  # type: ignore[misc]
    def __init__(self, envs: DMEnvPool) -> None:
        self._envs = envs
        self.reward_spec, self.discount_spec = envs.reward_spec, envs.discount_spec
        self.close = envs.close

    def observation_spec(self) -> Any:
        return self._envs.observation_spec()

    def action_spec(self) -> Any:
        return self._envs.action_spec()

    def reset(self) -> dm_env.TimeStep:
        return _only_row(self._envs.reset())

    def step(self, action: Any) -> dm_env.TimeStep:
        space = self._envs.spec.action_space
        batch = spaces.join(space, ([part] for part in spaces.split(space, action)))
        return _only_row(self._envs.step(batch))


def _only_row(batch: dm_env.TimeStep) -> dm_env.TimeStep:
    kind, reward, discount, observation = _first(batch)
    if kind == dm_env.StepType.FIRST:
        return dm_env.restart(observation)
    return dm_env.TimeStep(dm_env.StepType(kind), reward, discount, observation)


def _first(batch: Any) -> Any:
    if isinstance(batch, dict):
        return {key: _first(part) for key, part in batch.items()}
    if isinstance(batch, tuple):
        return getattr(batch, "_make", tuple)(map(_first, batch))
    return batch[0]
