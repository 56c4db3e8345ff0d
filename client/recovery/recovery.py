"""Keeps a pool's envs alive: journals what each worker does, and replays that in a replacement."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

from envwire.client.recovery.journal import MAX_BYTES, Assignments, Journal, Restored, Tasks
from envwire.client.recovery.launcher import Launcher, WorkerFailedError
from envwire.client.recovery.pace import Pace
from envwire.client.recovery.replay import Replay
from envwire.client.state.settings import PoolSettings
from envwire.client.transport import faults
from envwire.client.transport.closing import close_envs
from envwire.client.transport.faults import Fault, Faults
from envwire.client.transport.mailboxes import Mailboxes
from envwire.client.transport.poller import Poller
from envwire.client.transport.requests import PendingRequest, narrowed
from envwire.client.transport.worker_handle import DOWN, FAILED, SERVING, WorkerHandle
from envwire.protocol import messages as m
from envwire.protocol.errors import Error, ErrorCode
from envwire.system import machine

log = logging.getLogger("envwire.client")

# A worker can be killed during any request, so one failure does not put the blame on the request.
# If this many workers in a row fail at the same request, the request is taken to be the cause.
_MAX_STRIKES = 3
# With on_fault="truncate", how long to wait after giving up on a worker before restarting it.
_REST_S = 60.0
_CHECKPOINTING = (m.CloneState, m.Commit)
_QUERIES = (m.CloneState, m.GetRam)
_STARTS_EPISODE = (m.Reset, m.RestoreState)


@dataclasses.dataclass(slots=True)
class _WorkerRecord:
    """What `Recovery` knows of one `WorkerHandle`, across all the processes behind it."""

    journal: Journal | None  # None unless on_fault="recover".
    assigned: Assignments = dataclasses.field(default_factory=dict)
    failures: int = 0  # Consecutive failures, with no answered request between them.
    gave_up_at: float | None = None


class _GaveUpError(Exception):
    """No replacement could be brought up. `fault` says why."""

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
        settings: PoolSettings,
        abort: Callable[[Faults], None],
        revoke_shared_memory: Callable[[], None],
    ) -> None:
        self._poller, self._settings, self._abort = poller, settings, abort
        self._revoke_shared_memory = revoke_shared_memory
        self._workers, self._launcher = workers, Launcher(workers, poller, settings)
        self._records = {worker: self._new_record(worker) for worker in workers}
        self._pace = Pace()
        # The slots that are in an episode. A replay must reproduce their checksums.
        self._in_episode: set[int] = set()
        # Warnings to issue when the pool's call ends. A warnings filter can turn a warning into an
        # exception, which must not interrupt a recovery.
        self.notices: list[str] = []
        # Slots whose episode was lost with a worker, until their next reset.
        self.lost: Faults = {}
        self.count = 0  # How many workers were replaced and replayed.
        self.retired = 0  # How many worker processes have failed, whether replaced or not.

    def _new_record(self, worker: WorkerHandle) -> _WorkerRecord:
        replays = self._settings.on_fault == "recover"
        return _WorkerRecord(Journal(len(worker.envs), len(self._workers)) if replays else None)

    def open(self) -> None:
        """Start a new pool's workers, and have them make their envs. Call `start` next."""
        with self._raising_failures():
            self._launcher.open_all(self._workers)

    def start(self, mailboxes: Mailboxes | None) -> None:
        """Give the opened workers their shared memory and any mailboxes, and let them serve."""
        self._launcher.mailboxes = mailboxes
        with self._raising_failures():
            self._launcher.share(self._workers)
        for worker in self._workers:
            self._serve_first(worker)
            self._checkpoint_new_envs(worker)

    @contextlib.contextmanager
    def _raising_failures(self) -> Iterator[None]:
        """A worker that fails while a pool starts is not recovered. Its fault is raised."""
        try:
            yield
        except WorkerFailedError:
            worker = next(worker for worker in self._records if worker.state is FAILED)
            names = {spec.index: spec.name for spec in worker.open_request.envs}
            lost = dict.fromkeys(worker.slots, self._launcher.retire(worker)[0])
            raise faults.as_error(lost, names, "It failed while making its envs.") from None

    def _serve_first(self, worker: WorkerHandle) -> None:
        worker.serve()
        if (journal := self._records[worker].journal) and worker.schema.takes_checkpoints:
            journal.pace = self._pace

    def journal_of(self, worker: WorkerHandle) -> Journal | None:
        return self._records[worker].journal

    def take_notices(self) -> list[str]:
        notices, self.notices = self.notices, []
        return notices

    # Journaling

    def send(self, worker: WorkerHandle, pending: PendingRequest) -> None:
        """Send a request, leaving out the envs in `lost`, then request a checkpoint if due."""
        if self.lost or worker.state is DOWN:
            pending = self._without_lost(worker, pending)
            if not pending.slots:
                return
        worker.send(pending)
        request, size = pending.request, pending.size
        if type(request) is m.Reset and None in request.seeds:
            # An env's first reset without a seed cannot be replayed, because a new process would
            # seed the env differently. Counting it as MAX_BYTES forces a checkpoint.
            pairs = zip(pending.slots, request.seeds, strict=True)
            unseeded = (slot for slot, seed in pairs if seed is None)
            size = size if self._in_episode.issuperset(unseeded) else MAX_BYTES
        self._count(worker, 1, size)

    def count_queued_tasks(self) -> None:
        """Copy each full mailbox queue to its log, and count the tasks towards a checkpoint."""
        for worker, record in self._records.items():
            if (mailbox := worker.mailbox) and mailbox.channel.batches >= m.MAILBOX_TASKS_PER_ENV:
                self._count(worker, *mailbox.update_log(record.journal is not None))

    def note_restore(self, worker: WorkerHandle, restored: Restored, slots: list[int]) -> None:
        """Journal a restore that was carried out by tasks, not by a message."""
        mailbox, record = worker.mailbox, self._records[worker]
        assert mailbox is not None
        self._in_episode.update(slots)
        record.failures = 0
        if (journal := record.journal) is None:
            return
        # If all the worker's envs were restored, a replay can skip all that came before.
        if len(slots) == len(worker.slots):
            journal.start_from(restored)
            mailbox.drop_log()
        else:
            self._journal_tasks(worker, mailbox.channel.posted)
            journal.answered.append(restored)
            self._count(worker, 0, restored.buffers.nbytes)

    def _count(self, worker: WorkerHandle, steps: int, size: int) -> None:
        journal = self._records[worker].journal
        if journal is not None and journal.count(steps, size) and not journal.is_awaited:
            self._ask_for_checkpoint(worker, journal)

    def _ask_for_checkpoint(self, worker: WorkerHandle, journal: Journal) -> None:
        request = m.CloneState(envs=worker.envs)
        if journal.pace is not None:
            request.checkpoint, request.keep = next(journal.pace.numbers), worker.checkpoint
        worker.send(PendingRequest(request))
        journal.note_request()

    def _checkpoint_new_envs(self, worker: WorkerHandle) -> None:
        """Checkpoint new Gymnasium envs at once: making them again could give different envs."""
        if (journal := self._records[worker].journal) is not None and journal.pace is not None:
            self._ask_for_checkpoint(worker, journal)

    def _adopt_checkpoint(self, worker: WorkerHandle, request: m.CloneState, reply: Any) -> None:
        """Restart the journal from the reply to a checkpoint request.

        For Gymnasium envs, a Commit then tells the worker that this checkpoint's standby is the one
        to keep.
        """
        record = self._records[worker]
        if (journal := record.journal) is None:
            return
        # Cleared first, so that an interrupt cannot pair the old standby with the new journal.
        worker.checkpoint = 0
        journal.restart(getattr(reply, "states", []), record.assigned)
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
        """Move the finished tasks numbered below `stop` from the mailbox's log to the journal."""
        mailbox, journal = worker.mailbox, self._records[worker].journal
        if mailbox and journal and (raw := mailbox.take_log(stop)) is not None:
            journal.answered.append(Tasks(raw, mailbox.form))

    def note(self, worker: WorkerHandle, pending: PendingRequest, reply: Any) -> None:
        """Journal a request that the worker has answered.

        A request without slots is `Recovery`'s own, such as a checkpoint, and not the user's.
        """
        record, kind = self._records[worker], type(pending.request)
        journal = record.journal
        self._journal_tasks(worker, pending.tasks)
        if not pending.slots:
            if kind is m.CloneState:
                self._adopt_checkpoint(worker, pending.request, reply)
            return
        if type(reply) is m.Error:
            return
        self._note_envs(worker, pending, reply)
        # A Gymnasium env may change as it renders. For example, LunarLander's particles fade.
        is_query = kind in _QUERIES or (kind is m.Render and not (journal and journal.pace))
        if journal is not None and pending.id and not is_query:
            journal.answered.append(pending)
        # With on_fault="truncate" a reset follows every fault, so a reset does not show progress.
        if kind is not m.Reset or self._settings.on_fault != "truncate":
            record.failures = 0

    def _note_envs(self, worker: WorkerHandle, pending: PendingRequest, reply: Any) -> None:
        """Update which envs are in an episode, and their `Assignments`."""
        request, failed = pending.request, {each.env: each for each in reply.failures or ()}
        for env, failure in failed.items():
            if type(reply) is m.Result and not faults.from_reply(failure).harmless:
                self._in_episode.discard(worker.slots[env])
        if type(request) in _STARTS_EPISODE:
            for env, slot in zip(request.envs, pending.slots, strict=True):
                if env not in failed:
                    self._in_episode.add(slot)
                    self.lost.pop(slot, None)
        elif type(request) is m.SetAttr or (type(request) is m.SetRam and request.hold):
            name = request.name if type(request) is m.SetAttr else "held RAM"
            for position, env in enumerate(request.envs):
                if env not in failed:
                    self._records[worker].assigned[env, name] = narrowed(request, [position])

    # Moving envs

    def clone_all(self, workers: list[WorkerHandle]) -> dict[int, Any] | str:
        """Return the states of these idle workers' envs by slot, or else why there are none."""
        asked = {w: PendingRequest(m.CloneState(envs=w.envs), is_aside=True) for w in workers}
        states: dict[int, Any] = {}
        for worker, pending in asked.items():
            worker.send(pending)
        for worker, reply in [(w, self._poller.wait_for(w, each)) for w, each in asked.items()]:
            if type(reply) is not m.States:
                return "a worker has failed" if reply is None else str(reply.message)
            if reply.failures:
                return reply.failures[0].message
            states.update(zip(worker.slots, reply.states, strict=True))
        return states

    def move(
        self, old: list[WorkerHandle], new: list[WorkerHandle], latest_checks: Any
    ) -> str | None:
        """Replace idle workers by new ones that have the same slots between them.

        Returns None, or why the old workers stay. They are closed only once the new workers have
        reproduced `latest_checks`, the checksum of each slot's latest row.
        """
        if isinstance(states := self.clone_all(old), str):
            return states
        assigned = {
            (worker.slots[env], name): value
            for worker in old
            for (env, name), value in self._records[worker].assigned.items()
        }
        for worker in new:
            # A later generation is a replacement, which leaves its predecessor's log files intact.
            worker.generation = max(each.generation for each in old)
            self._records[worker] = record = self._new_record(worker)
            own = ((slot, name) for slot, name in assigned if slot in worker.slots)
            record.assigned = {(s - worker.slots[0], name): assigned[s, name] for s, name in own}
        if (problem := self._start_copies(old, new, states, latest_checks)) is None:
            self._revoke_shared_memory()
            staying = [worker for worker in self._workers if worker not in old]
            self._workers[:] = sorted(staying + new, key=lambda worker: worker.slots[0])
            for worker in new:
                self._checkpoint_new_envs(worker)
        leaving = new if problem else old
        if unclosed := close_envs(leaving, self._poller, self._settings.close_timeout_s):
            names = {s: n for w in old for s, n in zip(w.slots, w.schema.names, strict=True)}
            self.notices.append(f"While envs moved: {faults.describe(unclosed, names)}")
        self._drop_others()
        return problem

    def _start_copies(
        self, old: list[WorkerHandle], new: list[WorkerHandle], states: dict[int, Any], checks: Any
    ) -> str | None:
        """Start the new workers, and restore their envs. Return why that failed, or None."""
        try:
            machine.reserve_files(2 * len(new))
            self._launcher.open_all(new)
            if _identities(old) != _identities(new):
                return "another daemon makes other envs from the same names"
            self._launcher.share(new)
            for worker in new:
                if problem := self._restore(worker, states, checks):
                    return problem
                self._serve_first(worker)
        except (WorkerFailedError, Error, OSError) as error:
            return str(error) or "a new worker has failed"
        return None

    def _restore(self, worker: WorkerHandle, states: dict[int, Any], checks: Any) -> str | None:
        """Restore a new worker's envs from a checkpoint. Return why one differs, or None."""
        record = self._records[worker]
        journal = record.journal or Journal(len(worker.envs))
        journal.restart([states[slot] for slot in worker.slots], record.assigned)
        replay = Replay(worker, functools.partial(self._launcher.ask, worker))
        replay.play(journal)
        reasons = (replay.why_lost(env, checks[slot]) for env, slot in enumerate(worker.slots))
        return next(filter(None, reasons), None)

    def _drop_others(self) -> None:
        """End the workers that a move has replaced, or has started in vain."""
        for worker in self._records.keys() - self._workers:
            self._launcher.discard(worker, ErrorCode.NONE)
            self._pace.forget(worker)
            del self._records[worker]

    # After a fault

    def replace(self, worker: WorkerHandle, latest_checks: Any) -> None:
        """Replace a failed worker, replay its journal, and resend its unanswered requests.

        `latest_checks` has the checksum of each slot's latest row. An env that does not reach its
        checksum in the replay is added to `lost`. If there is no journal, or no new process starts,
        all the worker's envs are added.
        """
        began = time.monotonic()
        fault, unanswered = self._retire(worker)
        if (journal := self._records[worker].journal) is None:
            self._lose(worker, fault, unanswered)
            return
        try:
            replay = self._rebuild(worker, fault, unanswered, journal)
        except _GaveUpError as failure:
            self._lose(worker, failure.fault, unanswered)
            return
        lost = {}
        for env, slot in enumerate(worker.slots):
            check = latest_checks[slot] if slot in self._in_episode else None
            if why := replay.why_lost(env, check):
                lost[slot] = Fault(fault.code, f"{fault.cause}, and {why}", unreplayable=True)
                self.lost.setdefault(slot, lost[slot])
        worker.serve()
        self._checkpoint_new_envs(worker)
        for pending in unanswered:  # Not through `self.send`, which has already counted them.
            if not pending.slots and journal.pace and type(pending.request) in _CHECKPOINTING:
                continue
            if not pending.slots or (pending := self._without_lost(worker, pending)).slots:
                worker.send(pending)
        self.count += 1
        names = dict(zip(worker.slots, worker.schema.names, strict=True))
        description = faults.describe(dict.fromkeys(worker.slots, fault) | lost, names)
        log.info("%s Replaced in %.3f s.", description, time.monotonic() - began)
        self.notices.append(f"{description} A new worker took over.")

    def after_interrupt(self, latest_checks: Any, forget: Callable[[], None]) -> None:
        """Abandon every request in flight, after a KeyboardInterrupt at an unknown point.

        `forget` clears the caller's own record of those requests. Each worker finishes what it has
        received. An older request that arrives later has too low an id, and the worker refuses it.
        """
        self._poller.renew()
        self._revoke_shared_memory()
        self._drop_others()
        mailboxes = self._launcher.mailboxes
        with mailboxes.relays_paused() if mailboxes else contextlib.nullcontext():
            for worker in self._records:
                worker.forget_requests()
                if worker.mailbox is not None:
                    worker.mailbox.withdraw()
            forget()
        for worker, record in self._records.items():
            if worker.state is SERVING:
                self._poller.connect(worker)
                if record.journal is None:
                    worker.send(PendingRequest(m.Ping()))
                else:
                    self._ask_for_checkpoint(worker, record.journal)
            elif worker.state is not DOWN or not self.lost.keys() >= set(worker.slots):
                worker.fail(Fault(ErrorCode.CRASH, "was being replaced at an interrupt"))
                self.replace(worker, latest_checks)

    def _retire(self, worker: WorkerHandle) -> tuple[Fault, list[PendingRequest]]:
        """End a failed worker's process, after journaling the tasks that it had finished."""
        record, withdrawn = self._records[worker], []
        self.retired += 1
        self._revoke_shared_memory()
        if (mailbox := worker.mailbox) is not None:
            mailbox.close()
            withdrawn = mailbox.withdraw()
            self._journal_tasks(worker, mailbox.channel.posted)
            if mailbox.channel.posted > sum(len(pending.slots) for pending in withdrawn):
                record.failures = 0
        record.failures += 1
        return self._launcher.retire(worker, withdrawn)

    def _lose(self, worker: WorkerHandle, fault: Fault, unanswered: list[PendingRequest]) -> None:
        """Mark all the worker's envs as lost, and end its unanswered requests with the fault."""
        self.lost.update(dict.fromkeys(worker.slots, fault))
        for pending in unanswered:
            self._abort(dict.fromkeys(pending.slots, fault))

    def _without_lost(self, worker: WorkerHandle, pending: PendingRequest) -> PendingRequest:
        """Return the request narrowed to the envs that can serve it, and abort the rest."""
        request = pending.request
        if worker.state is DOWN and type(request) in _STARTS_EPISODE:
            self._revive(worker)
        possible = [
            position
            for position, slot in enumerate(pending.slots)
            if worker.state is not DOWN
            and (slot not in self.lost or _needs_no_history(request, position))
        ]
        if len(possible) == len(pending.slots):
            return pending
        kept = [pending.slots[position] for position in possible]
        self._abort({s: self.lost[s] for s in pending.slots if s not in kept})
        return dataclasses.replace(pending, request=narrowed(request, possible), slots=kept)

    def _revive(self, worker: WorkerHandle) -> None:
        """Start a process with fresh envs for a worker that has none, if a restart is allowed."""
        record = self._records[worker]
        if record.gave_up_at is not None:
            resting = time.monotonic() < record.gave_up_at + _REST_S
            if resting and self._settings.on_fault == "truncate":
                return
            record.gave_up_at, record.failures = None, 0
        worker.checkpoint = 0
        try:
            self._rebuild(worker, self.lost[worker.slots[0]], [], None)
        except _GaveUpError as failure:
            self.lost.update(dict.fromkeys(worker.slots, failure.fault))
            return
        if record.journal is not None:
            record.journal.restart([], record.assigned)
        self._revoke_shared_memory()  # The pool then shares new memory with all, this one included.
        worker.serve()
        self._checkpoint_new_envs(worker)

    def _rebuild(
        self,
        worker: WorkerHandle,
        fault: Fault,
        unanswered: list[PendingRequest],
        journal: Journal | None,
    ) -> Replay:
        """Start processes until one has replayed the journal, or raise `_GaveUpError`."""
        record = self._records[worker]
        while True:
            if unanswered and unanswered[0].strikes >= _MAX_STRIKES:
                asked = type(unanswered[0].request).__name__
                raise _give_up(record, fault, f"this came back on each replay of {asked}")
            if record.failures > self._settings.max_restarts:
                raise _give_up(record, fault, "its restarts are used up (max_restarts)")
            if record.failures > 1:
                time.sleep(min(0.01 * 2 ** min(record.failures - 1, 10), 1.0))
            try:
                self._launcher.start(worker)
                replay = Replay(worker, functools.partial(self._launcher.ask, worker))
                replay.play(journal) if journal else replay.assign(record.assigned)
                return replay
            except WorkerFailedError:
                fault, unanswered = self._retire(worker)
            except Error as error:
                record.failures += self._launcher.discard(worker, error.code)
                fault = dataclasses.replace(fault, traceback=getattr(error, "remote_traceback", ""))
                raise _give_up(record, fault, f"no new one started: {error.args[0]}") from None


def _identities(workers: list[WorkerHandle]) -> list[tuple[str, Any]]:
    return [(env.identity, w.schema.reduced_row) for w in workers for env in w.schema.envs]


def _give_up(record: _WorkerRecord, fault: Fault, why: str) -> _GaveUpError:
    record.gave_up_at = time.monotonic()
    return _GaveUpError(dataclasses.replace(fault, cause=f"{fault.cause}, and {why}"))


def _needs_no_history(request: Any, position: int) -> bool:
    """Return whether the request's part for one env would work on a newly made env."""
    if type(request) is m.Reset:
        return request.seeds[position] is not None
    return type(request) is m.RestoreState
