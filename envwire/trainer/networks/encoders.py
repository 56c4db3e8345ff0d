"""Encoders, which turn observations into features: the Nature CNN for images, otherwise an MLP.

An observation is a list of tensors, one per leaf of its space, with one leading batch axis.
"""

from __future__ import annotations

import math
from contextlib import nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from gymnasium import spaces as gym_spaces
from torch import Tensor, nn

from envwire.protocol import spaces
from envwire.protocol.errors import UsageError
from envwire.trainer.networks.moments import Moments

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)
_MIN_SIDE = 36  # The three convolutions reduce an image of this side to a single pixel.
_MAX_MLP_INPUTS = 1 << 20
# Added to an input's variance. For uint8 inputs, this is the variance after scaling to 0..1.
_MIN_VARIANCE = 1e-5


def orthogonal(layer: Layer, gain: float = math.sqrt(2)) -> Layer:
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def is_image(space: spaces.Space) -> bool:
    if not (isinstance(space, gym_spaces.Box) and 2 <= len(space.shape) <= 4):
        return False
    return min(_channels_first(torch.empty(0, *space.shape)).shape[2:]) >= _MIN_SIDE


def _channels_first(images: Tensor) -> Tensor:
    """Reshape a batch of (H, W), (C, H, W), (H, W, RGB) or (stack, H, W, RGB) to (N, C, H, W)."""
    if images.ndim == 3:
        return images[:, None]
    if images.shape[-1] <= 4:
        images = images.movedim(-1, -3)
    return images.flatten(1, -3)


def _space_to_depth(images: Tensor) -> Tensor:
    """Turn each 4x4 block into one pixel with 16 times the channels, stored channels last.

    Applied to both the images and the weights, this turns the 8x8 convolution with stride 4 into an
    equivalent 2x2 convolution with stride 1. That is faster on tensor cores, which need many input
    channels, whereas a frame stack has only four.
    """
    count, channels, height, width = images.shape
    rows, columns = height // 4, width // 4
    flat = images[..., : 4 * rows, : 4 * columns].contiguous().view(-1)
    if flat.dtype == torch.uint8:  # A block's four adjacent bytes are copied faster as one int32.
        flat = flat.view(torch.int32)
    flat = flat.view(count, channels, rows, 4, columns, -1).permute(0, 2, 4, 1, 3, 5).flatten()
    if images.dtype == torch.uint8:
        flat = flat.view(torch.uint8)
    return flat.view(count, rows, columns, -1).permute(0, 3, 1, 2)


def _scale(leaf: spaces.Space) -> float:
    """Return the factor that scales a uint8 `Box` to the range 0 to 1. For other leaves it is 1."""
    is_bytes = isinstance(leaf, gym_spaces.Box) and leaf.dtype == np.uint8
    return 1 / max(int(np.max(getattr(leaf, "high", 1))), 1) if is_bytes else 1.0


