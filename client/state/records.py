"""Records: one env's rows of all `EnvState` arrays, as a snapshot holds them.

Copying some twenty tiny arrays one by one would make cloning slow. So the small arrays share one
buffer, from which a single numpy call gathers all of an env's bytes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

Record = Mapping[str, np.ndarray]  # One env's row of each array, by the array's name.

_MAX_BYTES_PER_ENV = 512  # In all small arrays together.
_ALIGNMENT = 64  # Each array begins on a cache line.


class SmallArrays:
    """Arrays with one row per env, in one buffer, so that whole envs can be copied at once."""

    def __init__(self, count: int) -> None:
        self._count, self._used = count, 0
        # Sized for the worst case: every array has one byte per env, and is followed by padding.
        self._buffer = np.zeros(_MAX_BYTES_PER_ENV * (count + _ALIGNMENT), np.uint8)
        # For each byte of an env's rows: its offset in the buffer for env 0, and the stride to the
        # same byte of the next env.
        self._starts: list[int] = []
        self._strides: list[int] = []
        self._fields: list[tuple[str, np.dtype[Any], tuple[int, ...]]] = []
        self.form = np.dtype(self._fields)  # A structured dtype of one env's rows of all arrays.

    def add(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray | None:
        """Return a new array of zeros, or None if it does not fit in the buffer."""
        start, size = self._used, math.prod(shape) * dtype.itemsize
        if self.form.itemsize + size > _MAX_BYTES_PER_ENV:
            return None
        self._used += math.ceil(self._count * size / _ALIGNMENT) * _ALIGNMENT
        self._starts += range(start, start + size)
        self._strides += [size] * size
        self._fields.append((name, dtype, shape))
        self.form = np.dtype(self._fields)
        vars(self).pop("_byte_offsets", None)
        return np.ndarray((self._count, *shape), dtype, self._buffer, start)

    def take(self, slots: list[int]) -> bytes:
        """Return these envs' rows, as one item of the dtype `form` for each env."""
        return self._buffer.take(self._byte_offsets.take(slots, axis=0)).tobytes()

    def put(self, slots: list[int], rows: bytes) -> None:
        """Overwrite these envs' rows with bytes from `take`."""
        self._buffer.put(self._byte_offsets.take(slots, axis=0), np.frombuffer(rows, np.uint8))

    @functools.cached_property
    def _byte_offsets(self) -> np.ndarray:
        """The offset in the buffer of each byte of each env, shaped `(envs, form.itemsize)`."""
        return np.outer(np.arange(self._count), self._strides) + self._starts


class PackedRecord(Record):
    """A record that keeps its rows of the `SmallArrays` as bytes, and unpacks them on access."""

    __slots__ = ("form", "large", "names", "small")

    def __init__(
        self, names: list[str], form: np.dtype[np.void], small: bytes, large: dict[str, np.ndarray]
    ) -> None:
        self.names, self.form, self.small, self.large = names, form, small, large

    def __getitem__(self, name: str) -> np.ndarray:
        if name in self.large or name not in self.names:
            return self.large[name]
        return np.frombuffer(self.small, self.form)[name][0, ...].copy()

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __reduce__(self) -> Any:
        # Pickled as a dict, so that users' pickles do not depend on this class.
        return dict, (dict(self),)
