"""The client's end of its workers' mailboxes."""

from __future__ import annotations

import ctypes
import mmap
from typing import Any

import numpy as np

from envwire.client.transport.requests import PendingRequest
from envwire.client.transport.schema import Schema
from envwire.protocol import messages as m
from envwire.steppath import mailbox as layout
from envwire.steppath.mailbox import PLAYED, Dispatch, Mailbox, Tally
from envwire.steppath.stacking import observation_bytes
from envwire.steppath.tasks import CLONE, MAX_ACTION_BYTES, NOTHING, RESET, RESTORE, TaskForm
from envwire.system import host
from envwire.system.files import closer
from envwire.system.memory.mapping import map_file
from envwire.system.memory.pages import sealed_file

BY_MESSAGE = -1  # The ticket of an env whose request went through ZeroMQ.
_NAMES = {RESET: "Reset", CLONE: "CloneState", RESTORE: "RestoreState"}


class Mailboxes:
    """What all mailboxes of a pool have in common. Their workers must have rows of one form."""

    def __init__(self, sizes: list[int], frames: int | None, tickets: np.ndarray) -> None:
        """A slot's ticket is 0 at rest, or else 1 + the number of its run's first task."""
        self._frames, self.tickets = frames, tickets
        self.missing = set(range(len(sizes)))  # The numbers of the workers that have none now.
        self.delivered = np.zeros(len(tickets), np.bool_)  # Its worker has stacked its latest row.
        self.state_buffers: list[Any] = [None] * len(tickets)  # By slot.
        self.latest: np.ndarray | None = None
        self._worker_of = np.repeat(np.arange(len(sizes)), sizes)
        self.views = (Mailbox * len(sizes))()
        self.wakeup_fd, self.counter_file = (
            host.new_wakeup_fd(),
            sealed_file("envwire-tally", mmap.PAGESIZE),
        )
        self._close_files = closer(self, self.wakeup_fd, self.counter_file)
        self._counter: Any = Tally.from_buffer(map_file(self.counter_file))
        self.dispatch = dispatch = Dispatch(mailboxes=self.views)
        dispatch.tally = ctypes.cast(ctypes.addressof(self._counter), ctypes.POINTER(Tally))
        for name, array in [("worker_of", self._worker_of), ("tickets", tickets)]:
            setattr(dispatch, name, array.ctypes.data_as(ctypes.POINTER(ctypes.c_int64)))
        dispatch.delivered = self.delivered.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        self.address = ctypes.addressof(dispatch)

    def mailbox_for(self, slots: list[int], schema: Schema) -> ClientMailbox | None:
        form = self._form_for(schema)
        fits = schema.has_mailbox and form.action_bytes <= MAX_ACTION_BYTES
        return ClientMailbox(self, slots, form, schema.row.itemsize) if fits else None

    def _form_for(self, schema: Schema) -> TaskForm:
        return TaskForm(schema.action_space, len(schema.seat_names or ()), self._frames)

    def bind(self, schema: Schema, latest: np.ndarray) -> None:
        """Take tasks from `tasks` from now on, and put rows in `latest`."""
        self.form = form = self._form_for(schema)
        self.latest, row = latest, schema.row
        self.tasks = np.zeros(
            (len(latest) * (form.action_bytes <= MAX_ACTION_BYTES), form.size), np.uint8
        )
        self.dispatch.tasks, self.dispatch.task_bytes = self.tasks.ctypes.data, form.size
        self.types = self.tasks.view(form.dtype(0))[:, 0]["type"]
        self.dispatch.latest = latest.ctypes.data
        self.dispatch.head_bytes = min([row.itemsize, *(at for _, at in observation_bytes(row))])

    def close(self) -> None:
        self._counter = None
        self._close_files()


