"""The thread pool does each item of each job once, on whichever thread is free."""

import contextlib
import ctypes
import functools
import threading

import numpy as np
import pytest
from helpers import wait_until

from envwire.native import library
from envwire.native.memory import Array
from envwire.native.threads import Job, ThreadPool


def add_position(totals, item, position):
    Array(totals, ctypes.c_int64)[item] += position + 1


@functools.cache
def job_on():
    exports = {add_position: (ctypes.c_void_p, int, int)}
    (function,) = library.load("test-threads", add_position.__code__.co_code, exports)
    return lambda totals: Job(library.address_of(function), totals.ctypes.data, totals)


@pytest.mark.parametrize(("threads", "spin_s"), [(1, 0), (2, 0.001), (5, 0)])
def test_each_item_is_done_once_in_thousands_of_short_jobs(threads, spin_s):
    random, totals, expected = (
        np.random.default_rng(0),
        np.zeros(9, np.int64),
        np.zeros(9, np.int64),
    )
    before, job = threading.active_count(), job_on()(totals)
    with contextlib.closing(ThreadPool(threads, 9, spin_s)) as pool:
        for _ in range(5000):
            items = random.permutation(9)[: random.integers(10)].astype(np.uint16)
            pool.run(job, items)
            expected[items] += np.arange(len(items)) + 1
            assert totals.tolist() == expected.tolist()
    assert threading.active_count() <= before


def test_the_other_threads_take_the_share_of_one_that_is_busy():
    totals = np.zeros(8, np.int64)
    with contextlib.closing(ThreadPool(2, 8)) as pool:
        pool.start(job_on()(totals), np.arange(8, dtype=np.uint16), 8)
        wait_until(totals.all)
        pool.finish()
    assert totals.tolist() == [*range(1, 9)]
