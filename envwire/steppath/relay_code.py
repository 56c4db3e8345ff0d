"""Generates the loop of a relay thread. Importing this module loads it.

The loop receives remote workers' row frames, decodes each into the client's copy of that worker's
mailbox, and finishes the tasks there just as a local worker would. A frame comes from the network,
so nothing in it is trusted.
"""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_int64, c_void_p

from envwire.native import library, sources
from envwire.native.codegen import call, if_else, jump_if, loop, repeat, ret, subroutine, when
from envwire.native.memory import Array, Variables, View, fence, stack_array
from envwire.native.threads import read_wakeup
from envwire.native.values import Int, Value, as_int, in_range, sign_extend
from envwire.steppath.mailbox import PLAYED, POSTED, Channel, Dispatch, bitmap_bytes
from envwire.steppath.shared_code import finish_task, report_finished, task_in
from envwire.system.backlog import FRAME_OVERHEAD

RUN, PAUSE, END = range(3)
ZMQ_FUNCTIONS = tuple(f"zmq_msg_{name}" for name in ("init", "recv", "data", "more", "close"))


class RelayState(ctypes.Structure):
    """What a relay thread shares with the pool's thread."""

    _fields_ = (
        ("order", c_int64),  # RUN, PAUSE or END. Written by the pool's thread.
        ("active", c_int64),  # Set by the relay while it may be using the socket or the channels.
        ("resume_fd", c_int64),  # A paused relay sleeps on this wakeup fd.
        ("socket", c_void_p),
        ("dispatch", POINTER(Dispatch)),
        *(("channels", POINTER(POINTER(Channel))), ("channel_count", c_int64)),
        *((name, c_void_p) for name in ZMQ_FUNCTIONS),
    )


def _serve(relay: View) -> None:
    """Handle ZeroMQ frames until the order is END. A message's first frame is its sender's id."""
    message, local = stack_array(c_int64, 8).address, Variables(starts=1, peer=0)
    call(relay.zmq_msg_init, message)
    with repeat() as done:
        relay.active = 1
        fence()
        jump_if((order := relay.order) == END, done)
        with if_else(order == RUN, likely=True) as (running, paused):
            with paused:
                relay.active = 0
                fence()
                read_wakeup(relay.resume_fd)
            with running:
                size = sign_extend(call(relay.zmq_msg_recv, message, relay.socket, 0), 32)
                with when(size >= 0, likely=True):  # Otherwise a signal has interrupted the wait.
                    data = call(relay.zmq_msg_data, message).to_pointer()
                    with when(local.starts == 0):
                        _on_frame(relay, local.peer, data, size)
                    with when(local.starts != 0):
                        local.peer = 0
                        with when(size == 8):
                            local.peer = Array(data, c_int64)[0]
                    local.starts = as_int(sign_extend(call(relay.zmq_msg_more, message), 32) == 0)
    call(relay.zmq_msg_close, message)
    fence()
    relay.active = 0


@subroutine
def _on_frame(relay: View, peer: Value, frame: Value, size: Value) -> None:
    with loop(0, relay.channel_count) as index:
        channel = relay.channels[index][0]
        with when((channel.relay_peer == peer) & (channel.malformed == 0)):
            channel.received_bytes += size + FRAME_OVERHEAD
            channel.malformed = 1 - _decode(relay.dispatch[0], channel.mailbox, frame, size)


@subroutine
def _decode(dispatch: View, mailbox: View, frame: Value, size: Value) -> Int:
    """Apply a row frame, and finish its tasks. Return 0 if the frame is malformed, else 1.

    After an interrupt the client may no longer wait for a task. Its deltas are applied all the
    same, because the next ones build on them.
    """
    with when((size < 16) | (size & 7 != 0), likely=False):
        ret(0)
    words, local = Array(frame, c_int64), Variables(at=16, finished=0)
    with repeat() as done:
        jump_if(local.at == size, done)
        env = words[local.at >> 3]
        with when(~in_range(env, 0, mailbox.envs), likely=False):
            ret(0)
        local.at += 8
        for memory, width in (mailbox.rows, mailbox.row_bytes), (mailbox.infos, mailbox.info_bytes):
            used = _apply(
                memory.offset(env * width), width, frame.offset(local.at), size - local.at
            )
            with when(used < 0, likely=False):
                ret(0)
            local.at += used
        slot, ticket = mailbox.first_slot + env, words[0]
        awaited = (ticket > 0) & (dispatch.tickets[slot] == ticket)
        with when(awaited & (mailbox.stages[env] == POSTED), likely=True):
            mailbox.stages[env] = PLAYED
            finish_task(mailbox, env, task_in(dispatch.tasks, slot, dispatch.task_bytes))
            local.finished += 1
    report_finished(mailbox, local.finished, words[1])
    return 1


@subroutine
def _apply(target: Value, size: Value, delta: Value, available: Value) -> Int:
    """Apply a delta to `size` bytes. Return the delta's size, or -1 if it reaches out of bounds."""
    with when(bitmap_bytes(size) > available, likely=False):
        ret(-1)
    words, local = Array(delta, c_int64), Variables(at=bitmap_bytes(size) >> 3, bits=0)
    with loop(0, bitmap_bytes(size) >> 3) as part:
        local.bits = words[part]
        with repeat() as done:
            jump_if(local.bits == 0, done)
            word = 64 * part + local.bits.trailing_zeros()
            with when((8 * word >= size) | (8 * local.at >= available), likely=False):
                ret(-1)
            Array(target, c_int64)[word] = words[local.at]
            local.at += 1
            local.bits &= local.bits - 1
    return 8 * local.at


(serve,) = library.load("relay", sources.fingerprint(__name__), {_serve: (RelayState,)})
