"""One env's part of the `EnvState`, as a snapshot holds it, and how that is copied quickly."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

Record = Mapping[str, np.ndarray]  # An array for each name.

_ROOM = 512  # Bytes for each env.
_LINE = 64  # Each array's offset is a multiple of this.


class SmallArrays:
    """Arrays with a row per env. They share a buffer, so one gather takes an env's rows of all."""

    def __init__(self, count: int) -> None:
        self._count, self._used = count, 0
        # An array with any bytes has at least one of the room, and under a line of padding.
        self._buffer = np.zeros(_ROOM * (count + _LINE), np.uint8)
        self._starts: list[int] = []  # For each byte of `form`: where the first env has it,
        self._strides: list[int] = []  # and how much further the next.
        self._fields: list[tuple[str, np.dtype[Any], tuple[int, ...]]] = []
        self.form = np.dtype(self._fields)  # Of an env's rows together.

    def add(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray | None:
        """Return a new array of zeros, if there is room for it."""
        start, size = self._used, math.prod(shape) * dtype.itemsize
        if self.form.itemsize + size > _ROOM:
            return None
        self._used += math.ceil(self._count * size / _LINE) * _LINE
        self._starts += range(start, start + size)
        self._strides += [size] * size
        self._fields.append((name, dtype, shape))
        self.form = np.dtype(self._fields)
        vars(self).pop("_places", None)
        return np.ndarray((self._count, *shape), dtype, self._buffer, start)

    def take(self, slots: list[int]) -> bytes:
        return self._buffer.take(self._places.take(slots, axis=0)).tobytes()

    def put(self, slots: list[int], rows: bytes) -> None:
        self._buffer.put(self._places.take(slots, axis=0), np.frombuffer(rows, np.uint8))

    @functools.cached_property
    def _places(self) -> np.ndarray:
        return np.outer(np.arange(self._count), self._strides) + self._starts


class PackedRecord(Record):
    """A record that has its rows of the `SmallArrays` as one string of bytes."""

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
        return dict, (dict(self),)  # A pickle outlasts this class.
