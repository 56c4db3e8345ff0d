"""The state of each env that its snapshot holds, as one struct of arrays with a row per env."""

from __future__ import annotations

from typing import Any, TypeGuard

import numpy as np

from envwire.client.state import formats, rng
from envwire.client.state.records import PackedRecord, Record, SmallArrays
from envwire.steppath.ring import BlockLayout
from envwire.system.memory.pages import Pages

Index = slice | np.ndarray  # Some slots. All of them are a slice, which numpy serves with views.

UNSTARTED, RUNNING, DONE = 0, 1, 2  # An env's phase.
IDLE, STEPPING, RESETTING, WAITING = range(4)  # What it does in a step that is under way.


class EnvState:
    def __init__(self, seeds: list[int]) -> None:
        self.count = len(seeds)
        self.arrays: dict[str, np.ndarray] = {}
        self._forms: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] = {}  # Of one row.
        self._small = SmallArrays(self.count)
        self._names: list[str] = []
        self._large: list[str] = []  # The names of the arrays that are not among the small ones.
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
        small = self._small.add(name, shape, dtype)
        return self._keep(name, np.zeros((self.count, *shape), dtype) if small is None else small)

    def add_history(self, forms: dict[str, tuple[tuple[int, ...], Any]]) -> list[np.ndarray]:
        """Add the observation's arrays, by shape and dtype, in memory that workers can be given."""
        fields = {n: (np.dtype(t).name, (self.count, *shape)) for n, (shape, t) in forms.items()}
        self.history_layout = layout = BlockLayout(fields)
        self.history = Pages(layout.size)
        views = layout.views(np.frombuffer(self.history, np.uint8))
        return [self._keep(name, array) for name, array in views.items()]

    def _keep(self, name: str, array: np.ndarray) -> np.ndarray:
        self.arrays[name], self._forms[name] = array, (array.dtype, array.shape[1:])
        self._names = list(self.arrays)
        self._large = [each for each in self._names if each not in (self._small.form.names or ())]
        return array

    def reseed(self, slots: list[int], seeds: list[int]) -> None:
        self.seed[slots] = np.array(seeds, np.uint64)
        self.stream[slots] = rng.from_seeds(self.seed[slots])

    def draw_seed(self, slots: list[int]) -> None:
        """Choose the next episode's seed, for envs whose worker has lost its random state."""
        fresh = [slot for slot in slots if not self.seed_due[slot]]
        self.seed[fresh] = rng.peek(self.stream[fresh], 1)[:, 0]
        self.seed_due[fresh] = True

    def records(self, slots: list[int]) -> list[Record]:
        form, small = self._small.form, self._small.take(slots)
        size, arrays = form.itemsize, self.arrays
        return [
            PackedRecord(
                self._names,
                form,
                small[index * size : (index + 1) * size],
                {name: arrays[name][slot, ...].copy() for name in self._large},
            )
            for index, slot in enumerate(slots)
        ]

    def put(self, slots: list[int], records: list[Record], but: tuple[str, ...] = ()) -> None:
        own, apart = [record.small for record in records if self.is_own_record(record)], self._large
        if but or len(own) < len(records):
            apart = [name for name in self.arrays if name not in but]
        elif own:
            self._small.put(slots, b"".join(own))
        for slot, record in zip(slots, records, strict=True):
            for name in apart:
                self.arrays[name][slot] = record[name]

    def is_own_record(self, record: Record) -> TypeGuard[PackedRecord]:
        """Say whether a record is from here, and so fits."""
        return type(record) is PackedRecord and record.form is self._small.form

    def fits(self, name: str, value: np.ndarray | None) -> bool:
        return value is not None and (value.dtype, value.shape) == self._forms[name]
