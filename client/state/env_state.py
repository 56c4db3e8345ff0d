"""The state of each env that its snapshot holds, as one struct of arrays with a row per env."""

from __future__ import annotations

import functools
from typing import Any, TypeGuard

import numpy as np

from envwire.client.state import formats, rng
from envwire.client.state.records import PackedRecord, Record
from envwire.steppath.ring import BlockLayout
from envwire.system.pages import Pages

Index = slice | np.ndarray  # Some slots. All of them are a slice, which numpy serves with views.

UNSTARTED, RUNNING, DONE = 0, 1, 2  # An env's phase.
IDLE, STEPPING, RESETTING, WAITING = range(4)  # What it does in a step that is under way.

_SMALL_BYTES = 256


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
        return self._keep(name, np.zeros((self.count, *shape), dtype))

    def add_history(self, forms: dict[str, tuple[tuple[int, ...], Any]]) -> list[np.ndarray]:
        """Add the observation's arrays, by shape and dtype, in memory that workers can be given."""
        fields = {n: (np.dtype(t).name, (self.count, *shape)) for n, (shape, t) in forms.items()}
        self.history_layout = layout = BlockLayout(fields)
        self.history = Pages(layout.size)
        views = layout.views(np.frombuffer(self.history, np.uint8))
        return [self._keep(name, array) for name, array in views.items()]

    def _keep(self, name: str, array: np.ndarray) -> np.ndarray:
        self.arrays[name], self._forms[name] = array, (array.dtype, array.shape[1:])
        vars(self).pop("_packing", None)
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
        names, form, large = self._packing
        small = np.empty(len(slots), form)
        at = slots[0] if len(slots) == 1 else np.array(slots, np.int64)
        for name in form.names or ():
            small[name] = self.arrays[name][at]
        data, size = small.tobytes(), form.itemsize
        return [
            PackedRecord(
                names,
                form,
                data[index * size : (index + 1) * size],
                {name: self.arrays[name][slot].copy() for name in large},
            )
            for index, slot in enumerate(slots)
        ]

    def put(self, slots: list[int], records: list[Record], but: tuple[str, ...] = ()) -> None:
        _, form, apart = self._packing
        own = [record.small for record in records if self.made(record)]
        if but or len(own) < len(records):
            apart = [name for name in self.arrays if name not in but]
        else:
            small, at = np.frombuffer(b"".join(own), form), np.array(slots, np.int64)
            for name in form.names or ():
                self.arrays[name][at] = small[name]
        for slot, record in zip(slots, records, strict=True):
            for name in apart:
                self.arrays[name][slot] = record[name]

    def made(self, record: Record) -> TypeGuard[PackedRecord]:
        """Say whether a record is from here, and so fits."""
        return type(record) is PackedRecord and record.form is self._packing[1]

    @functools.cached_property
    def _packing(self) -> tuple[list[str], np.dtype[np.void], list[str]]:
        """All names, the form of the small arrays together, and the names of the large ones."""
        large = [name for name, array in self.arrays.items() if array[0].nbytes > _SMALL_BYTES]
        form = np.dtype([(name, *form) for name, form in self._forms.items() if name not in large])
        return list(self.arrays), form, large

    def fits(self, name: str, value: np.ndarray | None) -> bool:
        return value is not None and (value.dtype, value.shape) == self._forms[name]
