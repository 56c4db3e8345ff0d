"""Each env's random numbers, from the counter-based generator SplitMix64.

A "stream" is a generator's whole state: one uint64. Draws are vectorized over envs. Stored
snapshots continue these streams, so the arithmetic can never change.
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
    """Return each stream's next `count` draws, as uint64 `(streams, count)`. No stream advances."""
    mixed = streams[:, None] + _offsets(count)
    for shift, factor in ROUNDS:
        mixed ^= mixed >> _U(shift)
        mixed *= _U(factor)
    mixed ^= mixed >> _U(LAST_SHIFT)
    return mixed  # type: ignore[no-any-return]


def stride(count: int) -> np.uint64:
    """Return the number to add to a stream to advance it by `count` draws."""
    return _U(count * GAMMA % 2**64)


def from_seeds(seeds: np.ndarray) -> np.ndarray:
    """Return a stream for each seed. Neighbouring seeds give streams that are far apart."""
    return peek(seeds, 1)[:, 0]
