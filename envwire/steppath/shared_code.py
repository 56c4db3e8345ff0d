"""Code generators that the client, the workers and the relay have in common.

`push` and `stack` give the same bytes as `client/preprocessing/observations.py`.
"""

from __future__ import annotations

from ctypes import c_int64, c_uint8, c_uint32

from envwire.native.codegen import if_else, jump_if, loop, repeat, subroutine, when
from envwire.native.memory import Array, Variables, View, atomic_add, fence, memcpy, memset
from envwire.native.threads import write_wakeup
from envwire.native.values import Int, Value, as_int, in_range, maximum, minimum, select
from envwire.protocol.rows import AtariRowHeader
from envwire.steppath.mailbox import STACKED, UNSTACKED, bitmap_bytes
from envwire.steppath.tasks import RESET, STEP, Task

_LANES = 8  # The words that one vector comparison covers.


@subroutine
def push(stacking: View, slot: Value, row: Value, oldest: Value) -> None:
    """Copy a row's observation to the env's history: to frame `oldest`, or to all if negative."""
    with loop(0, stacking.leaf_count) as index:
        leaf, depth = stacking.leaves[index], stacking.depth
        size, frame = leaf.frame_bytes, row.offset(leaf.in_row)
        frames = stacking.history.offset(leaf.in_history + slot * depth * size)
        with if_else(oldest >= 0, likely=True) as (one, every):
            with one:
                memcpy(frames.offset(oldest * size), frame, _to_copy(leaf, frames, frame, size))
            with every, loop(0, depth) as place:
                memcpy(frames.offset(place * size), frame, size)
                with when((stacking.zero_padded != 0) & (place < depth - 1)):
                    memset(frames.offset(place * size), 0, size)


@subroutine
def stack(stacking: View, slot: Value, oldest: Value, batch: Value, row: Value) -> None:
    """Copy an env's history to its row of a batch, and to the rows of any further seats."""
    _stack_row(stacking, slot, oldest, batch, row)
    with loop(0, stacking.more_rows) as seat:
        other = row + stacking.row_offsets[slot * stacking.more_rows + seat]
        with when(in_range(other, 0, stacking.batch_rows)):
            _stack_row(stacking, slot, oldest, batch, other)


def _stack_row(stacking: View, slot: Value, oldest: Value, batch: Value, row: Value) -> None:
    """Copy an env's history to a row of a batch, beginning with frame `oldest`."""
    with loop(0, stacking.leaf_count) as index:
        leaf = stacking.leaves[index]
        whole, newer = stacking.depth * leaf.frame_bytes, oldest * leaf.frame_bytes
        frames = stacking.history.offset(leaf.in_history + slot * whole)
        target = stacking.ring.offset(batch * stacking.batch_bytes + leaf.in_batch + row * whole)
        memcpy(target, frames.offset(newer), _to_copy(leaf, target, frames, whole - newer))
        memcpy(target.offset(whole - newer), frames, newer)


def _to_copy(leaf: View, target: Value, source: Value, size: Int) -> Int:
    """Return `size`, or less for a ragged leaf, whose zero padding is already in the target."""
    local = Variables(size=size)
    with when(leaf.is_ragged != 0, likely=False):
        longer = maximum(Array(target, c_uint32)[0], Array(source, c_uint32)[0])
        local.size = minimum(4 + longer, size)
    return local.size


@subroutine
def finish_task(mailbox: View, env: Value, task: View) -> None:
    """Stack the observation of a PLAYED task if its Attach is the current one, and mark the end."""
    observes = (task.type == STEP) | (task.type == RESET)
    stacks = observes & (mailbox.attachment != 0) & (task.attachment == mailbox.attachment)
    fence()
    with when(stacks, likely=True):
        stacking, row = mailbox.stacking[0], mailbox.rows.offset(env * mailbox.row_bytes)
        slot = mailbox.first_slot + env
        same_game = (task.keep_history != 0) & (View(row, AtariRowHeader).terminated & 0xFF == 0)
        oldest = select((task.type == STEP) | same_game, task.oldest % stacking.depth, -1)
        push(stacking, slot, row, oldest)
        with when(in_range(task.batch, 0, stacking.batches) & (task.row < stacking.batch_rows)):
            stack(stacking, slot, (oldest + 1) % stacking.depth, task.batch, task.row)
    fence()
    mailbox.stages[env] = select(stacks, STACKED, UNSTACKED)


@subroutine
def encode_delta(new: Value, sent: Value, size: Value, delta: Value) -> Int:
    """Write the delta from `sent` to `new`, update `sent`, and return the delta's size.

    This reads up to a vector past the end of both.
    """
    bitmap, words = Array(delta, c_uint8), Array(delta.offset(bitmap_bytes(size)), c_int64)
    ours, theirs, width = Array(new, c_int64), Array(sent, c_int64), size >> 3
    memset(delta, 0, bitmap_bytes(size))
    local = Variables(count=0, differ=0)
    with loop(0, width, _LANES) as start:
        differ = as_int(ours.load_vector(start, _LANES) != theirs.load_vector(start, _LANES))
        with when(differ != 0, likely=False):
            bitmap[start >> 3] = local.differ = differ & (1 << minimum(width - start, _LANES)) - 1
            with repeat() as done:
                jump_if(local.differ == 0, done)
                word = start + local.differ.trailing_zeros()
                words[local.count] = theirs[word] = ours[word]
                local.count += 1
                local.differ &= local.differ - 1
    return bitmap_bytes(size) + 8 * local.count


def report_finished(mailbox: View, count: Int, busy_ns: Int) -> None:
    """Count finished tasks, and wake the client if it has waited for just these."""
    mailbox.header[0].busy_ns += busy_ns
    counter = mailbox.counter[0]
    before = atomic_add(counter.field_address("finished"), count)
    with when((before < counter.wanted) & (counter.wanted <= before + count)):
        write_wakeup(mailbox.client_wakeup_fd)


def task_in(tasks: Value, index: Int, task_bytes: Int) -> View:
    return View(tasks.offset(index * task_bytes), Task)


def queued_task(mailbox: View, number: Int) -> View:
    return task_in(mailbox.queue, number % mailbox.capacity, mailbox.task_bytes)
