"""Collects the next rollout while the learner updates."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Any

import numpy as np
import torch

from envwire.trainer.networks.agent import Agent, new_agent
from envwire.trainer.networks.weights import load_into, to_numpy
from envwire.trainer.ppo.experience import Experience
from envwire.trainer.ppo.learner import Learner, Played
from envwire.trainer.runs import checkpoint_keys as keys
from envwire.trainer.runs.checkpoint import Checkpoint
from envwire.trainer.runs.hardware.devices import Lane

# Graphs are recorded and kernels compiled in a start's first iterations, which takes one thread.
_ITERATIONS_IN_TURN = 2


class OverlappingLearner(Learner):
    """Each rollout is played by an actor with the weights from before the previous update.

    That holds whether or not it was collected ahead. So a checkpoint needs the actor's weights
    and no rollout, and a run is the same wherever it was saved or stopped.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._lane, self._acting = Lane(self._device), torch.Generator(self._device)
        self._learned_from: Experience | None = None  # A copy, which stays in place.
        self._iterations = 0
        self._follow_agent()

    def _new_actor(self) -> Agent:
        self._actor = new_agent(*self._spaces, self.settings, self._device)
        return self._actor

    def _follow_agent(self) -> None:
        self._actor.load_state_dict(self.agent.state_dict())

    def _play_and_learn(self, last: bool) -> Played:
        try:
            return self._learn_while_playing(last)
        except BaseException:
            self.rollout.abandoned = True
            self._lane.submit(lambda: None).exception()  # The batches are for one thread at a time.
            raise

    def _learn_while_playing(self, last: bool) -> Played:
        update, rollout = self.counters.updates, self.rollout
        if not self.is_ahead:
            self._collect(update).result()
        played = Played(rollout.games, rollout.faults, rollout.env_steps)
        if self._learned_from is None:
            self._learned_from = rollout.experience().clone()
        rollout.experience().copy_to(self._learned_from)
        self._follow_agent()
        steps = self.counters.steps + rollout.env_steps * self._ranks.size
        self.is_ahead = not last and steps < self.settings.total_steps
        collecting = self._collect(update + 1) if self.is_ahead else None
        if collecting and self._iterations < _ITERATIONS_IN_TURN:
            collecting.result()
        self._seed(self._generator, update, 1)
        self._update()
        if collecting:
            collecting.result()
        self._iterations += 1
        return played

    def _collect(self, number: int) -> Future[None]:
        self._seed(self._acting, number)
        return self._lane.submit(self.rollout.collect, self._acting)

    def _experience(self) -> Experience:
        assert self._learned_from is not None
        return self._learned_from

    def arrays(self) -> dict[str, np.ndarray]:
        assert not self.is_ahead
        return super().arrays() | to_numpy(keys.ACTOR, self._actor.state_dict())

    def restore(self, checkpoint: Checkpoint) -> None:
        super().restore(checkpoint)
        load_into(self._actor.state_dict(), checkpoint, keys.ACTOR)
