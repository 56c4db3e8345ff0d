"""The ring: equal batches in one block of shared memory, which workers write and callers keep."""

from __future__ import annotations

import math
import mmap
import os
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from envwire.system.memory.mapping import map_file
from envwire.system.memory.split_pages import SplitPages

Fields = dict[str, tuple[str, tuple[int, ...]]]  # From a name to its dtype and shape.
_ALIGNMENT = 64


class BlockLayout:
    """Where each array lies in a block of bytes. A batch is one, so one copy uploads all of it."""

    def __init__(self, fields: Fields) -> None:
        self.fields = fields
        self.spans: dict[str, slice] = {}
        self.size = 0
        for name, (dtype, shape) in fields.items():
            size = math.prod(shape) * np.dtype(dtype).itemsize
            self.spans[name] = slice(self.size, self.size + size)
            self.size += size + -size % _ALIGNMENT

    def views(self, raw: np.ndarray) -> dict[str, np.ndarray]:
        return {
            name: raw[self.spans[name]].view(dtype).reshape(shape)
            for name, (dtype, shape) in self.fields.items()
        }


@dataclass(slots=True)
class Batch:
    """It is in use for as long as anything refers to one of its `leaves`, or to a view of one."""

    ring: Ring
    index: int
    leaves: list[np.ndarray]  # Of the observation.
    filled: bool = False  # Whether they show the envs that it was lent for, as these are now.


class Ring:
    """Once `retired`, no batch is written or lent again, and those in use are private memory.

    A lent array refers to the pages of its own batch, and not to the ring. So when the ring is
    dropped, each batch is unmapped as soon as its last array is gone.
    """

    def __init__(
        self, layout: BlockLayout, batches: int, shared: bool, exported: bool = False
    ) -> None:
        """Map the ring, or raise OSError. A ring of no batches maps nothing.

        Args:
            layout: That of one batch.
            batches: How many it has.
            shared: Whether to put it in a file that workers can map.
            exported: Whether another process reads it through `map_ring`. Its batches are then
                not padded to whole pages, and are only freed together.
        """
        self.layout, self.retired, self._exported = layout, False, exported
        self.batch_bytes = size = max(layout.size, 1)
        if exported:
            parts, self._part_bytes = 1, batches * size
        else:
            self.batch_bytes += -size % mmap.PAGESIZE
            parts, self._part_bytes = batches, self.batch_bytes
        self._leaves = [
            (shape[1:], np.dtype(dtype), layout.spans[name].start)
            for name, (dtype, shape) in layout.fields.items()
            if name.startswith("obs")
        ]
        self._lent: list[list[Any]] = [[] for _ in range(batches)]  # Weak references.
        with _fork_lock:
            self.pages = SplitPages(parts, self._part_bytes, "envwire-batches" if shared else None)
            _rings.add(self)

    def lend(self, rows: int) -> Batch | None:
        """Return the first free batch, which is the likeliest to be in a cache."""
        for index, references in enumerate(self._lent):
            for reference in references:
                if reference() is not None:
                    break
            else:
                return self.batch(index, rows)
        return None

    def batch(self, index: int, rows: int) -> Batch:
        part, start = divmod(index * self.batch_bytes, self._part_bytes)
        pages, leaves, references = self.pages.parts[part], [], []
        for shape, dtype, offset in self._leaves:
            leaves.append(leaf := np.ndarray((rows, *shape), dtype, pages, start + offset))
            references.append(weakref.ref(leaf))
        self._lent[index] = references
        return Batch(self, index, leaves)

    def retire(self) -> None:
        """Take the batches in use out of the workers' reach, and free the others' shared memory."""
        with _fork_lock:
            self.retired = True
            in_use: dict[int, list[range]] = {}
            for index, references in enumerate(self._lent):
                leaves = (reference() for reference in references)
                in_use[index] = [range(*byte_bounds(leaf)) for leaf in leaves if leaf is not None]
            self.pages.make_private(None if self._exported else in_use)


_rings: weakref.WeakSet[Ring] = weakref.WeakSet()
# Held across a fork, so that a child inherits only retired rings: retiring empties a ring's file.
_fork_lock = threading.RLock()


def _retire_all() -> None:
    """Retire every ring before a fork, or the child's arrays would change with its parent's."""
    for ring in list(_rings):
        ring.retire()


os.register_at_fork(before=_retire_all)
os.register_at_fork(
    before=_fork_lock.acquire, after_in_parent=_fork_lock.release, after_in_child=_fork_lock.release
)


def map_ring(descriptor: int, layout: BlockLayout, slots: int) -> np.ndarray:
    """Return another process's ring, a row of bytes for each batch. Views keep it mapped."""
    raw = np.frombuffer(map_file(descriptor), np.uint8, slots * layout.size)
    return raw.reshape(slots, layout.size)
