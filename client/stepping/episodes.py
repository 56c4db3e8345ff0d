"""The life of each env's episodes: steps, resets, autoresets, and what a fault does to them."""

from __future__ import annotations

import hashlib
import struct
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from envwire.client.engine.balancer import Balancer
from envwire.client.engine.engine import Engine
from envwire.client.preprocessing.pipeline import Pipeline
from envwire.client.state.env_state import DONE, IDLE, RESETTING, STEPPING, UNSTARTED, EnvState
from envwire.client.state.followers import Follower
from envwire.client.state.selection import Selection
from envwire.client.stepping.in_flight import InFlight
from envwire.client.stepping.stepper import Stepper
from envwire.client.transport.faults import Faults
from envwire.client.transport.requests import narrowed
from envwire.protocol import messages as m
from envwire.protocol.errors import ErrorCode
from envwire.steppath.ring import Batch


@dataclass(slots=True)
class PendingFaults:
    """The faults that the current call must report, once it has left the pool consistent."""

    raised: Faults = field(default_factory=dict)
    truncated: Faults = field(default_factory=dict)


class Episodes:
    """Steps and resets envs. The arguments are already checked.

    Results go to the `EnvState`, the envs' own infos to `Engine.infos`, and faults to `faults`.
    """

    def __init__(
        self,
        engine: Engine,
        state: EnvState,
        pipeline: Pipeline,
        stepper: Stepper,
        balancer: Balancer,
    ) -> None:
        self._engine, self._state, self._pipeline = engine, state, pipeline
        self._stepper, self._balancer, self._settings = stepper, balancer, engine.settings
        self.doing = stepper.doing  # Nonzero between `begin` and `finish`.
        self.in_flight = InFlight(state.count)
        self.faults = PendingFaults()
        self.followers: list[Follower] = []

    def begin(
        self, chosen: Selection, actions: list[np.ndarray], batch: Batch | None = None
    ) -> None:
        """Start a step. See `Stepper.start`."""
        if time.monotonic() >= self._balancer.next_review:
            self._balancer.review()
        if self._engine.recovery.lost and self._stepper.autoresets:
            self._reseed_lost(chosen.ascending[self._state.phase[chosen.at] == DONE])
        for follower in self.followers:
            follower.before_step(chosen, actions)
        if self._stepper.start(chosen, actions, batch):
            self._send_reset(chosen.ascending[self.doing[chosen.at] == RESETTING], resume=True)

    def finish(self, chosen: Selection, batch: Batch | None = None) -> None:
        """Wait for envs that are not IDLE, and take in their results."""
        if not (failed := self._engine.wait(chosen.ascending)):
            self._take_in(chosen, batch)
            return
        self._take_in(self._select(_without(chosen.ascending, failed)), None)
        stepped = {slot: f for slot, f in failed.items() if self.doing[slot] == STEPPING}
        self.fail(stepped, mid_episode=True)
        self.fail({s: f for s, f in failed.items() if s not in stepped}, mid_episode=False)
        self.doing[chosen.at] = IDLE

    def _take_in(self, chosen: Selection, batch: Batch | None) -> None:
        if not self.followers:
            return self._stepper.finish(chosen, batch)
        doing = self.doing[chosen.at].copy()
        self._stepper.finish(chosen, batch)
        for follower in self.followers:
            follower.after_step(chosen, doing)
        return None

    def note_break(self, slots: list[int]) -> None:
        for follower in self.followers if slots else ():
            follower.after_break(slots)

    def note_edit(self, slots: list[int]) -> None:
        for follower in self.followers:
            follower.after_edit(slots)

    def reset(
        self,
        at: np.ndarray,
        seeds: list[int | None] | None = None,
        options: dict[str, Any] | None = None,
        resume: bool = False,
    ) -> None:
        """Reset idle envs, and wait. With `resume`, a game may go on after a lost life."""
        state = self._state
        # Only a daemon knows which options it allows, and its refusal must change nothing.
        before = dict(zip(at.tolist(), state.records(at.tolist()), strict=True)) if options else {}
        self._send_reset(at, seeds, options, resume)
        failed = self._engine.wait(at)
        refused = {slot: f for slot, f in failed.items() if slot in before and f.harmless}
        for slot in refused:
            state.put([slot], [before[slot]])
        self.faults.raised |= refused
        self.settle(_without(at, failed), RESETTING)
        self.fail({s: f for s, f in failed.items() if s not in refused}, mid_episode=False)

    def settle(self, at: np.ndarray, doing: int) -> None:
        """Update the state of envs that have been RESETTING or WAITING outside of a step."""
        if len(at):
            self.doing[at] = doing
            self._take_in(self._select(at), None)

    def discard(self, chosen: Selection) -> None:
        """Wait for any steps that these envs have in flight, and drop their results."""
        if not np.count_nonzero(doing := self.doing[chosen.at]):
            return
        self.note_break((sent := self._select(chosen.ascending[doing != 0])).slots)
        self.finish(sent)
        self.in_flight.take(sent)
        self._pipeline.scores.pop_finished_games(sent.ascending)
        for slot in sent.slots:
            self.faults.raised.pop(slot, None)

    def abandon(self, slots: list[int]) -> None:
        """Mark envs whose state is no longer known: only a reset or a restore brings them back."""
        self._state.phase[slots] = UNSTARTED
        self._state.draw_seed(slots)
        self._pipeline.scores.pop_finished_games(np.array(slots, np.int64))
        self.doing[slots] = IDLE
        self.note_break(slots)

    def _select(self, at: np.ndarray) -> Selection:
        return Selection(at, self._state.count)

    def _reseed_lost(self, at: np.ndarray) -> None:
        """Give a seed to the next reset of each of these envs that was lost with its worker."""
        self._state.draw_seed([slot for slot in at.tolist() if slot in self._engine.recovery.lost])

    def _send_reset(
        self,
        at: np.ndarray,
        seeds: list[int | None] | None = None,
        options: dict[str, Any] | None = None,
        resume: bool = False,
    ) -> None:
        state, slots = self._state, at.tolist()
        if self._engine.recovery.lost:
            self._reseed_lost(at)
        seeds = list(seeds or [None] * len(slots))
        if np.count_nonzero(due := state.seed_due[at]):
            ours = state.seed[at]
            if not self._engine.workers[0].has_atari_envs:  # Some envs accept only int32 seeds.
                ours = ours & np.uint64(2**31 - 1)
            choices = zip(seeds, due.tolist(), ours.tolist(), strict=True)
            seeds = [own if given is None and is_due else given for given, is_due, own in choices]
            state.seed_due[at] = False
        if seeded := {slot: s for slot, s in zip(slots, seeds, strict=True) if s is not None}:
            state.reseed(list(seeded), list(seeded.values()))
            state.episode[list(seeded)] = -1
        whole = m.Reset(envs=slots, seeds=seeds, options=options or None)
        for follower in self.followers:
            follower.before_reset(whole, resume)
        self._pipeline.prepare_reset(at, whole, np.array([resume and s is None for s in seeds]))

        def part_of(envs: list[int], part: slice) -> Any:
            request = narrowed(whole, list(range(part.start, part.stop)))
            request.envs = envs
            return request

        self._engine.submit(slots, part_of)

    # Faults

    def fail_restores(self, failed: Faults) -> None:
        """Like `fail`, but a refused snapshot always raises, whatever `on_fault` says."""
        refused = {slot: f for slot, f in failed.items() if f.code >= ErrorCode.BAD_REQUEST}
        self.faults.raised |= refused
        self.abandon([slot for slot, fault in refused.items() if not fault.harmless])
        self.fail({s: f for s, f in failed.items() if s not in refused}, mid_episode=False)

    def fail(self, failed: Faults, mid_episode: bool) -> None:
        """Apply `on_fault`: abandon each env, or else truncate its episode and rebuild it."""
        if not failed:
            return
        state, truncating = self._state, self._settings.on_fault == "truncate"
        failed = dict(sorted(failed.items()))
        cut = {s: f for s, f in failed.items() if f.unreplayable or (truncating and not f.harmless)}
        raised = {slot: fault for slot, fault in failed.items() if slot not in cut}
        self.faults.raised |= raised
        self.faults.truncated |= cut
        self.abandon(list(raised))
        state.error_code[list(raised)] = [min(f.code, ErrorCode.PROTOCOL) for f in raised.values()]
        if cut:
            self._truncate(cut, mid_episode)
        self._engine.infos.clear(list(failed))

    def _truncate(self, cut: Faults, mid_episode: bool) -> None:
        state, at = self._state, np.array(list(cut))
        ids = [self._fault_id(slot, fault.code) for slot, fault in cut.items()]
        rewards = np.where(state.error_code[at] == 0, self._settings.fault_reward, 0)
        state.draw_seed(list(cut))
        self._send_reset(at)
        broken = self._engine.wait(at)
        if not mid_episode:  # Otherwise the last real observation stays, to bootstrap from.
            self.settle(_without(at, broken), RESETTING)
        self._pipeline.observations.blank(np.array(list(broken), np.int64))
        self._pipeline.after_fault(at)
        state.draw_seed(list(cut))
        state.phase[at], state.terminated[at], state.truncated[at] = DONE, False, True
        state.reward[at] = rewards
        state.error_code[at] = [min(fault.code, ErrorCode.PROTOCOL) for fault in cut.values()]
        state.fault_id[at] = np.array(ids, np.uint64)
        self.note_break(list(cut))

    def _fault_id(self, slot: int, code: int) -> int:
        state = self._state
        facts = struct.pack(
            "<qqQqq", slot, state.episode[slot], state.seed[slot], state.steps[slot], code
        )
        return int.from_bytes(hashlib.blake2b(facts, digest_size=8).digest(), "little")


def _without(at: np.ndarray, failed: Faults) -> np.ndarray:
    return at[~np.isin(at, list(failed))] if failed else at
