"""The memory that observations are stacked in: the envs' histories, and the ring of batches."""

from __future__ import annotations

import contextlib
import ctypes
import logging
from collections.abc import Iterator

import numpy as np

from envwire.client.preprocessing.observations import Observations
from envwire.client.state.env_state import EnvState
from envwire.client.state.spare_history import SpareHistory
from envwire.client.stepping.engine import Engine
from envwire.protocol import messages as m
from envwire.protocol import rows, spaces
from envwire.protocol.errors import UsageError
from envwire.steppath.ring import BlockLayout, Ring
from envwire.steppath.stacking import stacking_for

log = logging.getLogger("envwire.client")

# A caller who keeps more batches than these allow gets copies.
_RING_BYTES, _FEWEST_BATCHES, _MOST_BATCHES = 256 << 20, 4, 128


class Delivery:
    """Workers that were attached write there themselves. For the others, the client does."""

    def __init__(self, engine: Engine, state: EnvState, observations: Observations) -> None:
        self._engine, self._state, self._observations = engine, state, observations
        self.spare = SpareHistory(state, observations.depth)
        self._ring: Ring | None = None
        self._attached = False
        space = observations.space
        leaves = zip(rows.observation_names(space), spaces.leaves(space), strict=True)
        layout = BlockLayout(
            {name: (np.dtype(x.dtype).name, (state.count, *(x.shape or ()))) for name, x in leaves}
        )
        fitting = _RING_BYTES // max(layout.size, 1)
        self._shape = layout, state.count, min(max(fitting, _FEWEST_BATCHES), _MOST_BATCHES)
        self._exported = self._warned = False
        engine.on_revoke.append(self.retire)
        engine.on_close.append(self._close)

    @contextlib.contextmanager
    def shaped(self, layout: BlockLayout, rows: int, batches: int) -> Iterator[None]:
        """Meanwhile lay batches out for another process, with any arrays beside these."""
        usual = self._shape
        try:
            self._reshape((layout, rows, batches), exported=True)
            yield
        finally:
            self._reshape(usual, exported=False)

    def _reshape(self, shape: tuple[BlockLayout, int, int], exported: bool) -> None:
        self._shape, self._exported = shape, exported
        if self._ring is not None:
            self._ring.retire()

    def ring(self) -> Ring:
        if self._ring is not None and not self._ring.retired:
            return self._ring
        self._drop_ring()  # First, so that the new ring can have the old one's address space.
        (layout, batch_rows, _), state = self._shape, self._state
        ring, observations = self._new_ring(), self._observations
        self._plan = m.Attach(
            number=0,
            first_slot=0,
            depth=observations.depth,
            zero_padded=observations.zero_padded,
            in_history=[span.start for span in state.history_layout.spans.values()],
            in_batch=[layout.spans[n].start for n in rows.observation_names(observations.space)],
            batch_bytes=ring.batch_bytes,
            batch_rows=batch_rows,
        )
        memory = [np.frombuffer(pages, np.uint8) for pages in (state.history, ring.pages.whole)]
        row = self._engine.latest_rows.row
        self._stacking = stacking_for(self._plan, row, state.count, *memory)
        self.stacking = ctypes.addressof(self._stacking)
        self._attached, self._ring = False, ring
        return ring

    def _new_ring(self) -> Ring:
        """Return a ring of no batches if there is no room for one. Results are then copies."""
        layout, _, batches = self._shape
        shared = self._engine.mailboxes is not None or self._exported
        try:
            return Ring(layout, batches, shared, self._exported)
        except OSError as error:
            cause = (
                f"Cannot map {batches * layout.size >> 20} MB for {batches} batches "
                f"({error.strerror}). Raise `ulimit -v`, or free some memory."
            )
            if self._exported:
                raise UsageError(cause) from None
            if not self._warned:
                log.warning("%s Observations are copied instead, which is slower.", cause)
            self._warned = True
        return Ring(layout, 0, shared=False)

    def _drop_ring(self) -> None:
        if self._ring is not None:
            self._ring.retire()
        self._ring = None
        vars(self).pop("_stacking", None)

    def attach(self) -> Ring:
        """Return the ring, once the workers have been sent it and the history."""
        if self._attached and self._ring is not None and not self._ring.retired:
            return self._ring
        ring, history = self.ring(), self._state.history
        self._engine.detach()
        with contextlib.suppress(OSError):  # As under `ulimit -f`.
            if history.descriptor is None:
                history.share_anew("envwire-history")
            if (shared := ring.pages.descriptor) is not None and history.descriptor is not None:
                self._engine.attach(self._plan, [history.descriptor, shared])
        self._attached = True
        return ring

    def retire(self) -> None:
        """Put all this memory out of the workers' reach. One that was given up may be alive."""
        self._engine.detach()
        if self._ring is not None:
            self._ring.retire()
        if self._state.history.descriptor is not None:
            self._state.history.share_anew("envwire-history")

    def _close(self) -> None:
        self._drop_ring()
        self._state.history.clear()
        self.spare.pages.clear()
