"""Writes a Gymnasium env's observations to its row, and computes the row's checksum."""

from __future__ import annotations

import functools
import operator
import zlib
from typing import Any

import numpy as np
from gymnasium.spaces import Dict

from envwire.protocol import ragged, spaces

_BLOCK = 1024  # Runs of zeros are skipped in whole blocks, so that few lengths occur.


class ObservationWriter:
    """Writes values of `space` to `targets`, which has an array for each of its leaves."""

    def __init__(self, space: spaces.Space, targets: list[np.ndarray]) -> None:
        leaves = spaces.leaves(space)
        self._space = space
        # For each leaf: its target, its shape and dtype if it is an array, and its space.
        self._parts = [
            (target, (target.shape, target.dtype) if spaces.is_array(leaf) else None, leaf)
            for target, leaf in zip(targets, leaves, strict=True)
        ]
        is_flat_dict = isinstance(space, Dict) and len(space) > 1 and [*space.values()] == leaves
        self._values_of = operator.itemgetter(*space) if is_flat_dict else None  # type: ignore[misc]

    def write(self, obs: Any) -> None:
        """Raise ValueError or TypeError if the observation does not fit its space."""
        if self._values_of and type(obs) is dict and len(obs) == len(self._parts):
            given = self._values_of(obs)  # Several times as fast as the general way.
        else:
            given = spaces.split(self._space, obs)
        for (target, form, leaf), part in zip(self._parts, given, strict=False):
            if form is None:
                ragged.write(target, leaf, part)
            elif ((array := np.asarray(part)).shape, array.dtype) == form:
                target[...] = array
            else:
                _convert(target, array)


def _convert(target: np.ndarray, given: np.ndarray) -> None:
    """Copy with a cast. Raise if the shape differs, or if values change by more than rounding."""
    if given.shape != target.shape:  # Assignment would broadcast.
        raise ValueError(f"The observation has shape {given.shape}; its space says {target.shape}.")
    if given.dtype.kind in "biu" or target.dtype.kind == "f" == given.dtype.kind:
        target[...] = given
        if target.dtype.kind == "f" or np.array_equal(target, given):
            return
    raise TypeError(
        f"The observation is {given.dtype}, and its space's {target.dtype} cannot hold it. Convert "
        "it in the env, or correct the space's dtype."
    )


def row_checksum(row: memoryview, ragged_fields: list[tuple[int, int]]) -> int:
    """Return `zlib.crc32(row)`, without reading the zeros that pad its ragged fields.

    Such a field can be 64 KB of which a few bytes are used. Each is given as (offset, size).
    """
    crc = done = 0
    for start, size in ragged_fields:
        zeros = max(size - ragged.used_bytes(row, start), 0) // _BLOCK * _BLOCK
        crc = zlib.crc32(row[done : start + size - zeros], crc)
        constant, (a, b, c, d) = _effect_of_zeros(zeros)
        crc = constant ^ a[crc & 255] ^ b[crc >> 8 & 255] ^ c[crc >> 16 & 255] ^ d[crc >> 24]
        done = start + size
    return zlib.crc32(row[done:], crc)


@functools.cache
def _effect_of_zeros(count: int) -> tuple[int, list[list[int]]]:
    """Return a constant, and a table for each byte of a CRC.

    A CRC is linear: its value after `count` zeros is the XOR of the constant and the four entries.
    """
    zeros = bytes(count)
    constant, tables = zlib.crc32(zeros), [[0] for _ in range(4)]
    for bit in range(32):
        effect = zlib.crc32(zeros, 1 << bit) ^ constant
        tables[bit // 8] += [entry ^ effect for entry in tables[bit // 8]]
    return constant, tables
