"""The learner for `--overlap`, which collects the next rollout in a thread during each update."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Any

import numpy as np
import torch

from envwire.trainer.networks.agent import Agent, new_agent
from envwire.trainer.networks.weights import load_into, to_numpy
from envwire.trainer.ppo.experience import Experience
from envwire.trainer.ppo.learner import Learner, RolloutStats
from envwire.trainer.runs import checkpoint_keys as keys
from envwire.trainer.runs.checkpoint import Checkpoint
from envwire.trainer.runs.hardware.devices import BackgroundThread

# A process's first iterations do not overlap. They capture CUDA graphs and compile kernels, which
# must not happen in two threads at once.
_SEQUENTIAL_ITERATIONS = 2


class OverlappingLearner(Learner):
    """Collects rollouts with the "actor": a copy of the agent whose weights are one update behind.

    The actor lags by one update even when a rollout is not collected ahead, as after a save. So the
    results do not depend on timing or on when the run was saved, and a checkpoint needs only the
    actor's weights, and no rollout.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._background = BackgroundThread(self._device)
        self._actor_generator = torch.Generator(self._device)
        # The update reads this copy while the rollout's own tensors are being refilled. The copy is
        # allocated once, because a CUDA graph needs its tensors at fixed addresses.
        self._training_copy: Experience | None = None
        self._iterations = 0
        self._sync_actor()

    def _new_actor(self) -> Agent:
        self._actor = new_agent(*self._spaces, self.settings, self._device)
        return self._actor

    def _sync_actor(self) -> None:
        self._actor.load_state_dict(self.agent.state_dict())

    def _collect_and_update(self, last: bool) -> RolloutStats:
        try:
            return self._update_while_collecting(last)
        except BaseException:
            self.rollout.abandoned = True
            # Wait for the thread to stop, since the caller will close the batches that it uses.
            self._background.submit(lambda: None).exception()
            raise

    def _update_while_collecting(self, last: bool) -> RolloutStats:
        update, rollout = self.counters.updates, self.rollout

        # Take over the rollout to learn from, collecting it now if that was not done ahead.
        if not self.has_pending_rollout:
            self._collect(update).result()
        stats = RolloutStats(rollout.games, rollout.faults, rollout.env_steps)
        if self._training_copy is None:
            self._training_copy = rollout.experience().clone()
        rollout.experience().copy_to(self._training_copy)

        # Start the next rollout with the weights from before this update, and update meanwhile.
        self._sync_actor()
        steps = self.counters.steps + rollout.env_steps * self._ranks.size
        self.has_pending_rollout = not last and steps < self.settings.total_steps
        collecting = self._collect(update + 1) if self.has_pending_rollout else None
        if collecting and self._iterations < _SEQUENTIAL_ITERATIONS:
            collecting.result()
        self._seed(self._generator, update, 1)
        self._update()
        if collecting:
            collecting.result()
        self._iterations += 1
        return stats

    def _collect(self, number: int) -> Future[None]:
        """Start collecting the rollout for update `number` in the background."""
        self._seed(self._actor_generator, number)
        return self._background.submit(self.rollout.collect, self._actor_generator)

    def _experience(self) -> Experience:
        assert self._training_copy is not None
        return self._training_copy

    def arrays(self) -> dict[str, np.ndarray]:
        assert not self.has_pending_rollout
        return super().arrays() | to_numpy(keys.ACTOR, self._actor.state_dict())

    def restore(self, checkpoint: Checkpoint) -> None:
        super().restore(checkpoint)
        load_into(self._actor.state_dict(), checkpoint, keys.ACTOR)
