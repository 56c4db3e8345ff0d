"""The life of each env's episodes: steps, resets, autoresets, and what a fault does to them."""

from __future__ import annotations

import hashlib
import struct
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from envwire.client.preprocessing.pipeline import Pipeline
from envwire.client.state.env_state import (
    DONE,
    IDLE,
    RESETTING,
    RUNNING,
    STEPPING,
    UNSTARTED,
    WAITING,
    EnvState,
    Index,
)
from envwire.client.state.selection import Selection
from envwire.client.stepping.engine import Engine, Infos, Results
from envwire.client.stepping.quick import QuickSteps
from envwire.client.stepping.under_way import UnderWay
from envwire.client.transport.faults import Faults
from envwire.client.transport.requests import narrowed
from envwire.protocol import messages as m
from envwire.protocol.errors import ErrorCode
from envwire.steppath.ring import Batch


@dataclass(slots=True)
class PendingFaults:
    """Faults that the current call has to report, once its bookkeeping is complete."""

    raised: Faults = field(default_factory=dict)
    truncated: Faults = field(default_factory=dict)


class Episodes:
    """Takes selections that are already checked. Results land in the env state."""

    def __init__(self, engine: Engine, state: EnvState, pipeline: Pipeline) -> None:
        self._engine, self._state, self._pipeline = engine, state, pipeline
        self._settings = engine.settings
        self.doing = np.zeros(state.count, np.uint8)  # Nonzero between `begin` and `finish`.
        self.quick = QuickSteps(engine, state, pipeline, self.doing)
        self.under_way = UnderWay(state.count)
        self.faults = PendingFaults()

    def begin(
        self, chosen: Selection, actions: list[np.ndarray], batch: Batch | None = None
    ) -> None:
        """Start a step. A finished env resets instead, or waits if autoreset is disabled.

        Pass the same `batch` to `finish`, and keep it until then.
        """
        if self.quick.begin(chosen, actions, batch):
            return
        at, slots = chosen.at, chosen.slots
        finished = self._state.phase[at] == DONE
        resetting = None
        if np.count_nonzero(finished):
            running = ~finished
            resetting, at = chosen.ascending[finished], chosen.ascending[running]
            slots, actions = at.tolist(), [leaf[running] for leaf in actions]
        if slots:
            self.doing[at] = STEPPING
            leaves = self._pipeline.actions.encode(at, actions)
            self._engine.submit(
                slots, lambda envs, part: m.Step(envs=envs, actions=[x[part] for x in leaves])
            )
        if resetting is None:
            return
        if self._settings.autoreset_mode is not AutoresetMode.DISABLED:
            self.doing[resetting] = RESETTING
            self._begin_reset(resetting, None, None, resume=True)
        else:
            self.doing[resetting] = WAITING

    def finish(self, chosen: Selection, batch: Batch | None = None) -> Infos:
        results = self._engine.collect(chosen.ascending)
        if not results.faults:
            self.absorb(chosen, batch)
            return results.infos
        self.absorb(Selection(_without(chosen.ascending, results.faults), self._state.count))
        stepped, reset = (
            chosen.ascending[self.doing[chosen.at] == x] for x in (STEPPING, RESETTING)
        )
        self.fail(_among(stepped, results.faults), results.infos, mid_episode=True)
        self._finish_resets(reset, results)
        self.doing[chosen.at] = IDLE
        return results.infos

    def absorb(self, chosen: Selection, batch: Batch | None = None) -> None:
        """Take in the latest rows of envs that have done what they were `doing`."""
        if self.quick.absorb(chosen, batch):
            return
        doing = self.doing[chosen.at]
        if np.count_nonzero(doing != STEPPING):
            self._absorb_step(chosen.ascending[doing == STEPPING])
            if len(reset := chosen.ascending[doing == RESETTING]):
                self._absorb_reset(reset)
            self.stay_finished(chosen.ascending[doing == WAITING])
        else:
            self._absorb_step(chosen.at)
        self.doing[chosen.at] = IDLE

    def autoreset(self, chosen: Selection) -> Infos:
        """Reset envs that have finished, as their next step would."""
        if not self.quick.begin(chosen, None, None):
            return self.reset(chosen.ascending, resume=True)
        return self.finish(chosen)

    def reset(
        self,
        at: np.ndarray,
        seeds: list[int | None] | None = None,
        options: dict[str, Any] | None = None,
        resume: bool = False,
    ) -> Infos:
        state = self._state
        # Only a daemon knows which options it allows, and its refusal must change nothing.
        before = dict(zip(at.tolist(), state.records(at.tolist()), strict=True)) if options else {}
        self._begin_reset(at, seeds, options, resume)
        results = self._engine.collect(at)
        refused = {s: f for s, f in results.faults.items() if s in before and f.harmless}
        for slot in refused:
            state.put([slot], [before[slot]])
        self.faults.raised |= refused
        self._finish_resets(_without(at, refused), results)
        return results.infos

    def discard(self, chosen: Selection) -> None:
        """Wait out the steps that were sent to these envs, and drop their results."""
        if not np.count_nonzero(doing := self.doing[chosen.at]):
            return
        under_way = chosen.ascending[doing != 0]
        self.finish(sent := Selection(under_way, self._state.count))
        self.under_way.take(sent)
        self._pipeline.scores.pop_finished_games(under_way)
        for slot in under_way.tolist():
            self.faults.raised.pop(slot, None)

    def fail_restores(self, failed: Faults) -> None:
        """A refused snapshot is the caller's to hear of, whatever `on_fault` says."""
        refused = {slot: f for slot, f in failed.items() if f.code >= ErrorCode.BAD_REQUEST}
        self.faults.raised |= refused
        self.abandon([slot for slot, fault in refused.items() if not fault.harmless])
        self.fail({s: f for s, f in failed.items() if s not in refused}, {}, mid_episode=False)

    def abandon(self, slots: list[int]) -> None:
        """Mark envs whose state is no longer known: only a reset or a restore brings them back."""
        self._state.phase[slots] = UNSTARTED
        self._state.draw_seed(slots)
        self._pipeline.scores.pop_finished_games(np.array(slots, np.int64))
        self.doing[slots] = IDLE

    def submit(self, at: np.ndarray, whole: Any) -> None:
        def part_of(envs: list[int], part: slice) -> Any:
            request = narrowed(whole, list(range(part.start, part.stop)))
            request.envs = envs
            return request

        whole.envs = at.tolist()
        self._engine.submit(whole.envs, part_of)

    def _begin_reset(
        self,
        at: np.ndarray,
        seeds: list[int | None] | None,
        options: dict[str, Any] | None,
        resume: bool,
    ) -> None:
        state, slots = self._state, at.tolist()
        if self._engine.recovery.lost:
            state.draw_seed([slot for slot in slots if slot in self._engine.recovery.lost])
        seeds = list(seeds or [None] * len(slots))
        if np.count_nonzero(due := state.seed_due[at]):
            ours = state.seed[at]
            if not self._engine.workers[0].has_atari_envs:  # Some envs take no more than an int32.
                ours = ours & np.uint64(2**31 - 1)
            choices = zip(seeds, due.tolist(), ours.tolist(), strict=True)
            seeds = [own if given is None and is_due else given for given, is_due, own in choices]
            state.seed_due[at] = False
        if seeded := {slot: s for slot, s in zip(slots, seeds, strict=True) if s is not None}:
            state.reseed(list(seeded), list(seeded.values()))
            state.episode[list(seeded)] = -1
        request = m.Reset(envs=[], seeds=seeds, options=options or None)
        self._pipeline.prepare_reset(at, request, np.array([resume and s is None for s in seeds]))
        self.submit(at, request)

    def _finish_resets(self, at: np.ndarray, results: Results) -> None:
        if len(at):
            failed = _among(at, results.faults)
            self._absorb_reset(_without(at, failed))
            self.fail(failed, results.infos, mid_episode=False)

    def _absorb_step(self, at: Index) -> None:
        state = self._state
        self._pipeline.after_step(at)
        state.steps[at] += 1
        state.phase[at] = (state.terminated[at] | state.truncated[at]).view(np.uint8) + RUNNING

    def _absorb_reset(self, at: np.ndarray) -> None:
        state = self._state
        self._pipeline.after_reset(at)
        state.phase[at] = RUNNING
        state.episode[at] += 1
        for cleared in (state.reward, state.terminated, state.truncated, state.steps):
            cleared[at] = 0
        state.error_code[at] = state.fault_id[at] = 0

    def stay_finished(self, at: np.ndarray) -> None:
        if len(at):
            self._state.reward[at] = 0
            self._pipeline.after_idle(at)

    def _rebuild(self, slots: list[int]) -> Results:
        """Start the slots' envs afresh. Some may fail at that too."""
        self._state.draw_seed(slots)
        self._begin_reset(np.array(slots), None, None, resume=False)
        return self._engine.collect(np.array(slots, np.int64))

    def fail(self, failed: Faults, infos: Infos, mid_episode: bool) -> None:
        if not failed:
            return
        state, truncating = self._state, self._settings.on_fault == "truncate"
        cut = {s: f for s, f in failed.items() if f.unreplayable or (truncating and not f.harmless)}
        raised = {slot: fault for slot, fault in failed.items() if slot not in cut}
        self.faults.raised |= raised
        self.faults.truncated |= cut
        self.abandon(list(raised))
        state.error_code[list(raised)] = [min(f.code, ErrorCode.PROTOCOL) for f in raised.values()]
        if not cut:
            return
        at = np.array(list(cut))
        ids = [self._fault_id(slot, fault.code) for slot, fault in cut.items()]
        rewards = np.where(state.error_code[at] == 0, self._settings.fault_reward, 0)
        broken = self._rebuild(list(cut)).faults
        for slot in cut:
            infos.pop(slot, None)
        if not mid_episode:  # Otherwise the last real observation stays, to bootstrap from.
            self._absorb_reset(_without(at, broken))
        self._pipeline.observations.blank(np.array(list(broken), np.int64))
        self._pipeline.after_fault(at)
        state.draw_seed(list(cut))
        state.phase[at], state.terminated[at], state.truncated[at] = DONE, False, True
        state.reward[at] = rewards
        state.error_code[at] = [min(fault.code, ErrorCode.PROTOCOL) for fault in cut.values()]
        state.fault_id[at] = np.array(ids, np.uint64)

    def _fault_id(self, slot: int, code: int) -> int:
        state = self._state
        facts = struct.pack(
            "<qqQqq", slot, state.episode[slot], state.seed[slot], state.steps[slot], code
        )
        return int.from_bytes(hashlib.blake2b(facts, digest_size=8).digest(), "little")


def _among(at: np.ndarray, failed: Faults) -> Faults:
    return {slot: failed[slot] for slot in at.tolist() if slot in failed} if failed else {}


def _without(at: np.ndarray, failed: Faults) -> np.ndarray:
    return at[~np.isin(at, list(failed))] if failed else at
