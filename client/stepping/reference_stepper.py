"""The reference stepper, which uses numpy and messages. It defines the right result of a step."""

from __future__ import annotations

import numpy as np

from envwire.client.preprocessing.pipeline import Pipeline
from envwire.client.state.env_state import (
    DONE,
    IDLE,
    RESETTING,
    RUNNING,
    STEPPING,
    WAITING,
    EnvState,
    Index,
)
from envwire.client.state.selection import Selection
from envwire.client.stepping.stepper import Stepper
from envwire.protocol import messages as m
from envwire.steppath.ring import Batch


class ReferenceStepper(Stepper):
    def start(self, chosen: Selection, actions: list[np.ndarray], batch: Batch | None) -> bool:
        running = self._state.phase[chosen.at] != DONE
        at = chosen.ascending[running]
        self.doing[chosen.at] = RESETTING if self.autoresets else WAITING
        if len(at):
            self.doing[at] = STEPPING
            leaves = self._pipeline.actions.encode(at, [leaf[running] for leaf in actions])
            self._engine.submit(
                at.tolist(), lambda envs, part: m.Step(envs=envs, actions=[x[part] for x in leaves])
            )
        return self.autoresets and len(at) < chosen.count

    def finish(self, chosen: Selection, batch: Batch | None) -> None:
        finish_in_numpy(self._state, self._pipeline, self.doing, chosen)


def finish_in_numpy(
    state: EnvState, pipeline: Pipeline, doing: np.ndarray, chosen: Selection
) -> None:
    """Do what `Stepper.finish` describes."""
    if not np.count_nonzero((kinds := doing[chosen.at]) != STEPPING):
        _after_step(state, pipeline, chosen.at)
    else:
        for kind, after in ((STEPPING, _after_step), (RESETTING, _after_reset), (WAITING, _idle)):
            if len(at := chosen.ascending[kinds == kind]):
                after(state, pipeline, at)
    doing[chosen.at] = IDLE


def _after_step(state: EnvState, pipeline: Pipeline, at: Index) -> None:
    pipeline.after_step(at)
    state.steps[at] += 1
    state.phase[at] = np.where(state.terminated[at] | state.truncated[at], DONE, RUNNING)


def _after_reset(state: EnvState, pipeline: Pipeline, at: np.ndarray) -> None:
    pipeline.after_reset(at)
    state.phase[at] = RUNNING
    state.episode[at] += 1
    for cleared in (state.reward, state.terminated, state.truncated, state.steps):
        cleared[at] = 0
    state.error_code[at] = state.fault_id[at] = 0


def _idle(state: EnvState, pipeline: Pipeline, at: np.ndarray) -> None:
    state.reward[at] = 0
    pipeline.after_idle(at)
