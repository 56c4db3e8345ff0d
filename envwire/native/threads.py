"""A pool of threads that share a loop of generated code by work stealing.

Each thread begins with its own range of the items, which keeps an item in one core's cache from job
to job. A thread that has finished its range goes on to take the items that others have not started.
So a slow item or a slow core holds up the job by one item at most.

The threads run only generated code, and never take the GIL. Importing this module loads that code.
"""

from __future__ import annotations

import ctypes
import os
import threading
import time
from ctypes import POINTER, c_int64, c_uint16, c_void_p
from typing import NamedTuple

import numpy as np

from envwire.native import library, sources
from envwire.native.codegen import call, call_libc, jump_if, loop, repeat, subroutine, when
from envwire.native.memory import (
    Array,
    Variables,
    View,
    atomic_add,
    atomic_swap,
    fence,
    stack_array,
)
from envwire.native.values import Int, Value, select
from envwire.system import host
from envwire.system.files import closer

# How long the caller's thread spins for the last items. If they take longer, the thread that has
# one has probably been preempted, and can use the core that the caller then gives up.
_LAST_ITEMS_NS = 100_000
_PADDING = c_int64 * 7  # Keeps what different threads write in different cache lines.


class Job(NamedTuple):
    """The body of a loop: `function(context, item, position)`, both given by address.

    `position` is the item's index in the list that was passed to `ThreadPool.start`.
    """

    function: int
    context: int
    owner: object  # Keeps the context's memory alive.


class _Sleeper(ctypes.Structure):
    _fields_ = (("asleep", c_int64), ("wakeup_fd", c_int64), ("_", _PADDING))


class _Shared(ctypes.Structure):
    """What the threads share. Thread 0 is the caller's."""

    _fields_ = (
        *((name, c_void_p) for name in ("function", "context")),
        # For each item: 1 + its position while it waits for a thread, and otherwise 0.
        ("waiting", POINTER(c_int64)),
        ("sleepers", POINTER(_Sleeper)),
        *((name, c_int64) for name in ("items", "threads", "spin_ns", "closed")),
        *(("jobs", c_int64), ("_", _PADDING)),  # The number of jobs started so far.
        *(("unfinished", c_int64), ("__", _PADDING)),
    )


class ThreadPool:
    """Runs one job at a time, on the caller's thread and `threads - 1` others.

    Args:
        threads: The number of threads, including the caller's.
        items: Every item is a number below this.
        spin_s: How long a thread busy-waits for the next job before it sleeps.
    """

    def __init__(self, threads: int, items: int, spin_s: float = 0.0) -> None:
        self.threads = threads
        sleepers = (_Sleeper * threads)()
        self._wakeup_fds = [host.new_wakeup_fd() for _ in range(threads) if threads > 1]
        self._close_files = closer(self, *self._wakeup_fds)
        for sleeper, descriptor in zip(sleepers, self._wakeup_fds, strict=False):
            os.set_blocking(descriptor, True)
            sleeper.wakeup_fd = descriptor
        self._shared = _Shared(waiting=(c_int64 * items)(), sleepers=sleepers, items=items)
        self._shared.threads, self._shared.spin_ns = threads, int(spin_s * 1e9)
        self._address = ctypes.addressof(self._shared)
        self._helpers = [
            threading.Thread(target=self._help, args=[number], name="envwire envs", daemon=True)
            for number in range(1, threads)
        ]
        for helper in self._helpers:
            helper.start()

    def _help(self, number: int) -> None:
        library.without_gil(_compiled_help)(self._address, number)

    def start(self, job: Job, items: np.ndarray, count: int) -> None:
        """Let the other threads begin a job on the first `count` of `items`, which are uint16.

        The caller must have checked that the items are in range, and that none is repeated.
        """
        _compiled_start(self._address, job.function, job.context, items, count)

    def finish(self) -> None:
        """Join in the job that was started, and wait until it is done."""
        _compiled_finish(self._address)

    def run(self, job: Job, items: np.ndarray) -> None:
        self.start(job, items, len(items))
        self.finish()

    def close(self) -> None:
        helpers, self._helpers, self._shared.closed = self._helpers, [], True
        for descriptor, helper in zip(self._wakeup_fds[1:], helpers, strict=False):
            os.write(descriptor, (1).to_bytes(8, "little"))
            helper.join()
        self._close_files()


