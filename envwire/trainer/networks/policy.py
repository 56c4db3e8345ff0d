"""Wraps the agent of a training checkpoint as a policy for `envwire.evaluate`."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import torch

from envwire.client.pool import Pool
from envwire.protocol import spaces
from envwire.trainer.networks.agent import Agent, new_agent
from envwire.trainer.networks.weights import interface_of, load_into
from envwire.trainer.runs import checkpoint_keys as keys
from envwire.trainer.runs.checkpoint import Checkpoint


def saved_agent(
    checkpoint: Checkpoint, input_space: spaces.Space, actions: spaces.Space, device: torch.device
) -> Agent:
    """Load the checkpoint's agent. Raises UsageError if it was trained for other spaces."""
    checkpoint.check_same(
        "an agent for",
        checkpoint.task.interface,
        interface_of(input_space, actions),
        "Use the env and the options that it was trained with.",
    )
    torch.set_num_threads(1)  # More threads would compete with the envs for cores.
    settings = dataclasses.replace(checkpoint.settings, precision="float32", compile=False)
    agent = new_agent(input_space, actions, settings, device)
    load_into(agent.state_dict(), checkpoint, keys.AGENT)
    return agent


class AgentPolicy:
    """A `policy(obs, info)` that samples as in training. Without a `seed` it acts greedily."""

    def __init__(
        self, checkpoint: Checkpoint, pool: Pool, device: torch.device, seed: int | None
    ) -> None:
        self._space, actions = self._input_space(pool), pool.single_action_space
        self._device, self._agent = device, saved_agent(checkpoint, self._space, actions, device)
        self._memory = self._agent.new_memory(pool.num_envs)
        self._generator = None if seed is None else torch.Generator(device).manual_seed(seed)

    def _input_space(self, pool: Pool) -> spaces.Space:
        """Return the space of the network's input. A subclass may add inputs, such as the seat."""
        return pool.single_observation_space

    @torch.no_grad()
    def __call__(self, obs: Any, info: dict[str, Any]) -> np.ndarray:
        def upload(array: np.ndarray) -> torch.Tensor:
            return torch.as_tensor(array, device=self._device)

        legal = upload(info["legal_mask"]) if "legal_mask" in info else None
        leaves = [upload(leaf) for leaf in spaces.split(self._space, obs)]
        policy, _, self._memory = self._agent(leaves, legal, upload(info["first"]), self._memory)
        return self._agent.head.for_env(self._agent.head.sample(policy, self._generator))
