"""State buffers: envs' states as the rows of a uint8 array, so that many can be copied at once.

A row holds the state's length as a u64, and then the state. A length of 0 means that there is none.
In a mailbox a row has STATE_BUFFER_BYTES. Elsewhere it is as wide as the longest state needs.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from envwire.protocol.limits import STATE_BUFFER_BYTES

_LENGTH = struct.Struct("<Q")
LENGTH_BYTES = _LENGTH.size


def in_memory(memory: Any) -> np.ndarray:
    """View a buffer as rows of STATE_BUFFER_BYTES."""
    return np.ndarray((len(memory) // STATE_BUFFER_BYTES, STATE_BUFFER_BYTES), np.uint8, memory)


def holding(states: Sequence[Any]) -> np.ndarray:
    """Return new buffers with these states, which are bytes or uint8 arrays."""
    width = width_for(max(map(len, states), default=0))
    buffers = np.zeros((len(states), width), np.uint8)
    for buffer, state in zip(buffers, states, strict=True):
        write(buffer, state)
    return buffers


def read(buffer: np.ndarray) -> np.ndarray:
    """Return a view of the buffer's state."""
    return buffer[LENGTH_BYTES : LENGTH_BYTES + _LENGTH.unpack_from(buffer.data)[0]]


def write(buffer: np.ndarray, state: Any) -> bool:
    """Store a state if it fits, and return whether it did."""
    if fits := LENGTH_BYTES + len(state) <= len(buffer):
        content = _LENGTH.pack(len(state)) + bytes(state)
        buffer.data[: len(content)] = content
    return fits


def lengths(buffers: np.ndarray) -> np.ndarray:
    """Return a view of each state's length."""
    return buffers[:, :LENGTH_BYTES].view("<u8")[:, 0]


def width_for(longest: Any) -> int:
    """Return the bytes of a row that holds a state of this length."""
    return LENGTH_BYTES + int(longest) + -int(longest) % 8
