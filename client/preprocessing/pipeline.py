"""The preprocessing pipeline: updates the env state from the rows that workers have returned."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from envwire.client.preprocessing.actions import Actions
from envwire.client.preprocessing.observations import Observations
from envwire.client.preprocessing.presets import INFO_KEYS
from envwire.client.preprocessing.scores import Scores
from envwire.client.state.env_state import Index
from envwire.protocol import messages as m
from envwire.protocol import rows


def without_seat_axis(latest_rows: rows.Rows) -> dict[str, np.ndarray]:
    """Return views of the rows' fields, with only seat 0 of each per-seat field."""
    return {
        name: field if name in rows.PER_ENV_FIELDS else field[:, 0]
        for name, field in latest_rows.fields.items()
    }


class Pipeline:
    """Passes each step, reset and fault on to its three parts: actions, observations and scores.

    The parts are independent of each other, and `client/build.py` chooses them for the kind of env.
    In all methods, `at` selects the envs.

    Attributes:
        settings: For each slot, the settings that affect the env's results. A snapshot that was
            taken with other settings is "foreign".
        extras: The entries of `info` that `info_keys` asks for.
        checks: The checksum in each env's row.
    """

    def __init__(
        self,
        latest_rows: rows.Rows,
        actions: Actions,
        observations: Observations,
        scores: Scores,
        settings: list[dict[str, Any]],
    ) -> None:
        self.actions, self.observations, self.scores = actions, observations, scores
        self.settings, self._observes = settings, True
        self._latest = latest = latest_rows.fields
        # These are copies, because a step in flight may already have changed the rows. Snapshots do
        # not hold them: the worker sends them again after a restore.
        self.extras = {n: np.zeros_like(latest[n], order="C") for n in INFO_KEYS if n in latest}
        self.checks = np.zeros_like(latest["check"], order="C")

    def without_observations(self) -> Pipeline:
        """Return a view of this pipeline for a stepper that updates the observations itself."""
        view = copy.copy(self)
        view._observes = False
        return view

    def allows(self, at: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Return whether each of these single-agent envs' actions is legal now."""
        if (mask := self.observations.mask) is None:
            return np.ones(len(at), np.bool_)
        return mask[at, actions - getattr(self.actions.space, "start", 0)]  # type: ignore[no-any-return]

    def prepare_reset(self, at: np.ndarray, request: m.Reset, resume: np.ndarray) -> None:
        """Fill in a Reset request. Where `resume` is set, a game may go on after a lost life."""
        self.actions.prepare_reset(at, request, self.scores.decide_continuing_games(at, resume))

    def after_step(self, at: Index) -> None:
        self.actions.after_step(at)
        if self._observes:
            self.observations.after_step(at)
        self.scores.after_step(at)
        self.after_restore(at)

    def after_reset(self, at: np.ndarray) -> None:
        self.actions.after_reset(at)
        same_game = self.scores.after_reset(at)
        if self._observes:
            self.observations.after_reset(at, same_game)
        self.after_restore(at)

    def after_restore(self, at: Index) -> None:
        """Copy from the latest rows the fields that snapshots do not hold."""
        self.checks[at] = self._latest["check"][at]
        for name, extra in self.extras.items():
            extra[at] = self._latest[name][at]

    def after_idle(self, at: np.ndarray) -> None:
        """Update envs that were asked to step, but had finished and played nothing."""
        self.actions.after_idle(at)
        self.scores.after_idle(at)

    def after_fault(self, at: np.ndarray) -> None:
        self.actions.after_idle(at)
        self.scores.after_fault(at)

    def transition_info(self) -> dict[str, np.ndarray]:
        """Return whole-pool arrays that describe the latest step."""
        return self.actions.transition_info() | self.scores.transition_info()

    def state_info(self) -> dict[str, np.ndarray]:
        """Return whole-pool arrays that describe the current observation."""
        return self.scores.state_info() | self.extras
