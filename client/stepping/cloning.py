"""Takes snapshots of envs, and restores them."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from envwire.client.engine import blobs
from envwire.client.engine.engine import Engine
from envwire.client.preprocessing.pipeline import Pipeline
from envwire.client.state import formats
from envwire.client.state.env_state import DONE, RUNNING, EnvState
from envwire.client.state.selection import Selection
from envwire.client.state.snapshot import Snapshot
from envwire.client.transport.faults import Faults
from envwire.protocol import messages as m
from envwire.protocol.errors import SnapshotError, UsageTypeError
from envwire.steppath import state_buffers

_OF_SETTINGS = (*formats.STACK_RECORD, "strength")  # Not restored if the settings differ.


class Cloning:
    """Clones and restores idle envs. Slots are given in ascending order.

    A snapshot is an env's row of the `EnvState`, and its worker's part, the "blob". An env that was
    truncated by a fault has no episode in any worker, and so has an empty blob.
    """

    def __init__(self, engine: Engine, state: EnvState, pipeline: Pipeline) -> None:
        self._engine, self._state, self._pipeline = engine, state, pipeline

    def clone_blobs(self, at: np.ndarray) -> tuple[np.ndarray, Faults]:
        """Return a state buffer for each of these envs, and the faults."""
        if not np.count_nonzero(faulted := self._state.error_code[at]):
            return blobs.clone_blobs(self._engine, at)
        some, failed = blobs.clone_blobs(self._engine, at[faulted == 0])
        buffers = np.zeros((len(at), some.shape[1]), np.uint8)
        buffers[faulted == 0] = some
        return buffers, failed

    def restore_blobs(
        self, at: np.ndarray, buffers: np.ndarray, seeds: list[int | None], observe: bool = False
    ) -> Faults:
        """Restore the workers' part of these envs. With `observe`, the workers draw the screens."""
        if np.count_nonzero(lengths := state_buffers.lengths(buffers)) < len(at):
            live = np.flatnonzero(lengths)
            at, buffers, seeds = at[live], buffers[live], [seeds[index] for index in live]
        observe = observe or "screen" in self._pipeline.extras
        failed = blobs.restore_blobs(self._engine, at, buffers, seeds, observe)
        self._pipeline.after_restore(at[~np.isin(at, list(failed))] if failed else at)
        return failed

    def reseed(self, slots: list[int], seeds: list[int | None], failed: Faults) -> None:
        """Restart the random streams of the restored envs that were given a seed."""
        if seeds.count(None) < len(seeds):
            pairs = zip(slots, seeds, strict=True)
            seeded = {slot: seed for slot, seed in pairs if seed is not None and slot not in failed}
            self._state.reseed(list(seeded), list(seeded.values()))

    def clone(self, chosen: Selection) -> tuple[dict[int, Snapshot], Faults]:
        """Return the snapshots by slot, and the faults."""
        (buffers, failed), snapshots = self.clone_blobs(chosen.ascending), {}
        records = self._state.records(chosen.slots)
        for slot, record, buffer in zip(chosen.slots, records, buffers, strict=True):
            env, settings = self._engine.envs[slot], dict(self._pipeline.settings[slot])
            blob = state_buffers.read(buffer).copy()  # A view would keep all the buffers alive.
            snapshots[slot] = Snapshot(env.name, env.identity, settings, record, blob)
        return snapshots, failed

    def check(self, slot: int, snapshot: Any, strict: bool) -> bool:
        """Raise if a snapshot cannot be restored. Return whether it has other settings."""
        if not isinstance(snapshot, Snapshot):
            raise UsageTypeError(
                f"Expected a Snapshot, not {type(snapshot).__name__}. See Snapshot.from_bytes."
            )
        env, state = self._engine.envs[slot], self._state
        if snapshot.identity != env.identity:
            raise SnapshotError(
                f"The snapshot is foreign: it is of {snapshot.env!r:.80} "
                f"({snapshot.identity!r:.80}), and env {slot} is {env.name!r} ({env.identity!r}). "
                "Restore it into the same env."
            )
        differences = self._differences(slot, snapshot)
        if differences and strict:
            raise SnapshotError(
                f"The snapshot is foreign: it was taken with {', '.join(differences)}. Use the "
                "same settings, or pass strict=False to start a new frame stack from its screen."
            )
        saved = snapshot._record
        if state.is_own_record(saved):
            return bool(differences)
        needed = [name for name in state.arrays if not (differences and name in _OF_SETTINGS)]
        if not (
            all(state.fits(name, saved.get(name)) for name in needed)
            and int(saved["phase"]) in (RUNNING, DONE)
            and int(saved.get("previous_action", 0)) < len(m.ACTION_MEANINGS)
            and (snapshot._state.size or (saved["error_code"] and saved["phase"] == DONE))
        ):
            raise SnapshotError(
                "The snapshot is damaged: its record does not fit. Use another copy."
            )
        return bool(differences)

    def restore(
        self,
        chosen: Selection,
        snapshots: list[Snapshot],
        seeds: list[int | None],
        foreign: list[bool],
    ) -> Faults:
        """Restore checked snapshots. `foreign` marks those that were taken with other settings."""
        state, slots, observations = self._state, chosen.slots, self._pipeline.observations
        buffers = state_buffers.holding([snapshot._state for snapshot in snapshots])
        # A foreign snapshot's frames do not fit, so its env starts a new stack from its screen.
        failed = self.restore_blobs(chosen.ascending, buffers, seeds, observe=any(foreign))
        done = [index for index, slot in enumerate(slots) if slot not in failed]
        alike = [index for index in done if not foreign[index]]
        state.put([slots[i] for i in alike], [snapshots[i]._record for i in alike])
        for index in done:
            slot, snapshot = slots[index], snapshots[index]
            if foreign[index]:
                state.put([slot], [snapshot._record], but=_OF_SETTINGS)
                show = observations.after_reset if snapshot._state.size else observations.blank
                show(np.array([slot]))
        self.reseed(slots, seeds, failed)
        return failed

    def _differences(self, slot: int, snapshot: Snapshot) -> list[str]:
        ours, theirs = self._pipeline.settings[slot], snapshot.settings
        # The common case: a snapshot of this pool. Both tests are safe for any stored value.
        same = list(ours) == list(theirs) and all(map(operator.is_, ours.values(), theirs.values()))
        if same or repr(ours) == repr(theirs):
            return []
        ours, theirs = formats.ADDED_SETTINGS | ours, formats.ADDED_SETTINGS | dict(theirs)
        return [
            f"{name}={theirs.get(name)!r:.40} (here {value!r})"
            for name, value in ours.items()
            if repr(theirs.get(name)) != repr(value)
            and (name in theirs or name not in formats.LATER_SETTINGS)
        ]
