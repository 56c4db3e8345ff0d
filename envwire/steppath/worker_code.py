"""A worker's compiled part of the mailbox. Importing this module loads it.

The client can write to the queue at any time, so tasks are copied first, and no index is trusted.
"""

from __future__ import annotations

from ctypes import c_void_p

from envwire.native import library, sources
from envwire.native.codegen import jump_if, loop, repeat, ret, when
from envwire.native.memory import Variables, View, atomic_add, fence, memcpy
from envwire.native.values import Int, Value, as_int, in_range, minimum, select
from envwire.protocol.rows import AtariRowHeader
from envwire.steppath.mailbox import DELIVERED, PLAYED, UNDELIVERED, Mailbox, Tally
from envwire.steppath.shared_code import push, ring_bell, stack, task_at
from envwire.steppath.stacking import Stacking
from envwire.steppath.tasks import OTHERS_UNIT, RESET, STEP, Task


def _take(mailbox: View, run: Value, handled: Value) -> Int:
    """Copy the next run, if the requests before it are `handled`: first its steps, then the rest.

    Return how many steps there are, plus OTHERS_UNIT for each other task.
    """
    waiting = minimum(_is_due(mailbox, handled, 0), mailbox.envs)
    with when(waiting == 0):
        ret(0)
    counts = Variables(length=0, copied=0, steps=0)
    with repeat() as done:
        last = task_at(mailbox, mailbox.count + counts.length).last
        counts.length += 1
        jump_if((last != 0) | (counts.length == waiting), done)
    for steps in (True, False):
        counts.steps = counts.copied
        with loop(0, counts.length) as index:
            task, size = task_at(mailbox, mailbox.count + index), mailbox.task_bytes
            with when((as_int(task.type == STEP) == steps) & (counts.copied < counts.length)):
                memcpy(run.offset(counts.copied * size), task.address, size)
                counts.copied += 1
    mailbox.count += counts.length
    return counts.steps + (counts.copied - counts.steps) * OTHERS_UNIT


def _finish(
    mailbox: View, run: Value, count: Value, stacking: View, attachment: Value, tally: View
) -> None:
    """Deliver a run whose rows are written, and tell the client. Its envs have been checked."""

    def task_of(index: Value) -> View:
        return View(run.offset(index * mailbox.task_bytes), Task)

    def is_attached(task: View) -> Value:
        attached: Value = (attachment != 0) & (task.attachment == attachment)
        return attached

    fence()
    with loop(0, count) as index:
        mailbox.stages[task_of(index).env] = PLAYED
    fence()
    with loop(0, count) as index, when(is_attached(task := task_of(index))):
        row = mailbox.rows.offset(task.env * mailbox.row_bytes)
        slot = mailbox.first_slot + task.env
        goes_on = (task.keep_history != 0) & (View(row, AtariRowHeader).terminated & 0xFF == 0)
        oldest = select((task.type != RESET) | goes_on, task.oldest % stacking.depth, -1)
        push(stacking, slot, row, oldest)
        with when(in_range(task.batch, 0, stacking.batches) & (task.row < stacking.batch_rows)):
            stack(stacking, slot, (oldest + 1) % stacking.depth, task.batch, task.row)
    fence()
    with loop(0, count) as index:
        task = task_of(index)
        mailbox.stages[task.env] = select(is_attached(task), DELIVERED, UNDELIVERED)
    before = atomic_add(tally.address, count)
    with when((before < tally.wanted) & (tally.wanted <= before + count)):
        ring_bell(mailbox)


def _is_due(mailbox: View, handled: Value, will_sleep: Int) -> Int:
    """Say whether there is a run to take. With `will_sleep`, any later one rings the bell."""
    desk = mailbox.desk[0]
    desk.asleep = will_sleep
    fence()
    waiting = desk.posted - mailbox.count
    fence(reads_only=True)
    return select((waiting > 0) & (task_at(mailbox, mailbox.count).after <= handled), waiting, 0)


take, finish, is_due = library.load(
    "mailbox-worker",
    sources.fingerprint(__name__),
    {
        _take: (Mailbox, c_void_p, int),
        _finish: (Mailbox, c_void_p, int, Stacking, int, Tally),
        _is_due: (Mailbox, int, int),
    },
)
