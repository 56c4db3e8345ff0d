"""Keeps a pool's envs alive: logs what each worker does, and replays it in a replacement."""

from __future__ import annotations

import dataclasses
import functools
import logging
import time
from collections.abc import Callable
from typing import Any

from envwire.client.recovery.journal import MAX_BYTES, Assignments, Journal, Tasks
from envwire.client.recovery.launcher import Launcher, WorkerFailedError
from envwire.client.recovery.pace import Pace
from envwire.client.recovery.replay import Replay
from envwire.client.state.settings import PoolSettings
from envwire.client.transport import faults
from envwire.client.transport.faults import Fault, Faults
from envwire.client.transport.mailboxes import Mailboxes
from envwire.client.transport.poller import Poller
from envwire.client.transport.requests import PendingRequest, narrowed
from envwire.client.transport.worker_handle import DOWN, FAILED, SERVING, WorkerHandle
from envwire.protocol import limits
from envwire.protocol import messages as m
from envwire.protocol.errors import Error, ErrorCode

log = logging.getLogger("envwire.client")

# A kill can hit any request once. One that three workers in a row fail at is the cause itself.
_MAX_STRIKES = 3
_REST_S = 60.0  # How long on_fault="truncate" leaves a worker alone once it has given up.
_CHECKPOINTING = (m.CloneState, m.Commit)
_REVIVES = (m.Reset, m.RestoreState, m.Branch)


@dataclasses.dataclass(slots=True)
class _History:
    """Of one handle, across its generations."""

    journal: Journal | None
    assigned: Assignments = dataclasses.field(default_factory=dict)
    failures: int = 0  # In a row, with no progress between them.
    gave_up_at: float | None = None


class _GaveUpError(Exception):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault


