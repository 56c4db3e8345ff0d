"""The states that a pool keeps for a planner, who knows each by a handle."""

from __future__ import annotations

import secrets
from typing import Any

import numpy as np

from envwire.client.state import selection
from envwire.client.state.env_state import EnvState, Index
from envwire.protocol import limits
from envwire.protocol.errors import UsageError, UsageTypeError
from envwire.steppath import cells
from envwire.system.pages import Pages

_FIRST_CAPACITY = 256


class KeptStates:
    """A state's place has its worker's part in a cell or in `apart`, and a row of each array.

    A handle is its place, plus a multiple of MAX_KEPT_STATES that is never used there again.
    """

    def __init__(self, state: EnvState) -> None:
        self._state = state
        self.arrays = {name: array[:0].copy() for name, array in state.arrays.items()}
        self.slots = np.zeros(0, np.int64)  # Where each was taken.
        self.apart: dict[int, np.ndarray] = {}
        self.pages = Pages(0)
        self.cells = cells.cells_in(self.pages)
        self._handles = np.zeros(0, np.int64)  # By place; 0 where it is free.
        self._in_use = self._next = 0
        self._serial = secrets.randbits(38)  # So that another pool's handles are refused.

    def places_of(self, handles: Any) -> np.ndarray:
        given = selection.as_array("States", handles)
        if given.ndim > 1 or (given.size and given.dtype.kind not in "iu"):
            raise UsageTypeError(
                "States are integer handles, from keep_states() or a branch's info['state']. "
                "For snapshots, use restore_state()."
            )
        given = given.reshape(-1).astype(np.int64)
        places: np.ndarray = given % limits.MAX_KEPT_STATES
        known = (given > 0) & (places < len(self._handles))
        known[known] = self._handles[places[known]] == given[known]
        if not known.all():
            raise UsageError(
                f"This pool keeps no state {given[~known][0]}. It was dropped, or is foreign."
            )
        return places

    def free_places(self, count: int) -> np.ndarray:
        """Return places for so many new states. They stay free until `keep`."""
        if (needed := self._in_use + count) > limits.MAX_KEPT_STATES:
            raise UsageError(
                f"A pool keeps at most {limits.MAX_KEPT_STATES:,} states. drop_states() some first."
            )
        if needed > len(self._handles):
            self._grow(max(1 << (needed - 1).bit_length(), _FIRST_CAPACITY))
        # The search goes on where it left off, and so is short however many are kept.
        start, span = self._next, 2 * count
        while len(free := np.flatnonzero(self._handles[start : start + span] == 0)) < count:
            start, span = (start, 2 * span) if start + span < len(self._handles) else (0, span)
        return start + free[:count]

    def keep(self, places: np.ndarray, at: Index, slots: np.ndarray) -> np.ndarray:
        """Add the client's part of the envs `at` to states that are otherwise whole."""
        for name, array in self.arrays.items():
            array[places] = self._state.arrays[name][at]
        self._serial += 1
        self.slots[places], self._in_use = slots, self._in_use + len(places)
        handles: np.ndarray = places + self._serial * limits.MAX_KEPT_STATES
        self._handles[places] = handles
        self._next = int(places[-1]) + 1 if len(places) else self._next
        return handles

    def put_back(self, places: np.ndarray, at: Index) -> None:
        for name, array in self.arrays.items():
            self._state.arrays[name][at] = array[places]

    def blob(self, place: int) -> np.ndarray:
        return self.apart[place] if place in self.apart else cells.read(self.cells[place]).copy()

    def set_blob(self, place: int, blob: np.ndarray, may_share: bool) -> None:
        self.apart.pop(place, None)
        if not (may_share and cells.write(self.cells[place], blob)):
            self.apart[place] = blob

    def drop(self, places: np.ndarray) -> None:
        places = np.unique(places)
        self._handles[places], self._in_use = 0, self._in_use - len(places)
        for place in places.tolist() if self.apart else ():
            self.apart.pop(place, None)

    def _grow(self, capacity: int) -> None:
        def longer(array: np.ndarray) -> np.ndarray:
            grown = np.zeros((capacity, *array.shape[1:]), array.dtype)
            grown[: len(array)] = array
            return grown

        pages = Pages(capacity * limits.CELL_BYTES)
        (grown := cells.cells_in(pages))[: len(self.cells)] = self.cells
        self.arrays = {name: longer(array) for name, array in self.arrays.items()}
        self.slots, self.pages, self.cells = longer(self.slots), pages, grown
        self._next, self._handles = len(self._handles), longer(self._handles)
