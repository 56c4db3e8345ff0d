"""Decides when the workers of Gymnasium envs take checkpoints, which cost milliseconds each."""

from __future__ import annotations

import itertools
import time
from collections import defaultdict
from collections.abc import Hashable

from envwire.client.transport.servers import ServerConnection

# The interval between rounds of checkpoints, as a multiple of the time that workers report for a
# checkpoint. That time leaves out two costs, which together can be twice as large: the
# copy-on-write of pages shared with the new standby, and ending the previous standby. In total,
# checkpoints take 1 to 2% of run time.
_INTERVAL_PER_COST = 200
_MIN_INTERVAL_S = 0.1


class Pace:
    """Schedules checkpoints in rounds, so that all workers of a pool take them at the same time.

    A step waits for the slowest worker, so checkpoints at different times would each stall it.
    """

    def __init__(self) -> None:
        self.numbers = itertools.count(1)  # Gives each checkpoint of the pool a unique number.
        self._costs: dict[Hashable, tuple[ServerConnection, float]] = {}
        self._round, self._began = 0, time.monotonic()
        self._interval_s: float | None = None  # Cached by `round`, until a cost changes.

    def note_cost(self, worker: Hashable, server: ServerConnection, cost_s: float) -> None:
        self._costs[worker], self._interval_s = (server, cost_s), None

    def forget(self, worker: Hashable) -> None:
        self._costs.pop(worker, None)

    def round(self) -> int:
        """Start a new round if the interval has passed. Return the current round's number."""
        if self._interval_s is None:
            self._interval_s = max(self._stall_s() * _INTERVAL_PER_COST, _MIN_INTERVAL_S)
        if (now := time.monotonic()) - self._began >= self._interval_s:
            self._round, self._began = self._round + 1, now
        return self._round

    def _stall_s(self) -> float:
        """Estimate how long a round holds up the pool."""
        by_server: defaultdict[ServerConnection, float] = defaultdict(float)
        for server, cost_s in self._costs.values():
            by_server[server] += cost_s / max(server.welcome.cores, 1)
        return max([0.0, *by_server.values(), *(cost_s for _, cost_s in self._costs.values())])
