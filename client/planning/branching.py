"""Implements `Pool.branch`: restore kept states, play actions, and keep the resulting states.

A "place" is an index into the cache of `KeptStates`. A "blob" is the worker's part of a state,
such as the emulator's.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import numpy as np

from envwire.client.planning.kept_states import KeptStates
from envwire.client.recovery.journal import Restored
from envwire.client.state.env_state import RUNNING
from envwire.client.state.selection import Selection
from envwire.client.state.snapshot import Snapshot
from envwire.client.stepping.core import PoolCore, RestorePlan
from envwire.client.stepping.rollouts import Played
from envwire.protocol import messages as m
from envwire.protocol.errors import UsageError
from envwire.steppath import cells

_NO_PLACES = np.zeros(0, np.int64)


class Branching:
    """Does a restore, a rollout and a clone for each branch.

    Local Atari workers do all three in one Branch request, reading and writing the states in
    shared memory. Any other pool, and any branch that meets a fault, takes three separate requests.
    """

    def __init__(self, core: PoolCore) -> None:
        self._core, engine = core, core.engine
        self.kept = KeptStates(core.state)
        pairs = zip(engine.envs, core.pipeline.settings, strict=True)
        traits = [(env.identity, repr(settings)) for env, settings in pairs]
        numbers = {each: number for number, each in enumerate(traits)}
        # A state can be restored into any slot of the same kind: the same env and settings.
        self._kind_of_slot = np.array([numbers[each] for each in traits])
        # The state buffers that the workers have mapped, and their id in a Branch request.
        self._shared: tuple[Any, int] = None, 0
        engine.on_revoke.append(self._revoke_shared_memory)
        engine.on_close.append(self.kept.close)

    def keep(self, chosen: Selection) -> np.ndarray:
        """Keep the chosen envs' current states, and return handles in the caller's order."""
        places = self.kept.free_places(len(chosen), _NO_PLACES)
        self._core.guard.open([])
        handles, failed = self._clone(chosen, places)
        self._core.guard.close(failed)
        return handles

    def drop(self, states: Any) -> None:
        self.kept.drop(self.kept.checked(states))

    def snapshots_of(self, states: Any) -> list[Snapshot]:
        handles, count, found = self.kept.checked(states), self._core.count, []
        for start in range(0, len(handles), count):
            found += self._snapshots(self.kept.load(handles[start : start + count]))
        return found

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
        actions: list[np.ndarray],
    ) -> tuple[Played, np.ndarray]:
        """Play a branch. Return the rollout's results, and the new states' handles by slot.

        This opens a call at the pool's `CallGuard`, which the caller must close.
        """
        core, targets = self._core, self.kept.free_places(len(chosen), sources)
        core.guard.open(chosen.slots)
        core.episodes.discard(chosen)
        handles = np.zeros(core.count, np.int64)
        if played := self._branch_in_one_request(chosen, sources, targets, seeds, actions):
            handles[chosen.at] = self.kept.keep(targets, chosen.at, chosen.ascending)
            return played, handles
        seeds, foreign = seeds or [None] * len(chosen), [False] * len(chosen)
        core.restore(RestorePlan(chosen, self._snapshots(sources), seeds, foreign))
        played = core.rollouts.play(chosen, actions)
        if not core.episodes.faults.raised:
            handles[chosen.given], failed = self._clone(chosen, targets)
            core.episodes.faults.raised |= failed
        return played, handles

    def _clone(self, chosen: Selection, places: np.ndarray) -> tuple[np.ndarray, Any]:
        """Clone the chosen envs into these places. Return the handles, and any faults."""
        get_blobs = self._core.cloning.start_blobs(chosen.slots)
        blobs, failed = get_blobs()
        if failed:
            return np.zeros(len(chosen), np.int64), failed
        for place, slot in zip(places.tolist(), chosen.given.tolist(), strict=True):
            self.kept.set_blob(place, blobs[slot], self._core.engine.has_cells)
        return self.kept.keep(places, chosen.given, chosen.given), {}

    def _branch_in_one_request(
        self,
        chosen: Selection,
        sources: np.ndarray,
        targets: np.ndarray,
        seeds: list[int | None] | None,
        actions: list[np.ndarray],
    ) -> Played | None:
        """Use a Branch request. Return None if the three separate requests are needed."""
        core, kept = self._core, self.kept
        engine, state, pipeline = core.engine, core.state, core.pipeline
        if not (len(chosen) and engine.cells()):
            return None
        unshared = kept.unshared_blobs.keys()
        if (unshared and not unshared.isdisjoint(sources.tolist())) or not self._share():
            return None
        kept.put_back(sources, chosen.at)
        if seeded := {
            slot: s for slot, s in zip(chosen.slots, seeds or (), strict=False) if s is not None
        }:
            state.reseed(list(seeded), list(seeded.values()))
        (codes,) = pipeline.actions.encode_rollout(chosen.at, actions)
        playing, floor = state.phase[chosen.at] == RUNNING, pipeline.scores.life_loss_floor

        def request(envs: list[int], part: slice) -> m.Branch:
            return m.Branch(
                envs=envs,
                memory=self._shared[1],
                sources=sources[part],
                targets=targets[part],
                playing=playing[part],
                actions=codes[part],
                life_loss_floor=floor,
            )

        # If this count rises, a worker failed, and every worker lost access to the shared memory.
        retired = engine.recovery.retired
        engine.submit(chosen.slots, request, functools.partial(_restored, kept.state_buffers))
        results = engine.collect(chosen.ascending)
        if results.faults or engine.recovery.retired != retired:
            return None
        parts = [results.answers[slot] for slot in sorted(results.answers)]
        trace = np.concatenate([part.trace[0] for part in parts], axis=1)
        steps = np.concatenate([part.steps for part in parts])
        pipeline.after_restore(chosen.at)
        return core.rollouts.absorb(chosen, trace, steps)

    def _share(self) -> bool:
        """Share the cache's state buffers with the workers, once. Return whether that worked."""
        if self._shared[0] is not (pages := self.kept.pages):
            with contextlib.suppress(OSError):
                if pages.descriptor is None:
                    pages.share_anew("envwire-states")
                assert pages.descriptor is not None
                self._shared = pages, self._core.engine.hand_over([pages.descriptor])
        return self._shared[0] is pages

    def _revoke_shared_memory(self) -> None:
        """Move the state buffers to new memory, which a failed worker cannot write to."""
        self._shared = None, 0
        if self.kept.pages.descriptor is not None:
            self.kept.pages.share_anew("envwire-states")


def _restored(memory: np.ndarray, request: m.Branch) -> Restored:
    """Return the journal entry for a Branch: a restore of the states that it ended in."""
    return Restored(request.envs, cells.trimmed(memory, request.targets))
