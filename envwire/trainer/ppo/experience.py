"""A rollout as learners take it, and what is done to it before they do."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from envwire.trainer.networks.agent import Agent
from envwire.trainer.networks.moments import Moments, Share

_MOST_IMPORTANCE = 2.0
_MOST_REWARD = 10.0  # Once normalised.


@dataclass(frozen=True, slots=True, kw_only=True)
class Experience:
    """A rollout, shaped (steps, envs, ...). Row t: an observation, its action, the outcome."""

    obs: list[Tensor]
    legal: Tensor | None
    first: Tensor
    memory: Tensor  # (envs, ...), before the first step.
    actions: Tensor
    log_probs: Tensor
    values: Tensor  # One row longer: the last is that of the observation after the rollout.
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    valid: Tensor  # False for autoresets and faults, which count in no loss and no statistic.
    # How much likelier each action is under `log_probs` than it was for the policy that played.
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


def note_inputs(agent: Agent, x: Experience, parts: int, share: Share) -> None:
    """Add the observations to the agent's moments, in so many parts, to bound the memory."""
    assert agent.input_moments is not None
    for rows in _slices(len(x.valid), parts):
        inputs = agent.encoder.inputs([leaf[rows].flatten(0, 1) for leaf in x.obs])
        agent.input_moments.add(inputs, x.valid[rows].flatten(), share)


@torch.no_grad()
def judged_anew(agent: Agent, x: Experience, parts: int) -> Experience:
    """Return it as the agent sees it now, which is not as the one who played it did.

    The clipping and the KL are then those of this update alone (Hilton et al., 2022).
    """
    steps, judged = len(x.valid), []
    for envs in _slices(x.valid.shape[1], parts):

        def pick(tensor: Tensor, envs: slice = envs) -> Tensor:
            return tensor[:, envs].flatten(0, 1)

        legal = None if x.legal is None else pick(x.legal)
        policy, values, _ = agent([*map(pick, x.obs)], legal, pick(x.first), x.memory[envs])
        both = torch.stack([agent.head.log_prob(policy, pick(x.actions)), values])
        judged.append(both.view(2, steps, -1))
    log_probs, values = torch.cat(judged, dim=2)
    importance = (log_probs - x.log_probs).exp().clamp(max=_MOST_IMPORTANCE)
    values = torch.cat([values, x.values[-1:]])
    return dataclasses.replace(x, log_probs=log_probs, values=values, importance=importance)


class RewardScaler(nn.Module):
    """Divides rewards by the spread of their discounted sums."""

    sums: Tensor

    def __init__(self, envs: int, gamma: float) -> None:
        super().__init__()
        self.moments, self._gamma = Moments(), gamma
        self.register_buffer("sums", torch.zeros(envs))

    def forward(self, x: Experience, share: Share) -> Experience:
        sums, rewards = self.sums, x.rewards * x.valid
        history = [
            sums := torch.addcmul(reward, sums, carry)
            for reward, carry in zip(rewards, self._gamma * (x.valid & ~x.first), strict=True)
        ]
        self.sums.copy_(sums)
        self.moments.add(torch.cat(history), x.valid.flatten(), share)
        scaled = (rewards / self.moments.spread).clamp(-_MOST_REWARD, _MOST_REWARD)
        return dataclasses.replace(x, rewards=scaled)


def _slices(count: int, parts: int) -> list[slice]:
    size = -(-count // parts)
    return [slice(start, start + size) for start in range(0, count, size)]
