"""Implements `Pool.branch`: restore kept states, play a rollout, and keep the resulting states.

A "place" is an index into the cache of `KeptStates`. A "blob" is the worker's part of a state,
such as the emulator's. States move between the cache and the envs as whole arrays, with no Python
for each env.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from envwire.client.planning.kept_states import KeptStates
from envwire.client.planning.rollouts import Played
from envwire.client.state.selection import Selection
from envwire.client.state.snapshot import Snapshot
from envwire.client.stepping.core import PoolCore
from envwire.client.transport.faults import Faults
from envwire.protocol.errors import UsageError
from envwire.steppath import state_buffers

_NO_PLACES = np.zeros(0, np.int64)


class Branching:
    """A pool's kept states, and the calls that use them."""

    def __init__(self, core: PoolCore) -> None:
        self._core, engine = core, core.engine
        self.kept = KeptStates(core.state)
        pairs = zip(engine.envs, core.pipeline.settings, strict=True)
        traits = [(env.identity, repr(settings)) for env, settings in pairs]
        numbers = {each: number for number, each in enumerate(traits)}
        # A state can be restored into any slot of the same kind: the same env and settings.
        self._kind_of_slot = np.array([numbers[each] for each in traits])
        engine.on_close.append(self.kept.close)

    def keep(self, chosen: Selection) -> np.ndarray:
        """Keep the chosen envs' current states, and return handles in the caller's order."""
        places = self.kept.free_places(len(chosen), _NO_PLACES)
        self._core.guard.open([])
        handles, failed = self._clone(chosen, places)
        self._core.guard.close(failed)
        return handles.take(chosen.given)

    def drop(self, states: Any) -> None:
        self.kept.drop(self.kept.checked(states))

    def snapshots_of(self, states: Any) -> list[Snapshot]:
        handles, count, found = self.kept.checked(states), self._core.count, []
        for start in range(0, len(handles), count):
            found += self._snapshots(self.kept.load(handles[start : start + count]))
        return found

    def states_of(self, snapshots: list[Any], check: Callable[[int, Any], None]) -> np.ndarray:
        """Keep these snapshots. `check` raises unless an env, given by slot, can restore one."""
        slot_of = {env.identity: slot for slot, env in enumerate(self._core.engine.envs)}
        slots = [slot_of.get(getattr(each, "identity", ""), 0) for each in snapshots]
        for slot, snapshot in zip(slots, snapshots, strict=True):
            check(slot, snapshot)
        self.kept.check_room(len(snapshots))
        handles = np.zeros(len(snapshots), np.int64)
        for index, (slot, snapshot) in enumerate(zip(slots, snapshots, strict=True)):
            places = self.kept.free_places(1, _NO_PLACES)
            self.kept.set_blobs(places, state_buffers.holding([snapshot._state]))
            (handles[index],) = self.kept.keep(places, snapshot._record, np.array([slot]))
        return handles

    def _snapshots(self, places: np.ndarray) -> list[Snapshot]:
        core, kept, found = self._core, self.kept, []
        for place, slot in zip(places.tolist(), kept.slots[places].tolist(), strict=True):
            record = {name: array[place, ...].copy() for name, array in kept.arrays.items()}
            env, settings = core.engine.envs[slot], dict(core.pipeline.settings[slot])
            blob = kept.blob(place).copy()
            found.append(Snapshot(env.name, env.identity, settings, record, blob))
        return found

    def sources(self, states: Any, chosen: Selection) -> np.ndarray:
        """Return the place of the state for each chosen env, in ascending order of envs.

        Raises SnapshotError if a state is from another env or other settings.
        """
        handles = self.kept.checked(states)
        if len(handles) not in (1, len(chosen)):
            raise UsageError(
                f"Got {len(handles)} states for {len(chosen)} envs. Pass one for each of "
                "`env_ids`, or one for all."
            )
        places = np.broadcast_to(self.kept.load(handles), len(chosen))[chosen.order]
        foreign = self._kind_of_slot[self.kept.slots[places]] != self._kind_of_slot[chosen.at]
        for at in np.flatnonzero(foreign)[:1]:
            (snapshot,) = self._snapshots(places[at : at + 1])
            self._core.cloning.check(chosen.slots[at], snapshot, True)
        return places

    def branch(
        self,
        chosen: Selection,
        sources: np.ndarray,
        seeds: list[int | None] | None,
        play: Callable[[], Played],
    ) -> tuple[Played, np.ndarray]:
        """Restore states and call `play`. Return its result, and the new states' handles by slot.

        This opens a call at the pool's `CallGuard`, which the caller must close.
        """
        core, targets = self._core, self.kept.free_places(len(chosen), sources)
        core.guard.open(chosen.slots)
        core.episodes.discard(chosen)
        seeds = seeds or [None] * len(chosen)
        failed = core.cloning.restore_blobs(chosen.ascending, self.kept.blobs(sources), seeds)
        if failed:
            restored = ~np.isin(chosen.ascending, list(failed))
            self.kept.put_back(sources[restored], chosen.ascending[restored])
        else:
            self.kept.put_back(sources, chosen.at)
        core.cloning.reseed(chosen.slots, seeds, failed)
        core.episodes.note_break(chosen.slots)
        core.episodes.fail_restores(failed)
        played, handles = play(), np.zeros(core.count, np.int64)
        if not core.episodes.faults.raised:
            handles, failed = self._clone(chosen, targets)
            core.episodes.faults.raised |= failed
        return played, handles

    def _clone(self, chosen: Selection, places: np.ndarray) -> tuple[np.ndarray, Faults]:
        """Clone the chosen envs into these places. Return the handles by slot, and any faults."""
        handles = np.zeros(self._core.count, np.int64)
        blobs, failed = self._core.cloning.clone_blobs(chosen.ascending)
        if not failed:
            self.kept.set_blobs(places, blobs)
            rows = {name: array[chosen.at] for name, array in self._core.state.arrays.items()}
            handles[chosen.at] = self.kept.keep(places, rows, chosen.ascending)
        return handles, failed
