"""The quick way through a step: the compiled pipeline, the mailboxes and the ring's batches."""

from __future__ import annotations

import ctypes
import functools
from typing import TYPE_CHECKING

import numpy as np
from gymnasium.vector import AutoresetMode

from envwire.client.preprocessing.pipeline import Pipeline
from envwire.client.preprocessing.pipeline_struct import make_pipeline_struct
from envwire.client.state.env_state import EnvState
from envwire.client.state.selection import Selection
from envwire.client.stepping.delivery import Delivery
from envwire.client.stepping.engine import Engine
from envwire.native.settings import fallback_reason
from envwire.steppath.ring import Batch

if TYPE_CHECKING:
    from envwire.client.preprocessing.compiled_pipeline import CompiledPipeline

_NO_ACTIONS = np.zeros(0, np.uint8), 0


class QuickSteps:
    """Each method may decline, having changed nothing. `Episodes` then does the same in numpy."""

    def __init__(
        self, engine: Engine, state: EnvState, pipeline: Pipeline, doing: np.ndarray
    ) -> None:
        self._engine, self._mailboxes = engine, engine.mailboxes
        self._wanted = engine.settings.preprocess_at != "client"
        # The compiled pipeline knows nothing of seats: for them it only writes tasks.
        has_seats = engine.schema.seat_names is not None
        self.delivery = None if has_seats else Delivery(engine, state, pipeline.observations)
        mailboxes = engine.mailboxes
        self._delivered = mailboxes.delivered if mailboxes else np.zeros(state.count, np.bool_)
        autoresets = engine.settings.autoreset_mode is not AutoresetMode.DISABLED
        more = {"doing": doing, "delivered": self._delivered}
        self._struct = struct = make_pipeline_struct(
            state, pipeline, engine.latest_rows, more, autoresets
        )
        if mailboxes is not None:
            struct.tasks, struct.task_bytes = mailboxes.tasks.ctypes.data, mailboxes.form.size
        self.address = ctypes.addressof(struct)
        self._doing = doing

    @functools.cached_property
    def code(self) -> CompiledPipeline | None:
        """Loaded at the first step, so that no start waits for it."""
        if not self._wanted or fallback_reason():
            return None
        from envwire.client.preprocessing.compiled_pipeline import PIPELINE

        return PIPELINE

    def lend(self, chosen: Selection) -> Batch | None:
        """Return a batch for `begin` and `absorb` to fill."""
        return self.delivery.ring().lend(chosen.count) if self.code and self.delivery else None

    @property
    def _shared_delivery(self) -> Delivery | None:
        """The delivery, if workers may write to its history."""
        return self.delivery if self.code and self._mailboxes else None

    def set_aside(self, chosen: Selection) -> None:
        """Call this before a step during which the whole batch may be asked for."""
        if self.code and (delivery := self._shared_delivery):
            delivery.ring()
            spare, at = delivery.spare.pages.address, chosen.ascending
            self.code.set_aside(self.address, delivery.stacking, spare, at, chosen.count)

    def history_before(self) -> dict[str, np.ndarray] | None:
        """Return what to show in place of the history, if workers may be writing to that."""
        if np.count_nonzero(self._doing) and (delivery := self._shared_delivery):
            return delivery.spare.history_before(self._doing)
        return None

    def begin(
        self, chosen: Selection, actions: list[np.ndarray] | None, batch: Batch | None
    ) -> bool:
        """Post tasks. Envs that have all finished need no `actions`."""
        mailboxes, code = self._mailboxes, self.code
        if not (code and mailboxes and self._engine.may_post()):
            return False
        if (packed := _NO_ACTIONS if actions is None else mailboxes.form.pack(actions)) is None:
            return False
        if self.delivery is not None:
            self.delivery.attach()
        index = -1 if batch is None or batch.ring.retired else batch.index
        (data, float_bytes), at, count = packed, chosen.ascending, chosen.count
        size = data.nbytes // max(count, 1)
        if not code.prepare(self.address, at, chosen.order, count, index, data, size, float_bytes):
            return False
        self._engine.post(at)
        return True

    def absorb(self, chosen: Selection, batch: Batch | None) -> bool:
        """Take in the rows of envs that have finished without a fault."""
        if not (self.code and (delivery := self.delivery)):
            return False
        ring = delivery.ring()
        index = batch.index if batch is not None and batch.ring is ring else -1
        at, rows = chosen.ascending, chosen.order
        self.code.absorb(self.address, delivery.stacking, at, rows, chosen.count, index)
        if batch is not None:
            batch.filled = index >= 0 and not ring.retired
        return True
