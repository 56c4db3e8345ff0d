"""Sends a Result's rows as their changes, since most of a picture stays the same in a step.

This is the reference stepper's encoding. Row frames have their own: see `worker_code`.
"""

from __future__ import annotations

import numpy as np

from envwire.protocol.errors import ProtocolError

_WORD = np.dtype("<u8")


class Deltas:
    """The rows that one connection has last carried. Both of its ends keep them."""

    def __init__(self, envs: int, row_bytes: int) -> None:
        self._words = np.zeros((envs, row_bytes // _WORD.itemsize), _WORD)

    def changes(self, envs: list[int], rows: np.ndarray) -> list[np.ndarray] | None:
        """Return a bit per word and the words that differ, or None if over half of them do."""
        words = np.ascontiguousarray(rows).view(_WORD)
        changed = words[differ := words != self._words[envs]]
        if 2 * changed.nbytes > rows.nbytes:
            return None
        return [np.packbits(differ, bitorder="little"), changed]

    def keep(self, envs: list[int], rows: np.ndarray) -> None:
        self._words[envs] = rows.view(_WORD)

    def apply(self, envs: list[int], changes: list[np.ndarray]) -> np.ndarray:
        """Keep and return the new rows, or raise ProtocolError."""
        if [(each.dtype, each.ndim) for each in changes] != [(np.uint8, 1), (_WORD, 1)]:
            raise ProtocolError("Changes are an array of u1 and one of u8, both flat.")
        (bits, changed), words = changes, self._words[envs]
        if len(bits) == (words.size + 7) // 8:
            differ = np.unpackbits(bits, count=words.size, bitorder="little").view(np.bool_)
            if np.count_nonzero(differ) == len(changed):
                words.reshape(-1)[differ] = changed
                self.keep(envs, words)
                return words.view(np.uint8)
        raise ProtocolError(f"These changes do not fit the rows of {len(envs)} envs.")
