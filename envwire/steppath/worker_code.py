"""Generates a worker's code for taking and finishing tasks. Importing this module loads it.

The client can write to the queue at any time. So tasks are copied first, and no index is trusted.

A remote worker does not stack observations. It encodes each env's results as deltas instead, which
`relay_code` decodes. A delta is a bitmap with a bit for each 8-byte word, and the changed words.
"""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_bool, c_int64, c_uint16, c_void_p

import numpy as np

from envwire.native import library, sources
from envwire.native.codegen import call, if_else, jump_if, loop, repeat, ret, subroutine, when
from envwire.native.memory import Array, Variables, View, fence, memcpy
from envwire.native.threads import Job
from envwire.native.values import Int, Value, as_int, minimum, select
from envwire.steppath.mailbox import PLAYED, Mailbox
from envwire.steppath.shared_code import (
    encode_delta,
    finish_task,
    queued_task,
    report_finished,
    task_in,
)
from envwire.steppath.tasks import STEP


class Player(ctypes.Structure):
    """A worker's mailbox, and the task batch that it is playing."""

    _fields_ = (
        ("mailbox", Mailbox),
        ("taken", c_int64),  # The number of tasks taken from the queue so far.
        ("batch", c_void_p),  # The worker's own copy of the task batch.
        # `_sort` divides the batch. Generated code steps the envs in `compiled_envs`, whose tasks
        # have the indices in `compiled_tasks`. `others` is a copy of the tasks left to Python, with
        # `python_steps` steps first.
        *((name, POINTER(c_uint16)) for name in ("compiled_envs", "compiled_tasks")),
        ("others", c_void_p),
        *((name, c_int64) for name in ("python_steps", "python_tasks")),
        # The back end's `Job` for a step, or null. And for each env, whether it has an episode.
        *((name, c_void_p) for name in ("step_function", "step_context")),
        ("running", POINTER(POINTER(c_bool))),
        # For a remote client: the rows and infos that it has, each env's delta that it has yet to
        # get, and the size of each delta. `deltas` is null for a local client.
        *((name, c_void_p) for name in ("sent_rows", "sent_infos", "deltas")),
        ("delta_sizes", POINTER(c_int64)),
        ("delta_room", c_int64),
    )


def _is_due(player: View, handled: Value, will_sleep: Int) -> Int:
    """Return the number of queued tasks, or 0 if the next must wait for a request after `handled`.

    With `will_sleep`, the client is told to wake this worker when it posts more.
    """
    header = player.mailbox.header[0]
    header.asleep = will_sleep
    fence()
    waiting = header.posted - player.taken
    fence(reads_only=True)
    is_next = queued_task(player.mailbox, player.taken).after <= handled
    return select((waiting > 0) & is_next, waiting, 0)


def _take(player: View, handled: Value) -> Int:
    """Copy the next task batch that is due from the queue, and return its length, or 0."""
    mailbox, local = player.mailbox, Variables(count=0)
    waiting, size = minimum(_is_due(player, handled, 0), mailbox.envs), mailbox.task_bytes
    with repeat() as done:
        jump_if(local.count == waiting, done)
        task = task_in(player.batch, local.count, size)
        memcpy(task.address, queued_task(mailbox, player.taken + local.count).address, size)
        local.count += 1
        jump_if(task.last != 0, done)
    player.taken += local.count
    return local.count


def _sort(player: View, count: Value) -> Int:
    """Divide the task batch as `Player` describes, and return the number of compiled steps.

    Python gets every task that may have to be refused. The envs must ascend, so that no two threads
    can have the same one.
    """
    size = player.mailbox.task_bytes
    local = Variables(compiles=as_int(player.step_function != 0), env=-1, compiled=0, others=0)
    with loop(0, count) as index:
        env = task_in(player.batch, index, size).env
        local.compiles &= as_int((env > local.env) & (env < player.mailbox.envs))
        local.env = env
    for steps in (True, False):
        player.python_steps = local.others
        with loop(0, count) as index:
            task, compiled = task_in(player.batch, index, size), Variables(now=0)
            with when(as_int(task.type == STEP) == steps):
                with when((local.compiles != 0) & (task.type == STEP)):
                    compiled.now = player.running[task.env][0]
                with if_else(compiled.now != 0) as (in_code, in_python):
                    with in_code:
                        player.compiled_envs[local.compiled] = task.env
                        player.compiled_tasks[local.compiled] = index
                        local.compiled += 1
                    with in_python:
                        memcpy(player.others.offset(local.others * size), task.address, size)
                        local.others += 1
    player.python_tasks = local.others
    return local.compiled


def _play_step(player: View, env: Value, position: Value) -> None:
    """The `Job` for a compiled step: play it, and finish its task."""
    index = player.compiled_tasks[position]
    call(player.step_function, player.step_context, env, index)
    fence()
    player.mailbox.stages[env] = PLAYED
    _finish(player, env, task_in(player.batch, index, player.mailbox.task_bytes))


def _finish_others(player: View) -> None:
    """Finish the tasks that Python has played, and so has also checked."""
    mailbox = player.mailbox
    fence()
    with loop(0, player.python_tasks) as index:
        mailbox.stages[task_in(player.others, index, mailbox.task_bytes).env] = PLAYED
    with loop(0, player.python_tasks) as index:
        task = task_in(player.others, index, mailbox.task_bytes)
        _finish(player, task.env, task)


@subroutine
def _finish(player: View, env: Value, task: View) -> None:
    mailbox = player.mailbox
    with when(player.deltas == 0):
        finish_task(mailbox, env, task)
        ret()
    delta, local = player.deltas.offset(env * player.delta_room), Variables(size=8)
    Array(delta, c_int64)[0] = env
    for new, sent, size in (
        (mailbox.rows, player.sent_rows, mailbox.row_bytes),
        (mailbox.infos, player.sent_infos, mailbox.info_bytes),
    ):
        at = env * size
        local.size += encode_delta(new.offset(at), sent.offset(at), size, delta.offset(local.size))
    player.delta_sizes[env] = local.size


def _gather(player: View, frame: Value, start: Value, room: Value) -> Int:
    """Move as many unsent deltas as fit to `frame[start:room]`, and return where they end."""
    local = Variables(end=start)
    with loop(0, player.mailbox.envs) as env:
        size = player.delta_sizes[env]
        with when((size != 0) & (local.end + size <= room)):
            memcpy(frame.offset(local.end), player.deltas.offset(env * player.delta_room), size)
            player.delta_sizes[env] = 0
            local.end += size
    return local.end


def _report(player: View, count: Value, busy_ns: Value) -> None:
    report_finished(player.mailbox, count, busy_ns)


def step_job(player: Player) -> Job:
    return Job(library.address_of(_compiled_play_step), ctypes.addressof(player), player)


is_due, take, sort, _compiled_play_step, finish_others, gather, report = library.load(
    "mailbox-worker",
    sources.fingerprint(__name__),
    {
        _is_due: (Player, int, int),
        _take: (Player, int),
        _sort: (Player, int),
        _play_step: (Player, int, int),
        _finish_others: (Player,),
        _gather: (Player, np.ndarray, int, int),
        _report: (Player, int, int),
    },
)
