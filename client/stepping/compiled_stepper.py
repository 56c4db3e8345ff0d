"""The compiled stepper, which uses generated code and tasks. The client touches no pixel."""

from __future__ import annotations

import ctypes

import numpy as np

from envwire.client.engine.engine import Engine
from envwire.client.preprocessing.pipeline import Pipeline
from envwire.client.preprocessing.pipeline_struct import make_pipeline_struct
from envwire.client.state.env_state import Arrays, EnvState
from envwire.client.state.selection import Selection
from envwire.client.stepping.observation_memory import ObservationMemory
from envwire.client.stepping.reference_stepper import finish_in_numpy
from envwire.client.stepping.stepper import Stepper
from envwire.steppath.ring import Batch
from envwire.steppath.tasks import pack_actions

_NO_ACTIONS = np.zeros(0, np.uint8), 0


class CompiledStepper(Stepper):
    """Needs an engine with mailboxes.

    For multi-agent envs, generated code writes the tasks and stacks the frames of Atari games. The
    seats' rewards and flags are left to the reference stepper's numpy code.

    Attributes:
        memory: Where observations are stacked, or None for multi-agent envs other than Atari.
    """

    def __init__(
        self, engine: Engine, state: EnvState, pipeline: Pipeline, row_offsets: np.ndarray | None
    ) -> None:
        """`row_offsets` is for `Attach`, or None for single-agent envs."""
        from envwire.client.preprocessing.compiled_pipeline import PIPELINE

        super().__init__(engine, state, pipeline)
        mailboxes, has_seats = engine.mailboxes, row_offsets is not None
        assert mailboxes is not None
        self._code = PIPELINE
        self.memory, self._in_numpy = None, pipeline if has_seats else None
        if mailboxes.form.frames or not has_seats:
            self.memory = ObservationMemory(engine, state, pipeline.observations, row_offsets)
            self._in_numpy = self._in_numpy and pipeline.without_observations()
        more = {"doing": self.doing, "stacked": mailboxes.stacked}
        self._struct = struct = make_pipeline_struct(state, pipeline, engine.latest_rows, more)
        struct.tasks, struct.task_bytes = mailboxes.tasks.ctypes.data, mailboxes.form.size
        struct.autoresets = self.autoresets
        # The no-ops of a multi-agent Atari reset are drawn in numpy.
        struct.resets_by_message = has_seats and bool(mailboxes.form.frames)
        self._address = ctypes.addressof(struct)

    def lend(self, count: int) -> Batch | None:
        return None if self.memory is None else self.memory.ring().lend(count)

    def start(self, chosen: Selection, actions: list[np.ndarray], batch: Batch | None) -> bool:
        at, count, index = chosen.ascending, chosen.count, -1
        if self.memory is not None and self.memory.attached_ring() is (batch and batch.ring):
            index = batch.index  # type: ignore[union-attr]
        packed, floats = _NO_ACTIONS
        if actions and count:
            packed, floats = pack_actions(self._pipeline.actions.for_tasks(chosen.at, actions))
        size = packed.nbytes // (count or 1)
        by_message = self._code.prepare(
            self._address, at, chosen.batch_rows, count, index, packed, size, floats
        )
        self._engine.post(at)
        return by_message != 0

    def finish(self, chosen: Selection, batch: Batch | None) -> None:
        if (memory := self.memory) is not None:
            index = -1 if batch is None or batch.ring.retired else batch.index
            finish = self._code.finish_frames if self._in_numpy else self._code.finish
            at, rows = chosen.ascending, chosen.batch_rows
            finish(self._address, memory.stacking, at, rows, chosen.count, index)
            if batch is not None:  # Another thread may have forked meanwhile.
                batch.filled = index >= 0 and not batch.ring.retired
        if self._in_numpy is not None:
            finish_in_numpy(self._state, self._in_numpy, self.doing, chosen)

    def send_resets_as_requests(self) -> None:
        self._struct.resets_by_message = True

    def back_up_history(self, chosen: Selection) -> None:
        if (memory := self.memory) is not None:
            spare, at = memory.spare.pages.address, chosen.ascending
            self._code.back_up(self._address, memory.stacking, spare, at, chosen.count)

    def history_before(self) -> Arrays | None:
        if self.memory is None or not np.count_nonzero(self.doing):
            return None
        return self.memory.spare.history_before(self.doing)
