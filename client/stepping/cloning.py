"""Takes snapshots from slots and puts them back."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from envwire.client.preprocessing.pipeline import Pipeline
from envwire.client.state import formats
from envwire.client.state.env_state import DONE, RUNNING, EnvState
from envwire.client.state.snapshot import Snapshot
from envwire.client.stepping.engine import Engine
from envwire.client.transport.faults import Faults
from envwire.protocol import messages as m
from envwire.protocol.errors import SnapshotError, UsageTypeError
from envwire.steppath import cells

_NO_STATE = np.zeros(0, np.uint8)
_OF_SETTINGS = (*formats.STACK_RECORD, "strength")  # Made anew when the settings differ.


class Cloning:
    def __init__(self, engine: Engine, state: EnvState, pipeline: Pipeline) -> None:
        self._engine, self._state, self._pipeline = engine, state, pipeline

    def start_blobs(self, slots: list[int]) -> Callable[[], tuple[dict[int, np.ndarray], Faults]]:
        """Return a function that gets the workers' part of each snapshot. Cells fill meanwhile."""
        engine = self._engine
        # A faulted env has no episode in any worker. Its `EnvState` alone says how it goes on.
        faulted = self._state.error_code.tolist()
        live, own = [slot for slot in slots if not faulted[slot]], engine.cells()
        cells_filled = engine.start_cells(live) if own else None

        def finish() -> tuple[dict[int, np.ndarray], Faults]:
            blobs = dict.fromkeys(slots, _NO_STATE)
            if own and cells_filled and cells_filled():
                return blobs | {slot: cells.read(own[slot]).copy() for slot in live}, {}
            results = engine.ask(live, lambda envs, _: m.CloneState(envs=envs))
            # A view would pin the whole reply.
            blobs.update({slot: x.copy() for slot, x in results.answers.items() if x is not None})
            return blobs, results.faults

        return finish

    def clone(self, slots: list[int]) -> tuple[dict[int, Snapshot], Faults]:
        get_blobs, snapshots = self.start_blobs(slots), {}
        records = self._state.records(slots)
        blobs, failed = get_blobs()
        for slot, record in zip(slots, records, strict=True):
            env, settings = self._engine.envs[slot], dict(self._pipeline.settings[slot])
            snapshots[slot] = Snapshot(env.name, env.identity, settings, record, blobs[slot])
        return snapshots, failed

    def check(self, slot: int, snapshot: Any, strict: bool) -> bool:
        """Refuse what cannot be restored, and say whether it was taken with other settings."""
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
        slots: list[int],
        snapshots: list[Snapshot],
        seeds: list[int | None],
        foreign: list[bool],
    ) -> Faults:
        engine, state = self._engine, self._state
        live = [index for index, snapshot in enumerate(snapshots) if snapshot._state.size]
        live_slots = [slots[index] for index in live]
        # A snapshot has its own observation, so the worker need not draw one.
        blind = not any(foreign) and "screen" not in self._pipeline.extras

        def request(envs: list[int], part: slice) -> m.RestoreState:
            states = [snapshots[index]._state for index in live[part]]
            chosen = [seeds[index] for index in live[part]]
            return m.RestoreState(envs=envs, states=states, seeds=chosen, blind=blind or None)

        own = engine.cells() if blind else None
        fit = own and all(cells.write(own[slots[i]], snapshots[i]._state) for i in live)
        restored = engine.start_cells(live_slots, request) if fit else None
        failed = {} if restored and restored() else engine.ask(live_slots, request).faults
        observations = self._pipeline.observations
        self._pipeline.after_restore(np.array([s for s in live_slots if s not in failed], np.int64))
        done = [index for index, slot in enumerate(slots) if slot not in failed]
        alike = [index for index in done if not foreign[index]]
        state.put([slots[i] for i in alike], [snapshots[i]._record for i in alike])
        for index in done:
            slot, snapshot = slots[index], snapshots[index]
            if foreign[index]:
                state.put([slot], [snapshot._record], but=_OF_SETTINGS)
                show = observations.after_reset if snapshot._state.size else observations.blank
                show(np.array([slot]))
            if (seed := seeds[index]) is not None:
                state.reseed([slot], [seed])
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
