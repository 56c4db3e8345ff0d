"""Rows as their changes: from one step to the next, most of a picture stays as it is."""

from __future__ import annotations

import numpy as np

from envwire.protocol.errors import ProtocolError

_WORD = np.dtype("<u8")


class Deltas:
    """The rows that one connection has last carried, which both of its ends keep."""

    def __init__(self, envs: int, row_bytes: int) -> None:
        self._words = np.zeros((envs, row_bytes // _WORD.itemsize), _WORD)

    def changes(self, envs: list[int], rows: np.ndarray) -> list[np.ndarray] | None:
        """Return a bit per word and the words that differ, or None unless these are smaller."""
        words = rows.view(_WORD)
        differ = words != self._of(envs)
        changed = words[differ]
        if 2 * changed.nbytes > rows.nbytes:  # Picking words out costs more than it saves.
            return None
        return [np.packbits(differ, bitorder="little"), changed]

    def keep(self, envs: list[int], rows: np.ndarray) -> None:
        self._words[slice(None) if len(envs) == len(self._words) else envs] = rows.view(_WORD)

    def apply(self, envs: list[int], changes: list[np.ndarray]) -> np.ndarray:
        """Return the new rows, valid until the next call, and keep them. Or raise ProtocolError."""
        words = self._of(envs)
        if [(each.dtype, each.ndim) for each in changes] != [(np.uint8, 1), (_WORD, 1)]:
            raise ProtocolError("Changes are an array of u1 and one of u8, both flat.")
        bits, changed = changes
        differ = np.unpackbits(bits, count=words.size, bitorder="little").view(np.bool_)
        if len(bits) != (words.size + 7) // 8 or np.count_nonzero(differ) != len(changed):
            raise ProtocolError(f"These changes do not fit the rows of {len(envs)} envs.")
        words.reshape(-1)[differ] = changed
        if words is not self._words:
            self._words[envs] = words
        return words.view(np.uint8)

    def _of(self, envs: list[int]) -> np.ndarray:
        return self._words if len(envs) == len(self._words) else self._words[envs]
