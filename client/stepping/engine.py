"""The one stepping engine: submit a request for some slots, then collect their results."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from envwire.client.recovery.recovery import Recovery
from envwire.client.state.settings import PoolSettings
from envwire.client.stepping.latest_rows import RowCopier
from envwire.client.transport import faults
from envwire.client.transport.faults import Faults
from envwire.client.transport.poller import Poller
from envwire.client.transport.requests import PendingRequest, answers_of
from envwire.client.transport.worker_handle import BARE, CLOSING, SERVING, STARTING, WorkerHandle
from envwire.protocol import messages as m
from envwire.protocol.errors import UsageError
from envwire.protocol.rows import Rows
from envwire.system import machine
from envwire.system.spin import SPIN_S

Build = Callable[[list[int], slice], Any]  # From a worker's envs and their places in the call.
Infos = dict[int, dict[Any, Any]]  # The envs' own, by slot.
_CLOSE_TIMEOUT_S = 2.0
_FEW_CORES = 4


@dataclasses.dataclass(slots=True)
class Results:
    """What requests have brought beside their rows, by slot. Most slots have no entry."""

    faults: Faults
    infos: Infos
    answers: dict[int, Any]  # A state, a value or a trace.

    def take(self, slots: list[int]) -> Results:
        """Move the entries of these slots to a new `Results`."""
        if not (self.faults or self.infos or self.answers):
            return Results({}, {}, {})
        return Results(*(_take(part, slots) for part in (self.faults, self.infos, self.answers)))


class Engine:
    """A slot runs one request at a time. Its row lands in `latest_rows` when the reply arrives."""

    def __init__(self, workers: list[WorkerHandle], settings: PoolSettings) -> None:
        self.workers = workers
        local = sum(bool(worker.server.address.path) for worker in workers)
        cores = machine.usable_cores()
        spare_cores = cores - local
        with machine.batch_threads(spare_cores < 0):  # ZeroMQ's threads start here.
            self._poller = Poller(self._deliver, SPIN_S * (spare_cores > 0))
        self.recovery = Recovery(workers, self._poller, settings, self._abort)
        self._worker_of = [worker for worker in workers for _ in worker.slots]
        self.count = len(self._worker_of)
        # Waking for a reply costs more than handling it. So while more envs than this are awaited
        # replies may gather, unless there are so many cores that it is they who wait for us.
        self._crowd = cores * self.count // len(workers) if cores <= _FEW_CORES else self.count
        self._copiers: dict[WorkerHandle, RowCopier] = {}
        self._uncollected = Results({}, {}, {})
        self._busy: set[int] = set()
        self._awaited: set[int] = set()
        self._queue: dict[int, None] = {}  # Finished slots that `first` may choose, oldest first.

    def start(self) -> None:
        self.recovery.start()
        schemas = [worker.schema for worker in self.workers]
        self.envs = [each for schema in schemas for each in schema.envs]
        self.names = [name for schema in schemas for name in schema.names]
        traits = [(s.observation_space, s.action_space, s.reduced_row) for s in schemas]
        if any(each != traits[0] for each in traits):
            raise UsageError(
                f"{sorted(set(self.names))} differ in their spaces or screens. Make one pool for "
                "each; for games, set screen_size and leave 'screen' out of info_keys."
            )
        self.schema = schemas[0]
        self.latest_rows = Rows(self.schema.reduced_row, self.count)
        self._copiers = {worker: RowCopier(worker, self.latest_rows) for worker in self.workers}

    def submit(self, slots: list[int], build: Build, queued: bool = False) -> None:
        """Send one request to each worker of the ascending `slots`."""
        self._busy.update(slots)
        start, whole, send = 0, len(slots) == self.count, self.recovery.send
        while start < len(slots):
            worker = self._worker_of[slots[start]]
            if whole:
                own, envs = worker.slots, worker.envs
            else:
                own = slots[start : bisect.bisect_right(slots, worker.slots[-1], start)]
                envs = [slot - worker.slots[0] for slot in own]
            send(worker, PendingRequest(build(envs, slice(start, start + len(own))), own, queued))
            start += len(own)

    def skip(self, slots: list[int]) -> None:
        """Queue slots that have nothing to do."""
        self._queue.update(dict.fromkeys(slots))

    def collect(self, slots: list[int]) -> Results:
        self._awaited = awaited = self._busy.intersection(slots)
        while awaited:
            if len(awaited) > self._crowd:
                self._poller.doze(self._worker_of[max(awaited)])
            self._pump()
        if self._queue:
            for slot in slots:
                self._queue.pop(slot, None)
        return self._uncollected.take(slots)

    def ask(self, slots: list[int], build: Build) -> Results:
        self.submit(slots, build)
        return self.collect(slots)

    def first(self, count: int) -> list[int]:
        """Return the `count` queued slots that finished first, so that none starves."""
        if len(self._queue) >= count:  # Or envs that are always ready would keep the rest unseen.
            self._poller.catch_up()
        while len(self._queue) < count or self._poller.failed:
            self._pump()
        return list(itertools.islice(self._queue, count))

    def show(self, slot: int, row: np.ndarray) -> None:
        """Make one row of a rollout's trace the slot's latest."""
        worker = self._worker_of[slot]
        self._copiers[worker].copy([slot - worker.slots[0]], row[None])

    def after_interrupt(self) -> None:
        self._busy.clear()
        self._queue.clear()
        self._uncollected = Results({}, {}, {})
        self.recovery.after_interrupt(self.latest_rows.fields["check"])

    def close(self) -> None:
        """Let the envs close. Whatever is still running afterwards, its server kills."""
        try:
            self._poller.renew()
            alive = [w for w in self.workers if w.lease and w.state in (STARTING, SERVING)]
            for worker in alive:
                worker.close()
                self._poller.connect(worker)
                worker.send(PendingRequest(m.Close()))
            deadline = time.monotonic() + _CLOSE_TIMEOUT_S
            while time.monotonic() < deadline and any(
                worker.unanswered and worker.state is CLOSING for worker in alive
            ):
                self._poller.pump()
        finally:
            self._poller.close()
            for worker in self.workers:
                worker.share(None)
            for copier in self._copiers.values():
                copier.forget_memory()

    def _pump(self) -> None:
        if failed := self._poller.failed:
            self.recovery.replace(next(iter(failed)), self.latest_rows.fields["check"])
        else:
            self._poller.pump()

    def _deliver(self, worker: WorkerHandle, pending: PendingRequest, reply: Any) -> None:
        if type(reply) is m.Result:
            if worker.shared is not None:
                self._copiers[worker].copy_shared(pending.request.envs, worker.shared)
            elif reply.rows is not None:
                self._copiers[worker].copy(pending.request.envs, reply.rows)
        if reply is not BARE and pending.slots:
            self._keep(worker, pending.slots, reply)
        self.recovery.note(worker, pending, reply)
        self._finish(pending.slots, pending.queued)

    def _keep(self, worker: WorkerHandle, slots: list[int], reply: Any) -> None:
        results = self._uncollected
        if type(reply) is m.Error:
            results.faults.update(dict.fromkeys(slots, faults.told(reply)))
            return
        if type(reply) is m.Result and reply.infos is not None:
            results.infos.update(zip(slots, reply.infos, strict=True))
        if (answers := answers_of(reply)) is not None:
            results.answers.update(zip(slots, answers, strict=False))
        for failure in reply.failures or ():
            results.faults[worker.slots[failure.env]] = faults.told(failure)

    def _abort(self, failed: Faults, queued: bool) -> None:
        self._uncollected.faults.update(failed)
        self._finish(list(failed), queued)

    def _finish(self, slots: list[int], queued: bool) -> None:
        self._busy.difference_update(slots)
        self._awaited.difference_update(slots)
        if queued:
            self.skip(slots)


def _take(entries: dict[int, Any], slots: list[int]) -> dict[int, Any]:
    return {slot: entries.pop(slot) for slot in slots if slot in entries} if entries else {}
