"""The one stepping engine: submit a request for some slots, then collect their results."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from envwire.client.recovery.recovery import Recovery
from envwire.client.state.settings import PoolSettings
from envwire.client.stepping.latest_rows import RowCopier
from envwire.client.transport import faults
from envwire.client.transport.faults import Fault, Faults
from envwire.client.transport.mailboxes import BY_MESSAGE, Mailboxes
from envwire.client.transport.memory import hand_over
from envwire.client.transport.poller import Poller
from envwire.client.transport.requests import PendingRequest, answers_of
from envwire.client.transport.worker_handle import CLOSING, SERVING, STARTING, WorkerHandle
from envwire.native.settings import fallback_reason
from envwire.protocol import messages as m
from envwire.protocol.errors import UsageError
from envwire.protocol.rows import Rows
from envwire.steppath.tasks import CLONE, RESTORE
from envwire.system import host
from envwire.system.processes import pickles
from envwire.system.spin import SPIN_S

Build = Callable[[list[int], slice], Any]  # From a worker's envs and their places in the call.
Infos = dict[int, dict[Any, Any]]  # The envs' own, by slot.
_CONSOLES_CLOSE_S = 2.0  # They have nothing to save.


@dataclasses.dataclass(slots=True)
class Results:
    """What requests have brought beside their rows, by slot. Most slots have no entry."""

    faults: Faults
    infos: Infos
    answers: dict[int, Any]  # A state, a value or a trace.

    def take(self, at: np.ndarray) -> Results:
        """Move the entries of these slots to a new `Results`."""
        if not (self.faults or self.infos or self.answers):
            return Results({}, {}, {})
        slots = at.tolist()
        return Results(*(_take(part, slots) for part in (self.faults, self.infos, self.answers)))


class Engine:
    """A slot runs one request or task at a time. Its row then lands in `latest_rows`."""

    def __init__(
        self, workers: list[WorkerHandle], settings: PoolSettings, frames: int | None
    ) -> None:
        """`frames` are those of a console's step."""
        self.workers, self.settings = workers, settings
        self._worker_of = [worker for worker in workers for _ in worker.slots]
        self.count = len(self._worker_of)
        self._tickets = np.zeros(self.count, np.int64)  # See `Mailboxes`.
        local = sum(bool(worker.server.address.path) for worker in workers)
        self.mailboxes: Mailboxes | None = None
        if workers[0].open_request.mailbox:
            self.mailboxes = Mailboxes([len(w.envs) for w in workers], frames, self._tickets)
        spare_cores = host.usable_cores() - local
        bell = self.mailboxes.wakeup_fd if self.mailboxes else None
        with host.batch_threads(spare_cores < 0):  # ZeroMQ's threads start here.
            self._poller = Poller(self._deliver, SPIN_S * (spare_cores > 0), bell)
        self.on_revoke: list[Callable[[], None]] = []  # See `Recovery`.
        self.on_close: list[Callable[[], None]] = []
        self._handovers = 0
        self.recovery = Recovery(
            workers, self._poller, self.mailboxes, settings, self._abort, self._revoke_shared_memory
        )
        # From the mailboxes' first use on, these two are their compiled `post` and `collect`.
        self._post: Any = None
        tickets = self._tickets
        self._unfinished: Callable[..., int] = lambda at, *_: int(np.count_nonzero(tickets[at]))
        self._copiers: dict[WorkerHandle, RowCopier] = {}
        self._uncollected = Results({}, {}, {})

    def start(self) -> None:
        self.recovery.start()
        schemas = [worker.schema for worker in self.workers]
        self.envs = [each for schema in schemas for each in schema.envs]
        self.names = [name for schema in schemas for name in schema.names]
        traits = [(s.declared_observation_space, s.action_space, s.reduced_row) for s in schemas]
        if any(each != traits[0] for each in traits):
            raise UsageError(
                f"{sorted(set(self.names))} differ in their spaces or screens. Make one pool for "
                "each; for games, set screen_size and leave 'screen' out of info_keys."
            )
        self.schema, self.has_cells = schemas[0], all(each.branches for each in schemas)
        self.latest_rows = Rows(self.schema.reduced_row, self.count)
        self._copiers = {worker: RowCopier(worker, self.latest_rows) for worker in self.workers}
        if self.mailboxes is not None:
            self.mailboxes.bind(self.schema, self.latest_rows.raw)
            self.may_post()  # Maps LLVM's linker, 18 MB, now and not in some later call.

    def submit(self, slots: list[int], build: Build, effect: Any = None) -> None:
        """Send one request to each worker of the ascending `slots`. See `PendingRequest.effect`."""
        self._tickets[slice(None) if len(slots) == self.count else slots] = BY_MESSAGE
        for worker, pending in self._requests(slots, build):
            pending.effect = effect
            self.recovery.send(worker, pending)

    def _requests(
        self, slots: list[int], build: Build
    ) -> Iterator[tuple[WorkerHandle, PendingRequest]]:
        start, whole = 0, len(slots) == self.count
        while start < len(slots):
            worker = self._worker_of[slots[start]]
            if whole:
                own, envs = worker.slots, worker.envs
            else:
                own = slots[start : bisect.bisect_right(slots, worker.slots[-1], start)]
                envs = [slot - worker.slots[0] for slot in own]
            yield worker, PendingRequest(build(envs, slice(start, start + len(own))), own)
            start += len(own)

    def cells(self) -> list[np.ndarray] | None:
        """Return each env's cell, if all are consoles that can be cloned and restored by tasks."""
        usable = self.has_cells and self.may_post()
        return self.mailboxes.state_buffers if usable and self.mailboxes else None

    def start_cells(self, slots: list[int], restore: Build | None = None) -> Callable[[], bool]:
        """Have these envs cloned to their cells, or restored from there, as the request would.

        The function returned waits, and says whether all went well. If not, messages must do it.
        """
        assert self.mailboxes is not None
        at, retired = np.array(slots, np.int64), self.recovery.retired
        self.mailboxes.types[at] = CLONE if restore is None else RESTORE
        self.post(at)
        done = list(self._requests(slots, restore)) if restore else []

        def finish() -> bool:
            failed = self._uncollected.take(at).faults if self.wait(at) else {}
            while any(worker.unanswered for worker, _ in done):  # An older checkpoint comes first.
                self._pump()
            if failed or self.recovery.retired != retired:
                return False
            for worker, pending in done:
                self.recovery.note_restore(worker, pending)
            return True

        return finish

    def may_post(self) -> bool:
        """Say whether tasks can take the place of messages now."""
        if (mailboxes := self.mailboxes) is None or self.recovery.lost or mailboxes.missing:
            return False
        if self._post is None:
            if fallback_reason():
                return False
            from envwire.steppath import client_code

            self._unfinished = functools.partial(client_code.collect, mailboxes.address)
            self._post = functools.partial(client_code.post, mailboxes.address)
        return True

    def post(self, at: np.ndarray) -> None:
        """Post the tasks that are written for these ascending slots."""
        if self._post(at, len(at)):
            self.recovery.count_queued_tasks()
            self._poller.catch_up()

    def hand_over(self, descriptors: list[int]) -> int:
        """Send them to every worker's side socket, and return their number. Raises OSError."""
        self._handovers += 1
        for worker in self.workers:
            assert worker.lease is not None
            hand_over(worker.lease, descriptors, self._handovers)
        return self._handovers

    def attach(self, plan: m.Attach, descriptors: list[int]) -> None:
        """Have later tasks delivered to this memory. Raises OSError."""
        assert self.mailboxes is not None
        number = self.hand_over(descriptors)
        for worker in self.workers:
            own = dataclasses.replace(plan, number=number, first_slot=worker.slots[0])
            worker.send(PendingRequest(own))
        self.mailboxes.dispatch.attachment = number

    def detach(self) -> None:
        """Count no task as delivered, not even one that is under way."""
        if self.mailboxes is not None:
            self.mailboxes.dispatch.attachment = 0

    def wait(self, at: np.ndarray) -> bool:
        """Wait for these slots, given as int64. Say whether any slot has a fault or an info."""
        poller, unfinished, count = self._poller, self._unfinished, len(at)
        while unfinished(at, count, 0):
            (self._pump if poller.failed else poller.pump)()
        return bool(self._uncollected.faults or self._uncollected.infos)

    def collect(self, at: np.ndarray) -> Results:
        self.wait(at)
        return self._uncollected.take(at)

    def ask(self, slots: list[int], build: Build) -> Results:
        self.submit(slots, build)
        return self.collect(np.array(slots, np.int64))

    def finished(self, at: np.ndarray, count: int) -> np.ndarray:
        """Wait for at least `count` of these slots, and return all that have finished."""
        self._poller.catch_up()  # Or envs that are always ready would keep the rest unseen.
        spare = len(at) - count
        while self._unfinished(at, len(at), spare) > spare or self._poller.failed:
            self._pump()
        return at[self._tickets[at] == 0]  # type: ignore[no-any-return]

    def show(self, slot: int, row: np.ndarray) -> None:
        """Make one row of a rollout's trace the slot's latest."""
        worker = self._worker_of[slot]
        self._copiers[worker].copy([slot - worker.slots[0]], row[None])

    def after_interrupt(self) -> None:
        self._uncollected = Results({}, {}, {})
        self.recovery.after_interrupt(self.latest_rows.fields["check"], self._forget_tickets)

    def _forget_tickets(self) -> None:
        self._tickets[:] = 0
        if self.mailboxes is not None:
            self.mailboxes.delivered[:] = False

    def close(self) -> list[str]:
        """Let the envs close, and return what to warn of. Their server kills what still runs."""
        with contextlib.ExitStack() as cleanup:  # In reverse, and all of it even if interrupted.
            for release in reversed(self.on_close):
                cleanup.callback(release)
            if self.mailboxes is not None:
                cleanup.callback(self.mailboxes.close)
            for copier in self._copiers.values():
                cleanup.callback(copier.forget_memory)
            for worker in self.workers:
                cleanup.callback(worker.share, None)
            cleanup.callback(self._poller.close)
            self._poller.renew()
            return self._close_envs()

    def _close_envs(self) -> list[str]:
        alive = [w for w in self.workers if w.lease and w.state in (STARTING, SERVING)]
        used = [worker for worker in alive if worker.state is SERVING and not worker.has_atari_envs]
        closing = {worker: PendingRequest(m.Close()) for worker in alive}
        for worker, pending in closing.items():
            worker.close()
            self._poller.connect(worker)
            worker.send(pending)
        start, timeout_s = time.monotonic(), self.settings.close_timeout_s
        while waiting := [w for w in alive if w.unanswered and w.state is CLOSING]:
            patient = any(worker in waiting for worker in used)
            if time.monotonic() - start > (timeout_s if patient else _CONSOLES_CLOSE_S):
                break
            self._poller.pump()
        late = f"close() took over {timeout_s:g} s (close_timeout_s), and was cut short"
        causes = {worker: late for worker in used if worker in waiting}
        for worker in used:
            if type(reply := closing[worker].reply) is m.Error:
                causes[worker] = f"a close() failed with {reply.message}"
            elif reply is None and worker.hung_up:
                causes[worker] = "its worker died in close()"
        told = {slot: Fault(0, cause) for worker, cause in causes.items() for slot in worker.slots}
        return [faults.describe(told, self.names)] if told else []

    def _pump(self) -> None:
        if failed := self._poller.failed:
            self.recovery.replace(next(iter(failed)), self.latest_rows.fields["check"])
        else:
            self._poller.pump()

    def _deliver(self, worker: WorkerHandle, pending: PendingRequest, reply: Any) -> None:
        if type(reply) is m.Result and pending.slots:
            if worker.shared is not None:
                self._copiers[worker].copy_shared(pending.request.envs, worker.shared)
            elif reply.rows is not None:
                self._copiers[worker].copy(pending.request.envs, reply.rows)
        if pending.slots:
            self._keep(worker, pending.slots, reply)
        self.recovery.note(worker, pending, reply)
        self._tickets[pending.slots] = 0

    def _keep(self, worker: WorkerHandle, slots: list[int], reply: Any) -> None:
        results = self._uncollected
        if type(reply) is m.Error:
            results.faults.update(dict.fromkeys(slots, faults.from_reply(reply)))
            return
        if type(reply) is m.Result and reply.infos is not None:
            pickled = worker.open_request.objects
            infos = map(pickles.load_info, reply.infos) if pickled else reply.infos
            results.infos.update(zip(slots, infos, strict=True))
        if (answers := answers_of(reply)) is not None:
            results.answers.update(zip(slots, answers, strict=False))
        for failure in reply.failures or ():
            results.faults[worker.slots[failure.env]] = faults.from_reply(failure)

    def _revoke_shared_memory(self) -> None:
        for retire in self.on_revoke:
            retire()

    def _abort(self, failed: Faults) -> None:
        self._uncollected.faults.update(failed)
        self._tickets[list(failed)] = 0


def _take(entries: dict[int, Any], slots: list[int]) -> dict[int, Any]:
    return {slot: entries.pop(slot) for slot in slots if slot in entries} if entries else {}
