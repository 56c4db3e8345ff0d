"""What it takes to rebuild one worker's envs: a checkpoint, and the requests answered since."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from envwire.client.recovery.pace import Pace
from envwire.client.transport.requests import PendingRequest
from envwire.protocol import messages as m
from envwire.steppath import cells
from envwire.steppath.tasks import TaskForm

# A replay takes half the interval between checkpoints, on average, so a worker with more envs gets
# a shorter one. At the shortest, checkpoints cost about 1% of an Atari run.
_ENV_STEPS, _LONGEST, _SHORTEST = 768, 128, 96
# Fast envs go on by the clock, because their checkpoints cost many steps and their replays little.
_SECONDS, _MAX_STEPS, MAX_BYTES = 0.1, 2048, 32 << 20
_MAX_PACED_STEPS = 1 << 16

Assignments = dict[tuple[int, str], Any]  # What SetAttr has set, by env and name.


class Tasks(NamedTuple):
    """Runs of a mailbox, as a row of bytes for each task."""

    raw: np.ndarray
    form: TaskForm

    def requests(self) -> Iterator[Any]:
        return self.form.requests(self.raw)


class Restored(NamedTuple):
    """Envs that have come to the states in these cells."""

    envs: list[int]
    cells: np.ndarray

    def requests(self) -> Iterator[Any]:
        yield m.RestoreState(envs=self.envs, states=[*map(cells.read, self.cells)])


class Journal:
    """`pace` is set for Gymnasium envs, whose checkpoints cost far more than a console's."""

    def __init__(self, envs: int) -> None:
        self.pace: Pace | None = None
        self.unsaved: dict[int, str] = {}  # The envs that the checkpoint has no state of, and why.
        self.no_standby = ""  # Why the checkpoint has no standby, if it has none.
        self.is_awaited = False  # Whether a paced checkpoint is under way. One at a time may be.
        self._round = 0
        self.interval = min(max(_ENV_STEPS // envs, _SHORTEST), _LONGEST)
        self.checkpoint: PendingRequest | None = None
        self.assigned: Assignments = {}  # As of the checkpoint, for envs that it cannot restore.
        self.answered: list[PendingRequest | Tasks | Restored] = []
        self._steps = self._bytes = 0
        self._since = time.monotonic()

    def count(self, steps: int, size: int) -> bool:
        """Note what was sent, and say whether a checkpoint should follow it."""
        self._steps += steps
        self._bytes += size
        return self._bytes >= MAX_BYTES or (self._steps >= self.interval and self._is_time())

    def _is_time(self) -> bool:
        if self.pace is not None:
            return self._steps >= _MAX_PACED_STEPS or self.pace.round() > self._round
        return self._steps >= _MAX_STEPS or time.monotonic() - self._since >= _SECONDS

    def note_request(self) -> None:
        """A checkpoint has been asked for. Count towards the next."""
        self._steps = self._bytes = 0
        self._since = time.monotonic()
        if self.pace is not None:
            self.is_awaited, self._round = True, self.pace.round()

    def requests(self) -> Iterator[Any]:
        """Yield all that has been answered since the checkpoint, as messages."""
        for entry in self.answered:
            yield from [entry.request] if isinstance(entry, PendingRequest) else entry.requests()

    def restart(self, states: list[np.ndarray | None], assigned: Assignments) -> None:
        """Replies come in order, so a checkpoint covers every request that is in the journal."""
        envs = [env for env, state in enumerate(states) if state is not None]
        restore = m.RestoreState(envs=envs, states=[s for s in states if s is not None])
        self.checkpoint = PendingRequest(restore) if envs else None
        self.assigned, self.answered = dict(assigned), []
        self.unsaved, self.is_awaited = {}, False
