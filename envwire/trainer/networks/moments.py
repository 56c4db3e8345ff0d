"""Running means and variances, for normalising inputs, rewards and values."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

# Replaces each tensor, in place, by its mean over the ranks. See `Ranks.average`.
AverageOverRanks = Callable[[list[Tensor]], None]
_MAX_DEVIATIONS = 5.0  # Normalised inputs are clipped to this many standard deviations.


class Moments(nn.Module):
    """The elementwise mean and variance of all samples so far. Calling it standardises its input.

    The statistics are torch buffers, so they are saved in training checkpoints.
    """

    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, shape: tuple[int, ...] = (), min_variance: float = 1e-8) -> None:
        super().__init__()
        self._min_variance = min_variance
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))

    @property
    def std(self) -> Tensor:
        return (self.variance + self._min_variance).sqrt()

    def forward(self, values: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        gain = 1 / self.std
        deviations = torch.addcmul(-self.mean * gain, values, gain).to(dtype)
        return deviations.clamp_(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)

    @torch.no_grad()
    def add(self, samples: Tensor, valid: Tensor, average: AverageOverRanks) -> None:
        """Update the statistics with the `valid` rows of all ranks' `samples`.

        This is the parallel algorithm of Chan et al. It never synchronizes with the GPU.
        """
        rows, weights = samples.flatten(1) if samples.ndim > 1 else samples[:, None], valid.float()
        rows = rows.float()
        average(totals := [weights.sum(), rows.t().mv(weights)])
        count = totals[0].clamp(min=1e-9)
        mean = totals[1] / count
        average(squares := [(rows - mean).square_().t().mv(weights)])
        self.count += count
        fraction, delta = (count / self.count).float(), mean.view_as(self.mean) - self.mean
        variance = squares[0].view_as(delta) / count
        self.variance.lerp_(variance + (1 - fraction) * delta.square(), fraction)
        self.mean += fraction * delta
