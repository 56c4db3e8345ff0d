"""The state of each env that its snapshot holds, as one struct of arrays with a row per env."""

from __future__ import annotations

from typing import Any

import numpy as np

from envwire.client.state import formats, rng

Index = slice | np.ndarray  # Some slots. All of them are a slice, which numpy serves with views.

UNSTARTED, RUNNING, DONE = 0, 1, 2


class EnvState:
    def __init__(self, seeds: list[int]) -> None:
        self.count = len(seeds)
        self.arrays: dict[str, np.ndarray] = {}
        self._forms: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] = {}  # Of one row.
        self.phase = self.add("phase")
        self.reward = self.add("reward")
        self.terminated = self.add("terminated")
        self.truncated = self.add("truncated")
        self.stream = self.add("stream")  # Its random stream: see `rng`.
        self.seed = self.add("seed")  # The latest one given.
        self.seed_due = self.add("seed_due")  # Whether the next reset must use `seed`.
        self.episode = self.add("episode")  # Counted from that seed.
        self.steps = self.add("steps")
        self.error_code = self.add("error_code")
        self.fault_id = self.add("fault_id")
        self.seed[:], self.seed_due[:] = np.array(seeds, np.uint64), True

    def add(self, name: str, shape: tuple[int, ...] = (), dtype: Any = None) -> np.ndarray:
        """Add an array. It will be stored, so `formats.RECORD` must have its name."""
        dtype = np.dtype(formats.RECORD[name.rstrip("0123456789")] or dtype)
        self.arrays[name] = np.zeros((self.count, *shape), dtype)
        self._forms[name] = dtype, tuple(shape)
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
