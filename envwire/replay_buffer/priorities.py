"""A sum tree, from which items are drawn in proportion to their weights."""

from __future__ import annotations

import numpy as np

_WAYS = 32  # The children of each node. A wide tree has few levels, and so needs few numpy calls.


class SumTree:
    """The weights of `size` items, all 0 at first.

    Attributes:
        weights: Each item's weight. Change them only through `set`.
    """

    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []  # From the leaves up. Each is shaped (parents, _WAYS).
        count = size
        while count > 1 or not self._levels:
            count = -(-count // _WAYS)
            self._levels.append(np.zeros((count, _WAYS)))
        self.weights = self._levels[0].reshape(-1)[:size]

    def set(self, items: np.ndarray, weights: np.ndarray | float) -> None:
        """Change weights. Sums are computed afresh, so that no rounding error builds up."""
        for level in self._levels:
            level.reshape(-1)[items] = weights
            items = np.unique(items // _WAYS)
            weights = level[items].sum(axis=1)

    def draw(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Draw items independently. Some weight must be above 0."""
        items = np.zeros(count, np.int64)
        for level in reversed(self._levels):
            sums = level[items].cumsum(axis=1)
            points = (1 - random.random(count)) * sums[:, -1]  # Above 0, and up to the total.
            items = items * _WAYS + (sums < points[:, None]).sum(axis=1)
        return items
