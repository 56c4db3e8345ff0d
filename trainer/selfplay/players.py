"""A checkpoint's agent as one side of a match."""

from __future__ import annotations

import numpy as np
import torch

from envwire.client.multi_agent.pool import MultiAgentPool
from envwire.client.multi_agent.results import AgentBatch
from envwire.trainer.networks.policy import saved_agent
from envwire.trainer.runs.checkpoint import Checkpoint
from envwire.trainer.selfplay.inputs import Inputs, seen_space


class AgentPlayer:
    """Samples as in training, or without a `seed` takes the likeliest action."""

    def __init__(
        self, checkpoint: Checkpoint, pool: MultiAgentPool, device: torch.device, seed: int | None
    ) -> None:
        self._agent = saved_agent(checkpoint, seen_space(pool), pool.single_action_space, device)
        self._inputs = Inputs(pool, self._agent)
        self._generator = None if seed is None else torch.Generator(device).manual_seed(seed)

    @torch.no_grad()
    def __call__(self, batch: AgentBatch, at: slice) -> np.ndarray:
        """Return the actions of the rows `at` of a whole batch."""
        self._inputs.load(batch)
        entries = self._inputs.decide(at, {0: self._agent}, batch.acting[at], self._generator)
        return self._agent.head.for_env(entries.actions)
