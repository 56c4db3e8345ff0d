"""Copies the rows of a Result to the pool's latest rows, reducing pixels if the worker has not."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from envwire.atari.pixels.reducer import make_reducer
from envwire.client.transport.worker_handle import WorkerHandle
from envwire.protocol.reduction import Reduction
from envwire.protocol.rows import Rows


class RowCopier:
    """Copies the rows of one worker."""

    def __init__(self, worker: WorkerHandle, latest_rows: Rows) -> None:
        request, own = worker.open_request, slice(worker.slots[0], worker.slots[-1] + 1)
        self._own_rows = latest_rows.raw[own]
        self._reducers: list[tuple[Any, tuple[int, ...]]] = []  # With the shape of their screens.
        if request.observe == "screens" and worker.has_atari_envs:
            reduction = Reduction(**request.reduction)
            self._obs_offset = worker.schema.row.fields["obs0"][1]  # type: ignore[index]
            self._frames = latest_rows.fields["obs0"][own, 0]
            for each in worker.schema.envs:
                assert each.console is not None
                height, width = each.console.screen_size
                palettes = each.console.rgb_palette, each.console.gray_palette
                reducer = make_reducer(reduction, (height, width), *palettes)
                self._reducers.append((reducer, (2, height, width)))

    def copy(self, envs: list[int], shared: Rows | None, sent: np.ndarray | None) -> None:
        """Take the rows of `envs` from the `shared` memory, or else from the `sent` rows."""
        rows: Any = sent if shared is None else shared.raw
        if not self._reducers and len(envs) == len(self._own_rows):
            self._own_rows[:] = rows
            return
        for env, row in zip(
            envs, rows if shared is None else map(rows.__getitem__, envs), strict=True
        ):
            if self._reducers:
                (reducer, shape), start = self._reducers[env], self._obs_offset
                self._own_rows[env, :start] = row[:start]
                reducer(row[start : start + math.prod(shape)].reshape(shape), self._frames[env])
            else:
                self._own_rows[env] = row
