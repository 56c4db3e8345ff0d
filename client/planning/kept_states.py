"""Storage for the states that `Pool.keep_states` and `Pool.branch` return integer handles to."""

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
from envwire.client.state.records import Record
from envwire.protocol import limits
from envwire.protocol.errors import UsageError, UsageTypeError
from envwire.steppath import state_buffers
from envwire.system.memory.pages import Pages

# The cache's memory is returned to the system when the store has held this many times the cache's
# capacity, and three quarters of those states have been dropped. After a smaller tree search the
# memory is kept, because the page faults to get it back would be a large part of the next search.
_LARGE_SEARCH = 8
# Writes to the store are kept small: a write that does not fit in the store's newest segment starts
# a new segment, and leaves the rest of the old one unused.
_STATES_PER_WRITE = 64
_LARGE_ROW_BYTES = 4096  # Above this, a loop over rows is faster than fancy indexing's extra copy.


class KeptStates:
    """Keeps the newest states uncompressed in a cache, and older ones in a `RecordStore`.

    The cache has two entries, called "places", for each env: enough for the sources and the targets
    of one branch. A planner that drops its states soon never pays for compression.

    A place holds the client's part of a state in a row of each of `arrays`. The worker's part, the
    "blob", is in the place's row of `_buffers`, or in `_large_blobs` if it does not fit there.

    A handle is `serial * capacity + place`. Here `place` is where the state was first kept, and
    `serial` rises with each call of `keep`. So newer states have larger handles.
    """

    def __init__(self, state: EnvState) -> None:
        self._state, self._capacity = state, 2 * state.count
        fields = [(name, array.dtype, array.shape[1:]) for name, array in state.arrays.items()]
        row = np.dtype([*fields, ("kept_from", np.int64)], align=True)
        with _enough_memory():
            self._row_pages = Pages(self._capacity * row.itemsize)
            self._buffer_pages = Pages(self._capacity * limits.STATE_BUFFER_BYTES)
        rows = np.ndarray(self._capacity, row, self._row_pages)
        self.arrays = {name: rows[name] for name in state.arrays}
        self.slots = rows["kept_from"]  # The env that each state was taken from.
        self._buffers = state_buffers.in_memory(self._buffer_pages)
        self._large_blobs: dict[int, np.ndarray] = {}
        self._row_bytes = row.itemsize
        self._handles = np.zeros(self._capacity, np.int64)  # The handle in each place, or 0.
        self._store = RecordStore()
        self._most_stored = 0  # The store's peak size since the last `_shrink`.
        self._serial = secrets.randbits(46)  # Random, so that other pools' handles are refused.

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
        """Return each state's place. `handles` come from `checked`: at most one for each env.

        A stored state is decompressed into a free place, where it stays only until that place is
        used again. So pass the result to `free_places` as its `sources`.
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
        self.check_room(count)
        return self._make_room(count, sources)

    def check_room(self, count: int) -> None:
        if len(self._store) + np.count_nonzero(self._handles) + count > limits.MAX_KEPT_STATES:
            raise UsageError(
                f"A pool keeps at most {limits.MAX_KEPT_STATES:,} states. drop_states() some first."
            )

    def keep(self, places: np.ndarray, rows: Record, slots: np.ndarray) -> np.ndarray:
        """Copy the client's part of states to places that already hold their blobs.

        `rows` has that part by name, and `slots` the envs that it is of. Returns the new handles.
        """
        for name, array in self.arrays.items():
            array[places] = rows[name]
        self._serial += 1
        self.slots[places] = slots
        handles: np.ndarray = places + self._serial * self._capacity
        self._handles[places] = handles
        return handles

    def put_back(self, places: np.ndarray, at: Index) -> None:
        """Copy the client's part of the states in `places` into the envs `at`."""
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
        blob = self._large_blobs.get(place)
        return state_buffers.read(self._buffers[place]) if blob is None else blob

    def blobs(self, places: np.ndarray) -> np.ndarray:
        """Return a copy of these states' blobs, as state buffers."""
        if self._large_blobs:
            return state_buffers.holding([*map(self.blob, places.tolist())])
        longest = state_buffers.lengths(self._buffers)[places].max(initial=0)
        return self._buffers[places, : state_buffers.width_for(longest)]

    def set_blobs(self, places: np.ndarray, buffers: np.ndarray) -> None:
        """Store the blobs from these state buffers in free places."""
        width = state_buffers.width_for(state_buffers.lengths(buffers).max(initial=0))
        if width <= limits.STATE_BUFFER_BYTES:
            self._buffers[places, :width] = buffers[:, :width]
            return
        for place, buffer in zip(places.tolist(), buffers, strict=True):
            self._set_blob(place, state_buffers.read(buffer).copy())

    def _set_blob(self, place: int, blob: np.ndarray) -> None:
        if not state_buffers.write(self._buffers[place], blob):
            state_buffers.write(self._buffers[place], b"")
            self._large_blobs[place] = blob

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
        self._buffer_pages.clear()

    def _are_cached(self, handles: np.ndarray) -> np.ndarray:
        cached: np.ndarray = (handles > 0) & (self._handles[handles % self._capacity] == handles)
        return cached

    def _make_room(self, count: int, protected: np.ndarray) -> np.ndarray:
        """Return free places. If there are too few, move the oldest states to the store."""
        priorities = self._handles.copy()
        priorities[protected] = np.iinfo(np.int64).max
        if len(places := np.flatnonzero(priorities == 0)[:count]) < count:
            places = np.argpartition(priorities, count - 1)[:count]
        self._evict(places)
        return places

    def _evict(self, places: np.ndarray) -> None:
        """Free these places, moving any states in them to the store."""
        taken = places[self._handles[places] != 0]
        for start in range(0, len(taken), _STATES_PER_WRITE):
            part = taken[start : start + _STATES_PER_WRITE]
            with _enough_memory():
                self._store.write(self._handles[part].tolist(), self._compress(part))
            self._vacate(part)
        self._vacate(places)

    def _compress(self, places: np.ndarray) -> list[bytes]:
        """Return an LZ4 record for each place: its row, and then its blob."""
        rows, size = memoryview(self._row_pages), self._row_bytes
        return [
            lz4.block.compress(b"".join([rows[place * size :][:size], self.blob(place).data]))
            for place in places.tolist()
        ]

    def _decompress(self, handles: np.ndarray, places: np.ndarray) -> None:
        rows, size = self._row_pages, self._row_bytes
        records = map(lz4.block.decompress, self._store.read(handles.tolist()))
        for place, record in zip(places.tolist(), records, strict=True):
            rows[place * size : (place + 1) * size] = memoryview(record)[:size]
            self._set_blob(place, np.frombuffer(record, np.uint8, offset=size))

    def _vacate(self, places: np.ndarray) -> None:
        """Mark these places as free, without storing their states."""
        self._handles[places] = 0
        for place in places.tolist() if self._large_blobs else ():
            self._large_blobs.pop(place, None)

    def _shrink(self) -> None:
        """Return the cache's memory and shrink the store's index, unless memory is too short."""
        with contextlib.suppress(UsageError):
            self._evict(np.arange(self._capacity))
            self._row_pages.clear()
            self._buffer_pages.clear()
            self._store.shrink_index()
            self._most_stored = len(self._store)


@contextlib.contextmanager
def _enough_memory() -> Iterator[None]:
    """Turn a failure to map memory into an error that tells the user what to do."""
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"There is no memory for more kept states ({error.strerror}). drop_states() some "
            "first, or raise `ulimit -v`."
        ) from None
