"""The states that a pool keeps for a planner, who knows each by a handle."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterator
from typing import Any

import lz4.block
import numpy as np

from envwire.client.planning.record_store import RecordStore
from envwire.client.state import selection
from envwire.client.state.env_state import EnvState, Index
from envwire.protocol import limits
from envwire.protocol.errors import UsageError, UsageTypeError
from envwire.steppath import cells
from envwire.system.memory.pages import Pages

# The cache's memory is returned when a search of this many times its size has been dropped. After
# smaller searches, faulting its pages in again would be a large part of the next search.
_LARGE_SEARCH = 8
_STATES_PER_WRITE = 64  # A write that does not fit the store's newest segment starts another.
_LARGE_ROW_BYTES = 4096  # Above this, a loop over rows is faster than fancy indexing's extra copy.


class KeptStates:
    """The newest states lie uncompressed in a cache, and older ones compressed in a `RecordStore`.

    The cache has two places for each env: enough for the sources and the targets of one branch. A
    planner that drops its states soon never pays for compression. A place has a row of each of
    `arrays`, and the worker's part of the state in a cell, or in `apart` if it cannot be shared.

    A handle is a state's first place, plus the cache's size times a number that rises in each call.
    """

    def __init__(self, state: EnvState) -> None:
        self._state, self._capacity = state, 2 * state.count
        fields = [(name, array.dtype, array.shape[1:]) for name, array in state.arrays.items()]
        row = np.dtype([*fields, ("kept_from", np.int64)], align=True)
        with _enough_memory():
            self._row_pages = Pages(self._capacity * row.itemsize)
            self.pages = Pages(self._capacity * limits.CELL_BYTES)
        rows = np.ndarray(self._capacity, row, self._row_pages)
        self.arrays = {name: rows[name] for name in state.arrays}
        self.slots = rows["kept_from"]  # The env that each state was taken from.
        self.cells = cells.cells_in(self.pages)
        self.apart: dict[int, np.ndarray] = {}
        self._row_bytes = row.itemsize
        self._handles = np.zeros(self._capacity, np.int64)  # By place; 0 where it is free.
        self._store = RecordStore()
        self._most_stored = 0  # Since the cache's memory was last returned.
        self._serial = secrets.randbits(46)  # So that another pool's handles are refused.

    def checked(self, states: Any) -> np.ndarray:
        """Return the caller's handles as int64, or raise UsageError if any is not kept here."""
        given = selection.as_array("States", states)
        if given.ndim > 1 or (given.size and given.dtype.kind not in "iu"):
            raise UsageTypeError(
                "States are integer handles, from keep_states() or a branch's info['state']. "
                "For snapshots, use restore_state()."
            )
        handles: np.ndarray = given.reshape(-1).astype(np.int64)
        if unknown := self._store.missing(handles[~self._are_cached(handles)].tolist()):
            raise UsageError(
                f"This pool keeps no state {unknown[0]}. It was dropped, or is foreign."
            )
        return handles

    def load(self, handles: np.ndarray) -> np.ndarray:
        """Return a place with the state of each checked handle, for at most one handle per env.

        A stored state is decompressed into a free place, and stays there only until that place is
        used again. So pass the places on to `free_places`.
        """
        places: np.ndarray = handles % self._capacity
        if (cached := self._are_cached(handles)).all():
            return places
        stored, positions = np.unique(handles[~cached], return_inverse=True)
        free = self._make_room(len(stored), places[cached])
        self._decompress(stored, free)
        places[~cached] = free[positions]
        return places

    def free_places(self, count: int, sources: np.ndarray) -> np.ndarray:
        """Return places for new states, other than `sources`. They stay free until `keep`."""
        if len(self._store) + np.count_nonzero(self._handles) + count > limits.MAX_KEPT_STATES:
            raise UsageError(
                f"A pool keeps at most {limits.MAX_KEPT_STATES:,} states. drop_states() some first."
            )
        return self._make_room(count, sources)

    def keep(self, places: np.ndarray, at: Index, slots: np.ndarray) -> np.ndarray:
        """Add the client's part of the envs `at` to states that are otherwise whole."""
        for name, array in self.arrays.items():
            array[places] = self._state.arrays[name][at]
        self._serial += 1
        self.slots[places] = slots
        handles: np.ndarray = places + self._serial * self._capacity
        self._handles[places] = handles
        return handles

    def put_back(self, places: np.ndarray, at: Index) -> None:
        for name, array in self.arrays.items():
            target = self._state.arrays[name]
            if target[0].nbytes < _LARGE_ROW_BYTES:
                target[at] = array[places]
            else:
                slots = np.arange(len(target))[at]
                for slot, place in zip(slots.tolist(), places.tolist(), strict=True):
                    target[slot] = array[place]

    def blob(self, place: int) -> np.ndarray:
        """Return a view of the worker's part of a state."""
        return self.apart[place] if place in self.apart else cells.read(self.cells[place])

    def set_blob(self, place: int, blob: np.ndarray, may_share: bool) -> None:
        self.apart.pop(place, None)
        if not (may_share and cells.write(self.cells[place], blob)):
            self.cells[place].data[: len(cells.EMPTY)] = cells.EMPTY
            self.apart[place] = blob

    def drop(self, handles: np.ndarray) -> None:
        """Forget the states of these checked handles."""
        self._vacate(handles[self._are_cached(handles)] % self._capacity)
        if stored := len(self._store):
            self._store.remove(handles.tolist())
            self._most_stored = max(self._most_stored, stored)
        is_large = self._most_stored >= _LARGE_SEARCH * self._capacity
        if is_large and 4 * len(self._store) <= self._most_stored:
            self._shrink()

    def close(self) -> None:
        self._vacate(np.arange(self._capacity))
        self._store.clear()
        self._row_pages.clear()
        self.pages.clear()

    def _are_cached(self, handles: np.ndarray) -> np.ndarray:
        cached: np.ndarray = (handles > 0) & (self._handles[handles % self._capacity] == handles)
        return cached

    def _make_room(self, count: int, spared: np.ndarray) -> np.ndarray:
        """Return free places. If there are too few, move the oldest states to the store."""
        ages = self._handles.copy()
        ages[spared] = np.iinfo(np.int64).max
        if len(places := np.flatnonzero(ages == 0)[:count]) < count:
            places = np.argpartition(ages, count - 1)[:count]
        self._evict(places)
        return places

    def _evict(self, places: np.ndarray) -> None:
        taken = places[self._handles[places] != 0]
        for start in range(0, len(taken), _STATES_PER_WRITE):
            part = taken[start : start + _STATES_PER_WRITE]
            with _enough_memory():
                self._store.write(self._handles[part].tolist(), self._compress(part))
            self._vacate(part)
        self._vacate(places)

    def _compress(self, places: np.ndarray) -> list[bytes]:
        """Return a record for each: its row, the used part of its cell, and any blob `apart`."""
        rows, all_cells, size = memoryview(self._row_pages), memoryview(self.pages), self._row_bytes
        records, used = [], cells.used_bytes(self.cells, places)
        for place, cell_bytes in zip(places.tolist(), used.tolist(), strict=True):
            row_at, cell_at = place * size, place * limits.CELL_BYTES
            row, cell = rows[row_at : row_at + size], all_cells[cell_at : cell_at + cell_bytes]
            parts = (row, cell, self.apart[place].data) if place in self.apart else (row, cell)
            records.append(lz4.block.compress(b"".join(parts)))
        return records

    def _decompress(self, handles: np.ndarray, places: np.ndarray) -> None:
        rows, size = self._row_pages, self._row_bytes
        records = map(lz4.block.decompress, self._store.read(handles.tolist()))
        for place, record in zip(places.tolist(), records, strict=True):
            rows[place * size : (place + 1) * size] = memoryview(record)[:size]
            if (cell := record[size:]).startswith(cells.EMPTY):
                self.set_blob(place, np.frombuffer(cell, np.uint8, offset=len(cells.EMPTY)), False)
            else:
                cell_at = place * limits.CELL_BYTES
                self.pages[cell_at : cell_at + len(cell)] = cell

    def _vacate(self, places: np.ndarray) -> None:
        self._handles[places] = 0
        for place in places.tolist() if self.apart else ():
            self.apart.pop(place, None)

    def _shrink(self) -> None:
        """Return the memory of the cache and of the store's index, if there is room to do so."""
        with contextlib.suppress(UsageError):
            self._evict(np.arange(self._capacity))
            self._row_pages.discard()
            self.pages.discard()
            self._store.shrink_index()
            self._most_stored = len(self._store)


@contextlib.contextmanager
def _enough_memory() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"There is no memory for more kept states ({error.strerror}). drop_states() some "
            "first, or raise `ulimit -v`."
        ) from None
