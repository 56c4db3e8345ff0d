"""The attributes that edits have changed, whose values a snapshot carries.

Doing an edit again gives such an attribute the value that it had then. The env may have changed it
since, in episodes that no replay plays.
"""

from __future__ import annotations

import contextlib
import copy
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np

from envwire.protocol import values
from envwire.protocol.errors import Error

MAX_ITEMS, MAX_BYTES = 4096, 1 << 19  # Of one attribute.
_SCALARS = (type(None), bool, int, float, str, bytes)

Key = tuple[int, str]  # How many wrappers lie around the attribute's owner, and its name.
Saved = list[tuple[int, str, int, np.ndarray | None]]  # Keys, with a value's CRC and its blob.


class EditedAttributes:
    """What a client may not set (`may_set`) it may not read either: only its CRC is saved."""

    def __init__(self, env: gymnasium.Env[Any, Any], may_set: Callable[[str], bool]) -> None:
        self._may_set = may_set
        self._owners = [vars(env)]
        while isinstance(env, gymnasium.Wrapper):
            env = env.env
            self._owners.append(vars(env))
        self._keys: set[Key] = set()

    @contextlib.contextmanager
    def watching(self, edited: str) -> Iterator[None]:
        """Note the attribute `edited`, and all that is assigned or changed in place meanwhile."""
        before = {key: (value, _mutable_content(value)) for key, value in self._all()}
        yield
        for key, value in self._all():
            old, content = before.get(key, (self, None))
            if key[1] == edited or value is not old or content != _mutable_content(value):
                self._keys.add(key)

    def save(self) -> Saved:
        saved: Saved = []
        for depth, name in sorted(self._keys):
            if (blob := self._blob(depth, name)) is not None:
                shown = np.frombuffer(blob, np.uint8) if self._may_set(name) else None
                saved.append((depth, name, zlib.crc32(blob), shown))
        return saved

    def load(self, saved: Saved) -> list[str]:
        """Put saved values back. Return the names of those that differ and cannot be set."""
        stuck = []
        for depth, name, crc, shown in saved:
            ours = self._blob(depth, name)
            if shown is not None and self._may_set(name):
                self._keys.add((depth, name))
                if ours != (blob := shown.tobytes()):
                    self._owners[depth][name] = copy.deepcopy(values.from_blob(blob))
            elif (depth, name) in self._keys and (ours is None or zlib.crc32(ours) != crc):
                stuck.append(name)
        return stuck

    def _all(self) -> list[tuple[Key, Any]]:
        return [
            ((depth, name), value)
            for depth, owner in enumerate(self._owners)
            for name, value in owner.items()
        ]

    def _blob(self, depth: int, name: str) -> bytes | None:
        owner = self._owners[depth]
        return _exact_blob(owner[name]) if name in owner else None


def _mutable_content(value: Any) -> bytes | None:
    return None if type(value) in _SCALARS else _exact_blob(value)


def _exact_blob(value: Any) -> bytes | None:
    """Return a value's blob if it is small, and would come back with the very same types."""
    items, size = [value], 0
    for item in items:
        kind = type(item)
        if kind in (list, tuple, dict):
            if len(items) + len(item) > MAX_ITEMS:
                return None
            items += [*item, *item.values()] if kind is dict else item
        elif kind is np.ndarray or isinstance(item, np.number | np.bool_):
            size += item.nbytes
        elif kind in (str, bytes):
            size += len(item)
        elif kind not in _SCALARS:
            return None
    with contextlib.suppress(Error):  # As for an array of objects.
        if size <= MAX_BYTES:
            return values.to_blob(value)
    return None
