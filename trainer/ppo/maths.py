"""The maths of PPO (Schulman et al., 2017). Nothing waits for the device: a graph holds it all."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from envwire.trainer.networks.agent import Agent
from envwire.trainer.runs.settings import TrainSettings

METRICS = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction")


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


def advantages_of(
    rewards: Tensor,
    values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    valid: Tensor,
    gamma: float,
    gae_lambda: float,
) -> Tensor:
    """Return generalized advantage estimates, 0 where a step is not valid.

    The reset takes a step of its own, so `values[t + 1]` is always that of the true successor.
    """
    # A time limit ends the episode but not the task, so only termination drops the bootstrap.
    deltas = rewards + gamma * values[1:].masked_fill(terminated, 0) - values[:-1]
    advantages = deltas.masked_fill(~valid, 0)
    carries = gamma * gae_lambda * (valid & ~terminated & ~truncated)
    for step in reversed(range(len(rewards) - 1)):
        advantages[step].addcmul_(carries[step], advantages[step + 1])
    return advantages


def losses_of(
    log_ratios: Tensor,
    advantages: Tensor,
    value_errors: Tensor,
    entropies: Tensor,
    valid: Tensor,
    clip: float,
) -> Tensor:
    """Return the `METRICS` of one minibatch, as means over its valid samples."""
    # Masking keeps the shapes fixed; selecting the rows would wait for the device.
    weights = valid / valid.sum().clamp(min=1)
    advantages = advantages - (weights * advantages).sum()
    advantages = advantages / ((weights * advantages.square()).sum().sqrt() + 1e-8)
    log_ratios = log_ratios.masked_fill(~valid, 0)
    ratios = log_ratios.exp()
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)
    clipped = ((ratios - 1).abs() > clip).float()
    terms = [-gains, value_errors.square() / 2, entropies, ratios - 1 - log_ratios, clipped]
    return (torch.stack(terms) * weights).sum(1)


def update(
    agent: Agent,
    optimizer: torch.optim.Optimizer,
    experience: Experience,
    settings: TrainSettings,
    generator: torch.Generator,
    share_gradients: Callable[[list[Tensor]], None],
) -> Tensor:
    """Learn from one rollout, and return the means of the `METRICS`."""
    x, parameters = experience, list(agent.parameters())
    advantages = advantages_of(
        x.rewards * settings.reward_scale,
        x.values,
        x.terminated,
        x.truncated,
        x.valid,
        settings.gamma,
        settings.gae_lambda,
    )
    returns = advantages + x.values[:-1]
    totals = advantages.new_zeros(len(METRICS))
    for rows, memory in _minibatches(x, settings, generator):

        def pick(tensor: Tensor, rows: Tensor = rows) -> Tensor:
            return tensor.flatten(0, 1).index_select(0, rows)

        legal = None if x.legal is None else pick(x.legal)
        policy, values, _ = agent([pick(leaf) for leaf in x.obs], legal, pick(x.first), memory)
        metrics = losses_of(
            agent.head.log_prob(policy, pick(x.actions)) - pick(x.log_probs),
            pick(advantages),
            values - pick(returns),
            agent.head.entropy(policy),
            pick(x.valid),
            settings.clip,
        )
        policy_loss, value_loss, entropy = metrics[:3]
        loss = policy_loss + settings.value_weight * value_loss - settings.entropy_weight * entropy
        optimizer.zero_grad()
        loss.backward()
        share_gradients([each.grad for each in parameters if each.grad is not None])
        torch.nn.utils.clip_grad_norm_(parameters, settings.max_grad_norm)
        optimizer.step()
        totals += metrics.detach()
    return totals / (settings.epochs * settings.minibatches)


def _minibatches(
    experience: Experience, settings: TrainSettings, generator: torch.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield rows of the flattened rollout, and the memory that they start from."""
    steps, envs = experience.valid.shape
    device, memory = experience.valid.device, experience.memory
    starts = torch.arange(steps, device=device)[:, None] * envs
    for _ in range(settings.epochs):
        count = envs if settings.lstm else steps * envs
        order = torch.randperm(count, generator=generator, device=device)
        for part in order.tensor_split(settings.minibatches):
            yield ((starts + part).flatten(), memory[part]) if settings.lstm else (part, memory)
