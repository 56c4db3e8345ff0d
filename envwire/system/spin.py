"""Busy-waiting for short waits, because a core that has gone idle is slow to wake."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
SPIN_S = 0.001


class Spin:
    """Busy-polls for up to `longest_s` before it blocks.

    It spins only if the previous wait was shorter than `longest_s`, so with 0 it never spins.
    """

    def __init__(self, longest_s: float) -> None:
        self._longest_s = longest_s
        self._last_wait_was_short = False

    def wait(self, poll: Callable[[float], T], timeout: float) -> T:
        """Return the first truthy `poll(0)` while spinning, or else `poll(timeout)`.

        `timeout` is in whatever unit `poll` takes.
        """
        if not self._longest_s:
            return poll(timeout)
        give_up = time.perf_counter() + self._longest_s
        while self._last_wait_was_short and time.perf_counter() < give_up:
            if found := poll(0):
                return found
            os.sched_yield()
        found = poll(timeout)
        # After a long wait, skip the next spin: a spin that times out only wastes CPU time.
        self._last_wait_was_short = time.perf_counter() < give_up
        return found
