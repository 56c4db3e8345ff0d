"""A checkpoint's agent as one side of a match, or as the player of a one-player Atari game."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from envwire.client.multi_agent.pool import MultiAgentPool
from envwire.client.multi_agent.results import AgentBatch
from envwire.client.pool import Pool
from envwire.protocol import spaces
from envwire.trainer.networks.policy import AgentPolicy, saved_agent
from envwire.trainer.runs.checkpoint import Checkpoint
from envwire.trainer.selfplay.inputs import Inputs, seen_space, with_seat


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


class FirstSeatPolicy(AgentPolicy):
    """Tells the agent that it has seat 0 of two: the side that a lone Atari player controls."""

    def _seen_space(self, pool: Pool) -> spaces.Space:
        return with_seat(pool.single_observation_space, seats=2, atari=True)

    def __call__(self, obs: Any, info: dict[str, Any]) -> np.ndarray:
        if self._space.shape is None:  # No image: the seat is a number beside the observation.
            return super().__call__((obs, np.zeros(len(obs), np.int64)), info)
        return super().__call__(np.concatenate([obs, np.zeros_like(obs[:, :1])], axis=1), info)
