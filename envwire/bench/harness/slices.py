"""Times cases in short, interleaved slices, so that drift in a machine's speed hits all alike."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

# The pause before each slice. Workers and peers' threads busy-wait for up to a millisecond after
# their last step, and must not take CPU time from the next case.
_SETTLE_S = 0.005


class Slice(NamedTuple):
    """One timed turn of a case: how much work it did, and how long that took."""

    done: float  # Env steps, or calls.
    seconds: float


def timed(work: Callable[[], int], seconds: float) -> Slice:
    """Call `work` at least once, and until `seconds` have passed. Sum the counts it returns."""
    done, start = 0, time.perf_counter()
    while True:
        done += work()
        if (elapsed := time.perf_counter() - start) >= seconds:
            return Slice(done, elapsed)


def repeated(work: Callable[[], object], calls: int) -> Slice:
    """Time a fixed number of calls of `work`."""
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return Slice(calls, time.perf_counter() - start)


def interleave(
    cases: Mapping[str, Callable[[], Slice]],
    rounds: int,
    at_least_s: float = 0.0,
    warm_up: bool = True,
) -> dict[str, list[Slice]]:
    """Run one slice of each case per round, and return each case's slices.

    With `warm_up`, an extra round runs first, and is discarded. The order rotates every round and
    reverses after each full rotation, so that no case always has the same position or predecessor.
    After `rounds` rounds, more are added until `at_least_s` seconds have passed.
    """
    order = list(cases)
    for name in order if warm_up else ():
        cases[name]()
    timings: dict[str, list[Slice]] = {name: [] for name in order}
    played, end = 0, time.perf_counter() + at_least_s
    while played < rounds or time.perf_counter() < end:
        for name in order:
            time.sleep(_SETTLE_S)
            timings[name].append(cases[name]())
        played += 1
        order = order[1:] + order[:1]
        if len(order) > 2 and played % len(order) == 0:
            order.reverse()
    return timings
