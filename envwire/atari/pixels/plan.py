"""The tables that define a pixel reduction. The numpy code and the compiled kernel share them.

Every reduction has the same four steps, and the options only change the tables:

1. Look up the pooled color of each pair of palette indices, one from each screen.
2. Resize horizontally, by weighted sums along each row.
3. Resize vertically, by weighted sums down each column.
4. Scale and round the sums to the output's dtype.

A "tap" is one term of such a sum. To match OpenCV to the last bit, sums are float32 and add
their taps in order.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from envwire.protocol.reduction import MAX_SIDE, Reduction

# A window is the source pixels of one output pixel along one axis: the first one's index, and a
# weight for each. The `_*_window` functions take the output's index and the axis's two lengths.
_Window = tuple[int, list[float]]

_MIN_OVERLAP = 1e-3  # OpenCV ignores a source pixel whose overlap with an output is at most this.
_FIXED_ONE = 2048  # OpenCV interpolates bytes with 11-bit weights.
_PILLOW_BITS = 22  # The fraction bits of Pillow's fixed-point weights.


@dataclass(frozen=True, slots=True)
class Taps:
    """The resampling filter of one axis.

    Output pixel i is the sum over k of `weights[k, i] * source[sources[k, i]]`.
    """

    sources: np.ndarray  # (taps, outputs): consecutive in k, ascending in i, all in bounds.
    weights: np.ndarray  # float32 (taps, outputs), padded with zeros.


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Plan:
    """The tables for one reduction, screen shape and palette. Envs share it: never modify it."""

    screen_shape: tuple[int, int]
    shape: tuple[int, ...]  # The output frame's shape.
    dtype: np.dtype
    pooled: np.ndarray  # float32 (channels, 65536): the color of `first << 8 | second`.
    rows: Taps  # For the vertical pass: which screen rows make each row of the frame.
    columns: Taps  # For the horizontal pass.
    # If set to (a, b), the vertical pass adds integer terms `weight * (x >> a) >> b`. Then
    # `(sum + bias) * gain`, in float32, converts each sum back to a gray level.
    shifts: tuple[int, int] | None
    # If not 0, both passes use fixed point with this many fraction bits, and round ties up.
    fraction_bits: int
    bias: float
    gain: float
    rounds: bool  # Whether the result is rounded to whole gray levels, with ties to even.


@functools.lru_cache(maxsize=32)
def make_plan(
    reduction: Reduction, screen_shape: tuple[int, int], rgb_palette: bytes, gray_palette: bytes
) -> Plan:
    """Build the plan that reduces screens of this shape and these palettes."""
    color, resize, dtype = reduction.color, reduction.resize, reduction.dtype
    shape = reduction.shape(screen_shape)
    # Only the top `height` rows of the screen are resized.
    height = min(screen_shape[0], (reduction.size and reduction.rows) or MAX_SIDE)
    width, (out_height, out_width) = screen_shape[1], shape[:2]
    scales = _scale(height, out_height), _scale(width, out_width)
    resizes_uint8 = resize != "bilinear" and color != "luma"
    shifts, bias, gain = None, 0.0, 1.0

    # OpenCV's INTER_AREA picks one of three algorithms, from the scales of both axes together.
    window: Callable[[int, int, int], _Window]
    if resize == "bilinear":
        window = _bilinear_window
    elif resize == "pillow":
        window, shifts = _triangle_window, (0, 0)
    elif min(scales) < 1 and resizes_uint8:
        window, shifts = _fixed_stretch_window, (4, 16)
        bias, gain = 0.5, 0.25  # Once rounded, this is `(sum + 2) >> 2`.
    elif min(scales) < 1:
        window = _stretch_window
    elif resizes_uint8 and all(scale.is_integer() for scale in scales):
        window, shifts = _box_window, (0, 0)
        bias = 0.5 if scales == (2, 2) else 0.0  # OpenCV rounds ties up only when it halves.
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
        rounds=resizes_uint8 or dtype == "uint8",
    )


@functools.lru_cache(maxsize=8)
def _pooled_colors(color: str, rgb_palette: bytes, gray_palette: bytes) -> np.ndarray:
    """Return `Plan.pooled`: for each pair of palette indices, the maximum of their colors."""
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
    """Collect an axis's windows, padded to equal length with zero weights, which change no sum."""
    windows = [window(index, source, target) for index in range(target)]
    length = max(len(values) for _, values in windows)
    starts = np.array([min(first, source - length) for first, _ in windows], np.intp)
    weights = np.zeros((length, target), np.float32)
    for index, (first, values) in enumerate(windows):
        padding = first - starts[index]
        weights[padding : padding + len(values), index] = values
    return Taps(starts + np.arange(length)[:, None], weights)


def _scale(source: int, target: int) -> float:
    # Not `source / target`. OpenCV's formula can round an integer ratio to a float that is one bit
    # off. OpenCV then picks another algorithm, so we must too.
    return 1 / (target / source)


def _box_window(index: int, source: int, target: int) -> _Window:
    """INTER_AREA at a whole ratio: add up a block of pixels. `Plan.gain` divides the sum."""
    ratio = source // target
    return index * ratio, [1.0] * ratio


def _overlap_window(index: int, source: int, target: int) -> _Window:
    """INTER_AREA at other ratios: weigh each source pixel by its share of the output pixel."""
    scale = _scale(source, target)
    left = index * scale
    right = left + scale
    extent = min(scale, source - left)
    overlaps = {
        pixel: min(pixel + 1, right) - max(pixel, left)
        for pixel in range(math.floor(left), min(math.ceil(right), source))
    }
    kept = [pixel for pixel, overlap in overlaps.items() if overlap > _MIN_OVERLAP]
    return kept[0], [overlaps[pixel] / extent for pixel in kept]


def _stretch_window(index: int, source: int, target: int) -> _Window:
    """INTER_AREA if either axis is enlarged: blend two neighbours, on both axes."""
    first = math.floor(index * _scale(source, target))
    spill = np.float32(index + 1 - (first + 1) * (target / source))
    share = spill % np.float32(1) if spill > 0 else np.float32(0)
    if first >= source - 1:
        return source - 1, [1.0]
    return first, [float(np.float32(1) - share), float(share)]


def _fixed_stretch_window(index: int, source: int, target: int) -> _Window:
    """`_stretch_window` with fixed-point weights, which OpenCV uses for uint8 images."""
    first, weights = _stretch_window(index, source, target)
    return first, [round(weight * _FIXED_ONE) for weight in weights]


def _bilinear_window(index: int, source: int, target: int) -> _Window:
    """Plain bilinear sampling at the output pixel's centre, without antialiasing."""
    position = min(max((index + 0.5) * source / target - 0.5, 0.0), source - 1)
    first = math.floor(position)
    share = position - first
    return first, [1 - share, share] if share else [1.0]


def _triangle_window(index: int, source: int, target: int) -> _Window:
    """Pillow's BILINEAR: a fixed-point triangle filter, which widens as the image shrinks."""
    centre, reach = (index + 0.5) * (source / target), max(source / target, 1.0)
    pixels = range(max(int(centre - reach + 0.5), 0), min(int(centre + reach + 0.5), source))
    heights = [max(1 - abs((pixel - centre + 0.5) * (1 / reach)), 0.0) for pixel in pixels]
    total = functools.reduce(operator.add, heights)  # `sum` rounds differently since Python 3.12.
    return pixels.start, [int(0.5 + height / total * 2**_PILLOW_BITS) for height in heights]
