"""Lets a pool step straight into a ring of batches that another process reads.

This is the trainer's whole interface to the step path. It is not public.
"""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from envwire.client.pool import Pool
from envwire.client.stepping.compiled_stepper import CompiledStepper
from envwire.protocol.errors import UsageError
from envwire.steppath.ring import Batch, BlockLayout, Ring, map_ring


def has_action_masks(pool: Pool) -> bool:
    """Return whether some actions of the pool's envs can be illegal."""
    return pool._core.pipeline.observations.mask is not None


class SharedBatches:
    """A ring of `count` batches in shared memory, each with `rows` rows and the given `layout`.

    With the compiled stepper, this is the pool's own ring until `close`, and workers stack
    observations straight into it. A worker's fault retires that ring, because the faulty worker
    might still write to it; `renew` then moves to a new ring. With the reference stepper, or if the
    observations' layout must be converted, the caller must copy each result into its batch.

    Attributes:
        arrays: For each batch, its arrays by field name.
        zero_copy: Whether this is the pool's own ring.
    """

    def __init__(self, pool: Pool, layout: BlockLayout, rows: int, count: int) -> None:
        self._pool, self.layout, self._rows, self._count = pool, layout, rows, count
        self._cleanup, stepper = contextlib.ExitStack(), pool._core.stepper
        is_native = pool._core.settings.layout.obs == "native"
        self._memory = (
            stepper.memory if isinstance(stepper, CompiledStepper) and is_native else None
        )
        self.zero_copy = self._memory is not None
        if self._memory is not None:
            self._cleanup.enter_context(self._memory.exported(layout, rows, count))
            self._use(self._memory.ring())
        else:
            self._ring = Ring(layout, count, shared=True, exported=True)
            self._view(map_ring(self.descriptor, layout, count))

    @property
    def descriptor(self) -> int:
        """The ring's file descriptor, for the other process to map."""
        if (descriptor := self._ring.pages.descriptor) is None:
            raise UsageError(
                f"Cannot share {self._count} slots of {self.layout.size:,} bytes. Raise "
                "`ulimit -f` and `ulimit -n`, or ask for fewer slots."
            )
        return descriptor

    def send(self, actions: Any, env_ids: np.ndarray, index: int | None) -> None:
        """Like `Pool.send`, with the observations going to batch `index`, if there is one.

        No other env may be reset or restored until these have been received.
        """
        batch = None
        if self.zero_copy and index is not None:
            batch = Batch(self._ring, index, self._leaves[index])
        chosen, leaves = self._pool._checked_step(actions, env_ids)
        self._pool._core.send(chosen, leaves, batch)

    def renew(self, written: int) -> bool:
        """If the ring is retired, move to a new one, copy batch `written` over, and return True."""
        if self._memory is None or not self._ring.retired:
            return False
        content = self._raw[written]
        self._use(self._memory.ring())
        self._raw[written] = content
        return True

    def _use(self, ring: Ring) -> None:
        self._ring = ring
        self._view(np.ndarray((self._count, self.layout.size), np.uint8, ring.pages.whole))
        self._leaves = [ring.batch(index, self._rows).leaves for index in range(self._count)]
        # Use the very array objects that the pool returns, so that the caller can tell by identity
        # which observations are already in place.
        for arrays, leaves in zip(self.arrays, self._leaves, strict=True):
            arrays.update(zip([name for name in arrays if name[:3] == "obs"], leaves, strict=True))

    def _view(self, raw: np.ndarray) -> None:
        self._raw, self.arrays = raw, [self.layout.views(each) for each in raw]

    def close(self) -> None:
        self._cleanup.close()
