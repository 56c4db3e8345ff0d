"""Waiting without sleeping: a core that has gone idle wakes slowly."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
SPIN_S = 0.001


class Spin:
    """Polls for up to `longest_s` before it sleeps, as long as waits are that short."""

    def __init__(self, longest_s: float) -> None:
        self._longest_s = longest_s
        self._pays = False

    def wait(self, poll: Callable[[float], T], timeout: float) -> T:
        """Return what `poll` finds. It waits for as long as it is told, in any unit."""
        if not self._longest_s:
            return poll(timeout)
        give_up = time.perf_counter() + self._longest_s
        while self._pays and time.perf_counter() < give_up:
            if found := poll(0):
                return found
            os.sched_yield()
        found = poll(timeout)
        # A spin that ends before its event has only taken time from others.
        self._pays = time.perf_counter() < give_up
        return found
