"""Decides which server is asked for a handle's next process, and how long one is waited for."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from envwire.client.transport.servers import ServerConnection
from envwire.client.transport.worker_handle import WorkerHandle

_DOUBT_S = 60.0  # Asking a host that has vanished costs a timeout, so for this long it comes last.


@dataclass(slots=True)
class _Absence:
    """It belongs to the server, or each of its workers would wait again in turn."""

    since: float
    last_asked: float


class Placement:
    def __init__(self, workers: list[WorkerHandle], reconnect_timeout_s: float) -> None:
        self._workers, self._timeout_s = workers, reconnect_timeout_s
        # A worker that stands alone has room for no more than the envs that it began with.
        self._servers = [
            s for s in dict.fromkeys(worker.server for worker in workers) if s.is_server
        ]
        self._absences: dict[ServerConnection, _Absence] = {}
        self._refusals: dict[tuple[WorkerHandle, ServerConnection], float] = {}

    def choices(self, worker: WorkerHandle) -> Iterator[ServerConnection]:
        """Yield the worker's own server and, once that has had its grace, the least loaded others.

        The caller reports how each has fared before it takes the next.
        """
        home = worker.server
        if asked_first := not (self._is_doubted(home) and self._had_grace(home)):
            yield home
        if asked_first and not self._had_grace(home):
            return
        envs: Counter[ServerConnection] = Counter()
        for each in self._workers:
            envs[each.server] += len(each.slots)
        others = [s for s in self._servers if s is not home and not self._has_refused(worker, s)]
        others.sort(key=lambda s: (self._is_doubted(s), envs[s] / max(1, s.welcome.cores)))
        yield from others
        if not asked_first:
            yield home

    def answered(self, server: ServerConnection) -> None:
        self._absences.pop(server, None)

    def failed(self, server: ServerConnection) -> None:
        """Note that it is away or full."""
        now = time.monotonic()
        self._absences.setdefault(server, _Absence(now, now)).last_asked = now

    def refused(self, worker: WorkerHandle, server: ServerConnection) -> None:
        """Note that it gave a process, which could not make the worker's envs."""
        self._refusals[worker, server] = time.monotonic()

    def is_overdue(self, server: ServerConnection) -> bool:
        absence = self._absences.get(server)
        return absence is not None and time.monotonic() - absence.since >= self._timeout_s

    def _had_grace(self, server: ServerConnection) -> bool:
        absence = self._absences.get(server)
        return absence is not None and (
            self.is_overdue(server) or time.monotonic() - absence.since >= server.grace_s()
        )

    def _is_doubted(self, server: ServerConnection) -> bool:
        absence = self._absences.get(server)
        return absence is not None and time.monotonic() - absence.last_asked < _DOUBT_S

    def _has_refused(self, worker: WorkerHandle, server: ServerConnection) -> bool:
        return time.monotonic() - self._refusals.get((worker, server), -_DOUBT_S) < _DOUBT_S
