"""Counter-based random streams (SplitMix64): a stream is one integer, and draws are batched.

Stored snapshots continue these streams, so the arithmetic can never change.
"""

from __future__ import annotations

import functools

import numpy as np

GAMMA = 0x9E3779B97F4A7C15
ROUNDS, LAST_SHIFT = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)), 31
_U = np.uint64


@functools.cache
def _offsets(count: int) -> np.ndarray:
    return np.arange(1, count + 1, dtype=np.uint64) * _U(GAMMA)


def peek(streams: np.ndarray, count: int) -> np.ndarray:
    """Return the next `count` draws of each stream, uint64 (streams, count), without using them."""
    mixed = streams[:, None] + _offsets(count)
    for shift, factor in ROUNDS:
        mixed ^= mixed >> _U(shift)
        mixed *= _U(factor)
    mixed ^= mixed >> _U(LAST_SHIFT)
    return mixed  # type: ignore[no-any-return]


def stride(count: int) -> np.uint64:
    """Return what to add to a stream to use up `count` draws."""
    return _U(count * GAMMA % 2**64)


def from_seeds(seeds: np.ndarray) -> np.ndarray:
    """Return starting points that are far apart even for neighbouring seeds."""
    return peek(seeds, 1)[:, 0]
