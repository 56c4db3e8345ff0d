"""The steps that were sent and are not yet received: their order, and their batches."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from envwire.client.state.selection import Selection
from envwire.steppath.ring import Batch


@dataclass(slots=True)
class _Sent:
    rows: list[int]  # The env of each of the batch's.
    batch: Batch | None


class UnderWay:
    """Keeps a batch from being lent again while a worker may write to it."""

    def __init__(self, count: int) -> None:
        self._sent = np.full(count, None, object)
        self._turns, self._turn = np.zeros(count, np.int64), 0

    def add(self, chosen: Selection, batch: Batch | None) -> None:
        self._turns[chosen.at] = self._turn = self._turn + 1
        self._sent[chosen.at] = _Sent(chosen.given.tolist(), batch)

    def oldest(self, at: np.ndarray, count: int) -> np.ndarray:
        """Return the `count` of these that were sent first, so that none starves."""
        return (
            at if len(at) == count else np.sort(at[self._turns[at].argsort(kind="stable")[:count]])
        )

    def batch_of(self, chosen: Selection) -> Batch | None:
        """Return the batch that was sent for exactly these envs, in this order."""
        sent = self._sent[chosen.slots[0]] if chosen.count else None
        fits = sent is not None and sent.rows == chosen.given.tolist()
        return (
            sent.batch
            if fits and self._turns[chosen.at].min() == self._turns[chosen.at].max()
            else None
        )

    def remove(self, chosen: Selection) -> None:
        self._sent[chosen.at] = None
