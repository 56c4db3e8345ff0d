"""The compiled form of `deltas`. Importing this module loads it.

Bit i of `bits` stands for word i of the rows of `envs`, a list of int64, one after the other.
"""

from __future__ import annotations

from ctypes import c_int64, c_uint8

import numpy as np

from envwire.native import library, sources
from envwire.native.codegen import jump_if, loop, repeat, ret, when
from envwire.native.memory import Array, Variables
from envwire.native.values import Int, Value, as_int, minimum

_LANES = 8


def _find(
    kept: Value, envs: Value, count: Value, width: Value, rows: Value, bits: Value, changed: Value
) -> Int:
    """Set `bits`, which start as zeros, and fill `changed`. Return how many words it has."""
    found, flags = Variables(words=0, differ=0), Array(bits, c_uint8)
    with loop(0, count) as position:
        old = Array(kept.offset(8 * width * Array(envs, c_int64)[position]), c_int64)
        new = Array(rows.offset(8 * width * position), c_int64)
        with loop(0, width, _LANES) as start:
            # The last vector of a row lies further back, so as not to pass its end.
            first = minimum(start, width - _LANES)
            differ = as_int(old.load_vector(first, _LANES) != new.load_vector(first, _LANES))
            found.differ = differ >> (start - first)
            with repeat() as done:
                jump_if(found.differ == 0, done, likely=True)
                word = start + found.differ.trailing_zeros()
                place = position * width + word
                flags[place >> 3] |= 1 << (place & 7)
                Array(changed, c_int64)[found.words] = new[word]
                found.words += 1
                found.differ &= found.differ - 1
    return found.words


def _apply(
    kept: Value, envs: Value, count: Value, width: Value, bits: Value, changed: Value, words: Value
) -> Int:
    """Say whether `bits` call for exactly so many `words`. If not, some may be applied."""
    used, total = Variables(words=0, flags=0), count * width
    with loop(0, (total + 7) >> 3) as byte:
        used.flags = Array(bits, c_uint8)[byte]
        with repeat() as done:
            place = 8 * byte + used.flags.trailing_zeros()
            jump_if((used.flags == 0) | (place >= total), done, likely=True)
            with when(used.words == words, likely=False):
                ret(0)
            at = Array(envs, c_int64)[place // width] * width + place % width
            Array(kept, c_int64)[at] = Array(changed, c_int64)[used.words]
            used.words += 1
            used.flags &= used.flags - 1
    return as_int(used.words == words)


_ROWS = (np.ndarray, np.ndarray, int, int)
MIN_WIDTH = _LANES
find, apply = library.load(
    "deltas",
    sources.fingerprint(__name__),
    {_find: (*_ROWS, *[np.ndarray] * 3), _apply: (*_ROWS, np.ndarray, np.ndarray, int)},
)
