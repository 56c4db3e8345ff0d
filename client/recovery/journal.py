"""What it takes to rebuild one worker's envs: a checkpoint, and the requests answered since."""

from __future__ import annotations

import dataclasses
import time
from typing import Any

import numpy as np

from envwire.protocol import messages as m

# A replay takes half the interval between checkpoints, on average, so a worker with more envs gets
# a shorter one. At the shortest, checkpoints cost about 1% of an Atari run.
_ENV_STEPS, _LONGEST, _SHORTEST = 768, 128, 96
# Fast envs go on by the clock, because their checkpoints cost many steps and their replays little.
_SECONDS, _MAX_STEPS, _MAX_BYTES = 0.1, 2048, 32 << 20
_PER_ENV = ("envs", "seeds", "keep_game", "pool_prologue", "states", "values")


@dataclasses.dataclass(slots=True)
class PendingRequest:
    """A request, and what became of it."""

    request: Any
    slots: list[int]  # The pool's indices of the request's envs; empty for the link's own jobs.
    queued: bool = False  # Its envs join the queue that `recv` takes from.
    id: int = 0
    size: int = 0
    strikes: int = 0  # How many workers in a row failed while it was their turn.
    reply: Any = None


class Journal:
    def __init__(self, envs: int) -> None:
        self.interval = min(max(_ENV_STEPS // envs, _SHORTEST), _LONGEST)
        self.checkpoint: PendingRequest | None = None
        self.jobs: list[PendingRequest] = []
        self._steps = self._bytes = 0
        self._since = time.monotonic()

    def count(self, job: PendingRequest) -> bool:
        """Note a job as sent, and say whether a checkpoint should follow it."""
        request = job.request
        self._steps += request.actions[0].shape[1] if type(request) is m.Rollout else 1
        self._bytes += job.size
        due = (
            self._steps >= self.interval
            and (self._steps >= _MAX_STEPS or time.monotonic() - self._since >= _SECONDS)
        ) or self._bytes >= _MAX_BYTES
        if due:
            self._steps = self._bytes = 0
            self._since = time.monotonic()
        return due

    def restart(self, states: list[np.ndarray | None]) -> None:
        """Replies come in order, so a checkpoint covers every job that is in the journal."""
        envs = [env for env, state in enumerate(states) if state is not None]
        kept = [state for state in states if state is not None]
        self.checkpoint = (
            PendingRequest(m.RestoreState(envs=envs, states=kept), []) if envs else None
        )
        self.jobs = []


def narrowed(request: Any, positions: list[int]) -> Any:
    """Return the same request for only some of its envs."""
    fields = {name: getattr(request, name) for name in request.__slots__}
    for name, items in fields.items():
        if items is None:
            continue
        if name in _PER_ENV:
            fields[name] = [items[position] for position in positions]
        elif name == "actions":
            fields[name] = [leaf[positions] for leaf in items]
        elif name == "prologue":
            fields[name] = items[positions]
    return type(request)(**fields)
