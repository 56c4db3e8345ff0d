"""The steps that were sent and are not yet received: their order, and their batches."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from envwire.client.state.selection import Selection
from envwire.steppath.ring import Batch


@dataclass(slots=True, eq=False)
class _Sent:
    """One call of `send`. While this object exists, the ring does not lend `batch` again."""

    chosen: Selection
    batch: Batch | None
    whole: bool = True  # Whether none of its envs has been received yet.


class InFlight:
    def __init__(self, count: int) -> None:
        self._sent = np.full(count, None, object)
        self._order, self._sends = np.zeros(count, np.int64), 0  # Each env's send, by number.

    def add(self, chosen: Selection, batch: Batch | None) -> None:
        self._order[chosen.at] = self._sends = self._sends + 1
        self._sent[chosen.at] = _Sent(chosen, batch)

    def oldest(self, at: np.ndarray, count: int) -> np.ndarray:
        """Return the `count` of these envs that were sent first, so that none starves."""
        if len(at) == count:
            return at
        return np.sort(at[self._order[at].argsort(kind="stable")[:count]])

    def take(self, chosen: Selection) -> tuple[Batch | None, object]:
        """Forget these envs' sends.

        Returns the batch, if one `send` had exactly these rows. Also returns an object that the
        caller must keep until the envs have finished, because workers still write to their batches.
        """
        sent = self._sent[chosen.slots[0]] if chosen.count else None
        if sent and sent.whole and sent.chosen.given.tobytes() == chosen.given.tobytes():
            self._sent[chosen.at] = None
            return sent.batch, sent
        split = set(self._sent[chosen.at].tolist()) - {None}
        for each in split:
            each.whole = False
        self._sent[chosen.at] = None
        return None, split
