"""Sequences of steps, in which each env stops where its episode ends."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from envwire.client.preprocessing.pipeline import Pipeline
from envwire.client.state.env_state import RUNNING, STEPPING, EnvState
from envwire.client.state.selection import Selection
from envwire.client.stepping.engine import Engine, Infos
from envwire.client.stepping.episodes import Episodes
from envwire.protocol import messages as m


class Played(NamedTuple):
    rewards: np.ndarray  # (steps, envs of the pool)
    steps: np.ndarray  # By slot.
    infos: Infos


class Rollouts:
    def __init__(
        self, engine: Engine, state: EnvState, pipeline: Pipeline, episodes: Episodes
    ) -> None:
        """If it `refuses` illegal actions, an env also stops at one."""
        self._engine, self._state, self._pipeline = engine, state, pipeline
        self._episodes, self._refuses = episodes, engine.settings.illegal_action == "refuse"

    def play(self, chosen: Selection, actions: list[np.ndarray]) -> Played:
        """`actions` are shaped (steps, ascending envs, ...)."""
        played, running = self._begin(chosen, len(actions[0]))
        at, actions = chosen.ascending[running], [leaf[:, running] for leaf in actions]
        # With mailboxes, a round trip for each step costs less than a trace does.
        play = self._step_by_step if self._engine.may_post() else self._in_one_message
        play(at, actions, played)
        return played

    def absorb(self, chosen: Selection, trace: np.ndarray, steps: np.ndarray) -> Played:
        """Take in rows shaped (steps, ascending envs), of which each env has played its `steps`."""
        (played, _), active = self._begin(chosen, len(trace)), chosen
        played.steps[chosen.at] = steps
        for step in range(steps.max()):
            if np.count_nonzero(goes_on := steps > step) < len(active):
                active = Selection(chosen.ascending[goes_on], self._state.count)
            self._engine.latest_rows.raw[active.at] = trace[step, goes_on]
            self._episodes.doing[active.at] = STEPPING
            self._episodes.absorb(active)
            played.rewards[step, active.at] = self._state.reward[active.at]
        return played

    def _begin(self, chosen: Selection, steps: int) -> tuple[Played, np.ndarray]:
        running, count = self._state.phase[chosen.at] == RUNNING, self._state.count
        self._episodes.stay_finished(chosen.ascending[~running])
        return Played(np.zeros((steps, count)), np.zeros(count, np.int64), {}), running

    def _step_by_step(self, at: np.ndarray, actions: list[np.ndarray], played: Played) -> None:
        state = self._state
        goes_on, active = np.ones(len(at), np.bool_), Selection(at, state.count)
        for step, rewards in enumerate(played.rewards):
            if self._refuses:
                goes_on &= self._pipeline.allows(at, actions[0][step])
            if np.count_nonzero(goes_on) < len(active):
                active = Selection(at[goes_on], state.count)
            if not len(active):
                return
            self._episodes.begin(active, [leaf[step, goes_on] for leaf in actions])
            infos = self._episodes.finish(active)
            for slot in active.slots if played.infos else ():
                played.infos.pop(slot, None)
            played.infos.update(infos)
            rewards[active.at] = state.reward[active.at]
            played.steps[active.at] += state.error_code[active.at] == 0
            goes_on &= state.phase[at] == RUNNING

    def _in_one_message(self, at: np.ndarray, actions: list[np.ndarray], played: Played) -> None:
        engine, state, episodes, rewards = self._engine, self._state, self._episodes, played.rewards
        leaves = self._pipeline.actions.encode_rollout(at, actions)
        floor = self._pipeline.scores.life_loss_floor
        episodes.submit(at, m.Rollout(envs=[], actions=leaves, life_loss_floor=floor))
        results = engine.collect(at)
        traces = results.answers
        for step in range(max(map(len, traces.values()), default=0)):
            active = np.array(sorted(slot for slot, trace in traces.items() if step < len(trace)))
            for slot in active.tolist():
                engine.show(slot, traces[slot][step])
            episodes.doing[active] = STEPPING
            episodes.absorb(Selection(active, state.count))
            rewards[step, active] = state.reward[active]
            played.steps[active] += 1
        episodes.fail(results.faults, results.infos, mid_episode=True)
        for slot in results.faults:
            rewards[min(played.steps[slot], len(rewards) - 1), slot] += state.reward[slot]
        played.infos.update(results.infos)
