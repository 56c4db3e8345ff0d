"""The steps that were sent and are not yet received: their order, and their batches."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from envwire.client.state.selection import Selection
from envwire.steppath.ring import Batch


@dataclass(slots=True, eq=False)
class Sent:
    """Its batch is not lent again while this is kept, as it must be until its envs finish."""

    chosen: Selection
    batch: Batch | None
    whole: bool = True  # Whether none of its envs has been received.


class UnderWay:
    def __init__(self, count: int) -> None:
        self._sent = np.full(count, None, object)
        self._turns, self._turn = np.zeros(count, np.int64), 0

    def add(self, chosen: Selection, batch: Batch | None) -> None:
        self._turns[chosen.at] = self._turn = self._turn + 1
        self._sent[chosen.at] = Sent(chosen, batch)

    def oldest(self, at: np.ndarray, count: int) -> np.ndarray:
        """Return the `count` of these that were sent first, so that none starves."""
        if len(at) == count:
            return at
        return np.sort(at[self._turns[at].argsort(kind="stable")[:count]])

    def take(self, chosen: Selection) -> tuple[Batch | None, object]:
        """Return the batch sent for just these rows, and what to keep until they finish."""
        sent = self._sent[chosen.slots[0]] if chosen.count else None
        if sent and sent.whole and sent.chosen.given.tobytes() == chosen.given.tobytes():
            self._sent[chosen.at] = None
            return sent.batch, sent
        parted = set(self._sent[chosen.at].tolist()) - {None}
        for each in parted:
            each.whole = False
        self._sent[chosen.at] = None
        return None, parted
