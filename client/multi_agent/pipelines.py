"""The pipelines of multi-agent envs.

To the pool of envs, such an env is one agent whose action has a seat axis and whose episode ends
when no seat is left. So its steps, resets, faults and snapshots are those of any other env.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from envwire.client.multi_agent.seating import Seating
from envwire.client.preprocessing.atari import AtariPipeline
from envwire.client.preprocessing.pipeline import Pipeline
from envwire.client.preprocessing.presets import AtariSettings
from envwire.client.state import rng
from envwire.client.state.env_state import EnvState, Index
from envwire.client.stepping.engine import Engine
from envwire.protocol import rows, spaces


class SeatPipeline(Pipeline):
    """Passes each seat's results through. `AtariSeatPipeline` adds the preprocessing."""

    seating: Seating
    turn_based: bool
    seat_observation_space: spaces.Space
    seat_action_space: spaces.Space

    def seat(self, seating: Seating, engine: Engine) -> None:
        names = engine.schema.seat_names or []
        seating.attach(self._state, engine.names[0], names)
        self.seating, self.turn_based = seating, bool(engine.envs[0].metadata.get("turn_based"))
        self.settings["shuffle_seats"] = seating.shuffle
        self.seat_observation_space = self.observation_space
        self.seat_action_space = self.action_space
        self.action_space = spaces.seated(self.action_space, len(names))
        # Observations and masks leave by row, through `read`, not with the envs' results.
        self.observation_space = gym_spaces.Box(0, 1, (0,), np.uint8)
        self.seat_mask, self.mask = self.mask, None

    def _views(self, stage: rows.Rows) -> dict[str, np.ndarray]:
        return stage.fields

    def after_step(self, at: Index) -> None:
        Pipeline.after_reset(self, at)
        self.seating.after_step(at, self._staged)

    def after_reset(self, at: Index) -> None:
        self.adopt(np.arange(self._state.count)[at])
        self.seating.after_reset(at, self._staged)

    def adopt(self, at: np.ndarray, *_: Any, **__: Any) -> None:
        Pipeline.after_reset(self, at)

    def after_idle(self, at: np.ndarray) -> None:
        self.seating.clear_transition(at)

    def after_fault(self, at: np.ndarray) -> None:
        self.seating.after_fault(at)
        if self.seat_mask is not None:
            self.seat_mask[at], self._state.arrays["illegal"][at] = True, False

    def observe(self, at: Index, out: list[np.ndarray]) -> None:
        """See `read`."""

    def transition_info(self) -> dict[str, np.ndarray]:
        return {}

    def state_info(self) -> dict[str, np.ndarray]:
        return {}

    def read(self, envs: np.ndarray, seats: np.ndarray) -> Any:
        """Return these seats' observations in new arrays."""
        leaves = (self._state.arrays[name][envs, seats] for name in self._observed)
        return spaces.join(self.seat_observation_space, leaves)

    def read_mask(self, envs: np.ndarray, seats: np.ndarray) -> np.ndarray | None:
        if self.seat_mask is not None:
            return self.seat_mask[envs, seats]  # type: ignore[no-any-return]
        actions = rows.masked_actions(self.seat_action_space)
        return np.ones((len(envs), actions), np.bool_) if actions else None

    def read_infos(self, envs: np.ndarray, seats: np.ndarray) -> dict[int, dict[str, Any]]:
        """Return what the pool has to add to the env's infos, by position."""
        if self.settings["illegal_action"] in ("allow", "refuse") or self.seat_mask is None:
            return {}
        illegal = self._state.arrays["illegal"][envs, seats] & self.seating.acted[envs, seats]
        return {at: {"illegal_action": True} for at in np.flatnonzero(illegal).tolist()}


class AtariSeatPipeline(SeatPipeline, AtariPipeline):
    """All seats see one frame stack. Each has its own sticky actions."""

    def seat(self, seating: Seating, engine: Engine) -> None:
        super().seat(seating, engine)
        self._pressed = self._state.add("seat_action", np.uint8, (len(seating.names),))

    def encode(self, at: Index, actions: list[np.ndarray]) -> list[np.ndarray]:
        pressed = self._pressed[at]
        own_streams = rng.peek(self._state.stream[at], pressed.shape[1]).ravel()
        stuck = self._sticky.steps(own_streams, 1).reshape(*pressed.shape, -1)
        return [np.where(stuck, pressed[..., None], self._codes.take(actions[0])[..., None])]

    def after_step(self, at: Index) -> None:
        staged = self._staged
        self._state.stream[at] += rng.stride(self._pressed.shape[1])
        self._pressed[at] = staged["action"][at]
        self._stack.push(at, staged["obs0"][at, 0])
        self.look(at)
        self.seating.after_step(at, staged, self._options.reward_clip)

    def after_reset(self, at: Index) -> None:
        self._pressed[at] = 0
        super().after_reset(at)

    def adopt(self, at: np.ndarray, *_: Any, **__: Any) -> None:
        self._stack.fill(at, self._staged["obs0"][at, 0])
        self.look(at)

    def read(self, envs: np.ndarray, seats: np.ndarray) -> Any:
        space = self._stack.space
        obs = np.empty((len(envs), *space.shape), space.dtype)
        self._stack.read(envs, obs)
        return obs

    def read_infos(self, envs: np.ndarray, seats: np.ndarray) -> dict[int, dict[str, Any]]:
        keys = self._options.info_keys
        listed = envs.tolist() if keys else []
        return {at: {k: self.seen[k][env].copy() for k in keys} for at, env in enumerate(listed)}


def seat_pipeline(
    state: EnvState, engine: Engine, seating: Seating, atari: AtariSettings | None
) -> SeatPipeline:
    schema = engine.schema
    if atari is None:
        made = SeatPipeline(state, engine.stage, schema.observation_space, schema.action_space)
    else:
        assert isinstance(schema.observation_space, gym_spaces.Box)
        made = AtariSeatPipeline(state, engine.stage, schema.observation_space, engine.envs, atari)
    made.seat(seating, engine)
    return made
