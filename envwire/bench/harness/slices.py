"""Timing in interleaved slices, so that a machine's drift strikes all cases alike."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

# Workers and peers' threads spin for up to a millisecond before they sleep. They must not do so in
# the next case's slice.
_SETTLE_S = 0.005


class Slice(NamedTuple):
    done: float  # Env steps, or calls.
    seconds: float


def timed(work: Callable[[], int], seconds: float) -> Slice:
    """Call `work`, which returns how much it did, at least once and until the time is up."""
    done, start = 0, time.perf_counter()
    while True:
        done += work()
        if (elapsed := time.perf_counter() - start) >= seconds:
            return Slice(done, elapsed)


def repeated(work: Callable[[], object], calls: int) -> Slice:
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
    """Give each case one slice a round, after a round of warm-up that is thrown away.

    The order rotates each round and turns around after each full rotation, so no case always has
    the same place or predecessor. Rounds are added until `at_least_s` have passed.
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
