"""Wraps a pool of one env as a plain `gymnasium.Env`."""

from __future__ import annotations

from typing import Any

import gymnasium

from envwire.client.pool import Pool
from envwire.client.stepping.results import Info
from envwire.compat.adapters.unbatching import observation_at, split_infos, unbatched_infos
from envwire.protocol import spaces
from envwire.protocol.errors import UsageTypeError


class SingleEnv(gymnasium.Env[Any, Any]):
    """One env in a worker process. `pool` is the underlying pool, which has autoreset disabled."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.observation_space = pool.single_observation_space
        self.action_space = pool.single_action_space
        self.render_mode = pool.render_mode
        self.metadata = {k: v for k, v in pool.metadata.items() if k != "autoreset_mode"}
        # List only the active mode. Gymnasium's checker tries each listed mode, and the others
        # would open a window in the worker or need a daemon's permission.
        self.metadata["render_modes"] = [pool.render_mode] if pool.render_mode else []

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, Info]:
        """Start an episode, and return its first observation and info.

        A call without a seed or options acts as an autoreset: under `life_loss="continue"`, it
        continues the game after a lost life.
        """
        with unbatched_infos(self.pool):
            if seed is None and not options:
                obs, info = self.pool.reset_done([True])
            else:
                obs, info = self.pool.reset(seed=seed, options=options)
        super().reset(seed=None if seed is None else int(seed))  # Wrappers draw from np_random.
        return observation_at(self.observation_space, obs, 0), split_infos(info, 1)[0]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        try:
            parts = spaces.split(self.action_space, action)
        except (TypeError, ValueError, LookupError):
            raise UsageTypeError(
                f"The action {action!r:.80} does not have the parts of {self.action_space}."
            ) from None
        batch = spaces.join(self.action_space, ([part] for part in parts))
        with unbatched_infos(self.pool):
            obs, reward, terminated, truncated, info = self.pool.step(batch)
        obs, info = observation_at(self.observation_space, obs, 0), split_infos(info, 1)[0]
        return obs, float(reward[0]), bool(terminated[0]), bool(truncated[0]), info

    def render(self) -> Any:
        return self.pool.render()[0]

    def close(self) -> None:
        self.pool.close()
