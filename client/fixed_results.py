"""Gives a pool's results the same structure in every step, as JAX and torch.compile need."""

from __future__ import annotations

from typing import Any

import numpy as np

from envwire.client.preprocessing.scores import AtariScores
from envwire.client.state.layout import Buffers
from envwire.client.stepping.core import PoolCore
from envwire.client.stepping.results import Info, Stepped
from envwire.protocol import ragged, spaces
from envwire.protocol.errors import UsageError


class FixedResults:
    """Converts step results to a fixed structure.

    The converted `info` has only the entries that the pool adds, not those that the envs return.
    Gymnasium's `_key` masks, which say which envs have `key`, are dropped except for `_game`. For
    Atari envs, `game` is always present, with zeros where no game has finished.
    """

    def __init__(self, core: PoolCore, row: Buffers, user: str) -> None:
        """`row` is `pool.buffers(rows=1)`. `user` names the calling feature in error messages."""
        ragged.refuse(core.engine.schema.declared_observation_space, user)
        ragged.refuse(core.engine.schema.action_space, user)
        if row.legal_ids is not None:
            raise UsageError(f"{user} needs arrays of a fixed size. Use Layout(legal='mask').")
        pipeline, self._row = core.pipeline, row
        self._space = pipeline.observations.space
        self._columns = pipeline.transition_info() | pipeline.state_info()
        self._columns |= {"error_code": core.state.error_code, "env_id": core.all.given}
        if row.legal_mask is not None:
            self._columns["legal_mask"] = row.legal_mask
        self._has_games = isinstance(pipeline.scores, AtariScores)

    def example(self, rows: int) -> Stepped:
        """Return all-zero results for `rows` envs, which show the shapes and dtypes."""

        def zeros(array: Any) -> np.ndarray:
            return np.zeros((rows, *array.shape[1:]), array.dtype)

        row, info = self._row, {name: zeros(column) for name, column in self._columns.items()}
        obs = spaces.join(self._space, map(zeros, spaces.split(self._space, row.obs)))
        return self.of((obs, zeros(row.reward), zeros(row.terminated), zeros(row.truncated), info))

    def of(self, stepped: Stepped) -> Stepped:
        """Return a step's results with the fixed `info`."""
        *outcome, info = stepped
        if "env_id" not in info:
            info["env_id"] = self._columns["env_id"].copy()
        fixed: Info = {name: info[name] for name in self._columns}
        if self._has_games:
            none = np.zeros(len(fixed["env_id"]), np.int64)
            game = info.get("game") or {"r": none.astype(np.float64), "l": none}
            fixed["game"] = {"r": game["r"], "l": game["l"]}
            fixed["_game"] = info.get("_game", none.astype(np.bool_))
        return (*outcome, fixed)  # type: ignore[return-value]
