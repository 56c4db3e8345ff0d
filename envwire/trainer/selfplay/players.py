"""Wraps a self-play agent for evaluation: in a match, or in a one-player Atari game."""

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
from envwire.trainer.selfplay.inputs import NetworkInputs, input_space, space_with_seat


class AgentPlayer:
    """A `match.Player` that samples as in training. Without a `seed` it acts greedily."""

    def __init__(
        self, checkpoint: Checkpoint, pool: MultiAgentPool, device: torch.device, seed: int | None
    ) -> None:
        self._agent = saved_agent(checkpoint, input_space(pool), pool.single_action_space, device)
        self._inputs = NetworkInputs(pool, self._agent)
        self._generator = None if seed is None else torch.Generator(device).manual_seed(seed)

    @torch.no_grad()
    def __call__(self, batch: AgentBatch, at: slice) -> np.ndarray:
        """Return the actions for the rows `at`. `batch` has all the pool's rows."""
        self._inputs.load(batch)
        entries = self._inputs.decide(at, {0: self._agent}, batch.acting[at], self._generator)
        return self._agent.head.for_env(entries.actions)


class FirstSeatPolicy(AgentPolicy):
    """Plays a one-player Atari game. The agent is told that it has seat 0, the human's side."""

    def _input_space(self, pool: Pool) -> spaces.Space:
        return space_with_seat(pool.single_observation_space, seats=2, atari=True)

    def __call__(self, obs: Any, info: dict[str, Any]) -> np.ndarray:
        if self._space.shape is None:  # No image: the seat is a number beside the observation.
            return super().__call__((obs, np.zeros(len(obs), np.int64)), info)
        return super().__call__(np.concatenate([obs, np.zeros_like(obs[:, :1])], axis=1), info)
