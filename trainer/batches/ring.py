"""The ring: equal slots in one block of shared memory, each holding the arrays of one batch."""

from __future__ import annotations

import math
import mmap

import numpy as np

Fields = dict[str, tuple[str, tuple[int, ...]]]  # From a name to its dtype and shape.
_ALIGNMENT = 64


class SlotLayout:
    """Where each array lies in a slot. A slot is contiguous, so one copy uploads all of it."""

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


def map_ring(descriptor: int, layout: SlotLayout, slots: int) -> np.ndarray:
    """Return the bytes, shaped (slots, slot size). They stay mapped while any view is alive."""
    memory = mmap.mmap(descriptor, slots * layout.size)
    return np.frombuffer(memory, np.uint8).reshape(slots, layout.size)
