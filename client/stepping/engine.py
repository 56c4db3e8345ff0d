"""The one stepping engine: submit an operation for some slots, then collect some."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import logging
import time
from collections.abc import Callable
from typing import Any

from envwire.client.recovery.journal import PendingRequest, narrowed
from envwire.client.recovery.recovery import GaveUpError, Recovery
from envwire.client.state.settings import PoolSettings
from envwire.client.transport import faults
from envwire.client.transport.faults import Fault
from envwire.client.transport.poller import Poller
from envwire.client.transport.worker_handle import BARE, WorkerHandle
from envwire.protocol import messages as m
from envwire.protocol.errors import ErrorCode, UsageError, printable
from envwire.protocol.rows import Rows
from envwire.system import machine
from envwire.system.spin import SPIN_S

log = logging.getLogger("envwire.client")

Build = Callable[[list[int], slice], Any]  # From a worker's envs and their places in the call.
_REVIVES = (m.Reset, m.RestoreState)
_CLOSE_TIMEOUT_S = 2.0
_FEW_CORES = 4


class Engine:
    """A slot runs one operation at a time. Its outcome waits in these, by slot:

    `stage` (its row), `infos`, `answers` (a state, a value or a trace) and `faults`.
    """

    def __init__(self, workers: list[WorkerHandle], settings: PoolSettings) -> None:
        self.workers, self._settings = workers, settings
        local = sum(bool(worker.server.address.path) for worker in workers)
        cores = machine.usable_cores()
        spare_cores = cores - local
        with machine.batch_threads(spare_cores < 0):  # ZeroMQ's threads start here.
            self._poller = Poller(self._deliver, SPIN_S * (spare_cores > 0))
        self._recovery = Recovery(self._poller, settings)
        self._worker_of = [worker for worker in workers for _ in worker.slots]
        self.count = len(self._worker_of)
        # Waking for a reply costs more than handling it. So while more envs than this are awaited
        # replies may gather, unless there are so many cores that it is they who wait for us.
        self._crowd = cores * self.count // len(workers) if cores <= _FEW_CORES else self.count
        self.infos: dict[int, dict[Any, Any]] = {}
        self.answers: dict[int, Any] = {}
        self.faults: dict[int, Fault] = {}
        self.lost: dict[int, Fault] = {}  # Envs whose episode no worker holds any more.
        self.recoveries = 0
        self.notices: list[str] = []  # Warned of later: a warning may be set to raise.
        self._started: set[int] = set()
        self._busy: set[int] = set()
        self._awaited: set[int] = set()
        self._queue: dict[int, None] = {}

    def start(self) -> None:
        self._recovery.start(self.workers)
        schemas = [worker.schema for worker in self.workers]
        self.envs = [each for schema in schemas for each in schema.envs]
        self.names = [printable(each.name[:100]) for each in self.envs]
        traits = [(s.observation_space, s.action_space, s.staged_row) for s in schemas]
        if any(each != traits[0] for each in traits):
            raise UsageError(
                f"{sorted(set(self.names))} differ in their spaces or screens. Make one pool for "
                "each; for games, set screen_size and leave 'screen' out of info_keys."
            )
        self.schema = schemas[0]
        self.stage = Rows(self.schema.staged_row, self.count)
        for worker in self.workers:
            worker.attach(self.stage)

    def submit(self, slots: list[int], build: Build, queued: bool = False) -> None:
        """Send one request to each worker of the ascending `slots`."""
        self._busy.update(slots)
        start, whole = 0, len(slots) == self.count
        while start < len(slots):
            worker = self._worker_of[slots[start]]
            if whole:
                own, envs = worker.slots, worker.envs
            else:
                own = slots[start : bisect.bisect_right(slots, worker.slots[-1], start)]
                envs = [slot - worker.slots[0] for slot in own]
            job = PendingRequest(build(envs, slice(start, start + len(own))), own, queued)
            start += len(own)
            if self.lost or not worker.ready:
                self._send_with_care(worker, job)
            else:
                self._send(worker, job)

    def skip(self, slots: list[int]) -> None:
        """Queue slots that have nothing to do."""
        self._queue.update(dict.fromkeys(slots))

    def collect(self, slots: list[int]) -> None:
        self._awaited = awaited = self._busy.intersection(slots)
        while awaited:
            if len(awaited) > self._crowd:
                self._poller.doze(self._worker_of[max(awaited)])
            self._pump()
        if self._queue:
            for slot in slots:
                self._queue.pop(slot, None)

    def first(self, count: int) -> list[int]:
        """Return the `count` queued slots that finished first, so that none starves."""
        if len(self._queue) >= count:  # Or envs that are always ready would keep the rest unseen.
            self._poller.catch_up()
        while len(self._queue) < count or self._poller.faulty:
            self._pump()
        return list(itertools.islice(self._queue, count))

    def take_faults(self, slots: list[int]) -> dict[int, Fault]:
        if not self.faults:
            return {}
        return {slot: self.faults.pop(slot) for slot in slots if slot in self.faults}

    def restage(self, slot: int, row: Any) -> None:
        """Put one row of a rollout's trace on the stage."""
        worker = self._worker_of[slot]
        worker.stage([slot - worker.slots[0]], row[None])

    def _pump(self) -> None:
        poller = self._poller
        if poller.faulty:
            self._repair(next(iter(poller.faulty)))
        else:
            poller.pump()

    def _send(self, worker: WorkerHandle, job: PendingRequest) -> None:
        worker.send(job)
        if worker.journal is not None and worker.journal.count(job):
            worker.send(PendingRequest(m.CloneState(envs=worker.envs), []))

    def _send_with_care(
        self, worker: WorkerHandle, job: PendingRequest, again: bool = False
    ) -> None:
        """Send what can be sent, and end the rest with the fault that lost its env."""
        request = job.request
        if not worker.ready and type(request) in _REVIVES:
            self._revive(worker)
        possible = [
            position
            for position, slot in enumerate(job.slots)
            if worker.ready and (slot not in self.lost or _revives(request, position))
        ]
        if len(possible) < len(job.slots):
            kept = [job.slots[position] for position in possible]
            dropped = [slot for slot in job.slots if slot not in kept]
            self.faults.update({slot: self.lost[slot] for slot in dropped})
            self._finish(dropped, job.queued)
            job = dataclasses.replace(job, request=narrowed(request, possible), slots=kept)
        if job.slots:
            worker.send(job) if again else self._send(worker, job)

    def _deliver(self, worker: WorkerHandle, job: PendingRequest, reply: Any) -> None:
        if not worker.ready:  # The supervisor is waiting for it.
            job.reply = reply
            return
        if reply is BARE and type(job.request) is m.Step:
            worker.stage_shared(job.request.envs)
            if worker.journal is not None:
                worker.journal.jobs.append(job)
            worker.failures = 0
            self._finish(job.slots, job.queued)
            return
        request, slots, kind = job.request, job.slots, type(reply)
        if not slots:
            if worker.journal is not None and type(request) is m.CloneState:
                worker.journal.restart(reply.states if kind is m.States else [])
            return
        if kind is m.Error:
            self.faults.update(dict.fromkeys(slots, _fault(reply)))
            self._finish(slots, job.queued)
            return
        if kind is m.Result:
            if worker.shared is None:
                worker.stage(request.envs, reply.rows)
            else:
                worker.stage_shared(request.envs)
            if reply.infos is not None:
                self.infos.update(zip(slots, reply.infos, strict=True))
        if type(request) is not m.Step:
            self._note(worker, job, reply)
        for failure in reply.failures or ():
            slot = worker.slots[failure.env]
            self.faults[slot] = fault = _fault(failure)
            if kind is m.Result and not fault.harmless:
                self._started.discard(slot)
        if worker.journal is not None and type(request) not in (m.CloneState, m.Render):
            worker.journal.jobs.append(job)
        # Where faults truncate, a reset follows each one and proves nothing.
        if type(request) is not m.Reset or self._settings.on_fault != "truncate":
            worker.failures = 0
        self._finish(slots, job.queued)

    def _note(self, worker: WorkerHandle, job: PendingRequest, reply: Any) -> None:
        request, failed = job.request, {failure.env for failure in reply.failures or ()}
        answers = worker.answers_of(reply)
        for position, (env, slot) in enumerate(zip(request.envs, job.slots, strict=True)):
            if answers is not None:
                self.answers[slot] = answers[position]
            if env not in failed and type(request) in _REVIVES:
                self._started.add(slot)
                self.lost.pop(slot, None)
            elif env not in failed and type(request) is m.SetAttr:
                worker.attributes[env, request.name] = request.values[position]

    def _finish(self, slots: list[int], queued: bool) -> None:
        self._busy.difference_update(slots)
        self._awaited.difference_update(slots)
        if queued:
            self.skip(slots)

    def _repair(self, worker: WorkerHandle) -> None:
        unanswered, began = list(worker.pending), time.monotonic()
        fault = self._recovery.retire(worker)
        if worker.journal is not None:
            try:
                checks = self._recovery.rebuild(worker, fault, replay=True)
            except GaveUpError as failure:
                fault = failure.fault
            else:
                self._resume(worker, fault, checks, unanswered, time.monotonic() - began)
                return
        worker.pending.clear()
        self.lost.update(dict.fromkeys(worker.slots, fault))
        for job in unanswered:
            self.faults.update(dict.fromkeys(job.slots, fault))
            self._finish(job.slots, job.queued)

    def _resume(
        self,
        worker: WorkerHandle,
        fault: Fault,
        checks: dict[int, int],
        unanswered: list[PendingRequest],
        took_s: float,
    ) -> None:
        expected = self.stage.fields["check"]
        cause = f"{fault.cause}, and the episode could not be replayed (the env is not "
        cause += "deterministic, or its action log is past the cap)"
        for env, slot in enumerate(worker.slots):
            if slot in self._started and checks.get(env) != expected[slot]:
                self.lost.setdefault(slot, Fault(fault.code, cause, unreplayable=True))
        worker.ready = True
        for job in unanswered:
            self._send_with_care(worker, job, again=True) if job.slots else worker.send(job)
        self.recoveries += 1
        told = faults.describe(dict.fromkeys(worker.slots, fault), self.names)
        log.info("%s Replaced in %.3f s.", told, took_s)
        self.notices.append(f"{told} A new worker took over.")

    def _revive(self, worker: WorkerHandle) -> None:
        """Give a link that is down a worker with fresh envs, if its budget allows."""
        if time.monotonic() < worker.retry_at and self._settings.on_fault == "truncate":
            return
        if worker.retry_at:
            worker.retry_at, worker.failures = 0.0, 0
        try:
            self._recovery.rebuild(worker, self.lost[worker.slots[0]], replay=False)
        except GaveUpError as failure:
            self.lost.update(dict.fromkeys(worker.slots, failure.fault))
            return
        if worker.journal is not None:
            worker.journal.restart([])
        worker.ready = True

    def heal(self) -> None:
        """Forget every operation under way, after an interrupt that may have struck anywhere.

        Each worker finishes what it has received. Anything older that still reaches it has too
        low an id, and is refused.
        """
        self._poller.renew()
        for outcome in (self._busy, self._queue, self.faults, self.infos, self.answers):
            outcome.clear()
        for worker in self.workers:
            fault = worker.fault
            worker.pending.clear()
            if worker.ready and fault is None:
                self._poller.connect(worker)
                worker.send(
                    PendingRequest(
                        m.CloneState(envs=worker.envs) if worker.journal else m.Ping(), []
                    )
                )
            elif worker.lease is not None or not self.lost.keys() >= set(worker.slots):
                self._poller.fail(worker, ErrorCode.CRASH, "was being replaced at an interrupt")
                self._repair(worker)

    def close(self) -> None:
        """Let the envs close. Whatever is still running afterwards, its server kills."""
        try:
            self._poller.renew()
            closing = [worker for worker in self.workers if worker.lease and worker.fault is None]
            for worker in closing:
                worker.ready = False
                self._poller.connect(worker)
                worker.send(PendingRequest(m.Close(), []))
            deadline = time.monotonic() + _CLOSE_TIMEOUT_S
            while time.monotonic() < deadline and any(
                worker.pending and worker.fault is None for worker in closing
            ):
                self._poller.pump()
        finally:
            self._poller.close()
            for worker in self.workers:
                worker.forget_memory()


def _revives(request: Any, position: int) -> bool:
    """Say whether this part of a request needs nothing of the env's past."""
    if type(request) is m.Reset:
        return request.seeds[position] is not None
    return type(request) is m.RestoreState


def _fault(told: m.Error | m.Failure) -> Fault:
    known = ErrorCode.STEP_ERROR <= told.code <= max(ErrorCode)
    return Fault(told.code if known else ErrorCode.PROTOCOL, told.message, told.traceback)