def write_wakeup(descriptor: Int) -> None:
    """Emit a write to a wakeup fd."""
    one = stack_array(c_int64, 1)
    one[0] = 1
    call_libc("write", descriptor, one.address, 8)


def read_wakeup(descriptor: Int) -> None:
    """Emit a wait for a write to a blocking wakeup fd."""
    call_libc("read", descriptor, stack_array(c_int64, 8).address, 64)


def _start(shared: View, function: Value, context: Value, items: Value, count: Value) -> None:
    shared.function, shared.context, shared.unfinished = function, context, count
    fence()
    with loop(0, count) as position:
        shared.waiting[Array(items, c_uint16)[position]] = position + 1
    with when(count > 1):
        atomic_add(shared.field_address("jobs"), 1)
        with loop(1, shared.threads) as thread:
            _wake(shared.sleepers[thread])


def _finish(shared: View) -> None:
    _work(shared, 0)
    with repeat() as done:
        jump_if((unfinished := shared.unfinished) == 0, done, likely=True)
        _wait(shared.sleepers[0], shared.field_address("unfinished"), unfinished, _LAST_ITEMS_NS)
    fence()


def _help(shared: View, thread: Value) -> None:
    """Work on each job until the pool is closed. As in `Spin`, spin only after a short wait."""
    local, jobs = Variables(seen=0, waited_ns=0), shared.field_address("jobs")
    with repeat() as done:
        spin_ns = select(local.waited_ns < shared.spin_ns, shared.spin_ns, 0)
        local.waited_ns = _wait(shared.sleepers[thread], jobs, local.seen, spin_ns)
        jump_if(shared.closed != 0, done)
        local.seen = shared.jobs
        fence()
        _work(shared, thread)


@subroutine
def _work(shared: View, thread: Int) -> None:
    """Do every waiting item that no other thread takes first.

    A thread may get here late, even during a later job. That is safe, because it reads the job only
    after it has taken an item, and a job cannot end before its items do.
    """
    items, first = shared.items, thread * shared.items // shared.threads
    with loop(first, first + items) as index:
        item = select(index < items, index, index - items)
        with when(shared.waiting[item] != 0):
            taken = atomic_swap(shared.waiting.at(item), 0)
            with when(taken != 0, likely=True):
                call(shared.function, shared.context, item, taken - 1)
                with when(atomic_add(shared.field_address("unfinished"), -1) == 1):
                    _wake(shared.sleepers[0])


@subroutine
def _wait(sleeper: View, word: Value, old: Int, spin_ns: Int) -> Int:
    """Spin while the int64 at `word` equals `old`, then sleep until woken. Return the ns taken."""
    began = _now_ns()
    with repeat() as done:
        fence()
        jump_if((Array(word, c_int64)[0] != old) | (_now_ns() - began >= spin_ns), done)
        call_libc("sched_yield")
    sleeper.asleep = 1
    fence()
    with when(Array(word, c_int64)[0] == old):
        read_wakeup(sleeper.wakeup_fd)
    sleeper.asleep = 0
    return _now_ns() - began


def _wake(sleeper: View) -> None:
    with when(sleeper.asleep != 0):
        write_wakeup(sleeper.wakeup_fd)


def _now_ns() -> Int:
    timespec = stack_array(c_int64, 2)
    call_libc("clock_gettime", time.CLOCK_MONOTONIC, timespec.address)
    now: Int = timespec[0] * 10**9 + timespec[1]
    return now


_compiled_start, _compiled_finish, _compiled_help = library.load(
    "threads",
    sources.fingerprint(__name__),
    {
        _start: (_Shared, c_void_p, c_void_p, np.ndarray, int),
        _finish: (_Shared,),
        _help: (_Shared, int),
    },
)
