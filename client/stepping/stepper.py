"""The interface of the two implementations of a step. A pool chooses one when it is built."""

from __future__ import annotations

import abc

import numpy as np
from gymnasium.vector import AutoresetMode

from envwire.client.engine.engine import Engine
from envwire.client.preprocessing.pipeline import Pipeline
from envwire.client.state.env_state import Arrays, EnvState
from envwire.client.state.selection import Selection
from envwire.steppath.ring import Batch


class Stepper(abc.ABC):
    """Turns actions into work for the workers, and their rows into the pool's `EnvState`.

    Both steppers give the same bytes. Their arguments are already checked. Between `start` and
    `finish`, the caller waits for the envs at the `Engine`.

    Attributes:
        doing: Each env's part in the step in flight: IDLE, STEPPING, RESETTING or WAITING.
    """

    def __init__(self, engine: Engine, state: EnvState, pipeline: Pipeline) -> None:
        self._engine, self._state, self._pipeline = engine, state, pipeline
        self.autoresets = engine.settings.autoreset_mode is not AutoresetMode.DISABLED
        self.doing = np.zeros(state.count, np.uint8)

    @abc.abstractmethod
    def start(self, chosen: Selection, actions: list[np.ndarray], batch: Batch | None) -> bool:
        """Start a step of the running envs, and set `doing` for all that are chosen.

        An env whose episode has ended is RESETTING instead, or WAITING if autoreset is disabled.

        Args:
            chosen: The envs.
            actions: An array for each leaf of the action space, in ascending order of envs. It may
                be empty if no chosen env is running.
            batch: What `lend` has returned, or None. Keep it until `finish` has returned.

        Returns:
            True if the caller must send a Reset request for the envs that are RESETTING.
        """

    @abc.abstractmethod
    def finish(self, chosen: Selection, batch: Batch | None) -> None:
        """Update the env state from these envs' latest rows, and make the envs IDLE.

        `batch.filled` then says whether the batch has their observations.
        """

    def lend(self, count: int) -> Batch | None:
        """Return a batch that a step of `count` envs can stack its observations into, if any."""
        return None

    def send_resets_as_requests(self) -> None:  # noqa: B027
        """From now on, leave all resets to the caller of `start`, and so to the numpy pipeline."""

    def back_up_history(self, chosen: Selection) -> None:  # noqa: B027
        """Prepare for `history_before`. Call this before a step that is left in flight."""

    def history_before(self) -> Arrays | None:
        """Return the history from before the steps in flight, or None if it is unchanged."""
        return None
