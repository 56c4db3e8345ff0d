"""Generated code that both sides use. `push` and `stack` do what the client's stacks do."""

from __future__ import annotations

from ctypes import c_int64

from envwire.native.codegen import call, if_else, loop, subroutine, when
from envwire.native.memory import View, constant_array, memcpy, memset
from envwire.native.values import Int, Value
from envwire.steppath.tasks import Task


@subroutine
def push(stacking: View, slot: Value, row: Value, oldest: Value) -> None:
    """Put a row's observation in place of the oldest frame, or if that is negative, of all."""
    with loop(0, stacking.leaf_count) as index:
        leaf, depth = stacking.leaves[index], stacking.depth
        size, frame = leaf.frame_bytes, row.offset(leaf.in_row)
        frames = stacking.history.offset(leaf.in_history + slot * depth * size)
        with if_else(oldest >= 0, likely=True) as (one, every):
            with one:
                memcpy(frames.offset(oldest * size), frame, size)
            with every, loop(0, depth) as place:
                memcpy(frames.offset(place * size), frame, size)
                with when((stacking.zero_padded != 0) & (place < depth - 1)):
                    memset(frames.offset(place * size), 0, size)


@subroutine
def stack(stacking: View, slot: Value, oldest: Value, batch: Value, row: Value) -> None:
    """Write an env's history to a row of a batch, from its oldest frame on."""
    with loop(0, stacking.leaf_count) as index:
        leaf = stacking.leaves[index]
        whole, newer = stacking.depth * leaf.frame_bytes, oldest * leaf.frame_bytes
        frames = stacking.history.offset(leaf.in_history + slot * whole)
        target = stacking.ring.offset(batch * stacking.batch_bytes + leaf.in_batch + row * whole)
        memcpy(target, frames.offset(newer), whole - newer)
        memcpy(target.offset(whole - newer), frames, newer)


def task_at(mailbox: View, number: Int) -> View:
    return View(mailbox.queue.offset(number % mailbox.capacity * mailbox.task_bytes), Task)


def ring_bell(mailbox: View) -> None:
    one = constant_array("one", (1).to_bytes(8, "little"), c_int64)
    call(mailbox.write, mailbox.bell, one.address, 8)