class Recovery:
    """Journals each worker's requests, and replaces a worker that fails.

    Every request passes through `send`, and every reply through `note`. Each request is answered in
    the end, by a replacement worker if need be. If that is impossible, `abort` is called with a
    fault for each of the request's slots.

    `revoke_shared_memory` must move the pool to memory that the present workers cannot write to. It
    is called at every failure, because a worker that timed out may still be running.
    """

    def __init__(
        self,
        workers: list[WorkerHandle],
        poller: Poller,
        mailboxes: Mailboxes | None,
        settings: PoolSettings,
        abort: Callable[[Faults], None],
        revoke_shared_memory: Callable[[], None],
    ) -> None:
        self._poller, self._settings, self._abort = poller, settings, abort
        self._revoke_shared_memory = revoke_shared_memory
        self._launcher = Launcher(workers, poller, mailboxes, settings)
        replays = settings.on_fault == "recover"
        self._histories = {w: _History(Journal(len(w.envs)) if replays else None) for w in workers}
        self._running: set[int] = set()  # Slots with an episode, which a replay must arrive at.
        self.notices: list[str] = []  # For the caller to warn of: a warning may be set to raise.
        self.lost: Faults = {}  # Slots whose episode no worker holds any more.
        self.count = 0  # Of workers that were replaced and replayed.
        self.retired = 0  # Of all that ever failed.

    def start(self) -> None:
        """Bring up a new pool's workers. Any failure is raised."""
        try:
            self._launcher.start_all()
        except WorkerFailedError:
            worker = next(worker for worker in self._histories if worker.state is FAILED)
            names = {spec.index: spec.name for spec in worker.open_request.envs}
            lost = dict.fromkeys(worker.slots, self._launcher.retire(worker)[0])
            raise faults.as_error(lost, names, "It failed while making its envs.") from None
        pace = Pace()
        for worker, history in self._histories.items():
            worker.serve()
            if history.journal is not None and worker.schema.takes_checkpoints:
                history.journal.pace = pace
            self._ask_for_standby(worker)

    def journal_of(self, worker: WorkerHandle) -> Journal | None:
        return self._histories[worker].journal

    def take_notices(self) -> list[str]:
        notices, self.notices = self.notices, []
        return notices

    # While all is well

    def send(self, worker: WorkerHandle, pending: PendingRequest) -> None:
        if self.lost or worker.state is DOWN:
            pending = self._without_lost(worker, pending)
            if not pending.slots:
                return
        worker.send(pending)
        request, size = pending.request, pending.size
        if type(request) is m.Branch:
            size = len(request.envs) * limits.CELL_BYTES
        elif type(request) is m.Reset and None in request.seeds:
            # Another process may not seed its envs as this one has, so a checkpoint must follow.
            unseeded = (
                s for s, seed in zip(pending.slots, request.seeds, strict=True) if seed is None
            )
            size = size if self._running.issuperset(unseeded) else MAX_BYTES
        self._count(worker, request.actions[0].shape[1] if type(request) is m.Rollout else 1, size)

    def count_queued_tasks(self) -> None:
        """Call this whenever a mailbox's queue is full."""
        for worker, history in self._histories.items():
            if (
                mailbox := worker.mailbox
            ) is not None and mailbox.view.runs >= m.MAILBOX_TASKS_PER_ENV:
                self._count(worker, *mailbox.update_log(history.journal is not None))

    def note_restore(self, worker: WorkerHandle, pending: PendingRequest) -> None:
        """Take a RestoreState as answered, for which the worker's last tasks have stood in."""
        assert worker.mailbox is not None
        if len(pending.slots) == len(worker.slots):  # Then a replay can skip the tasks before it.
            worker.mailbox.drop_log()
        pending.id, pending.tasks = -1, worker.mailbox.view.count
        self.note(worker, pending, m.Result())
        self._count(worker, 0, len(pending.slots) * limits.CELL_BYTES)

    def _count(self, worker: WorkerHandle, steps: int, size: int) -> None:
        journal = self._histories[worker].journal
        if journal is not None and journal.count(steps, size) and not journal.is_awaited:
            self._ask_for_checkpoint(worker, journal)

    def _ask_for_checkpoint(self, worker: WorkerHandle, journal: Journal) -> None:
        request = m.CloneState(envs=worker.envs)
        if journal.pace is not None:
            request.checkpoint, request.keep = next(journal.pace.numbers), worker.checkpoint
        worker.send(PendingRequest(request))
        journal.note_request()

    def _ask_for_standby(self, worker: WorkerHandle) -> None:
        """Checkpoint new Gymnasium envs at once: making them again could give other envs."""
        if (journal := self._histories[worker].journal) is not None and journal.pace is not None:
            self._ask_for_checkpoint(worker, journal)

    def _adopt_checkpoint(self, worker: WorkerHandle, request: m.CloneState, reply: Any) -> None:
        history = self._histories[worker]
        if (journal := history.journal) is None:
            return
        worker.checkpoint = 0  # An interrupt must not leave the number with another's journal.
        journal.restart(getattr(reply, "states", []), history.assigned)
        if journal.pace is None or request.checkpoint is None:
            return
        if type(reply) is m.Error:
            journal.unsaved = dict.fromkeys(worker.envs, reply.message)
            return
        failures = (f for f in reply.failures or () if f.code != ErrorCode.NEEDS_RESET)
        journal.unsaved = {failure.env: failure.message for failure in failures}
        journal.no_standby = reply.no_standby or ""
        journal.pace.note_cost(worker, worker.server, reply.cost_s or 0.0)
        worker.checkpoint = request.checkpoint
        worker.send(PendingRequest(m.Commit(checkpoint=request.checkpoint)))

    def _journal_tasks(self, worker: WorkerHandle, stop: int) -> None:
        """Move those before number `stop`, which have been played, from the mailbox's log."""
        mailbox, journal = worker.mailbox, self._histories[worker].journal
        if mailbox and journal and (raw := mailbox.take_log(stop)) is not None:
            journal.answered.append(Tasks(raw, mailbox.form))

    def note(self, worker: WorkerHandle, pending: PendingRequest, reply: Any) -> None:
        history, kind = self._histories[worker], type(pending.request)
        journal = history.journal
        self._journal_tasks(worker, pending.tasks)
        if not pending.slots:
            if kind is m.CloneState:
                self._adopt_checkpoint(worker, pending.request, reply)
            return
        if type(reply) is m.Error:
            return
        self._note_envs(worker, pending, reply)
        if journal is not None and pending.id and kind not in (m.CloneState, m.Render):
            journal.answered.append(pending.effect(pending.request) if pending.effect else pending)
        # Where faults truncate, a reset follows each one and proves nothing.
        if kind is not m.Reset or self._settings.on_fault != "truncate":
            history.failures = 0

    def _note_envs(self, worker: WorkerHandle, pending: PendingRequest, reply: Any) -> None:
        request, failed = pending.request, {each.env: each for each in reply.failures or ()}
        for env, failure in failed.items():
            if type(reply) is m.Result and not faults.from_reply(failure).harmless:
                self._running.discard(worker.slots[env])
        if type(request) in _REVIVES:
            for env, slot in zip(request.envs, pending.slots, strict=True):
                if env not in failed:
                    self._running.add(slot)
                    self.lost.pop(slot, None)
        elif type(request) is m.SetAttr:
            for env, value in zip(request.envs, request.values, strict=True):
                if env not in failed:
                    self._histories[worker].assigned[env, request.name] = value

    # After a fault

    def replace(self, worker: WorkerHandle, latest_checks: Any) -> None:
        """Deal with a worker that has FAILED. `latest_checks` are those of its rows, by slot."""
        began = time.monotonic()
        fault, unanswered = self._retire(worker)
        if (journal := self._histories[worker].journal) is None:
            self._lose(worker, fault, unanswered)
            return
        try:
            replay = self._rebuild(worker, fault, unanswered, journal)
        except _GaveUpError as failure:
            self._lose(worker, failure.fault, unanswered)
            return
        lost = {}
        for env, slot in enumerate(worker.slots):
            if why := replay.why_lost(env, latest_checks[slot] if slot in self._running else None):
                lost[slot] = Fault(fault.code, f"{fault.cause}, and {why}", unreplayable=True)
                self.lost.setdefault(slot, lost[slot])
        worker.serve()
        self._ask_for_standby(worker)
        for pending in unanswered:  # The journal has counted them already.
            if not pending.slots and journal.pace and type(pending.request) in _CHECKPOINTING:
                continue
            if not pending.slots or (pending := self._without_lost(worker, pending)).slots:
                worker.send(pending)
        self.count += 1
        names = dict(zip(worker.slots, worker.schema.names, strict=True))
        told = faults.describe(dict.fromkeys(worker.slots, fault) | lost, names)
        log.info("%s Replaced in %.3f s.", told, time.monotonic() - began)
        self.notices.append(f"{told} A new worker took over.")

    def after_interrupt(self, latest_checks: Any, forget: Callable[[], None]) -> None:
        """Forget every request under way. The interrupt may have struck anywhere.

        Each worker finishes what it has received. Anything older that still reaches it has too
        low an id, and is refused.
        """
        self._poller.renew()
        self._revoke_shared_memory()
        for worker in self._histories:
            worker.forget_requests()
            if worker.mailbox is not None:
                worker.mailbox.withdraw()
        forget()
        for worker, history in self._histories.items():
            if worker.state is SERVING:
                self._poller.connect(worker)
                if history.journal is None:
                    worker.send(PendingRequest(m.Ping()))
                else:
                    self._ask_for_checkpoint(worker, history.journal)
            elif worker.state is not DOWN or not self.lost.keys() >= set(worker.slots):
                worker.fail(Fault(ErrorCode.CRASH, "was being replaced at an interrupt"))
                self.replace(worker, latest_checks)

    def _retire(self, worker: WorkerHandle) -> tuple[Fault, list[PendingRequest]]:
        history, withdrawn = self._histories[worker], []
        self.retired += 1
        self._revoke_shared_memory()
        if (mailbox := worker.mailbox) is not None:
            withdrawn = mailbox.withdraw()
            self._journal_tasks(worker, mailbox.view.count)
            if mailbox.view.count > sum(len(pending.slots) for pending in withdrawn):
                history.failures = 0
        history.failures += 1
        return self._launcher.retire(worker, withdrawn)

    def _lose(self, worker: WorkerHandle, fault: Fault, unanswered: list[PendingRequest]) -> None:
        self.lost.update(dict.fromkeys(worker.slots, fault))
        for pending in unanswered:
            self._abort(dict.fromkeys(pending.slots, fault))

    def _without_lost(self, worker: WorkerHandle, pending: PendingRequest) -> PendingRequest:
        """Return the part that can be sent. The rest ends with the fault that lost its env."""
        request = pending.request
        if worker.state is DOWN and type(request) in _REVIVES:
            self._revive(worker)
        possible = [
            position
            for position, slot in enumerate(pending.slots)
            if worker.state is not DOWN and (slot not in self.lost or _revives(request, position))
        ]
        if len(possible) == len(pending.slots):
            return pending
        kept = [pending.slots[position] for position in possible]
        self._abort({s: self.lost[s] for s in pending.slots if s not in kept})
        return dataclasses.replace(pending, request=narrowed(request, possible), slots=kept)

    def _revive(self, worker: WorkerHandle) -> None:
        """Give a worker that is DOWN a process with fresh envs, if its budget allows."""
        history = self._histories[worker]
        if history.gave_up_at is not None:
            resting = time.monotonic() < history.gave_up_at + _REST_S
            if resting and self._settings.on_fault == "truncate":
                return
            history.gave_up_at, history.failures = None, 0
        worker.checkpoint = 0
        try:
            self._rebuild(worker, self.lost[worker.slots[0]], [], None)
        except _GaveUpError as failure:
            self.lost.update(dict.fromkeys(worker.slots, failure.fault))
            return
        if history.journal is not None:
            history.journal.restart([], history.assigned)
        worker.serve()
        self._ask_for_standby(worker)

    def _rebuild(
        self,
        worker: WorkerHandle,
        fault: Fault,
        unanswered: list[PendingRequest],
        journal: Journal | None,
    ) -> Replay:
        """Start processes until one gets through the journal."""
        history = self._histories[worker]
        while True:
            if unanswered and unanswered[0].strikes >= _MAX_STRIKES:
                asked = type(unanswered[0].request).__name__
                raise _give_up(history, fault, f"this came back on each replay of {asked}")
            if history.failures > self._settings.max_restarts:
                raise _give_up(history, fault, "its restarts are used up (max_restarts)")
            if history.failures > 1:
                time.sleep(min(0.01 * 2 ** min(history.failures - 1, 10), 1.0))
            try:
                self._launcher.start(worker)
                replay = Replay(worker, functools.partial(self._launcher.ask, worker))
                replay.play(journal) if journal else replay.assign(history.assigned)
                return replay
            except WorkerFailedError:
                fault, unanswered = self._retire(worker)
            except Error as error:
                history.failures += self._launcher.discard(worker, error.code)
                fault = dataclasses.replace(fault, traceback=getattr(error, "remote_traceback", ""))
                raise _give_up(history, fault, f"no new one started: {error.args[0]}") from None


def _give_up(history: _History, fault: Fault, why: str) -> _GaveUpError:
    history.gave_up_at = time.monotonic()
    return _GaveUpError(dataclasses.replace(fault, cause=f"{fault.cause}, and {why}"))


def _revives(request: Any, position: int) -> bool:
    """Say whether this part of a request needs nothing of the env's past."""
    if type(request) is m.Reset:
        return request.seeds[position] is not None
    return type(request) is m.RestoreState
