"""The client's side of the mailboxes: task queues in memory shared with local workers.

A task is one env's step or reset, and a task batch is all that one call posts to one worker.
Generated code (`steppath/client_code.py`) posts tasks and collects their rows. This module sets up
the memory, and handles the rare cases: logging tasks for recovery, timeouts and failed workers.

Tasks are numbered from 0 in each mailbox. Each env has a "ticket" that says what it waits for: 0
for nothing, BY_MESSAGE for the reply to a message, or else 1 + the number of the first task in its
task batch. Its "stage", in shared memory, says how far the worker has got with that batch: POSTED,
then PLAYED once its row is complete, then a later stage once the worker has finished with it.
"""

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

BY_MESSAGE = -1
_NAMES = {RESET: "Reset", CLONE: "CloneState", RESTORE: "RestoreState"}


class Mailboxes:
    """The state that all mailboxes of a pool share. All its workers must have one row layout.

    Args:
        sizes: The number of envs of each worker.
        frames: The frames per step of Atari envs, or None for other envs.
        tickets: int64, each env's ticket by slot (index in the pool).
    """

    def __init__(self, sizes: list[int], frames: int | None, tickets: np.ndarray) -> None:
        self._frames, self.tickets = frames, tickets
        self.missing = set(range(len(sizes)))  # The indices of workers that have no mailbox now.
        # By slot: whether the worker has already stacked the latest observation into the batch.
        self.delivered = np.zeros(len(tickets), np.bool_)
        self.state_buffers: list[Any] = [None] * len(tickets)  # By slot.
        self.latest: np.ndarray | None = None
        self._worker_of = np.repeat(np.arange(len(sizes)), sizes)
        self.views = (Mailbox * len(sizes))()
        self.wakeup_fd = host.new_wakeup_fd()
        self.counter_file = sealed_file("envwire-tally", mmap.PAGESIZE)
        self._close_files = closer(self, self.wakeup_fd, self.counter_file)
        self._counter: Any = Tally.from_buffer(map_file(self.counter_file))
        self.dispatch = dispatch = Dispatch(mailboxes=self.views)
        dispatch.tally = ctypes.cast(ctypes.addressof(self._counter), ctypes.POINTER(Tally))
        for name, array in [("worker_of", self._worker_of), ("tickets", tickets)]:
            setattr(dispatch, name, array.ctypes.data_as(ctypes.POINTER(ctypes.c_int64)))
        dispatch.delivered = self.delivered.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        self.address = ctypes.addressof(dispatch)

    def mailbox_for(self, slots: list[int], schema: Schema) -> ClientMailbox | None:
        """Return a new mailbox for the worker of these slots, or None if it cannot use one."""
        form = self._form_for(schema)
        fits = schema.has_mailbox and form.action_bytes <= MAX_ACTION_BYTES
        return ClientMailbox(self, slots, form, schema.row.itemsize) if fits else None

    def _form_for(self, schema: Schema) -> TaskForm:
        return TaskForm(schema.action_space, len(schema.seat_names or ()), self._frames)

    def bind(self, schema: Schema, latest: np.ndarray) -> None:
        """Allocate `self.tasks`, where tasks are prepared. Rows will be collected in `latest`."""
        self.form = form = self._form_for(schema)
        self.latest, row = latest, schema.row
        count = len(latest) if form.action_bytes <= MAX_ACTION_BYTES else 0
        self.tasks = np.zeros((count, form.size), np.uint8)
        self.dispatch.tasks, self.dispatch.task_bytes = self.tasks.ctypes.data, form.size
        self.types = self.tasks.view(form.dtype(0))[:, 0]["type"]
        self.dispatch.latest = latest.ctypes.data
        self.dispatch.head_bytes = min([row.itemsize, *(at for _, at in observation_bytes(row))])

    def close(self) -> None:
        self._counter = None
        self._close_files()


