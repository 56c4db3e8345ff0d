"""Cells: envs' states in shared memory. Each is a row of bytes: a state's length, then itself."""

from __future__ import annotations

from typing import Any

import numpy as np

from envwire.protocol.limits import CELL_BYTES

_LENGTH_BYTES = 8


def cells_in(memory: Any) -> np.ndarray:
    return np.ndarray((len(memory) // CELL_BYTES, CELL_BYTES), np.uint8, memory)


def read(cell: np.ndarray) -> np.ndarray:
    """Return a view of its state."""
    length = int.from_bytes(cell[:_LENGTH_BYTES], "little")
    return cell[_LENGTH_BYTES : _LENGTH_BYTES + length]


def write(cell: np.ndarray, state: Any) -> bool:
    """Say whether these bytes fit."""
    if fits := 0 < len(state) <= CELL_BYTES - _LENGTH_BYTES:
        cell.data[:_LENGTH_BYTES] = len(state).to_bytes(_LENGTH_BYTES, "little")
        cell.data[_LENGTH_BYTES : _LENGTH_BYTES + len(state)] = state
    return fits


def trimmed(cells: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return a copy of some, no wider than the longest needs."""
    longest = int(cells.view("<u8")[places, 0].max())
    return cells[places, : _LENGTH_BYTES + longest]
