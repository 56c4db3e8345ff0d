"""Chooses the server for a worker's replacement, and how long to wait for an absent server."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from envwire.client.transport.servers import ServerConnection
from envwire.client.transport.worker_handle import WorkerHandle

# A server that has failed or refused is avoided for this long, because asking a vanished host costs
# a timeout.
_AVOID_S = 60.0


@dataclass(slots=True)
class _Absence:
    """How long a server has been away or full.

    This is kept per server, so that its workers do not each wait out the same timeout in turn.
    """

    since: float
    last_asked: float


class Placement:
    """Tracks which of a pool's servers answer, and ranks them for a worker's restart."""

    def __init__(self, workers: list[WorkerHandle], reconnect_timeout_s: float) -> None:
        self._workers, self._timeout_s = workers, reconnect_timeout_s
        # A standalone `envwire worker` is left out: it cannot take further envs.
        servers = dict.fromkeys(worker.server for worker in workers)
        self._servers = [server for server in servers if server.is_server]
        self._absences: dict[ServerConnection, _Absence] = {}
        self._refusals: dict[tuple[WorkerHandle, ServerConnection], float] = {}

    def choices(self, worker: WorkerHandle) -> Iterator[ServerConnection]:
        """Yield the servers to try for this worker, best first.

        The worker's own server is the only choice until that server has been absent for its
        `grace_s()`. Then the others follow, with the fewest envs per core first, and a server that
        failed recently goes last. The caller must call `answered`, `failed` or `refused` before it
        takes the next choice.
        """
        home = worker.server
        if asked_first := not (self._failed_recently(home) and self._grace_is_over(home)):
            yield home
        if asked_first and not self._grace_is_over(home):
            return
        envs: Counter[ServerConnection] = Counter()
        for each in self._workers:
            envs[each.server] += len(each.slots)
        others = [s for s in self._servers if s is not home and not self._has_refused(worker, s)]
        others.sort(key=lambda s: (self._failed_recently(s), envs[s] / max(1, s.welcome.cores)))
        yield from others
        if not asked_first:
            yield home

    def answered(self, server: ServerConnection) -> None:
        """Record that the server has provided a process."""
        self._absences.pop(server, None)
        if server.is_server and server not in self._servers:
            self._servers.append(server)

    def failed(self, server: ServerConnection) -> None:
        """Record that the server is unreachable or full."""
        now = time.monotonic()
        self._absences.setdefault(server, _Absence(now, now)).last_asked = now

    def refused(self, worker: WorkerHandle, server: ServerConnection) -> None:
        """Record that the server provided a process, which could not make this worker's envs."""
        self._refusals[worker, server] = time.monotonic()

    def is_overdue(self, server: ServerConnection) -> bool:
        """Return whether the server has been absent for all of `reconnect_timeout_s`."""
        absence = self._absences.get(server)
        return absence is not None and time.monotonic() - absence.since >= self._timeout_s

    def _grace_is_over(self, server: ServerConnection) -> bool:
        absence = self._absences.get(server)
        return absence is not None and (
            self.is_overdue(server) or time.monotonic() - absence.since >= server.grace_s()
        )

    def _failed_recently(self, server: ServerConnection) -> bool:
        absence = self._absences.get(server)
        return absence is not None and time.monotonic() - absence.last_asked < _AVOID_S

    def _has_refused(self, worker: WorkerHandle, server: ServerConnection) -> bool:
        return time.monotonic() - self._refusals.get((worker, server), -_AVOID_S) < _AVOID_S
