"""Copies one worker's rows to the pool's latest rows, reducing pixels if the worker has not."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from envwire.atari.pixels.reducer import make_reducer
from envwire.client.transport.worker_handle import WorkerHandle
from envwire.protocol import messages as m
from envwire.protocol.reduction import Reduction
from envwire.protocol.rows import Rows

_FEW_ROWS = 16  # Up to so many are quicker to copy one by one.


class RowCopier:
    def __init__(self, worker: WorkerHandle, latest_rows: Rows) -> None:
        request = worker.open_request
        self._count = len(worker.envs)
        self._own_rows = latest_rows.raw[worker.slots[0] : worker.slots[-1] + 1]
        self._reducers: list[tuple[Any, tuple[int, ...]]] = []
        self.forget_memory()
        if request.observe == "screens" and request.envs[0].kind in m.ATARI_KINDS:
            reduction = Reduction(**request.reduction)
            self._obs_offset = worker.schema.row.fields["obs0"][1]  # type: ignore[index]
            self._frames = [latest_rows.fields["obs0"][slot, 0] for slot in worker.slots]
            for each in worker.schema.envs:
                assert each.console is not None
                height, width = each.console.screen_size
                palettes = each.console.rgb_palette, each.console.gray_palette
                reducer = make_reducer(reduction, (height, width), *palettes)
                self._reducers.append((reducer, (2, height, width)))

    def copy(self, envs: list[int], rows: np.ndarray) -> None:
        """Take rows that came in a message, one for each of `envs`."""
        if self._reducers:
            start = self._obs_offset
            for position, env in enumerate(envs):
                reducer, shape = self._reducers[env]
                self._own_rows[env, :start] = rows[position, :start]
                screens = rows[position, start : start + 2 * shape[1] * shape[2]]
                reducer(screens.reshape(shape), self._frames[env])
        elif len(envs) == self._count:
            self._own_rows[:] = rows
        else:
            self._own_rows[envs] = rows

    def copy_shared(self, envs: list[int], shared: Rows) -> None:
        """Likewise from shared memory, through views that are made only once."""
        if shared is not self._viewed:
            self._views = [self._view(shared, env) for env in range(self._count)]
            self._whole = self._own_rows.reshape(-1).data, shared.raw.reshape(-1).data
            self._viewed: Rows | None = shared
        if len(envs) == self._count and not self._reducers:
            self._whole[0][:] = self._whole[1]
            return
        if len(envs) > _FEW_ROWS and not self._reducers:
            picked = np.array(envs)
            self._own_rows[picked] = shared.raw.take(picked, axis=0)
            return
        for env in envs:
            target, row, reduce = self._views[env]
            target[:] = row
            if reduce is not None:
                reduce()

    def _view(self, shared: Rows, env: int) -> tuple[Any, Any, Callable[[], None] | None]:
        own, row = self._own_rows[env], shared.raw[env]
        if not self._reducers:
            return own.data, row.data, None
        (reducer, shape), start = self._reducers[env], self._obs_offset
        screens = row[start : start + math.prod(shape)].reshape(shape)
        reduce = functools.partial(reducer, screens, self._frames[env])
        return own[:start].data, row[:start].data, reduce

    def forget_memory(self) -> None:
        empty: Any = memoryview(b"")
        self._viewed, self._views, self._whole = None, [], (empty, empty)