class ClientMailbox:
    """That of one generation of a worker. It logs the tasks until the journal takes them."""

    def __init__(self, owner: Mailboxes, slots: list[int], form: TaskForm, row_bytes: int) -> None:
        self._owner, self.form, self._row_bytes = owner, form, row_bytes
        self._first, self._number = slots[0], int(owner._worker_of[slots[0]])
        self._tickets = owner.tickets[slots[0] : slots[-1] + 1]
        self.size = layout.memory_bytes(row_bytes, len(slots), form)
        self.view = owner.views[self._number]
        self._wakeup_fd = host.new_wakeup_fd()
        self._close_wakeup_fd = closer(self, self._wakeup_fd)
        self.descriptors = [owner.counter_file, self._wakeup_fd, owner.wakeup_fd]
        self.request = m.Share(mailbox=m.MAILBOX, frames=form.frames)
        self._log = bytearray()
        self._log_start = self._logged = self._counted = 0  # Numbers of tasks.

    def lay_out(self, memory: mmap.mmap) -> None:
        sizes = self._row_bytes, len(self._tickets), self.form
        self._stages, self._queue, self._state_buffers = layout.lay_out(
            self.view, memory, *sizes, self._wakeup_fd
        )
        self._rows = np.ndarray((len(self._tickets), self._row_bytes), np.uint8, memory)
        self.view.first_slot, self.view.sent = self._first, 0

    def open(self) -> None:
        self._owner.state_buffers[self._first : self._first + len(self._state_buffers)] = (
            self._state_buffers
        )
        self._owner.missing.discard(self._number)

    def close(self) -> None:
        self._owner.missing.add(self._number)
        self._owner.state_buffers[self._first : self._first + len(self._tickets)] = [None] * len(
            self._tickets
        )
        self._close_wakeup_fd()

    def awaits(self, envs: list[int]) -> bool:
        return bool((self._tickets[envs] > 0).all())

    def is_writing(self) -> bool:
        return PLAYED in self._stages.tobytes()

    def oldest_task_batch(self) -> tuple[int, str] | None:
        """Return where the run begins that the worker should be at, and what to call it."""
        if not len(tickets := self._tickets[(self._tickets > 0) & (self._stages <= PLAYED)]):
            return None
        ticket = int(tickets.min())
        return ticket - 1, _NAMES.get(int(self._types_of(self._run(ticket)).min()), "Step")

    def _run(self, ticket: int) -> np.ndarray:
        numbers = ticket - 1 + np.arange(np.count_nonzero(self._tickets == ticket))
        return self._queue[numbers % len(self._queue)]

    def _types_of(self, tasks: np.ndarray) -> np.ndarray:
        return tasks.view(self.form.dtype(0))["type"]

    # The log

    def update_log(self, wanted: bool) -> tuple[int, int]:
        """Copy the new tasks before the queue comes round. Return the runs and bytes to count."""
        if not wanted:
            self.drop_log()
        self._copy_new()
        runs, size = self.view.runs, (self._logged - self._counted) * self.form.size
        self.view.runs, self._counted = 0, self._logged
        return runs, size

    def drop_log(self) -> None:
        self._log, self._log_start, self._logged = bytearray(), self.view.count, self.view.count

    def _copy_new(self) -> None:
        count, capacity = self.view.count, len(self._queue)
        start, stop = self._logged % capacity, self._logged % capacity + count - self._logged
        new = self._queue[start:stop].tobytes()
        if stop > capacity:
            new += self._queue[: stop - capacity].tobytes()
        self._log[(self._logged - self._log_start) * self.form.size :] = new
        self._logged = count

    def logged(self) -> np.ndarray:
        self._copy_new()
        return self._rows_of(self._log[:])

    def take_log(self, stop: int) -> np.ndarray | None:
        """Move the tasks before number `stop` out of the log."""
        if (size := (stop - self._log_start) * self.form.size) <= 0:
            return None
        self._copy_new()
        tasks = self._rows_of(self._log[:size])
        self._log, self._log_start = self._log[size:], stop
        return tasks

    def _rows_of(self, tasks: bytearray) -> np.ndarray:
        return np.ndarray((len(tasks) // self.form.size, self.form.size), np.uint8, tasks)

    def withdraw(self) -> list[PendingRequest]:
        """Stop waiting: take the rows of runs that were played, and return other Steps and Resets.

        Nobody may be able to write to the histories by now, or a later write would go unnoticed.
        """
        self._copy_new()
        tickets, stages, size = self._tickets, self._stages.copy(), self.form.size
        withdrawn = []
        for ticket in np.unique(tickets[tickets > 0]).tolist():
            envs = np.flatnonzero(tickets == ticket)
            if stages[envs].max() >= PLAYED:
                assert self._owner.latest is not None
                self._owner.latest[self._first + envs], tickets[envs] = self._rows[envs], 0
                continue
            run, tickets[envs] = self._run(ticket), 0
            for request in self.form.requests(run):
                slots, tickets[request.envs] = [self._first + e for e in request.envs], BY_MESSAGE
                withdrawn.append(PendingRequest(request, slots, tasks=ticket - 1))
            self._types_of(run)[:] = NOTHING
            if (start := (ticket - 1 - self._log_start) * size) >= 0:
                self._log[start : start + run.nbytes] = run.tobytes()
        return withdrawn
