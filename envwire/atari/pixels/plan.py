"""The tables that fix the arithmetic of a pixel reduction, shared by numpy and the kernel.

Every reduction is the same four steps: look up each pair of palette indices, take weighted sums
along the rows, take weighted sums down the columns, finish. Options change only the tables.
Sums are float32 and run in tap order, because that is what decides OpenCV's last bit.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

# One output pixel along one axis: its first source pixel, and the weights from there on.
_Window = tuple[int, list[float]]

_SLIVER = 1e-3  # OpenCV ignores a source pixel that a cell overlaps by no more than this.
_FIXED_ONE = 2048  # OpenCV interpolates bytes with 11-bit weights.
_PILLOW_BITS = 22


@dataclass(frozen=True, slots=True)
class Taps:
    """Output i along an axis is the sum over k of `weights[k, i] * source[sources[k, i]]`."""

    sources: np.ndarray  # (taps, outputs): consecutive in k, ascending in i, all in bounds.
    weights: np.ndarray  # float32 (taps, outputs), padded with zeros.


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Plan:
    """One reduction of one screen shape under one palette. Shared, so never written to."""

    screen_shape: tuple[int, int]
    shape: tuple[int, ...]
    dtype: np.dtype
    pooled: np.ndarray  # float32 (channels, 65536): the color of `first << 8 | second`.
    rows: Taps
    columns: Taps
    # If set, the sums down the columns are integers with terms `weight * (x >> a) >> b`, and
    # `(sum + bias) * gain` in float32 brings them back to gray levels.
    shifts: tuple[int, int] | None
    # If not 0, both sums are of integers, and each is rounded half up to lose so many bits.
    fraction_bits: int
    bias: float
    gain: float
    rounds: bool  # To whole gray levels, half to even.


@functools.lru_cache(maxsize=32)
def make_plan(
    screen_shape: tuple[int, int],
    height: int,
    shape: tuple[int, ...],
    color: str,
    resize: str,
    dtype: str,
    rgb_palette: bytes,
    gray_palette: bytes,
) -> Plan:
    """Return the tables for options that the caller has validated. The top `height` rows count."""
    width, (out_height, out_width) = screen_shape[1], shape[:2]
    scales = _scale(height, out_height), _scale(width, out_width)
    on_bytes = resize != "bilinear" and color != "luma"
    shifts, bias, gain = None, 0.0, 1.0

    # INTER_AREA is three algorithms, and both axes together choose among them.
    window: Callable[[int, int, int], _Window]
    if resize == "bilinear":
        window = _bilinear_window
    elif resize == "pillow":
        window, shifts = _triangle_window, (0, 0)
    elif min(scales) < 1 and on_bytes:
        window, shifts = _fixed_stretch_window, (4, 16)
        bias, gain = 0.5, 0.25  # Once rounded, this is `(sum + 2) >> 2`.
    elif min(scales) < 1:
        window = _stretch_window
    elif on_bytes and all(scale.is_integer() for scale in scales):
        window, shifts = _box_window, (0, 0)
        bias = 0.5 if scales == (2, 2) else 0.0  # Only halving rounds its ties up.
        gain = float(np.float32(1) / np.float32(scales[0] * scales[1]))
    else:
        window = _overlap_window

    return Plan(
        screen_shape=screen_shape,
        shape=shape,
        dtype=np.dtype(dtype),
        pooled=_pooled_colors(color, rgb_palette, gray_palette),
        rows=_taps(window, height, out_height),
        columns=_taps(window, width, out_width),
        shifts=shifts,
        fraction_bits=_PILLOW_BITS * (resize == "pillow"),
        bias=bias,
        gain=gain,
        rounds=on_bytes or dtype == "uint8",
    )


@functools.lru_cache(maxsize=8)
def _pooled_colors(color: str, rgb_palette: bytes, gray_palette: bytes) -> np.ndarray:
    if color == "ale":
        planes = np.frombuffer(gray_palette, np.uint8).reshape(1, 256)
    else:
        planes = np.frombuffer(rgb_palette, np.uint8).reshape(256, 3).T
    pooled = np.maximum(planes[:, :, None], planes[:, None, :]).reshape(len(planes), -1)
    if color == "opencv":
        red, green, blue = pooled.astype(np.int32)
        pooled = (9798 * red + 19235 * green + 3735 * blue + (1 << 14)) >> 15
    elif color == "luma":
        pooled = 0.299 * pooled[0] + 0.587 * pooled[1] + 0.114 * pooled[2]
    return np.ascontiguousarray(np.atleast_2d(pooled), np.float32)


def _taps(window: Callable[[int, int, int], _Window], source: int, target: int) -> Taps:
    """Pad an axis's windows to one length. A zero weight leaves a float32 sum as it was."""
    windows = [window(index, source, target) for index in range(target)]
    length = max(len(values) for _, values in windows)
    starts = np.array([min(first, source - length) for first, _ in windows], np.intp)
    weights = np.zeros((length, target), np.float32)
    for index, (first, values) in enumerate(windows):
        padding = first - starts[index]
        weights[padding : padding + len(values), index] = values
    return Taps(starts + np.arange(length)[:, None], weights)


def _scale(source: int, target: int) -> float:
    # OpenCV inverts the inverse, which can miss a whole ratio by one bit and change the algorithm.
    return 1 / (target / source)


def _box_window(index: int, source: int, target: int) -> _Window:
    ratio = source // target
    return index * ratio, [1.0] * ratio


def _overlap_window(index: int, source: int, target: int) -> _Window:
    """Weigh each source pixel by the share of the output's cell that it covers."""
    scale = _scale(source, target)
    left = index * scale
    right = left + scale
    cell = min(scale, source - left)
    overlaps = {
        pixel: min(pixel + 1, right) - max(pixel, left)
        for pixel in range(math.floor(left), min(math.ceil(right), source))
    }
    kept = [pixel for pixel, overlap in overlaps.items() if overlap > _SLIVER]
    return kept[0], [overlaps[pixel] / cell for pixel in kept]


def _stretch_window(index: int, source: int, target: int) -> _Window:
    """Blend two neighbours, as INTER_AREA does on both axes once either of them grows."""
    first = math.floor(index * _scale(source, target))
    spill = np.float32(index + 1 - (first + 1) * (target / source))
    share = spill % np.float32(1) if spill > 0 else np.float32(0)
    if first >= source - 1:
        return source - 1, [1.0]
    return first, [float(np.float32(1) - share), float(share)]


def _fixed_stretch_window(index: int, source: int, target: int) -> _Window:
    first, weights = _stretch_window(index, source, target)
    return first, [round(weight * _FIXED_ONE) for weight in weights]


def _bilinear_window(index: int, source: int, target: int) -> _Window:
    position = min(max((index + 0.5) * source / target - 0.5, 0.0), source - 1)
    first = math.floor(position)
    share = position - first
    return first, [1 - share, share] if share else [1.0]


def _triangle_window(index: int, source: int, target: int) -> _Window:
    """Weigh by the distance from the output's centre, over a reach that grows as it shrinks."""
    centre, reach = (index + 0.5) * (source / target), max(source / target, 1.0)
    pixels = range(max(int(centre - reach + 0.5), 0), min(int(centre + reach + 0.5), source))
    heights = [max(1 - abs((pixel - centre + 0.5) * (1 / reach)), 0.0) for pixel in pixels]
    total = functools.reduce(operator.add, heights)  # `sum` rounds otherwise from Python 3.12 on.
    return pixels.start, [int(0.5 + height / total * 2**_PILLOW_BITS) for height in heights]
