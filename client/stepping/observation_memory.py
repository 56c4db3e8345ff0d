"""The memory in which observations are stacked: the envs' history, and the ring of batches."""

from __future__ import annotations

import contextlib
import ctypes
import logging
from collections.abc import Iterator

import numpy as np

from envwire.client.engine.engine import Engine
from envwire.client.preprocessing.observations import Observations
from envwire.client.state.env_state import EnvState
from envwire.client.state.spare_history import SpareHistory
from envwire.protocol import messages as m
from envwire.protocol import rows, spaces
from envwire.protocol.errors import UsageError
from envwire.steppath.ring import BlockLayout, Ring
from envwire.steppath.stacking import stacking_for

log = logging.getLogger("envwire.client")

# The size of a ring. A caller who keeps all of its batches gets copies.
_RING_BYTES, _FEWEST_BATCHES, _MOST_BATCHES = 256 << 20, 4, 128


class ObservationMemory:
    """Keeps a usable ring, and shares that ring and the history with the workers and relays.

    Attributes:
        stacking: The address of the client's own `Stacking`. Its ring is the one that is not
            retired, if there is one.
        spare: The backup of the frames that steps in flight overwrite.
    """

    def __init__(
        self,
        engine: Engine,
        state: EnvState,
        observations: Observations,
        row_offsets: np.ndarray | None,
    ) -> None:
        """`row_offsets` is for `Attach`, if the envs have several seats."""
        self._row_offsets = row_offsets
        count = state.count * (1 if row_offsets is None else 1 + row_offsets.shape[1])
        self._engine, self._state, self._observations = engine, state, observations
        self.spare = SpareHistory(state, observations.depth)
        self._ring: Ring | None = None
        self._attached = False
        space = observations.space
        leaves = zip(rows.observation_names(space), spaces.leaves(space), strict=True)
        layout = BlockLayout(
            {name: (np.dtype(x.dtype).name, (count, *(x.shape or ()))) for name, x in leaves}
        )
        fitting = _RING_BYTES // max(layout.size, 1)
        self._shape = layout, count, min(max(fitting, _FEWEST_BATCHES), _MOST_BATCHES)
        self._exported = self._warned = False
        self._point_at(None)
        engine.on_revoke.append(self._revoke)
        engine.on_close.append(self._close)

    @contextlib.contextmanager
    def exported(self, layout: BlockLayout, rows: int, batches: int) -> Iterator[None]:
        """Within this block, rings have this shape, and another process may read them."""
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
        """Return the current ring, which is a new one if the last has been retired."""
        if self._ring is not None and not self._ring.retired:
            return self._ring
        self._drop_ring()  # First, so that the new ring can have the old one's address space.
        self._point_at(ring := self._new_ring())
        self._attached, self._ring = False, ring
        return ring

    def _point_at(self, ring: Ring | None) -> None:
        """Set `stacking`, and the plan that an Attach request will have."""
        (layout, batch_rows, _), state, observations = self._shape, self._state, self._observations
        self._plan = plan = m.Attach(
            number=0,
            first_slot=0,
            depth=observations.depth,
            zero_padded=observations.zero_padded,
            in_history=[span.start for span in state.history_layout.spans.values()],
            in_batch=[layout.spans[n].start for n in rows.observation_names(observations.space)],
            batch_bytes=ring.batch_bytes if ring else max(layout.size, 1),
            batch_rows=batch_rows,
            row_offsets=self._row_offsets,
        )
        row, batches = self._engine.latest_rows.row, ring.pages.whole if ring else b""
        stacking = stacking_for(plan, row, state.count, state.history, batches)
        self._stacking, self.stacking = stacking, ctypes.addressof(stacking)

    def _new_ring(self) -> Ring:
        """Return a ring, with no batches if there is no room for them. Results are then copies."""
        layout, _, batches = self._shape
        try:
            return Ring(layout, batches, shared=True, exported=self._exported)
        except OSError as error:
            cause = (
                f"Cannot map {batches * layout.size >> 20} MB for {batches} batches "
                f"({error.strerror}). Raise `ulimit -v`, or free some memory."
            )
            if self._exported:
                raise UsageError(cause) from None
            self._warn_once(f"{cause} Observations are copied instead, which is slower.")
        return Ring(layout, 0, shared=False)

    def _drop_ring(self) -> None:
        self._engine.detach()
        if self._ring is not None:
            self._ring.retire()
        self._point_at(None)
        self._ring = None

    def attached_ring(self) -> Ring:
        """Like `ring`, but also make sure that the workers have been given it and the history."""
        if self._attached and self._ring is not None and not self._ring.retired:
            return self._ring
        ring, history = self.ring(), self._state.history
        try:
            if history.descriptor is None:
                history.share_anew("envwire-history")
            if (shared := ring.pages.descriptor) is not None and history.descriptor is not None:
                self._engine.attach(self._plan, history.descriptor, shared)
        except OSError as error:  # As under `ulimit -f`.
            self._warn_once(
                f"Cannot share memory for observations ({error.strerror}). The pool stacks them in "
                "the caller's thread instead, which is slower."
            )
        self._attached = True
        return ring

    def _warn_once(self, text: str) -> None:
        if not self._warned:
            log.warning("%s", text)
        self._warned = True

    def _revoke(self) -> None:
        """Move all this memory out of the workers' reach. A failed worker may still be running."""
        self._engine.detach()
        if self._ring is not None:
            self._ring.retire()
        if self._state.history.descriptor is not None:
            self._state.history.share_anew("envwire-history")

    def _close(self) -> None:
        self._drop_ring()
        self._state.history.clear()
        self.spare.pages.clear()
