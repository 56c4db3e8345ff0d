"""What is particular to a kind of env, between the pool and the engine's stage."""

from __future__ import annotations

from typing import Any

import numpy as np

from envwire.client.state.env_state import EnvState, Index
from envwire.protocol import messages as m
from envwire.protocol import rows, spaces


class Pipeline:
    """Passes an env's results through as they are. `AtariPipeline` overrides it."""

    life_loss_floor: int | None = None

    def __init__(
        self,
        state: EnvState,
        stage: rows.Rows,
        observation_space: spaces.Space,
        action_space: spaces.Space,
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.settings: dict[str, Any] = {}  # Snapshots of other settings are foreign.
        self._state = state
        self._staged = self._views(stage)
        # Copies, as the stage may be ahead of the record. A restore brings them, not a snapshot.
        self.seen: dict[str, np.ndarray] = {
            name: np.zeros_like(self._staged[name], order="C")
            for name in ("check", "ram", "screen")
            if name in self._staged
        }
        self._observed = self._add_observations()
        self.mask = state.arrays.get("mask")
        self.action_meta = state.arrays.get("action_meta")

    def _views(self, stage: rows.Rows) -> dict[str, np.ndarray]:
        """Return the stage's fields, for the one seat of each row."""
        return {
            name: field if name in rows.PER_ENV_FIELDS else field[:, 0]
            for name, field in stage.fields.items()
        }

    def _add_observations(self) -> list[str]:
        names = rows.observation_names(self.observation_space)
        self._kept = names + [n for n in ("mask", "action_meta", "illegal") if n in self._staged]
        for name in self._kept:
            self._state.add(name, self._staged[name].dtype, self._staged[name].shape[1:])
        return names

    def settings_of(self, slot: int) -> dict[str, Any]:
        """Return a copy of the settings, as they bear on one env."""
        return dict(self.settings)

    def encode(self, at: Index, actions: list[np.ndarray]) -> list[np.ndarray]:
        """Return the actions of a Step. They are the journal's to keep, so never the caller's."""
        return [leaf.copy() for leaf in actions]

    def encode_rollout(self, at: Index, actions: list[np.ndarray]) -> list[np.ndarray]:
        """Likewise, from (steps, envs, ...) to (envs, steps, ...)."""
        return [leaf.swapaxes(0, 1).copy() for leaf in actions]

    def prepare_reset(self, at: np.ndarray, request: m.Reset, resume: np.ndarray) -> None:
        """Complete a Reset. Where `resume` is set, a game may go on after a lost life."""

    def after_step(self, at: Index) -> None:
        state, staged = self._state, self._staged
        state.reward[at] = staged["reward"][at]
        state.terminated[at] = staged["terminated"][at]
        state.truncated[at] = staged["truncated"][at]
        self.after_reset(at)

    def after_reset(self, at: Index) -> None:
        for name in self._kept:
            self._state.arrays[name][at] = self._staged[name][at]
        self.look(at)

    def look(self, at: Index) -> None:
        for name, seen in self.seen.items():
            seen[at] = self._staged[name][at]

    def after_idle(self, at: np.ndarray) -> None:
        """Note that these envs took part in a step without playing."""

    def after_fault(self, at: np.ndarray) -> None:
        self.after_idle(at)

    def adopt(self, at: np.ndarray) -> None:
        """Observe envs that were restored from snapshots of other settings."""
        self.after_reset(at)

    def blank(self, at: np.ndarray) -> None:
        for name in self._observed:
            self._state.arrays[name][at] = 0
        if self.mask is not None:
            self.mask[at] = True  # A policy must find something to choose.

    def observe(self, at: Index, out: list[np.ndarray]) -> None:
        for name, leaf in zip(self._observed, out, strict=True):
            leaf[...] = self._state.arrays[name][at]

    def transition_info(self) -> dict[str, np.ndarray]:
        """Return whole-pool arrays that describe the latest step."""
        illegal = self._state.arrays.get("illegal")
        judged = self.settings.get("illegal_action") in ("replace", "terminate")
        return {"illegal_action": illegal} if judged and illegal is not None else {}

    def state_info(self) -> dict[str, np.ndarray]:
        """Return whole-pool arrays that describe the current observation."""
        return {}

    def take_games(self, at: Index) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """Return, once, which of these envs finished a game, with its return and length."""
        return None
