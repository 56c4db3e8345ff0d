"""A client's compiled part of the mailboxes. Importing this module loads it.

`slots` are ascending, as an array of int64.
"""

from __future__ import annotations

from ctypes import c_int64

import numpy as np

from envwire.native import library, sources
from envwire.native.codegen import jump_if, loop, repeat, subroutine, when
from envwire.native.memory import Array, Variables, View, fence, memcpy
from envwire.native.values import Int, Value, as_int, select
from envwire.protocol.messages import MAILBOX_TASKS_PER_ENV
from envwire.steppath.mailbox import DELIVERED, POSTED, UNDELIVERED, Dispatch
from envwire.steppath.shared_code import ring_bell, task_at
from envwire.steppath.tasks import NOTHING, Task


def _post(dispatch: View, slots: Value, count: Value) -> Int:
    """Post these envs' tasks, a run for each worker. Say whether a queue is now full."""
    run = Variables(worker=-1, ticket=0, full=0)
    with loop(0, count) as position:
        slot = Array(slots, c_int64)[position]
        task = View(dispatch.tasks.offset(slot * dispatch.task_bytes), Task)
        with when(task.type != NOTHING, likely=True):
            mailbox = dispatch.mailboxes[worker := dispatch.worker_of[slot]]
            with when(worker != run.worker):
                with when(run.worker >= 0):
                    run.full |= _close_run(dispatch.mailboxes[run.worker])
                run.worker, run.ticket = worker, mailbox.count + 1
            task.after, task.attachment = mailbox.sent, dispatch.attachment
            task.env, task.last = slot - mailbox.first_slot, 0
            memcpy(task_at(mailbox, mailbox.count).address, task.address, dispatch.task_bytes)
            mailbox.stages[task.env], dispatch.tickets[slot] = POSTED, run.ticket
            mailbox.count += 1
    with when(run.worker >= 0):
        run.full |= _close_run(dispatch.mailboxes[run.worker])
    return run.full


@subroutine
def _close_run(mailbox: View) -> Int:
    task_at(mailbox, mailbox.count - 1).last = 1
    fence()
    mailbox.desk[0].posted = mailbox.count
    fence()
    with when(mailbox.desk[0].asleep != 0):
        ring_bell(mailbox)
    mailbox.runs += 1
    return as_int(mailbox.runs >= MAILBOX_TASKS_PER_ENV)


def _collect(dispatch: View, slots: Value, count: Value, spare: Value) -> Int:
    """Take the rows of those that have finished, and return how many have not.

    If that is more than `spare`, the client's bell will ring once it may be no longer.
    """
    tally, left = dispatch.tally[0], Variables(envs=0)
    with repeat() as done:
        finished, left.envs = tally.finished, 0
        fence()
        with loop(0, count) as position:
            slot = Array(slots, c_int64)[position]
            with when(dispatch.tickets[slot] > 0):
                _take_row(dispatch, slot)
            left.envs += as_int(dispatch.tickets[slot] != 0)
        jump_if(left.envs <= spare, done)
        tally.wanted = finished + left.envs - spare
        fence()
        jump_if(tally.finished - finished < left.envs - spare, done)
    return left.envs


def _take_row(dispatch: View, slot: Value) -> None:
    mailbox = dispatch.mailboxes[dispatch.worker_of[slot]]
    env, size = slot - mailbox.first_slot, mailbox.row_bytes
    with when((stage := mailbox.stages[env]) >= UNDELIVERED):
        fence(reads_only=True)
        task = View(dispatch.tasks.offset(slot * dispatch.task_bytes), Task)
        delivered = (stage == DELIVERED) & (task.attachment == dispatch.attachment)
        wanted = select(delivered, dispatch.head_bytes, size)
        memcpy(dispatch.latest.offset(slot * size), mailbox.rows.offset(env * size), wanted)
        dispatch.delivered[slot], dispatch.tickets[slot] = delivered, 0


post, collect = library.load(
    "mailbox-client",
    sources.fingerprint(__name__),
    {_post: (Dispatch, np.ndarray, int), _collect: (Dispatch, np.ndarray, int, int)},
)
