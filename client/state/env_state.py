"""The client's part of each env's state.

A snapshot holds this part, and the "blob": the worker's part, such as the emulator's state.
"""

from __future__ import annotations

from typing import Any, TypeGuard

import numpy as np

from envwire.client.state import formats, rng
from envwire.client.state.records import PackedRecord, Record, SmallArrays
from envwire.steppath.ring import BlockLayout
from envwire.system.memory.pages import Pages

# A set of slots (env indices). A contiguous range is a slice, so that numpy returns views.
Index = slice | np.ndarray
Arrays = dict[str, np.ndarray]  # By name.

UNSTARTED, RUNNING, DONE = 0, 1, 2  # Values of `EnvState.phase`: before, in and after an episode.
# Values of `Episodes.doing`: an env's part in the step in flight. WAITING is a finished env that
# stays finished, because autoreset is disabled.
IDLE, STEPPING, RESETTING, WAITING = range(4)


def any_set(flags: np.ndarray) -> bool:
    """Return whether any item is nonzero.

    A step calls this several times. The emulator has just emptied the caches, and numpy's own
    functions for this then take several times as long.
    """
    return bool(flags.tobytes().strip(b"\0"))


class EnvState:
    """A struct of named arrays, each with one row per env.

    The constructor adds the arrays that every kind of env has. The parts of the preprocessing
    pipeline add their own with `add` and `add_history`. A snapshot holds a row of each array.
    """

    def __init__(self, seeds: list[int]) -> None:
        self.count = len(seeds)
        self.arrays: dict[str, np.ndarray] = {}
        self._forms: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] = {}  # A row's dtype, shape.
        self._small = SmallArrays(self.count)
        self._names: list[str] = []
        self._large: list[str] = []  # The names of the arrays that are not in `_small`.
        self.phase = self.add("phase")
        self.reward = self.add("reward")
        self.terminated = self.add("terminated")
        self.truncated = self.add("truncated")
        self.stream = self.add("stream")  # The state of the env's generator: see `rng`.
        self.seed = self.add("seed")  # The env's latest seed.
        self.seed_due = self.add("seed_due")  # Whether the next reset must use `seed`.
        self.episode = self.add("episode")  # The episode's number since the env was last seeded.
        self.steps = self.add("steps")  # The steps played in this episode.
        self.error_code = self.add("error_code")
        self.fault_id = self.add("fault_id")
        self.seed[:], self.seed_due[:] = np.array(seeds, np.uint64), True

    def add(self, name: str, shape: tuple[int, ...] = (), dtype: Any = None) -> np.ndarray:
        """Add an array of zeros, shaped `(envs, *shape)`, and return it.

        Snapshots will store the array, so `formats.RECORD` must list its name. `dtype` is used only
        if that table gives none.
        """
        dtype = np.dtype(formats.RECORD[name.rstrip("0123456789")] or dtype)
        if (array := self._small.add(name, shape, dtype)) is None:
            array = np.zeros((self.count, *shape), dtype)
        return self._register(name, array)

    def add_history(self, forms: dict[str, tuple[tuple[int, ...], Any]]) -> list[np.ndarray]:
        """Add the arrays of the current observation or frame stack, and return them.

        `forms` gives one row's shape and dtype by name. Together the arrays are the "history". They
        lie in a memory mapping of their own, which can be shared with local workers.
        """
        fields = {n: (np.dtype(t).name, (self.count, *shape)) for n, (shape, t) in forms.items()}
        self.history_layout = layout = BlockLayout(fields)
        self.history = Pages(layout.size)
        views = layout.views(np.frombuffer(self.history, np.uint8))
        return [self._register(name, array) for name, array in views.items()]

    def _register(self, name: str, array: np.ndarray) -> np.ndarray:
        self.arrays[name], self._forms[name] = array, (array.dtype, array.shape[1:])
        self._names = list(self.arrays)
        self._large = [each for each in self._names if each not in (self._small.form.names or ())]
        return array

    def reseed(self, slots: list[int], seeds: list[int]) -> None:
        """Set these envs' seeds, and restart their random streams from those seeds."""
        self.seed[slots] = np.array(seeds, np.uint64)
        self.stream[slots] = rng.from_seeds(self.seed[slots])

    def draw_seed(self, slots: list[int]) -> None:
        """Make these envs' next reset a seeded one, after a worker lost their random state.

        The seed is drawn from the env's stream, unless a seed is already waiting to be used.
        """
        fresh = [slot for slot in slots if not self.seed_due[slot]]
        self.seed[fresh] = rng.peek(self.stream[fresh], 1)[:, 0]
        self.seed_due[fresh] = True

    def records(self, slots: list[int]) -> list[Record]:
        """Return a copy of each of these envs' rows of all arrays."""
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
        """Overwrite these envs' rows with `records`, except in the arrays named in `but`."""
        packed = [record.small for record in records if self.is_own_record(record)]
        one_by_one = self._large
        if but or len(packed) < len(records):
            one_by_one = [name for name in self.arrays if name not in but]
        elif packed:
            self._small.put(slots, b"".join(packed))
        for slot, record in zip(slots, records, strict=True):
            for name in one_by_one:
                self.arrays[name][slot] = record[name]

    def is_own_record(self, record: Record) -> TypeGuard[PackedRecord]:
        """Return whether this object made the record, whose shapes then need no check."""
        return type(record) is PackedRecord and record.form is self._small.form

    def fits(self, name: str, value: np.ndarray | None) -> bool:
        """Return whether `value` has the dtype and shape of one row of the array `name`."""
        return value is not None and (value.dtype, value.shape) == self._forms[name]
