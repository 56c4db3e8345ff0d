"""What rebuilds one worker's envs: a recovery checkpoint, and the requests answered since."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from envwire.client.recovery.pace import Pace
from envwire.client.transport.requests import PendingRequest
from envwire.protocol import messages as m
from envwire.steppath import state_buffers
from envwire.steppath.tasks import TaskFormat

# A worker's `interval`, the least number of steps between its checkpoints, is _ENV_STEPS / envs,
# clamped between _SHORTEST and _LONGEST. A replay repeats half an interval on average, in every
# env, so a worker with more envs gets a shorter interval. At _SHORTEST, checkpoints take about 1%
# of the time in Atari games.
_ENV_STEPS, _LONGEST, _SHORTEST = 768, 128, 96
# Each worker's checkpoint costs the client a message. So a pool with a multiple of _WORKERS workers
# stretches the interval by that factor, up to _MOST_STRETCH.
_WORKERS, _MOST_STRETCH = 16, 4
# After the interval, a checkpoint also waits until _SECONDS or _MAX_STEPS have passed since the
# last one. This helps fast envs, for which a checkpoint costs as much as many steps and a replay is
# cheap. MAX_BYTES of journal always triggers a checkpoint.
_SECONDS, _MAX_STEPS, MAX_BYTES = 0.1, 2048, 32 << 20
_MAX_PACED_STEPS = 1 << 16  # Replaces _MAX_STEPS when a `Pace` schedules the checkpoints.

# The latest request of `set_attr` and `hold_ram` for each env, by env and attribute name.
Assignments = dict[tuple[int, str], m.SetAttr | m.SetRam]


class Tasks(NamedTuple):
    """A journal entry for task batches that went through a mailbox: a row of bytes per task."""

    raw: np.ndarray
    form: TaskFormat

    def requests(self) -> Iterator[Any]:
        return self.form.requests(self.raw)


class Restored(NamedTuple):
    """A journal entry that puts envs in the states held in `buffers`, one state buffer each."""

    envs: list[int]
    buffers: np.ndarray

    def requests(self) -> Iterator[Any]:
        yield m.RestoreState(envs=self.envs, states=[*map(state_buffers.read, self.buffers)])


class Journal:
    """One worker's latest recovery checkpoint, and all that the worker has answered since.

    Attributes:
        checkpoint: The RestoreState request that puts a new worker at the checkpoint.
        answered: The entries to replay after the checkpoint, in order.
        assigned: The `Assignments` up to the time of the checkpoint. A replay repeats them
            in the envs that the checkpoint cannot restore.
        unsaved: The envs whose state the checkpoint lacks, each with the reason.
        no_standby: Why no standby process waits at the checkpoint, if none does.
        interval: The least number of steps between checkpoints.
        pace: Schedules the checkpoints of Gymnasium envs, which cost far more than Atari's.
        is_awaited: Whether a checkpoint scheduled by `pace` is in flight. At most one may be.
    """

    def __init__(self, envs: int, workers: int = 1) -> None:
        self.pace: Pace | None = None
        self.unsaved: dict[int, str] = {}
        self.no_standby = ""
        self.is_awaited = False
        self._round = 0
        self.interval = min(max(_ENV_STEPS // envs, _SHORTEST), _LONGEST)
        self.interval *= min(max(workers // _WORKERS, 1), _MOST_STRETCH)
        self.checkpoint: PendingRequest | None = None
        self.assigned: Assignments = {}
        self.answered: list[PendingRequest | Tasks | Restored] = []
        self._steps = self._bytes = 0
        self._since = time.monotonic()

    def count(self, steps: int, size: int) -> bool:
        """Add the steps and bytes of a request. Return whether a checkpoint is now due."""
        self._steps += steps
        self._bytes += size
        return self._bytes >= MAX_BYTES or (self._steps >= self.interval and self._is_time())

    def _is_time(self) -> bool:
        if self.pace is not None:
            return self._steps >= _MAX_PACED_STEPS or self.pace.round() > self._round
        return self._steps >= _MAX_STEPS or time.monotonic() - self._since >= _SECONDS

    def note_request(self) -> None:
        """Restart the count, because a checkpoint has just been requested."""
        self._steps = self._bytes = 0
        self._since = time.monotonic()
        if self.pace is not None:
            self.is_awaited, self._round = True, self.pace.round()

    def requests(self) -> Iterator[Any]:
        """Yield the messages that repeat everything since the checkpoint."""
        for entry in self.answered:
            yield from [entry.request] if isinstance(entry, PendingRequest) else entry.requests()

    def start_from(self, restored: Restored) -> None:
        """Replace the checkpoint and all entries by a restore of all the worker's envs."""
        self.answered, self.checkpoint = [restored], None
        self.note_request()

    def restart(self, states: list[np.ndarray | None], assigned: Assignments) -> None:
        """Make `states` (one per env, or None) the checkpoint, and empty the journal.

        A worker answers in order, so the new checkpoint includes the effect of every entry.
        """
        envs = [env for env, state in enumerate(states) if state is not None]
        restore = m.RestoreState(envs=envs, states=[s for s in states if s is not None])
        self.checkpoint = PendingRequest(restore) if envs else None
        self.assigned, self.answered = dict(assigned), []
        self.unsaved, self.is_awaited = {}, False
