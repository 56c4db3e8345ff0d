"""The results that envs owe, for interfaces that also return resets through `recv`."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from envwire.protocol.errors import UsageError

Columns = dict[Any, np.ndarray]  # Results by name, with a row for each env of "env_id".


class PendingResults:
    """A pool resets only synchronously, so the results of such resets wait here."""

    def __init__(self, count: int, batch_size: int) -> None:
        self._batch_size, self.is_async = batch_size, batch_size < count
        self._sent: dict[int, None] = {}  # Oldest first.
        self._held: dict[int, Columns] = {}

    def check_idle(self, envs: np.ndarray) -> None:
        if busy := self._sent.keys() & envs.tolist():
            raise UsageError(f"Env {min(busy)} is stepping. recv() it first.")

    def add(self, envs: np.ndarray) -> None:
        self._sent.update(dict.fromkeys(envs.tolist()))

    def hold(self, columns: Columns) -> None:
        for row, env in enumerate(columns["env_id"].tolist()):
            self._held[env] = {key: column[row] for key, column in columns.items()}

    def take(self, collect: Callable[[np.ndarray | None], Columns]) -> Columns:
        """Return the first batch to finish; in sync mode, all that were sent.

        `collect` receives these envs from the pool, or for None the first batch.
        """
        wanted = self._batch_size if self.is_async else max(len(self._sent), 1)
        if len(self._sent) < wanted:
            raise UsageError(
                f"recv() would wait for ever: it needs {wanted} envs, and {len(self._sent)} are "
                "stepping. Call async_reset() or send() first."
            )
        order = list(self._sent)
        if self.is_async:
            order = list(itertools.islice(self._held | self._sent, wanted))
        if not self._held:
            columns = collect(None if self.is_async else np.array(order))
        else:
            if stepping := [env for env in order if env not in self._held]:
                self.hold(collect(np.array(stepping)))
            rows = [self._held.pop(env) for env in order]
            columns = {key: np.stack([row[key] for row in rows]) for key in rows[0]}
        for env in columns["env_id"].tolist():
            del self._sent[env]
        return columns
