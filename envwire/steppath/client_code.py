"""Generates the client's code for posting tasks and collecting rows. Importing this loads it.

`slots` is an ascending int64 array of `count` envs.
"""

from __future__ import annotations

import errno
from ctypes import c_int64, c_uint32, c_void_p

import numpy as np
import zmq

from envwire.native import library, sources
from envwire.native.codegen import call, if_else, jump_if, loop, repeat, subroutine, when
from envwire.native.memory import Array, Variables, View, fence, memcpy
from envwire.native.threads import write_wakeup
from envwire.native.values import Int, Value, as_int, minimum, select, sign_extend
from envwire.protocol.messages import MAILBOX_TASKS_PER_ENV
from envwire.steppath.mailbox import POSTED, STACKED, UNSTACKED, Dispatch
from envwire.steppath.shared_code import queued_task, task_in
from envwire.steppath.tasks import NOTHING


def _post(dispatch: View, slots: Value, count: Value, socket: Value) -> Int:
    """Post these envs' tasks, one task batch for each worker. Return whether a queue is full.

    `socket` is the ZeroMQ socket that is connected to the remote workers.
    """
    local = Variables(position=0, full=0)
    with repeat() as done:
        jump_if(local.position == count, done)
        channels = Array(dispatch.channels.address, c_void_p)
        first = Array(slots, c_int64)[local.position]
        with if_else(channels[first] != 0, likely=True) as (has_mailbox, has_none):
            with has_mailbox:
                channel = dispatch.channels[first][0]
                local.position = _post_batch(
                    dispatch, channel, slots, local.position, count, socket
                )
                local.full |= as_int(channel.batches >= MAILBOX_TASKS_PER_ENV)
            with has_none:
                local.position += 1
    return local.full


def _post_batch(
    dispatch: View, channel: View, slots: Value, start: Value, count: Value, socket: Value
) -> Int:
    """Post one worker's tasks, from `slots[start]` on. Return where the next worker's begin."""
    mailbox, size, first = channel.mailbox, dispatch.task_bytes, channel.posted
    local = Variables(position=start)
    with repeat() as done:
        jump_if(local.position == count, done)
        slot = Array(slots, c_int64)[local.position]
        jump_if((env := slot - mailbox.first_slot) >= mailbox.envs, done)
        task = task_in(dispatch.tasks, slot, size)
        with when(task.type != NOTHING, likely=True):
            task.after, task.attachment = channel.last_id, dispatch.attachment
            task.env, task.last = env, 0
            memcpy(queued_task(mailbox, channel.posted).address, task.address, size)
            mailbox.stages[env], dispatch.tickets[slot] = POSTED, first + 1
            channel.posted += 1
        local.position += 1
    with when(channel.posted > first, likely=True):
        queued_task(mailbox, channel.posted - 1).last = 1
        channel.batches += 1
        fence()
        with if_else(channel.peer == 0) as (shares_memory, is_remote):
            with shares_memory:
                mailbox.header[0].posted = channel.posted
                fence()
                with when(mailbox.header[0].asleep != 0):
                    write_wakeup(channel.wakeup_fd)
            with is_remote:
                _send_batch(dispatch, channel, first, socket)
    position: Int = local.position
    return position


def _send_batch(dispatch: View, channel: View, first: Value, socket: Value) -> None:
    """Send a Tasks message: the batch's ticket, and the queue's tasks from number `first` on."""
    size, payload, count = dispatch.task_bytes, channel.payload, channel.posted - first
    Array(payload, c_int64)[0] = first + 1
    with loop(0, count) as index:
        task = queued_task(channel.mailbox, first + index)
        memcpy(payload.offset(8 + index * size), task.address, size)
    _send(dispatch, socket, channel.field_address("peer"), 8, int(zmq.SNDMORE))
    _send(dispatch, socket, channel.envelope, channel.envelope_bytes, int(zmq.SNDMORE))
    _send(dispatch, socket, payload, 8 + count * size, 0)


@subroutine
def _send(dispatch: View, socket: Value, frame: Value, size: Int, flags: Int) -> None:
    with repeat() as done:
        sent = call(dispatch.zmq_send, socket, frame, size, flags)
        jump_if(sign_extend(sent, 32) >= 0, done, likely=True)
        jump_if(sign_extend(call(dispatch.zmq_errno), 32) != errno.EINTR, done)


def _collect(dispatch: View, slots: Value, count: Value, spare: Value) -> Int:
    """Collect the results of the envs that have finished, and return how many have not.

    If that is more than `spare`, a worker will wake the client when enough further tasks are done.
    """
    counter, left = dispatch.counter[0], Variables(envs=0)
    with repeat() as done:
        finished, left.envs = counter.finished, 0
        fence()
        with loop(0, count) as position:
            slot = Array(slots, c_int64)[position]
            with when(dispatch.tickets[slot] > 0):
                _collect_env(dispatch, slot)
            left.envs += as_int(dispatch.tickets[slot] != 0)
        jump_if(left.envs <= spare, done)
        counter.wanted = finished + left.envs - spare
        fence()
        jump_if(counter.finished - finished < left.envs - spare, done)
    return left.envs


def _collect_env(dispatch: View, slot: Value) -> None:
    mailbox = dispatch.channels[slot][0].mailbox
    env, size = slot - mailbox.first_slot, mailbox.row_bytes
    with when((stage := mailbox.stages[env]) >= UNSTACKED):
        fence(reads_only=True)
        task = task_in(dispatch.tasks, slot, dispatch.task_bytes)
        stacked = (stage == STACKED) & (task.attachment == dispatch.attachment)
        wanted = select(stacked, dispatch.head_bytes, size)
        memcpy(dispatch.rows.offset(slot * size), mailbox.rows.offset(env * size), wanted)
        with when((room := mailbox.info_bytes) != 0):
            info = mailbox.infos.offset(env * room)
            used = minimum(16 + Array(info, c_uint32)[2], room)  # See `infos.py`.
            memcpy(dispatch.infos.offset(slot * room), info, used)
        dispatch.stacked[slot], dispatch.tickets[slot] = stacked, 0


post, collect = library.load(
    "mailbox-client",
    sources.fingerprint(__name__),
    {_post: (Dispatch, np.ndarray, int, c_void_p), _collect: (Dispatch, np.ndarray, int, int)},
)
