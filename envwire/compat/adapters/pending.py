"""Tracks the results that `recv` has yet to return, for the EnvPool and ALE adapters."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from envwire.protocol.errors import UsageError

# A batch of results, as named arrays. Row i of each array belongs to env `columns["env_id"][i]`.
Columns = dict[Any, np.ndarray]


class PendingResults:
    """The envs that were sent a step or a reset, and whose results were not yet received.

    EnvPool and ALE return the result of a reset through `recv`, like that of a step. A pool returns
    it at once, so the adapter stores it here until `recv` asks for it.
    """

    def __init__(self, count: int, batch_size: int) -> None:
        self._batch_size, self.is_async = batch_size, batch_size < count
        self._sent: dict[int, None] = {}  # The envs that owe a result, as an ordered set.
        self._ready: dict[int, Columns] = {}  # By env: a result that is waiting for `take`.

    @property
    def is_empty(self) -> bool:
        return not self._sent

    def check_idle(self, envs: np.ndarray) -> None:
        """Raise if one of `envs` still owes a result."""
        if busy := self._sent.keys() & envs.tolist():
            raise UsageError(f"Env {min(busy)} is stepping. recv() it first.")

    def expect(self, envs: np.ndarray) -> None:
        """Record that each of `envs` now owes a result."""
        self._sent.update(dict.fromkeys(envs.tolist()))

    def store(self, columns: Columns) -> None:
        """Keep results that have already arrived, until `take` returns them."""
        for row, env in enumerate(columns["env_id"].tolist()):
            self._ready[env] = {key: column[row] for key, column in columns.items()}

    def take(self, collect: Callable[[np.ndarray | None], Columns]) -> Columns:
        """Return the results for one `recv`.

        In async mode these are the first `batch_size` results, stored ones first. In sync mode they
        are all pending results, in the order of sending. `collect(envs)` must receive those envs'
        results from the pool, and `collect(None)` whichever batch is ready first.
        """
        wanted = self._batch_size if self.is_async else max(len(self._sent), 1)
        if len(self._sent) < wanted:
            raise UsageError(
                f"recv() would wait for ever: it needs {wanted} envs, and {len(self._sent)} are "
                "stepping. Call async_reset() or send() first."
            )
        order = list(self._sent)
        if self.is_async:
            order = list(itertools.islice(self._ready | self._sent, wanted))
        if not self._ready:
            columns = collect(None if self.is_async else np.array(order))
        else:
            if stepping := [env for env in order if env not in self._ready]:
                self.store(collect(np.array(stepping)))
            rows = [self._ready.pop(env) for env in order]
            columns = {key: np.stack([row[key] for row in rows]) for key in rows[0]}
        for env in columns["env_id"].tolist():
            del self._sent[env]
        return columns
