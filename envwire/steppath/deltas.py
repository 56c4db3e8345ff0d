"""Rows as their changes: from one step to the next, most of a picture stays as it is."""

from __future__ import annotations

import numpy as np

from envwire.native.settings import fallback_reason
from envwire.protocol.errors import ProtocolError

_WORD = np.dtype("<u8")


class Deltas:
    """The rows that one connection has last carried, which both of its ends keep."""

    def __init__(self, envs: int, row_bytes: int) -> None:
        self._words = np.zeros((envs, row_bytes // _WORD.itemsize), _WORD)
        self._compiled = False
        if not fallback_reason():
            from envwire.steppath import deltas_code

            self._code = deltas_code
            self._compiled = self._words.shape[1] >= deltas_code.MIN_WIDTH

    def changes(self, envs: list[int], rows: np.ndarray) -> list[np.ndarray] | None:
        """Return a bit per word and the words that differ, or None unless these are smaller."""
        words = np.ascontiguousarray(rows).view(_WORD)
        if not self._compiled:
            differ = words != self._of(envs)
            bits, changed = np.packbits(differ, bitorder="little"), words[differ]
        else:
            bits, room = np.zeros((words.size + 7) // 8, np.uint8), np.empty(words.size, _WORD)
            changed = room[: self._code.find(*self._rows(envs), words, bits, room)]
        # Picking words out can cost more than it saves.
        return None if 2 * changed.nbytes > rows.nbytes else [bits, changed]

    def keep(self, envs: list[int], rows: np.ndarray) -> None:
        self._words[slice(None) if len(envs) == len(self._words) else envs] = rows.view(_WORD)

    def apply(self, envs: list[int], changes: list[np.ndarray]) -> np.ndarray:
        """Return the new rows, valid until the next call, and keep them. Or raise ProtocolError."""
        if [(each.dtype, each.ndim) for each in changes] != [(np.uint8, 1), (_WORD, 1)]:
            raise ProtocolError("Changes are an array of u1 and one of u8, both flat.")
        bits, changed = map(np.ascontiguousarray, changes)
        if len(bits) != (len(envs) * self._words.shape[1] + 7) // 8 or not (
            self._apply_in_numpy(envs, bits, changed)
            if not self._compiled
            else self._code.apply(*self._rows(envs), bits, changed, len(changed))
        ):
            raise ProtocolError(f"These changes do not fit the rows of {len(envs)} envs.")
        return self._of(envs).view(np.uint8)

    def _apply_in_numpy(self, envs: list[int], bits: np.ndarray, changed: np.ndarray) -> bool:
        words = self._of(envs)
        differ = np.unpackbits(bits, count=words.size, bitorder="little").view(np.bool_)
        if fits := bool(np.count_nonzero(differ) == len(changed)):
            words.reshape(-1)[differ] = changed
            self.keep(envs, words)
        return fits

    def _of(self, envs: list[int]) -> np.ndarray:
        return self._words if len(envs) == len(self._words) else self._words[envs]

    def _rows(self, envs: list[int]) -> tuple[np.ndarray, np.ndarray, int, int]:
        return self._words, np.array(envs, np.int64), len(envs), self._words.shape[1]
