"""A mailbox: the memory that holds one worker's queue of tasks, and its envs' results.

A worker on the client's host shares this memory with the client.
With a remote worker, each side has a mailbox of its own, and ZeroMQ
carries the tasks one way and the changes to the results the other.

The structures here are what the generated code works on. docs/protocol.md specifies the memory.
"""

from __future__ import annotations

import ctypes
import itertools
from ctypes import POINTER, c_int64, c_uint8, c_void_p
from typing import Any

import numpy as np

from envwire.protocol.limits import INFO_BUFFER_BYTES, STATE_BUFFER_BYTES
from envwire.protocol.messages import MAILBOX_TASKS_PER_ENV
from envwire.steppath.stacking import Stacking
from envwire.steppath.tasks import TaskFormat

# How far an env's latest task has got. At PLAYED its row is complete, but its history may be half
# written. At the last two the task is finished, without or with the observation stacked.
POSTED, PLAYED, UNSTACKED, STACKED = range(4)
_LINE = 64  # What different processes write lies in different cache lines.


class QueueHeader(ctypes.Structure):
    """The counters at the start of the queue."""

    _fields_ = (
        ("posted", c_int64),  # The number of tasks that the client has posted.
        ("_", c_uint8 * (_LINE - 8)),
        ("asleep", c_int64),  # Set while the worker sleeps: the client must then wake it.
        ("busy_ns", c_int64),  # The time that the worker has spent on tasks.
        ("__", c_uint8 * (_LINE - 16)),
    )


class CompletionCounter(ctypes.Structure):
    """Shared by all workers of a pool. The one that brings `finished` to `wanted` wakes the client.

    Both count tasks. They only time the wake-up: the client learns from the stages what is done.
    """

    _fields_ = (("finished", c_int64), ("wanted", c_int64))


class Mailbox(ctypes.Structure):
    """Pointers to the parts of a mailbox, and to where its results go from there."""

    _fields_ = (
        *((name, c_void_p) for name in ("rows", "infos", "queue")),
        ("header", POINTER(QueueHeader)),
        ("stages", POINTER(c_uint8)),
        *((name, c_int64) for name in ("envs", "row_bytes", "info_bytes", "task_bytes")),
        ("capacity", c_int64),  # The number of tasks that the queue holds.
        ("first_slot", c_int64),  # The pool's index of the worker's first env.
        ("stacking", POINTER(Stacking)),
        ("attachment", c_int64),  # The number of the Attach that `stacking` is from, or 0.
        ("counter", POINTER(CompletionCounter)),
        ("client_wakeup_fd", c_int64),
    )


class Channel(ctypes.Structure):
    """The client's end of one worker's mailbox. The fields from `peer` on are for a remote one."""

    _fields_ = (
        ("mailbox", Mailbox),
        ("posted", c_int64),  # The client's own copy of `QueueHeader.posted`.
        ("batches", c_int64),  # The task batches that are not yet counted towards a checkpoint.
        ("last_id", c_int64),  # The id of the last request sent to the worker.
        ("wakeup_fd", c_int64),  # Wakes a local worker.
        ("peer", c_int64),  # The worker's id at the socket that sends tasks. 0 for a local worker.
        *(("envelope", c_void_p), ("envelope_bytes", c_int64)),  # The header of a Tasks message.
        ("payload", c_void_p),  # Room for that message's payload.
        ("relay_peer", c_int64),  # The worker's id at the socket that receives rows.
        ("received_bytes", c_int64),  # What the relay has read from the worker so far.
        ("malformed", c_int64),  # Set by the relay if the worker has sent garbage.
    )


class Dispatch(ctypes.Structure):
    """What the client's generated code knows of all workers. Arrays are indexed by slot."""

    _fields_ = (
        ("channels", POINTER(POINTER(Channel))),
        ("counter", POINTER(CompletionCounter)),
        ("tickets", POINTER(c_int64)),  # See `client/transport/mailboxes.py`.
        ("stacked", POINTER(c_uint8)),  # Whether the latest observation is already stacked.
        # Each env's latest task, and the row and the info buffer that were collected for it.
        *((name, c_void_p) for name in ("tasks", "rows", "infos")),
        ("task_bytes", c_int64),
        ("head_bytes", c_int64),  # The bytes of a row that come before the observation.
        ("attachment", c_int64),  # The number of the Attach that is valid now, or 0.
        *((name, c_void_p) for name in ("zmq_send", "zmq_errno")),
    )


def bitmap_bytes(size: Any) -> Any:
    """Return the size of a delta's bitmap, which has a bit for each 8 of `size` bytes."""
    return (size + 511) // 512 * 8


class MailboxMemory:
    """The layout of a mailbox, and after `place`, views of its parts.

    Only Atari envs have state buffers, and only other envs have info buffers.

    Attributes:
        size: The bytes of the whole mailbox.
    """

    def __init__(self, envs: int, row_bytes: int, tasks: TaskFormat) -> None:
        self._shapes = [
            (envs, row_bytes),
            (1, ctypes.sizeof(QueueHeader)),
            (1, envs),
            (MAILBOX_TASKS_PER_ENV * envs, tasks.size),
            (envs, 0 if tasks.frames else INFO_BUFFER_BYTES),
            (envs, STATE_BUFFER_BYTES if tasks.frames else 0),
        ]
        sizes = (count * width + -count * width % _LINE for count, width in self._shapes)
        *self._starts, self.size = itertools.accumulate(sizes, initial=0)

    def place(self, memory: Any, mailbox: Mailbox) -> None:
        """Create the views of `memory`, and point `mailbox` at it. The views keep it mapped."""
        self.rows, header, (self.stages,), self.queue, self.infos, self.states = (
            np.ndarray(shape, np.uint8, memory, start)
            for shape, start in zip(self._shapes, self._starts, strict=True)
        )
        for name in ("rows", "infos", "queue"):
            setattr(mailbox, name, getattr(self, name).ctypes.data)
        mailbox.header = ctypes.cast(header.ctypes.data, POINTER(QueueHeader))
        mailbox.stages = ctypes.cast(self.stages.ctypes.data, POINTER(c_uint8))
        mailbox.envs, mailbox.row_bytes = self.rows.shape
        mailbox.capacity, mailbox.task_bytes = self.queue.shape
        mailbox.info_bytes = self.infos.shape[1]
