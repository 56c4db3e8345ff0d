"""The ring: equal batches in one block of shared memory, which workers write and callers keep."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from envwire.system import host
from envwire.system.pages import Pages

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
    """Once `retired`, no batch is written or lent again, and those in use are private memory."""

    def __init__(self, layout: BlockLayout, batches: int, shared: bool) -> None:
        self.layout, self.retired = layout, False
        self.batch_bytes = max(layout.size, 1)
        self.pages = Pages(batches * self.batch_bytes)
        if shared:
            with contextlib.suppress(OSError):  # As under `ulimit -f`. It then has no descriptor.
                self.pages.share_anew("envwire-batches", keep_content=False)
        self._leaves = [
            (shape[1:], np.dtype(dtype), layout.spans[name].start)
            for name, (dtype, shape) in layout.fields.items()
            if name.startswith("obs")
        ]
        self._lent: list[list[Any]] = [[] for _ in range(batches)]  # Weak references.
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
        start, leaves, references = index * self.batch_bytes, [], []
        for shape, dtype, offset in self._leaves:
            leaves.append(leaf := np.ndarray((rows, *shape), dtype, self.pages, start + offset))
            references.append(weakref.ref(leaf))
        self._lent[index] = references
        return Batch(self, index, leaves)

    def retire(self) -> None:
        """Also free what is not in use, or one array that is kept would hold on to all of it."""
        self.retired, page = True, mmap.PAGESIZE
        if self.pages.descriptor is None:
            return
        for index, references in enumerate(self._lent):
            if references and all(reference() is None for reference in references):
                start = math.ceil(index * self.batch_bytes / page) * page
                if (size := (index + 1) * self.batch_bytes // page * page - start) > 0:
                    host.free_pages(self.pages, start, size)
        self.pages.make_private()


_rings: weakref.WeakSet[Ring] = weakref.WeakSet()


def _retire_all() -> None:
    """Or a child's arrays would change with its parent's."""
    for ring in list(_rings):
        ring.retire()


os.register_at_fork(before=_retire_all)


def map_ring(descriptor: int, layout: BlockLayout, slots: int) -> np.ndarray:
    """Return another process's ring, a row of bytes for each batch. Views keep it mapped."""
    memory = mmap.mmap(descriptor, slots * layout.size)
    return np.frombuffer(memory, np.uint8).reshape(slots, layout.size)