class ClientMailbox:
    """The mailbox of one worker process. A replacement worker gets a new one.

    The queue is circular, so posted tasks are copied to a log before they are overwritten. They
    stay there until the recovery journal takes them.
    """

    def __init__(self, owner: Mailboxes, slots: list[int], form: TaskForm, row_bytes: int) -> None:
        self._owner, self.form, self._row_bytes = owner, form, row_bytes
        self._first_slot, self._worker_index = slots[0], int(owner._worker_of[slots[0]])
        self._slots = slice(slots[0], slots[-1] + 1)
        self._tickets = owner.tickets[self._slots]
        self.size = layout.memory_bytes(row_bytes, len(slots), form)
        self.view = owner.views[self._worker_index]
        self._wakeup_fd = host.new_wakeup_fd()
        self._close_wakeup_fd = closer(self, self._wakeup_fd)
        self.descriptors = [owner.counter_file, self._wakeup_fd, owner.wakeup_fd]
        self.request = m.Share(mailbox=m.MAILBOX, frames=form.frames)
        self._log = bytearray()
        # Three task numbers: the first task in the log, the next task to copy to the log, and the
        # next task to count towards a recovery checkpoint.
        self._log_start = self._logged = self._counted = 0

    def lay_out(self, memory: mmap.mmap) -> None:
        """Create the views of the shared memory, which has `self.size` bytes."""
        sizes = self._row_bytes, len(self._tickets), self.form
        self._stages, self._queue, self._state_buffers = layout.lay_out(
            self.view, memory, *sizes, self._wakeup_fd
        )
        self._rows = np.ndarray((len(self._tickets), self._row_bytes), np.uint8, memory)
        self.view.first_slot, self.view.sent = self._first_slot, 0

    def open(self) -> None:
        """Register this mailbox with the pool, which may then post tasks to it."""
        if len(self._state_buffers):  # Only Atari envs have them.
            self._owner.state_buffers[self._slots] = self._state_buffers
        self._owner.missing.discard(self._worker_index)

    def close(self) -> None:
        self._owner.missing.add(self._worker_index)
        self._owner.state_buffers[self._slots] = [None] * len(self._tickets)
        self._close_wakeup_fd()

    def awaits(self, envs: list[int]) -> bool:
        """Return whether all of these envs are waiting for a task batch."""
        return bool((self._tickets[envs] > 0).all())

    def is_writing(self) -> bool:
        """Return whether the worker is stacking observations now, or died while it was."""
        return PLAYED in self._stages.tobytes()

    def oldest_task_batch(self) -> tuple[int, str] | None:
        """Describe the oldest task batch that the worker has not finished, or return None.

        Returns the number of its first task, and its request's name for a timeout message.
        """
        if not len(tickets := self._tickets[(self._tickets > 0) & (self._stages <= PLAYED)]):
            return None
        ticket = int(tickets.min())
        return ticket - 1, _NAMES.get(int(self._types_of(self._task_batch(ticket)).min()), "Step")

    def _task_batch(self, ticket: int) -> np.ndarray:
        numbers = ticket - 1 + np.arange(np.count_nonzero(self._tickets == ticket))
        return self._queue[numbers % len(self._queue)]

    def _types_of(self, tasks: np.ndarray) -> np.ndarray:
        return tasks.view(self.form.dtype(0))["type"]

    # The log

    def update_log(self, wanted: bool) -> tuple[int, int]:
        """Copy new tasks to the log before the queue wraps around, or drop them if not `wanted`.

        Returns the number of task batches and of bytes posted since the last call.
        """
        if not wanted:
            self.drop_log()
        self._copy_new()
        batches, size = self.view.runs, (self._logged - self._counted) * self.form.size
        self.view.runs, self._counted = 0, self._logged
        return batches, size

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
        """Return a copy of all logged tasks, uint8 (tasks, task size)."""
        self._copy_new()
        return self._rows_of(self._log[:])

    def take_log(self, stop: int) -> np.ndarray | None:
        """Remove the tasks before number `stop` from the log, and return them, or None if none."""
        if (size := (stop - self._log_start) * self.form.size) <= 0:
            return None
        self._copy_new()
        tasks = self._rows_of(self._log[:size])
        self._log, self._log_start = self._log[size:], stop
        return tasks

    def _rows_of(self, tasks: bytearray) -> np.ndarray:
        return np.ndarray((len(tasks) // self.form.size, self.form.size), np.uint8, tasks)

    def withdraw(self) -> list[PendingRequest]:
        """Stop waiting for this worker, and return its unplayed tasks as requests to send again.

        The rows of task batches that it has played are collected. Only steps and resets become
        requests. Withdrawn tasks are blanked in the log, so that a replay does not play them too.

        The caller must first revoke all workers' access to the frame stacks, or a late write would
        go unnoticed.
        """
        self._copy_new()
        tickets, stages, size = self._tickets, self._stages.copy(), self.form.size
        withdrawn = []
        for ticket in np.unique(tickets[tickets > 0]).tolist():
            envs = np.flatnonzero(tickets == ticket)
            if stages[envs].max() >= PLAYED:
                assert self._owner.latest is not None
                self._owner.latest[self._first_slot + envs], tickets[envs] = self._rows[envs], 0
                continue
            tasks, tickets[envs] = self._task_batch(ticket), 0
            for request in self.form.requests(tasks):
                slots = [self._first_slot + env for env in request.envs]
                tickets[request.envs] = BY_MESSAGE
                withdrawn.append(PendingRequest(request, slots, tasks=ticket - 1))
            self._types_of(tasks)[:] = NOTHING
            if (start := (ticket - 1 - self._log_start) * size) >= 0:
                self._log[start : start + tasks.nbytes] = tasks.tobytes()
        return withdrawn
