"""The maths of PPO (Schulman et al., 2017) and of PQN (Gallici et al., 2025).

Nothing waits for the device, so that a graph can hold a whole update.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from envwire.trainer.networks.agent import Agent
from envwire.trainer.networks.moments import Share
from envwire.trainer.ppo.experience import Experience
from envwire.trainer.runs.settings import TrainSettings

METRICS = {
    "ppo": ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction"),
    "pqn": ("value_loss", "mean_q"),
}
_RATE_FACTOR, _RATES = 1.5, (1e-6, 1e-2)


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
    importance: Tensor | None = None,
) -> Tensor:
    """Return PPO's `METRICS` of one minibatch, as means over its valid samples."""
    # Masking keeps the shapes fixed; selecting the rows would wait for the device.
    weights = valid / valid.sum().clamp(min=1)
    advantages = advantages - (weights * advantages).sum()
    advantages = advantages / ((weights * advantages.square()).sum().sqrt() + 1e-8)
    if importance is not None:
        advantages = advantages * importance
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
    share: Share,
) -> Tensor:
    """Learn from one rollout, and return the means of the `METRICS`.

    With the best action's value for a state's, these returns are also PQN's, those of Q(lambda).
    """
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
    returns, epochs = advantages + x.values[:-1], []
    if agent.value_moments is not None:
        agent.value_moments.add(returns.flatten(), x.valid.flatten(), share)
    for _ in range(settings.epochs):
        totals = advantages.new_zeros(len(METRICS[settings.algorithm]))
        for rows, memory in _minibatches(x, settings, generator):
            loss, metrics = _loss(agent, x, advantages, returns, rows, memory, settings)
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            share([each.grad for each in parameters if each.grad is not None])
            torch.nn.utils.clip_grad_norm_(parameters, settings.max_grad_norm)
            optimizer.step()
            totals += metrics.detach()
        epochs.append(totals / settings.minibatches)
        if settings.target_kl:
            share([kl := epochs[-1][METRICS["ppo"].index("approx_kl")].clone()])
            adapt_rate(optimizer.param_groups[0]["lr"], kl, settings.target_kl)
    return torch.stack(epochs).mean(0)


def adapt_rate(rate: Tensor, kl: Tensor, target: float) -> None:
    """Lower it if the KL is over twice the target, and raise it under half."""
    direction = (kl < target / 2).float() - (kl > target * 2).float()
    rate.mul_(_RATE_FACTOR**direction).clamp_(*_RATES)


def _loss(
    agent: Agent,
    x: Experience,
    advantages: Tensor,
    returns: Tensor,
    rows: Tensor,
    memory: Tensor,
    settings: TrainSettings,
) -> tuple[Tensor, Tensor]:
    def pick(tensor: Tensor) -> Tensor:
        return tensor.flatten(0, 1).index_select(0, rows)

    legal, valid = None if x.legal is None else pick(x.legal), pick(x.valid)
    policy, values, _ = agent([pick(leaf) for leaf in x.obs], legal, pick(x.first), memory)
    taken = agent.head.log_prob(policy, pick(x.actions))
    if settings.algorithm == "pqn":
        terms = torch.stack([(taken - pick(returns)).square() / 2, taken]).masked_fill(~valid, 0)
        metrics = terms.sum(1) / valid.sum().clamp(min=1)
        return metrics[0], metrics
    errors = values - pick(returns)
    metrics = losses_of(
        taken - pick(x.log_probs),
        pick(advantages),
        errors if agent.value_moments is None else errors / agent.value_moments.spread,
        agent.head.entropy(policy),
        valid,
        settings.clip,
        None if x.importance is None else pick(x.importance),
    )
    policy_loss, value_loss, entropy = metrics[:3]
    loss = policy_loss + settings.value_weight * value_loss - settings.entropy_weight * entropy
    return loss, metrics


def _minibatches(
    experience: Experience, settings: TrainSettings, generator: torch.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield one pass: rows of the flattened rollout, and the memory that they start from."""
    steps, envs = experience.valid.shape
    device, memory = experience.valid.device, experience.memory
    starts = torch.arange(steps, device=device)[:, None] * envs
    count = envs if settings.lstm else steps * envs
    order = torch.randperm(count, generator=generator, device=device)
    for part in order.tensor_split(settings.minibatches):
        yield ((starts + part).flatten(), memory[part]) if settings.lstm else (part, memory)
