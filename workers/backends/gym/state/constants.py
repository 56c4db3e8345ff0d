"""Large plain data that an env was made with and has not changed, such as a table or a dataset.

Another instance of the env has the same data, so a snapshot holds only its digest.
"""

from __future__ import annotations

import hashlib
import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np

_MIN_BYTES = 1 << 15
_CONTAINERS = (list, tuple, dict, np.ndarray)
_SCALARS = (type(None), bool, int, float, str, bytes, np.number, np.bool_)


@dataclass(frozen=True, slots=True)
class Constant:
    path: str
    digest: bytes
    parts: list[Any]  # The value and its inner containers. An attribute may refer to any of them.


class Constants:
    """The constants of one env."""

    def __init__(self) -> None:
        self._all: dict[str, Constant] = {}
        self._unchanged: set[str] = set()
        self._places: dict[int, tuple[Constant, int]] = {}  # By the id of a part.

    def offer(self, path: str, value: Any) -> None:
        """Register a value of a newly made env as a constant, if it is large plain data."""
        if id(value) in self._places or (parts := _containers_in(value)) is None:
            return
        content = _Digest(value)
        if content.size >= _MIN_BYTES:
            self._all[path] = constant = Constant(path, content.digest(), parts)
            self._unchanged.add(path)
            self._places |= {id(part): (constant, place) for place, part in enumerate(parts)}

    def check(self) -> None:
        """Find out which constants still have their original content."""
        self._unchanged = {path for path, each in self._all.items() if _is_unchanged(each)}

    def find(self, value: Any) -> tuple[Constant, int] | None:
        """Return the unchanged constant that `value` is a part of, and its position there."""
        found = self._places.get(id(value))
        return found if found and found[0].path in self._unchanged else None

    def part(self, path: str, digest: bytes, position: int) -> Any:
        """Return a part of a constant. Raises LookupError if this env has no such constant."""
        if path not in self._unchanged or self._all[path].digest != digest:
            raise LookupError(path)
        return self._all[path].parts[position]


def _is_unchanged(constant: Constant) -> bool:
    try:
        return _Digest(constant.parts[0]).digest() == constant.digest
    except Exception:  # The env has added something that pickle refuses.
        return False


def _containers_in(value: Any) -> list[Any] | None:
    """Return `value` and the mutable containers within it.

    Returns None if `value` is not plain data, is a view of an array, or contains the same list or
    dict twice, as in a cycle.
    """
    if type(value) not in _CONTAINERS:
        return None
    parts, seen = [value], set()
    for part in parts:
        if type(part) is np.ndarray:
            if part.dtype.hasobject or (part is value and isinstance(part.base, np.ndarray)):
                return None
            continue
        if type(part) is not tuple:
            if id(part) in seen:
                return None
            seen.add(id(part))
        for item in (*part, *part.values()) if type(part) is dict else part:
            if type(item) in _CONTAINERS:
                parts.append(item)
            elif not isinstance(item, _SCALARS):
                return None
    return [part for part in parts if part is value or type(part) is not tuple]


class _Digest:
    """Hashes plain data through pickle, which is far faster than our reader. Nothing is stored."""

    def __init__(self, value: Any) -> None:
        self.size, self._hash = 0, hashlib.sha256()
        pickler = _Pickler(self, protocol=5)
        pickler.fast = True  # Without a memo, equal values give equal bytes.
        pickler.dump(value)

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes
        self._hash.update(data)

    def digest(self) -> bytes:
        return self._hash.digest()[:16]


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickle arrays as raw bytes, because numpy's own format changes between versions."""
        if isinstance(value, np.ndarray | np.generic):
            content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return tuple, ((value.dtype.str, value.shape, pickle.PickleBuffer(content.data)),)
        return NotImplemented
