"""The engine: sends requests and tasks to the workers of any slots, and waits for the results."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from envwire.client.engine.latest_infos import LatestInfos
from envwire.client.engine.row_copier import RowCopier
from envwire.client.recovery.recovery import Recovery
from envwire.client.state.settings import PoolSettings
from envwire.client.transport import faults
from envwire.client.transport.closing import close_envs
from envwire.client.transport.faults import Faults
from envwire.client.transport.mailboxes import BY_MESSAGE, Mailboxes
from envwire.client.transport.memory import hand_over
from envwire.client.transport.poller import Poller
from envwire.client.transport.requests import PendingRequest, answers_of
from envwire.client.transport.worker_handle import WorkerHandle
from envwire.protocol import messages as m
from envwire.protocol import spaces
from envwire.protocol.errors import UsageError
from envwire.protocol.rows import Rows
from envwire.steppath.stacking import Stacking, stacking_for
from envwire.steppath.tasks import NOTHING, TaskFormat
from envwire.system import host
from envwire.system.memory.mapping import map_file
from envwire.system.spin import SPIN_S

# Makes one worker's request, from its envs and their positions among the slots of the call.
Build = Callable[[list[int], slice], Any]


class Engine:
    """Runs one request or task at a time in each slot. Slots are always given in ascending order.

    Attributes:
        workers: The pool's workers, in the order of their slots. `Recovery.move` changes the list.
        latest_rows: Each env's latest row.
        infos: The infos that came with those rows.
        mailboxes: Set by `use_mailboxes`. Without them, only `submit` can reach the workers.
        on_revoke: Callbacks that put shared memory out of the workers' reach. See `Recovery`.
        on_close: Callbacks for when the workers have ended.
    """

    def __init__(self, workers: list[WorkerHandle], settings: PoolSettings) -> None:
        self.workers, self.settings = workers, settings
        self._index_workers()
        self.count = len(self._worker_of)
        self._tickets = tickets = np.zeros(self.count, np.int64)  # See `Mailboxes`.
        self.mailboxes: Mailboxes | None = None
        local = [worker for worker in workers if worker.server.address.path]
        spare_cores = host.usable_cores() - sum(worker.threads for worker in local)
        # Busy-waiting pays only on a free core, and for waits far shorter than a network's.
        spins = spare_cores > 0 and len(local) == len(workers)
        with host.batch_threads(spare_cores < 0):  # ZeroMQ's threads start here.
            self._poller = Poller(self._deliver, SPIN_S * spins)
        self.on_revoke: list[Callable[[], None]] = []
        self.on_close: list[Callable[[], None]] = []
        self.recovery = Recovery(workers, self._poller, settings, self._abort, self._revoke)
        # Returns how many of the slots have not finished. `use_mailboxes` replaces it.
        self._unfinished: Callable[..., int] = lambda at, *_: int(np.count_nonzero(tickets[at]))
        self._attachments = 0
        self._faults: Faults = {}
        self._answers: dict[int, Any] = {}

    def _index_workers(self) -> None:
        self._worker_of = [worker for worker in self.workers for _ in worker.slots]
        self._copiers: dict[WorkerHandle, RowCopier] = {}

    # Starting: `open`, then optionally `use_mailboxes`, then `start`.

    def open(self) -> None:
        """Start the workers, and have them make their envs."""
        self.recovery.open()
        schemas = [worker.schema for worker in self.workers]
        self.envs = [each for schema in schemas for each in schema.envs]
        self.names = [name for schema in schemas for name in schema.names]
        traits = [(s.declared_observation_space, s.action_space, s.reduced_row) for s in schemas]
        if any(each != traits[0] for each in traits):
            raise UsageError(
                f"{sorted(set(self.names))} differ in their spaces or screens. Make one pool for "
                "each; for games, set screen_size and leave 'screen' out of info_keys."
            )
        self.schema = schemas[0]
        self.latest_rows = Rows(self.schema.reduced_row, self.count)
        self.takes_objects = all(worker.open_request.objects for worker in self.workers)

    def use_mailboxes(self, form: TaskFormat) -> None:
        from envwire.steppath import client_code

        self.mailboxes = Mailboxes(form, self._tickets, self.latest_rows, self._poller.wakeup_fd)
        self._unfinished = functools.partial(client_code.collect, self.mailboxes.address)
        self._post = functools.partial(client_code.post, self.mailboxes.address)

    def start(self) -> None:
        self.infos = LatestInfos(
            self.mailboxes.infos if self.mailboxes else None, self.takes_objects
        )
        self.recovery.start(self.mailboxes)

    # Sending

    def split(self, slots: list[int]) -> Iterator[tuple[WorkerHandle, list[int], slice]]:
        """Yield each worker of these slots, with its own indices for them and their positions."""
        start, whole = 0, len(slots) == self.count
        while start < len(slots):
            worker = self._worker_of[slots[start]]
            envs = worker.envs
            if not whole:
                stop = bisect.bisect_right(slots, worker.slots[-1], start)
                envs = [slot - worker.slots[0] for slot in slots[start:stop]]
            yield worker, envs, slice(start, start := start + len(envs))

    def submit(self, slots: list[int], build: Build) -> None:
        """Send one request to each worker of these slots."""
        self._tickets[slice(None) if len(slots) == self.count else slots] = BY_MESSAGE
        self.infos.clear(slots)
        for worker, envs, part in self.split(slots):
            self.recovery.send(worker, PendingRequest(build(envs, part), slots[part]))

    def post(self, at: np.ndarray) -> None:
        """Post the tasks that have been written to `mailboxes.tasks` for these int64 slots."""
        mailboxes, poller = self.mailboxes, self._poller
        assert mailboxes is not None
        if not mailboxes.is_current:
            self._all_have_mailboxes = all(worker.mailbox for worker in self.workers)
            mailboxes.bind([worker.mailbox for worker in self._worker_of])
        if self.infos.from_messages:
            self.infos.clear(at.tolist())
        if self.recovery.lost or not self._all_have_mailboxes:
            self._send_as_messages(mailboxes, at.tolist())
        if self._post(at, len(at), poller.socket_for_tasks() if mailboxes.relays else 0):
            self.recovery.count_queued_tasks()
            poller.catch_up()

    def _send_as_messages(self, mailboxes: Mailboxes, slots: list[int]) -> None:
        """Turn tasks into requests, for workers that have no mailbox or have lost an env."""
        for worker, envs, part in self.split(slots):
            if worker.mailbox is None or not self.recovery.lost.keys().isdisjoint(slots[part]):
                records = mailboxes.form.view(tasks := mailboxes.tasks[slots[part]])
                records["env"], records["last"], mailboxes.types[slots[part]] = envs, 0, NOTHING
                for request in mailboxes.form.requests(tasks):
                    own = [worker.slots[env] for env in request.envs]
                    self.submit(own, lambda *_, request=request: request)

    def attach(self, plan: m.Attach, history: int, ring: int) -> None:
        """Have later tasks stacked in the files with these descriptors. Raises OSError."""
        assert self.mailboxes is not None
        leaves = spaces.leaves(self.schema.declared_observation_space)
        ragged = [index for index, leaf in enumerate(leaves) if not spaces.is_array(leaf)]
        plan = dataclasses.replace(plan, ragged=ragged or None)
        self._attachments = number = self._attachments + 1
        for worker in self.workers:
            if worker.lease and worker.mailbox and not worker.mailbox.is_remote:
                with contextlib.suppress(ConnectionError):  # Its recovery will attach anew.
                    hand_over(worker.lease, [history, ring], number)
                own = dataclasses.replace(plan, number=number, first_slot=worker.slots[0])
                worker.send(PendingRequest(own))
        if self.mailboxes.relays:
            # The relays get mappings of their own, so that revoking the memory also cuts them off.
            memory: list[Any] = [map_file(history), map_file(ring)]
            stacking = stacking_for(plan, self.latest_rows.row, self.count, *memory)
            self.mailboxes.attach_relays(stacking, number)
        self.mailboxes.dispatch.attachment = number

    def detach(self) -> None:
        """Count no task as stacked until the next `attach`, not even a task that is in flight."""
        if self.mailboxes is not None:
            self.mailboxes.dispatch.attachment = 0
            self.mailboxes.attach_relays(Stacking(), 0)

    # Waiting

    def wait(self, at: np.ndarray) -> Faults:
        """Wait for these int64 slots, and return their faults."""
        poller, unfinished, count = self._poller, self._unfinished, len(at)
        while unfinished(at, count, 0):
            (self.pump if poller.failed else poller.pump)()
        return _take(self._faults, at.tolist()) if self._faults else {}

    def ask(self, slots: list[int], build: Build) -> tuple[dict[int, Any], Faults]:
        """Submit a request and wait. Return the states or values by slot, and the faults."""
        self.submit(slots, build)
        failed = self.wait(np.array(slots, np.int64))
        return _take(self._answers, slots), failed

    def finished(self, at: np.ndarray, count: int) -> np.ndarray:
        """Wait for at least `count` of these slots, and return all that have finished."""
        self._poller.catch_up()  # Otherwise envs that are always ready could hide a failed worker.
        spare = len(at) - count
        while self._unfinished(at, len(at), spare) > spare or self._poller.failed:
            self.pump()
        return at[self._tickets[at] == 0]  # type: ignore[no-any-return]

    def pump(self) -> None:
        """Replace one failed worker, or else handle one message or wait briefly."""
        if failed := self._poller.failed:
            self.recovery.replace(next(iter(failed)), self.latest_rows.fields["check"])
        else:
            self._poller.pump()

    def _deliver(self, worker: WorkerHandle, pending: PendingRequest, reply: Any) -> None:
        if slots := pending.slots:
            if type(reply) is m.Error:
                self._faults.update(dict.fromkeys(slots, faults.from_reply(reply)))
            else:
                self._keep(worker, pending, reply)
        self.recovery.note(worker, pending, reply)
        self._tickets[slots] = 0

    def _keep(self, worker: WorkerHandle, pending: PendingRequest, reply: m.EnvReply) -> None:
        if isinstance(reply, m.Result):
            if worker not in self._copiers:
                self._copiers[worker] = RowCopier(worker, self.latest_rows)
            self._copiers[worker].copy(pending.request.envs, worker.shared, reply.rows)
            self.infos.clear(pending.slots)
            self.infos.from_messages.update(zip(pending.slots, reply.infos or (), strict=False))
        else:
            self._answers.update(zip(pending.slots, answers_of(reply), strict=True))
        for failure in reply.failures or ():
            self._faults[worker.slots[failure.env]] = faults.from_reply(failure)

    def _abort(self, failed: Faults) -> None:
        self._faults.update(failed)
        self._tickets[list(failed)] = 0

    # Changing and ending the workers

    def move(self, old: list[WorkerHandle], new: list[WorkerHandle]) -> str | None:
        """Move the envs of the workers `old` to `new` ones. Return why that failed, or None."""
        everyone = np.arange(self.count)
        while self._unfinished(everyone, self.count, 0) or self._poller.failed:
            self.pump()
        if self.recovery.lost:
            return "an env has been lost with its worker"
        problem = self.recovery.move(old, new, self.latest_rows.fields["check"])
        self._index_workers()
        return problem

    def after_interrupt(self) -> None:
        """Abandon all requests and tasks in flight, and their results."""

        def forget() -> None:
            self._tickets[:], self._faults, self._answers = 0, {}, {}
            self.infos.clear(list(range(self.count)))
            if self.mailboxes is not None:
                self.mailboxes.stacked[:] = self.mailboxes.is_current = False

        self._index_workers()
        self.recovery.after_interrupt(self.latest_rows.fields["check"], forget)
        # A local worker may still be playing an abandoned task, whose mark in the mailbox would
        # pass for that of the env's next task. It is done once it has answered a later request.
        while self._poller.failed or any(worker.unanswered for worker in self.workers):
            self.pump()

    def _revoke(self) -> None:
        for revoke in self.on_revoke:
            revoke()

    def close(self) -> list[str]:
        """Let the envs close, and return any warnings. Their server kills what still runs."""
        with contextlib.ExitStack() as cleanup:  # In reverse, and all of it even if interrupted.
            for release in reversed(self.on_close):
                cleanup.callback(release)
            cleanup.callback(self._index_workers)  # Drops the copiers' views of shared memory.
            cleanup.callback(self._poller.close)
            for worker in self.workers:
                cleanup.callback(worker.share, None)
            if self.mailboxes is not None:
                cleanup.callback(self.mailboxes.close)
            self._poller.renew()
            causes = close_envs(self.workers, self._poller, self.settings.close_timeout_s)
            return [faults.describe(causes, self.names)] if causes else []


def _take(entries: dict[int, Any], slots: list[int]) -> dict[int, Any]:
    return {slot: entries.pop(slot) for slot in slots if slot in entries}
