"""The data of one rollout, and its optional preprocessing before an update."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from envwire.trainer.networks.agent import Agent
from envwire.trainer.networks.moments import AverageOverRanks, Moments

_MAX_IMPORTANCE = 2.0  # Importance weights are clipped to this value.
_MAX_NORMALIZED_REWARD = 10.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Experience:
    """One rollout. Tensors are shaped (steps, envs, ...), unless a comment says otherwise.

    Index t holds an observation, the action taken there, and that action's reward and flags.
    """

    obs: list[Tensor]  # One tensor per leaf of the observation space.
    legal: Tensor | None  # The mask of legal actions, for a Discrete action space.
    first: Tensor  # `obs` begins an episode.
    memory: Tensor  # The LSTM state before the first step, (envs, 2, size).
    actions: Tensor
    log_probs: Tensor
    values: Tensor  # (steps + 1, envs). The last row is for bootstrapping.
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    valid: Tensor  # False for autoresets and faults, which count in no loss and no statistic.
    # Set by `reevaluate`: each action's probability under `log_probs`, divided by its probability
    # under the policy that collected the rollout, and clipped to `_MAX_IMPORTANCE`.
    importance: Tensor | None = None

    def clone(self) -> Experience:
        return Experience(**{name: _cloned(value) for name, value in self._fields()})

    def copy_to(self, other: Experience) -> None:
        for (_, ours), (_, theirs) in zip(self._fields(), other._fields(), strict=True):
            for source, target in zip(_listed(ours), _listed(theirs), strict=True):
                target.copy_(source)

    def _fields(self) -> Iterator[tuple[str, Any]]:
        return ((each.name, getattr(self, each.name)) for each in dataclasses.fields(self))


def _listed(value: Any) -> list[Tensor]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _cloned(value: Any) -> Any:
    copies = [each.clone() for each in _listed(value)]
    return copies if isinstance(value, list) else next(iter(copies), None)


def update_input_moments(
    agent: Agent, data: Experience, parts: int, average: AverageOverRanks
) -> None:
    """Add the observations to the agent's running moments, in `parts` chunks to limit memory."""
    assert agent.input_moments is not None
    for rows in _slices(len(data.valid), parts):
        inputs = agent.encoder.inputs([leaf[rows].flatten(0, 1) for leaf in data.obs])
        agent.input_moments.add(inputs, data.valid[rows].flatten(), average)


@torch.no_grad()
def reevaluate(agent: Agent, data: Experience, parts: int) -> Experience:
    """Recompute the log-probabilities and values with the agent as it is now, in `parts` chunks.

    This is needed if the weights or the input moments have changed since the rollout was collected.
    PPO's clipping and KL then measure only the coming update, and importance weights correct for
    the older behaviour policy. This is the decoupled objective of Hilton et al. (2022).
    """
    steps, chunks = len(data.valid), []
    for envs in _slices(data.valid.shape[1], parts):

        def pick(tensor: Tensor, envs: slice = envs) -> Tensor:
            return tensor[:, envs].flatten(0, 1)

        legal = None if data.legal is None else pick(data.legal)
        obs = [pick(leaf) for leaf in data.obs]
        policy, values, _ = agent(obs, legal, pick(data.first), data.memory[envs])
        both = torch.stack([agent.head.log_prob(policy, pick(data.actions)), values])
        chunks.append(both.view(2, steps, -1))
    log_probs, values = torch.cat(chunks, dim=2)
    importance = (log_probs - data.log_probs).exp().clamp(max=_MAX_IMPORTANCE)
    values = torch.cat([values, data.values[-1:]])
    return dataclasses.replace(data, log_probs=log_probs, values=values, importance=importance)


class RewardScaler(nn.Module):
    """Divides rewards by the running standard deviation of the discounted return."""

    sums: Tensor  # Each env's discounted sum of rewards in its current episode.

    def __init__(self, envs: int, gamma: float) -> None:
        super().__init__()
        self.moments, self._gamma = Moments(), gamma
        self.register_buffer("sums", torch.zeros(envs))

    def forward(self, data: Experience, average: AverageOverRanks) -> Experience:
        sums, rewards = self.sums, data.rewards * data.valid
        history = [
            sums := torch.addcmul(reward, sums, carry)
            for reward, carry in zip(rewards, self._gamma * (data.valid & ~data.first), strict=True)
        ]
        self.sums.copy_(sums)
        self.moments.add(torch.cat(history), data.valid.flatten(), average)
        scaled = (rewards / self.moments.std).clamp(-_MAX_NORMALIZED_REWARD, _MAX_NORMALIZED_REWARD)
        return dataclasses.replace(data, rewards=scaled)


def _slices(count: int, parts: int) -> list[slice]:
    """Split `range(count)` into at most `parts` consecutive slices."""
    size = -(-count // parts)
    return [slice(start, start + size) for start in range(0, count, size)]
