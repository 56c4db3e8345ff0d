"""Running means and variances, by which inputs, rewards and values are normalised."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

Share = Callable[[list[Tensor]], None]  # Replaces each tensor by its mean over the ranks.
MOST_DEVIATIONS = 5.0  # Normalised inputs are clipped here.


class Moments(nn.Module):
    """Of all samples so far, element by element. They are buffers, and so part of a checkpoint."""

    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, shape: tuple[int, ...] = (), least_variance: float = 1e-8) -> None:
        super().__init__()
        self._least_variance = least_variance
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))

    @property
    def spread(self) -> Tensor:
        return (self.variance + self._least_variance).sqrt()

    def forward(self, values: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        gain = 1 / self.spread
        deviations = torch.addcmul(-self.mean * gain, values, gain).to(dtype)
        return deviations.clamp_(-MOST_DEVIATIONS, MOST_DEVIATIONS)

    @torch.no_grad()
    def add(self, samples: Tensor, valid: Tensor, share: Share) -> None:
        """Take in the `valid` rows of `samples`, by Chan's formula, and wait for nothing."""
        rows, weights = samples.flatten(1) if samples.ndim > 1 else samples[:, None], valid.float()
        rows = rows.float()
        share(totals := [weights.sum(), rows.t().mv(weights)])
        count = totals[0].clamp(min=1e-9)
        mean = totals[1] / count
        share(squares := [(rows - mean).square_().t().mv(weights)])
        self.count += count
        part, step = (count / self.count).float(), mean.view_as(self.mean) - self.mean
        self.variance.lerp_(squares[0].view_as(step) / count + (1 - part) * step.square(), part)
        self.mean += part * step