class NatureCNN(nn.Module):
    """The CNN of Mnih et al. (2015). `layer_norm` normalises each layer over its channels."""

    def __init__(
        self, space: spaces.Space, size: int, bfloat16: bool, layer_norm: bool = False
    ) -> None:
        super().__init__()
        self._scale, self._bfloat16 = _scale(space), bfloat16
        example = _channels_first(torch.zeros(1, *(space.shape or ())))
        self.convolutions = nn.Sequential(
            orthogonal(nn.Conv2d(example.shape[1], 32, 8, stride=4)),
            _ChannelNorm(32) if layer_norm else nn.ReLU(inplace=True),
            orthogonal(nn.Conv2d(32, 64, 4, stride=2)),
            _ChannelNorm(64) if layer_norm else nn.ReLU(inplace=True),
            orthogonal(nn.Conv2d(64, 64, 3)),
            _ChannelNorm(64) if layer_norm else nn.ReLU(inplace=True),
        )
        self.convolutions.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.dense = orthogonal(nn.Linear(self.convolutions(example).numel(), size))
        self.norm = nn.LayerNorm(size) if layer_norm else nn.Identity()
        self._input_shape = tuple(_space_to_depth(example).permute(0, 2, 3, 1).shape[1:])

    def new_moments(self) -> Moments:
        return Moments(self._input_shape, _MIN_VARIANCE / self._scale**2)

    def inputs(self, obs: list[Tensor]) -> Tensor:
        """Return the images as the first layer reads them, before scaling or standardisation."""
        return _space_to_depth(_channels_first(obs[0])).permute(0, 2, 3, 1)

    def forward(self, obs: list[Tensor], moments: Moments | None = None) -> Tensor:
        dtype = torch.bfloat16 if self._bfloat16 else torch.float32
        first, *others = self.convolutions
        assert isinstance(first, nn.Conv2d)
        if moments is None:  # Scaling the weights costs less than scaling the images.
            images, weights = self.inputs(obs).to(dtype), first.weight * self._scale
        else:
            images, weights = moments(self.inputs(obs), dtype), first.weight
        with torch.autocast(images.device.type, dtype) if self._bfloat16 else nullcontext():
            maps = torch.conv2d(images.permute(0, 3, 1, 2), _space_to_depth(weights), first.bias)
            for layer in others:
                maps = layer(maps)
            # Flatten in channels-last order, which needs no copy.
            features: Tensor = self.dense(maps.permute(0, 2, 3, 1).flatten(1))
        normalized: Tensor = self.norm(features.float())
        return normalized.relu()


class _ChannelNorm(nn.LayerNorm):
    """Layer normalisation over the channels of (N, C, H, W), followed by a ReLU."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2).relu()


class MLP(nn.Module):
    """Two dense layers on the concatenated leaves of an observation."""

    def __init__(self, space: spaces.Space, size: int, layer_norm: bool = False) -> None:
        super().__init__()
        self._leaves: list[Any] = spaces.leaves(space)
        self._scales = [_scale(leaf) for leaf in self._leaves]
        if (inputs := gym_spaces.flatdim(space)) > _MAX_MLP_INPUTS:
            raise UsageError(
                f"The observation flattens to {inputs:,} numbers, and the MLP takes at most "
                f"{_MAX_MLP_INPUTS:,}. Wrap the env so that it shows one image, or less."
            )

        def activation() -> nn.Module:
            return nn.Sequential(nn.LayerNorm(size), nn.ReLU()) if layer_norm else nn.Tanh()

        self._inputs = inputs
        self.layers = nn.Sequential(
            orthogonal(nn.Linear(inputs, size)),
            activation(),
            orthogonal(nn.Linear(size, size)),
            activation(),
        )

    def new_moments(self) -> Moments:
        return Moments((self._inputs,), _MIN_VARIANCE)

    def inputs(self, obs: list[Tensor]) -> Tensor:
        """Flatten and concatenate the leaves, with discrete values one-hot and bytes scaled."""
        columns = []
        for leaf, scale, values in zip(self._leaves, self._scales, obs, strict=True):
            values = values.reshape(len(values), -1)
            if isinstance(leaf, gym_spaces.Discrete | gym_spaces.MultiDiscrete):
                counts = leaf.n if isinstance(leaf, gym_spaces.Discrete) else leaf.nvec
                ranges = zip(np.ravel(leaf.start).tolist(), np.ravel(counts).tolist(), strict=True)
                for column, (start, count) in enumerate(ranges):
                    choices = torch.arange(start, start + count, device=values.device)
                    columns.append((values[:, column, None] == choices).float())
            else:
                columns.append(values.float() * scale)
        return columns[0] if len(columns) == 1 else torch.cat(columns, dim=1)

    def forward(self, obs: list[Tensor], moments: Moments | None = None) -> Tensor:
        inputs = self.inputs(obs)
        features: Tensor = self.layers(inputs if moments is None else moments(inputs))
        return features
