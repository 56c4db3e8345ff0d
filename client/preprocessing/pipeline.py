"""What is particular to a kind of env, between the engine's latest rows and the env state."""

from __future__ import annotations

from typing import Any

import numpy as np

from envwire.client.preprocessing.actions import Actions
from envwire.client.preprocessing.observations import Observations
from envwire.client.preprocessing.scores import Scores
from envwire.client.state.env_state import Index
from envwire.protocol import messages as m
from envwire.protocol import rows

_EXTRAS = ("ram", "screen")  # Rows have those that `info_keys` names.


def one_seat(latest_rows: rows.Rows) -> dict[str, np.ndarray]:
    """Return the rows' fields without their seat axis."""
    return {
        name: field if name in rows.PER_ENV_FIELDS else field[:, 0]
        for name, field in latest_rows.fields.items()
    }


class Pipeline:
    """Three parts, which know nothing of each other, and the order in which they hear of events.

    `client/build.py` chooses the parts. `settings` has, by slot, those that bear on the
    env: a snapshot that was taken with others is foreign.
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
        self.settings = settings
        self._latest = latest = latest_rows.fields
        # Copies, as the rows may be ahead of the env state. A restore brings them, not a snapshot.
        self.extras = {n: np.zeros_like(latest[n], order="C") for n in _EXTRAS if n in latest}
        self.checks = np.zeros_like(latest["check"], order="C")

    def allows(self, at: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Say for one agent in each of these envs whether its action is legal now."""
        if (mask := self.observations.mask) is None:
            return np.ones(len(at), np.bool_)
        return mask[at, actions - getattr(self.actions.space, "start", 0)]  # type: ignore[no-any-return]

    def prepare_reset(self, at: np.ndarray, request: m.Reset, resume: np.ndarray) -> None:
        """Complete a Reset. Where `resume` is set, a game may go on after a lost life."""
        self.actions.prepare_reset(at, request, self.scores.decide_continuing_games(at, resume))

    def after_step(self, at: Index) -> None:
        self.actions.after_step(at)
        self.observations.after_step(at)
        self.scores.after_step(at)
        self.after_restore(at)

    def after_reset(self, at: np.ndarray) -> None:
        self.actions.after_reset(at)
        self.observations.after_reset(at, same_game=self.scores.after_reset(at))
        self.after_restore(at)

    def after_restore(self, at: Index) -> None:
        """Take what the rows have and no snapshot holds."""
        self.checks[at] = self._latest["check"][at]
        for name, extra in self.extras.items():
            extra[at] = self._latest[name][at]

    def after_idle(self, at: np.ndarray) -> None:
        """Note that these envs took part in a step without playing."""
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
