"""The layout of a worker's mailbox, which follows its rows in the memory that it shares.

The client appends runs of tasks to a circular queue. The worker plays a run, delivers it, and
says so in each env's stage. Neither makes a system call unless the other is asleep.
"""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_int64, c_uint8, c_void_p
from typing import Any

import numpy as np

from envwire.protocol.limits import CELL_BYTES
from envwire.protocol.messages import MAILBOX_TASKS_PER_ENV
from envwire.steppath.tasks import TaskForm

# An env's stage. At PLAYED its row is whole, and its history may be half written.
POSTED, PLAYED, UNDELIVERED, DELIVERED = range(4)
_LINE = 64  # What two processes write lies in different cache lines.


class Desk(ctypes.Structure):
    _fields_ = (
        ("posted", c_int64),  # The client's count of tasks.
        ("_", c_uint8 * (_LINE - 8)),
        ("asleep", c_int64),  # Whether the worker needs its bell.
        ("__", c_uint8 * (_LINE - 8)),
    )


class Tally(ctypes.Structure):
    """All workers of a pool share it. It decides only who wakes the client, never a result."""

    _fields_ = (("finished", c_int64), ("wanted", c_int64))  # Of tasks.


class Mailbox(ctypes.Structure):
    """One side's own view of a mailbox."""

    _fields_ = (
        ("rows", c_void_p),
        ("desk", POINTER(Desk)),
        ("stages", POINTER(c_uint8)),
        ("queue", c_void_p),
        *((name, c_int64) for name in ("envs", "row_bytes", "task_bytes", "capacity")),
        ("count", c_int64),  # Of the tasks that this side has posted, or taken.
        ("bell", c_int64),  # The other side's.
        ("write", c_void_p),
        # The client's:
        ("first_slot", c_int64),
        ("sent", c_int64),  # The id of its last request.
        ("runs", c_int64),  # That it has not yet counted towards a checkpoint.
    )


class Dispatch(ctypes.Structure):
    """The client's view of all of them. Arrays go by slot."""

    _fields_ = (
        ("mailboxes", POINTER(Mailbox)),
        ("tally", POINTER(Tally)),
        *((name, POINTER(c_int64)) for name in ("worker_of", "tickets")),
        ("delivered", POINTER(c_uint8)),
        *((name, c_void_p) for name in ("tasks", "latest")),
        *((name, c_int64) for name in ("task_bytes", "head_bytes", "attachment")),
    )


def memory_bytes(row_bytes: int, envs: int, form: TaskForm) -> int:
    cells = envs * CELL_BYTES if form.frames else 0
    return _starts(row_bytes, envs)[-1] + MAILBOX_TASKS_PER_ENV * envs * form.size + cells


def lay_out(
    mailbox: Mailbox, memory: Any, row_bytes: int, envs: int, form: TaskForm, bell: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Point `mailbox` into memory. Return stages, queue and cells, which keep it mapped."""
    raw = np.frombuffer(memory, np.uint8, memory_bytes(row_bytes, envs, form))
    desk, stages, queue = (raw[start:] for start in _starts(row_bytes, envs))
    mailbox.rows, mailbox.queue = raw.ctypes.data, queue.ctypes.data
    mailbox.desk = ctypes.cast(desk.ctypes.data, POINTER(Desk))
    mailbox.stages = ctypes.cast(stages.ctypes.data, POINTER(c_uint8))
    mailbox.envs, mailbox.row_bytes, mailbox.task_bytes = envs, row_bytes, form.size
    mailbox.capacity, mailbox.count, mailbox.runs = MAILBOX_TASKS_PER_ENV * envs, 0, 0
    mailbox.bell, mailbox.write = bell, ctypes.cast(ctypes.CDLL(None).write, ctypes.c_void_p).value
    queue, cells = np.split(queue, [mailbox.capacity * form.size])
    return stages[:envs], queue.reshape(-1, form.size), cells.reshape(-1, CELL_BYTES)


def _starts(row_bytes: int, envs: int) -> tuple[int, int, int]:
    desk = row_bytes * envs + -row_bytes * envs % _LINE
    stages = desk + ctypes.sizeof(Desk)
    return desk, stages, stages + envs + -envs % _LINE
