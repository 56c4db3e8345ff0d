"""Cells: envs' states in shared memory. Each is a row of bytes: a state's length, then itself."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from envwire.protocol.limits import CELL_BYTES

_LENGTH = struct.Struct("<Q")
_LENGTH_BYTES = _LENGTH.size
EMPTY = _LENGTH.pack(0)  # How a cell without a state begins.


def cells_in(memory: Any) -> np.ndarray:
    return np.ndarray((len(memory) // CELL_BYTES, CELL_BYTES), np.uint8, memory)


def read(cell: np.ndarray) -> np.ndarray:
    """Return a view of its state."""
    length = _LENGTH.unpack_from(cell.data)[0]
    return cell[_LENGTH_BYTES : _LENGTH_BYTES + length]


def write(cell: np.ndarray, state: Any) -> bool:
    """Say whether the bytes of this buffer fit."""
    if fits := 0 < (size := memoryview(state).nbytes) <= CELL_BYTES - _LENGTH_BYTES:
        content = _LENGTH.pack(size) + bytes(state)
        cell.data[: len(content)] = content
    return fits


def used_bytes(cells: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return how many bytes of each of these cells are in use, the length included."""
    used: np.ndarray = _LENGTH_BYTES + cells.view("<u8")[places, 0]
    return used


def trimmed(cells: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return a copy of some, no wider than the longest needs."""
    return cells[places, : int(used_bytes(cells, places).max())]
