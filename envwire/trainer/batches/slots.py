"""The collector's side of the slots: they are the batches of its pool's ring."""

from __future__ import annotations

import contextlib
from collections import deque

import numpy as np

from envwire.client.pool import Pool
from envwire.protocol.errors import UsageError
from envwire.steppath.ring import Batch, BlockLayout, Ring, map_ring


class Slots:
    """A fault retires the ring. So workers write to it only if the consumer `follows` to the next.

    Otherwise the collector copies into the first ring, through a mapping of its own.
    """

    def __init__(self, pool: Pool, layout: BlockLayout, rows: int, count: int) -> None:
        self.layout, self._rows, self._count = layout, rows, count
        self.free, self.follows = deque(range(count)), False
        self._cleanup, self._delivery = contextlib.ExitStack(), pool._core.episodes.quick.delivery
        assert self._delivery is not None
        # Only the compiled step writes to a ring, and it writes observations as they are.
        is_compiled = pool._core.episodes.quick.code is not None
        self.can_follow = is_compiled and pool.config["layout"]["obs"] == "native"
        if self.can_follow:
            self._cleanup.enter_context(self._delivery.shaped(layout, rows, count))
            self._ring = self._delivery.ring()
        else:
            self._ring = Ring(layout, count, shared=True, exported=True)
        self._view(map_ring(self.descriptor, layout, count))

    @property
    def descriptor(self) -> int:
        if (descriptor := self._ring.pages.descriptor) is None:
            raise UsageError(
                f"Cannot share {self._count} slots of {self.layout.size:,} bytes. Raise "
                "`ulimit -f` and `ulimit -n`, or ask for fewer slots."
            )
        return descriptor

    def follow(self) -> None:
        self.follows = True
        self._use_ring()

    def batch(self, slot: int) -> Batch | None:
        """Return a slot as something that the pool can have filled."""
        return Batch(self._ring, slot, self._leaves[slot]) if self.follows else None

    def renew(self, written: int) -> bool:
        """Move to a new ring if it has to be, with the slot just `written`. Say whether it had."""
        if not (self.follows and self._ring.retired):
            return False
        content = self._raw[written]
        assert self._delivery is not None
        self._ring = self._delivery.ring()
        self._use_ring()
        self._raw[written] = content
        return True

    def _use_ring(self) -> None:
        ring = self._ring
        self._view(np.ndarray((self._count, self.layout.size), np.uint8, ring.pages.whole))
        self._leaves = [ring.batch(slot, self._rows).leaves for slot in range(self._count)]
        for arrays, leaves in zip(self.arrays, self._leaves, strict=True):
            arrays.update(zip([name for name in arrays if name[:3] == "obs"], leaves, strict=True))

    def _view(self, raw: np.ndarray) -> None:
        self._raw, self.arrays = raw, [self.layout.views(each) for each in raw]

    def close(self) -> None:
        self._cleanup.close()
