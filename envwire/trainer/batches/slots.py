"""The collector's view of the ring buffer in shared memory. Each slot holds one batch."""

from __future__ import annotations

import contextlib
from collections import deque

import numpy as np

from envwire.client.pool import Pool
from envwire.protocol.errors import UsageError
from envwire.steppath.ring import Batch, BlockLayout, Ring, map_ring


class Slots:
    """The slots of the ring, as numpy arrays.

    On the compiled path, the ring is the pool's own, and observations are written straight into the
    slots. After a worker's fault the pool retires (stops using) that ring, because the faulty
    worker might still write to it; `renew` then moves to a new ring. Without the compiled path, or
    if the observations' layout must be converted, the ring is separate from the pool, and the
    collector copies each result into it.

    Attributes:
        arrays: For each slot, its arrays by field name.
        free: The slots that are neither held by the consumer nor reserved for a step in flight.
        zero_copy: Whether this is the pool's own ring.
    """

    def __init__(self, pool: Pool, layout: BlockLayout, rows: int, count: int) -> None:
        self.layout, self._rows, self._count = layout, rows, count
        self.free = deque(range(count))
        self._cleanup, self._delivery = contextlib.ExitStack(), pool._core.episodes.quick.delivery
        assert self._delivery is not None
        # Only the compiled step writes to a ring, and it cannot convert the observations' layout.
        is_compiled = pool._core.episodes.quick.code is not None
        self.zero_copy = is_compiled and pool.config["layout"]["obs"] == "native"
        if self.zero_copy:
            self._cleanup.enter_context(self._delivery.shaped(layout, rows, count))
            self._use_pools_ring()
        else:
            self._ring = Ring(layout, count, shared=True, exported=True)
            self._view(map_ring(self.descriptor, layout, count))

    @property
    def descriptor(self) -> int:
        """The ring's file descriptor, for the consumer to map."""
        if (descriptor := self._ring.pages.descriptor) is None:
            raise UsageError(
                f"Cannot share {self._count} slots of {self.layout.size:,} bytes. Raise "
                "`ulimit -f` and `ulimit -n`, or ask for fewer slots."
            )
        return descriptor

    def batch(self, slot: int) -> Batch | None:
        """Return `slot` as the destination of a step, or None if the pool cannot write to it."""
        return Batch(self._ring, slot, self._leaves[slot]) if self.zero_copy else None

    def renew(self, written: int) -> bool:
        """If the ring is retired, move to a new one, copy slot `written` over, and return True."""
        if not (self.zero_copy and self._ring.retired):
            return False
        content = self._raw[written]
        self._use_pools_ring()
        self._raw[written] = content
        return True

    def _use_pools_ring(self) -> None:
        assert self._delivery is not None
        self._ring = ring = self._delivery.ring()
        self._view(np.ndarray((self._count, self.layout.size), np.uint8, ring.pages.whole))
        self._leaves = [ring.batch(slot, self._rows).leaves for slot in range(self._count)]
        # Use the very array objects that the pool returns, so that the collector can tell by
        # identity which observations are already in place.
        for arrays, leaves in zip(self.arrays, self._leaves, strict=True):
            arrays.update(zip([name for name in arrays if name[:3] == "obs"], leaves, strict=True))

    def _view(self, raw: np.ndarray) -> None:
        self._raw, self.arrays = raw, [self.layout.views(each) for each in raw]

    def close(self) -> None:
        self._cleanup.close()
