"""All that the client knows about its envs, as one struct of arrays. A snapshot is a row of it."""

from __future__ import annotations

from typing import Any

import numpy as np

from envwire.client.state import rng

Index = slice | np.ndarray  # Some slots. All of them are a slice, which numpy serves with views.

UNSTARTED, RUNNING, DONE = 0, 1, 2


class EnvState:
    def __init__(self, seeds: list[int]) -> None:
        self.count = len(seeds)
        self.arrays: dict[str, np.ndarray] = {}
        self._forms: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] = {}  # Of one row.
        self.phase = self.add("phase", np.uint8)
        self.reward = self.add("reward", np.float64)
        self.terminated = self.add("terminated", np.bool_)
        self.truncated = self.add("truncated", np.bool_)
        self.stream = self.add("stream", np.uint64)
        self.seed = self.add("seed", np.uint64)  # The latest one given.
        self.seed_due = self.add("seed_due", np.bool_)  # Whether the next reset must use `seed`.
        self.episode = self.add("episode", np.int64)  # Counted from that seed.
        self.steps = self.add("steps", np.int64)
        self.error_code = self.add("error_code", np.uint8)
        self.fault_id = self.add("fault_id", np.uint64)
        self.seed[:], self.seed_due[:] = np.array(seeds, np.uint64), True

    def add(self, name: str, dtype: Any, shape: tuple[int, ...] = ()) -> np.ndarray:
        self.arrays[name] = np.zeros((self.count, *shape), dtype)
        self._forms[name] = np.dtype(dtype), tuple(shape)
        return self.arrays[name]

    def reseed(self, slots: list[int], seeds: list[int]) -> None:
        self.seed[slots] = np.array(seeds, np.uint64)
        self.stream[slots] = rng.from_seeds(self.seed[slots])

    def draw_seed(self, slots: list[int]) -> None:
        """Choose the next episode's seed, for envs whose worker has lost its random state."""
        fresh = [slot for slot in slots if not self.seed_due[slot]]
        self.seed[fresh] = rng.peek(self.stream[fresh], 1)[:, 0]
        self.seed_due[fresh] = True

    def row(self, slot: int) -> dict[str, np.ndarray]:
        return {name: array[slot, ...].copy() for name, array in self.arrays.items()}

    def put(self, slot: int, row: dict[str, np.ndarray], but: tuple[str, ...] = ()) -> None:
        for name, array in self.arrays.items():
            if name not in but:
                array[slot] = row[name]

    def fits(self, name: str, value: np.ndarray | None) -> bool:
        return value is not None and (value.dtype, value.shape) == self._forms[name]
