"""Tracks which client has which workers, and enforces the operator's limits."""

from __future__ import annotations

import itertools
import logging
import secrets
import time
from dataclasses import dataclass, field
from pathlib import Path

from envwire.protocol import checks, limits
from envwire.protocol import messages as m
from envwire.protocol.addresses import Address
from envwire.protocol.errors import BusyError, printable
from envwire.server.settings import ServerSettings
from envwire.server.template import Template
from envwire.server.worker_process import WorkerPlan
from envwire.system import host, machine
from envwire.system.spin import SPIN_S
from envwire.workers import binding

log = logging.getLogger("envwire.server")


@dataclass(slots=True, kw_only=True)
class WorkerRecord:
    """One running worker. `counter` is its row in `Template.counters`."""

    pid: int
    address: Address
    order: m.Order
    counter: int


@dataclass(slots=True, kw_only=True)
class Totals:
    """The steps and faults of workers that have ended."""

    steps: int = 0
    faults: int = 0


@dataclass(slots=True, kw_only=True)
class Session:
    """One client's workers. The session ends when its `connection` (a Listener's id) closes."""

    number: int
    label: str
    connection: int
    token: bytes = field(default_factory=lambda: secrets.token_bytes(16), repr=False)
    started: float = field(default_factory=time.monotonic)
    workers: dict[int, WorkerRecord] = field(default_factory=dict)
    past: Totals = field(default_factory=Totals)


class Sessions:
    """All sessions of a server.

    A worker starts or ends only when its client asks or disconnects. The server never restarts one
    by itself, because only the client can rebuild the worker's envs.

    Attributes:
        live: The open sessions, by token.
        past: The totals of the sessions that have closed.
    """

    def __init__(
        self, settings: ServerSettings, template: Template, address: Address, folder: Path
    ) -> None:
        self.live: dict[bytes, Session] = {}
        self.past = Totals()
        self.template = template
        self._settings, self.address, self._folder = settings, address, folder
        self._free_counters = list(range(len(template.counters)))
        self._session_numbers, self._worker_numbers = itertools.count(1), itertools.count(1)

    @property
    def workers(self) -> list[WorkerRecord]:
        return [worker for session in self.live.values() for worker in session.workers.values()]

    def launch(self, request: m.Launch, token: bytes, connection: int) -> m.Launched:
        """Start all of the requested workers, or none."""
        session = self.live.get(token)
        # An interrupted client may have missed the reply to an earlier Launch, and with it the
        # token. So also look the session up by connection, and end the workers that the client
        # does not know of.
        if request.keep is not None:
            on_connection = (each for each in self.live.values() if each.connection == connection)
            if session := session or next(on_connection, None):
                self._end_workers(session, sorted(session.workers.keys() - set(request.keep)))
        self._check_limits(request, new_session=session is None)
        if is_new := session is None:
            label = printable(request.label[:100])[:100]
            number = next(self._session_numbers)
            session = Session(number=number, label=label, connection=connection)
            self.live[session.token] = session
            log.info("Session %d opened by %s", session.number, label or "an unnamed client")
        assert session is not None
        session.connection = connection
        # Busy-waiting helps only while every thread has a core to itself.
        orders = [*(worker.order for worker in self.workers), *request.workers]
        spin = sum(max(order.threads, 1) for order in orders) <= host.usable_cores()
        leases: list[m.Lease] = []
        try:
            for order in request.workers:
                leases.append(self._start(session, order, SPIN_S * spin))
        except Exception:
            self._end_workers(session, [lease.worker for lease in leases])
            if is_new:
                self.close(session, "its workers could not start")
            raise
        self.template.end_standbys(session.token)  # The standbys that were not resumed above.
        return m.Launched(session=session.token, workers=leases)

    def _check_limits(self, request: m.Launch, new_session: bool) -> None:
        settings = self._settings
        checks.integer("The number of workers", len(request.workers), 1, limits.MAX_ENVS_PER_POOL)
        for order in request.workers:
            checks.integer("A worker's number of envs", order.envs, 1, limits.MAX_ENVS_PER_WORKER)
        if new_session and len(self.live) >= settings.max_sessions:
            raise BusyError(
                f"The daemon is at its limit of {settings.max_sessions} sessions. Close another "
                "pool, or ask its operator to raise --max-sessions."
            )
        used = sum(worker.order.envs for worker in self.workers)
        wanted = sum(order.envs for order in request.workers)
        if used + wanted > settings.max_envs:
            raise BusyError(
                f"{wanted} more envs are past the daemon's limit of {settings.max_envs}, with "
                f"{used} in use. Ask for fewer, or ask its operator to raise --max-envs."
            )

    def _start(self, session: Session, order: m.Order, spin_s: float) -> m.Lease:
        number = next(self._worker_numbers)
        order.game = order.game[:100]
        local, path = bool(self.address.path), f"{self._folder}/{number}"
        plan = WorkerPlan(
            order=order,
            session=session.token,
            address=Address(path=path) if local else Address(host=self.address.host),
            ports=None if local else self._settings.worker_ports,
            counter=self._free_counters[-1],
            spin_s=spin_s,
            memory_bytes=self._settings.worker_memory_bytes,
        )
        pid, address, resumed = self.template.spawn(plan)
        counter = self._free_counters.pop()
        session.workers[number] = WorkerRecord(
            pid=pid, address=address, order=order, counter=counter
        )
        return m.Lease(
            worker=number, pid=pid, path=address.path, port=address.port, resumed=resumed or None
        )

    def release(self, session: Session, request: m.Release) -> m.Released:
        """End one worker that its client has given up on."""
        if request.worker not in session.workers:
            return m.Released()
        pid = session.workers[request.worker].pid
        (code,) = self._end_workers(session, [request.worker], 0.1 if request.gone else 0.0)
        session.past.faults += 1
        how = "was ended at its client's request" if code is None else machine.describe_exit(code)
        log.warning("Session %d: worker %d (pid %d) %s", session.number, request.worker, pid, how)
        return m.Released(exit_code=code)

    def close(self, session: Session, reason: str) -> None:
        self._end_workers(session, list(session.workers))
        self.template.end_standbys(session.token)
        del self.live[session.token]
        self.past.steps += session.past.steps
        self.past.faults += session.past.faults
        log.info("Session %d closed: %s", session.number, reason)

    def _end_workers(
        self, session: Session, numbers: list[int], grace_s: float = 0.0
    ) -> list[int | None]:
        """Return each worker's exit code, or None if it was still running after `grace_s`."""
        workers = [session.workers.pop(number) for number in numbers]
        codes = self.template.end([worker.pid for worker in workers], grace_s)
        for worker in workers:
            steps, errors = self.template.counters[worker.counter, :2].tolist()
            session.past.steps += steps
            session.past.faults += errors
            self._free_counters.append(worker.counter)
            binding.remove_sockets(worker.address)
        return codes
