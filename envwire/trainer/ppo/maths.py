"""The maths of PPO (Schulman et al., 2017) and of PQN (Gallici et al., 2025).

`update` estimates the advantages, and then takes a gradient step on each minibatch's loss. Nothing
here synchronizes with the GPU, so a whole update can be captured as one CUDA graph.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from envwire.trainer.networks.agent import Agent
from envwire.trainer.networks.moments import AverageOverRanks
from envwire.trainer.ppo.experience import Experience
from envwire.trainer.runs.settings import TrainSettings

METRICS = {
    "ppo": ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction"),
    "pqn": ("value_loss", "mean_q"),
}
_RATE_FACTOR, _RATE_BOUNDS = 1.5, (1e-6, 1e-2)  # `adapt_rate`'s multiplier, and its limits.


def update(
    agent: Agent,
    optimizer: torch.optim.Optimizer,
    data: Experience,
    settings: TrainSettings,
    generator: torch.Generator,
    average: AverageOverRanks,
) -> Tensor:
    """Train on one rollout for `settings.epochs` epochs, and return the means of the `METRICS`.

    PQN shares the code for the returns: its state value is the largest Q-value, and GAE's returns
    are then those of Q(lambda).
    """
    parameters = list(agent.parameters())
    rewards, gamma = data.rewards * settings.reward_scale, settings.gamma
    flags = data.terminated, data.truncated, data.valid
    advantages = estimate_advantages(rewards, data.values, *flags, gamma, settings.gae_lambda)
    returns, epochs = advantages + data.values[:-1], []
    if agent.value_moments is not None:
        agent.value_moments.add(returns.flatten(), data.valid.flatten(), average)
    for _ in range(settings.epochs):
        totals = advantages.new_zeros(len(METRICS[settings.algorithm]))
        for rows, memory in _minibatches(data, settings, generator):
            loss, metrics = _loss(agent, data, advantages, returns, rows, memory, settings)
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            average([each.grad for each in parameters if each.grad is not None])
            torch.nn.utils.clip_grad_norm_(parameters, settings.max_grad_norm)
            optimizer.step()
            totals += metrics.detach()
        epochs.append(totals / settings.minibatches)
        if settings.target_kl:
            average([kl := epochs[-1][METRICS["ppo"].index("approx_kl")].clone()])
            adapt_rate(optimizer.param_groups[0]["lr"], kl, settings.target_kl)
    return torch.stack(epochs).mean(0)


def estimate_advantages(
    rewards: Tensor,
    values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    valid: Tensor,
    gamma: float,
    gae_lambda: float,
) -> Tensor:
    """Return generalized advantage estimates (GAE), shaped (steps, envs). Invalid steps get 0.

    The arguments are those of `Experience`. An autoreset takes a step of its own, so
    `values[t + 1]` is always the value of the true next observation, even at the end of an episode.
    """
    # A time limit ends the episode but not the task, so only termination drops the bootstrap.
    deltas = rewards + gamma * values[1:].masked_fill(terminated, 0) - values[:-1]
    advantages = deltas.masked_fill(~valid, 0)
    carries = gamma * gae_lambda * (valid & ~terminated & ~truncated)
    for step in reversed(range(len(rewards) - 1)):
        advantages[step].addcmul_(carries[step], advantages[step + 1])
    return advantages


def _minibatches(
    experience: Experience, settings: TrainSettings, generator: torch.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield one epoch's minibatches, as (rows of the flattened rollout, initial LSTM state).

    With an LSTM, a minibatch holds the whole sequences of randomly chosen envs. Otherwise it holds
    single samples, drawn at random from all steps and envs.
    """
    steps, envs = experience.valid.shape
    device, memory = experience.valid.device, experience.memory
    starts = torch.arange(steps, device=device)[:, None] * envs
    count = envs if settings.lstm else steps * envs
    order = torch.randperm(count, generator=generator, device=device)
    for part in order.tensor_split(settings.minibatches):
        yield ((starts + part).flatten(), memory[part]) if settings.lstm else (part, memory)


def _loss(
    agent: Agent,
    data: Experience,
    advantages: Tensor,
    returns: Tensor,
    rows: Tensor,
    memory: Tensor,
    settings: TrainSettings,
) -> tuple[Tensor, Tensor]:
    """Return the loss and the `METRICS` of one minibatch: these `rows` of the flattened rollout."""

    def pick(tensor: Tensor) -> Tensor:
        return tensor.flatten(0, 1).index_select(0, rows)

    legal, valid = None if data.legal is None else pick(data.legal), pick(data.valid)
    policy, values, _ = agent([pick(leaf) for leaf in data.obs], legal, pick(data.first), memory)
    # The log-probability of each action that was taken. For PQN, its Q-value.
    taken = agent.head.log_prob(policy, pick(data.actions))
    if settings.algorithm == "pqn":
        terms = torch.stack([(taken - pick(returns)).square() / 2, taken]).masked_fill(~valid, 0)
        metrics = terms.sum(1) / valid.sum().clamp(min=1)
        return metrics[0], metrics
    errors = values - pick(returns)
    metrics = ppo_losses(
        taken - pick(data.log_probs),
        pick(advantages),
        errors if agent.value_moments is None else errors / agent.value_moments.std,
        agent.head.entropy(policy),
        valid,
        settings.clip,
        None if data.importance is None else pick(data.importance),
    )
    policy_loss, value_loss, entropy = metrics[:3]
    loss = policy_loss + settings.value_weight * value_loss - settings.entropy_weight * entropy
    return loss, metrics


def ppo_losses(
    log_ratios: Tensor,
    advantages: Tensor,
    value_errors: Tensor,
    entropies: Tensor,
    valid: Tensor,
    clip: float,
    importance: Tensor | None = None,
) -> Tensor:
    """Return `METRICS["ppo"]` for one minibatch, as means over its valid samples.

    Each tensor has one element per sample. `log_ratios` is the log of an action's probability now
    over its probability before the update. The advantages are normalised here.
    """
    # Weight by the mask. Selecting the valid rows would synchronize with the GPU.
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


def adapt_rate(rate: Tensor, kl: Tensor, target: float) -> None:
    """Lower the learning rate in place if `kl` is over twice `target`. Raise it if under half."""
    direction = (kl < target / 2).float() - (kl > target * 2).float()
    rate.mul_(_RATE_FACTOR**direction).clamp_(*_RATE_BOUNDS)
