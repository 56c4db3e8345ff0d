"""One env's part of the `EnvState`, as a snapshot holds it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

Record = Mapping[str, np.ndarray]  # An array for each name.


class PackedRecord(Record):
    """A record whose many small arrays lie in one, so that whole batches are copied at once."""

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
