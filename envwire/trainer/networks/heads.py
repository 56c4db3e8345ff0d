"""Policy heads, which turn features into a distribution over actions.

Every head has the same methods. `forward` returns the distribution's parameters, which `sample`,
`log_prob` and `entropy` take. `for_env` converts sampled actions to the env's action space. `shape`
and `dtype` describe one sampled action.

torch.distributions is not used: its argument checks synchronize with the GPU, and its sampling
takes no generator.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym_spaces
from torch import Tensor, nn

from envwire.protocol import rows, spaces
from envwire.protocol.errors import UsageError
from envwire.trainer.networks.encoders import orthogonal

_ILLEGAL = -1e9  # The logit of an illegal action. With -inf the entropy would be NaN.
_MAX_CHOICES = 1 << 16


class Categorical(nn.Module):
    """A softmax over the legal `Discrete` actions. The parameters are log-probabilities."""

    shape: tuple[int, ...] = ()
    dtype = torch.int64

    def __init__(self, space: gym_spaces.Discrete[Any], features: int) -> None:
        super().__init__()
        self._start = int(space.start)
        self.logits = orthogonal(nn.Linear(features, int(space.n)), 0.01)

    def forward(self, features: Tensor, legal: Tensor) -> Tensor:
        return _log_probs(self.logits(features), legal)

    def sample(self, log_probs: Tensor, generator: torch.Generator | None) -> Tensor:
        """Sample actions. Without a generator, take the likeliest."""
        if generator is None:
            return log_probs.argmax(-1)
        noise = torch.empty_like(log_probs).exponential_(generator=generator)
        return (log_probs - noise.clamp_(min=1e-30).log_()).argmax(-1)  # The Gumbel-max trick.

    def log_prob(self, log_probs: Tensor, actions: Tensor) -> Tensor:
        return log_probs.gather(-1, actions[..., None])[..., 0]

    def entropy(self, log_probs: Tensor) -> Tensor:
        return -(log_probs.exp() * log_probs).sum(-1)

    def for_env(self, actions: Tensor) -> np.ndarray:
        return np.asarray(actions.cpu().numpy() + self._start)


class EpsilonGreedy(Categorical):
    """The head for Q-learning. The parameters are Q-values, and `log_prob` returns Q(s, action)."""

    epsilon: Tensor

    def __init__(self, space: spaces.Space, features: int) -> None:
        if not (isinstance(space, gym_spaces.Discrete) and rows.masked_actions(space)):
            raise UsageError(f"PQN takes Discrete actions, not {space!s:.200}. Use PPO.")
        super().__init__(space, features)
        self.register_buffer("epsilon", torch.ones(()))

    def forward(self, features: Tensor, legal: Tensor) -> Tensor:
        values: Tensor = self.logits(features).masked_fill(~legal, _ILLEGAL)
        return values

    def sample(self, values: Tensor, generator: torch.Generator | None) -> Tensor:
        if generator is None:
            return values.argmax(-1)
        # Column 0 decides whether a row explores. The other columns pick a random legal action.
        draws = values.new_empty(len(values), 1 + values.shape[1]).uniform_(generator=generator)
        any_legal = draws[:, 1:] + (values > _ILLEGAL)
        return torch.where(draws[:, :1] < self.epsilon, any_legal, values).argmax(-1)


class Factored(Categorical):
    """Independent softmaxes, for `MultiDiscrete` and `MultiBinary` actions.

    A part is one element of the action, and `counts` has each part's number of choices. The
    parameters are log-probabilities, shaped (rows, parts, choices of the largest part).
    """

    _exists: Tensor

    def __init__(self, space: spaces.Space, counts: np.ndarray, features: int) -> None:
        width = int(counts.max())  # Parts with fewer choices are padded with illegal ones.
        super().__init__(gym_spaces.Discrete(counts.size * width), features)
        self._space, self.shape = space, (counts.size,)
        exists = torch.from_numpy(np.arange(width) < counts.reshape(-1, 1))
        self.register_buffer("_exists", exists, persistent=False)

    def forward(self, features: Tensor, legal: Tensor | None) -> Tensor:
        return _log_probs(self.logits(features).unflatten(-1, self._exists.shape), self._exists)

    def log_prob(self, log_probs: Tensor, actions: Tensor) -> Tensor:
        return super().log_prob(log_probs, actions).sum(-1)

    def entropy(self, log_probs: Tensor) -> Tensor:
        return super().entropy(log_probs).sum(-1)

    def for_env(self, actions: Tensor) -> np.ndarray:
        shaped = actions.cpu().numpy().reshape(-1, *(self._space.shape or ()))
        return np.asarray(shaped + getattr(self._space, "start", 0), self._space.dtype)


class Gaussian(nn.Module):
    """A diagonal normal distribution with a learned standard deviation. `forward` gives means."""

    dtype = torch.float32

    def __init__(self, space: gym_spaces.Box, features: int) -> None:
        super().__init__()
        self._space, self.shape = space, (math.prod(space.shape),)
        self.mean = orthogonal(nn.Linear(features, self.shape[0]), 0.01)
        self.log_std = nn.Parameter(torch.zeros(self.shape))

    def forward(self, features: Tensor, legal: None) -> Tensor:
        means: Tensor = self.mean(features)
        return means

    def sample(self, means: Tensor, generator: torch.Generator | None) -> Tensor:
        if generator is None:
            return means
        return means + self.log_std.exp() * torch.empty_like(means).normal_(generator=generator)

    def log_prob(self, means: Tensor, actions: Tensor) -> Tensor:
        deviations = (actions - means) / self.log_std.exp()
        return (-deviations.square() / 2 - self.log_std - math.log(2 * math.pi) / 2).sum(-1)

    def entropy(self, means: Tensor) -> Tensor:
        return (self.log_std + math.log(2 * math.pi * math.e) / 2).sum().expand(means.shape[:-1])

    def for_env(self, actions: Tensor) -> np.ndarray:
        """Clip to the space's bounds. The loss uses the unclipped action that was sampled."""
        space = self._space
        shaped = actions.cpu().numpy().reshape(-1, *space.shape)
        return np.asarray(np.clip(shaped, space.low, space.high), space.dtype)


def head_for(space: spaces.Space, features: int) -> Categorical | Gaussian:
    if isinstance(space, gym_spaces.Discrete) and rows.masked_actions(space):
        return Categorical(space, features)
    if isinstance(space, gym_spaces.Box) and np.dtype(space.dtype).kind == "f":
        return Gaussian(space, features)
    if isinstance(space, gym_spaces.MultiDiscrete | gym_spaces.MultiBinary):
        counts = getattr(space, "nvec", np.full(space.shape, 2))
        if 0 < counts.size * int(counts.max(initial=0)) <= _MAX_CHOICES:
            return Factored(space, counts, features)
    raise UsageError(
        f"The trainer takes Discrete actions, MultiDiscrete or MultiBinary, with up to "
        f"{_MAX_CHOICES:,} choices, or a Box of floats; not {space!s:.200}. Wrap the env, or use "
        "envwire.open_batches with a learner of your own."
    )


def _log_probs(logits: Tensor, legal: Tensor) -> Tensor:
    return logits.masked_fill(~legal, _ILLEGAL).log_softmax(-1)
