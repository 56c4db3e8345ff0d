"""The C structures of the compiled pixel kernel: a packed plan, and a canvas for each env."""

from __future__ import annotations

import functools
import math
from ctypes import POINTER, Structure, c_float, c_int32, c_uint8, c_uint64, c_void_p, pointer

import numpy as np

from envwire.atari.pixels.plan import Plan

WORD = 8  # Changes are tracked per "word": a group of this many adjacent pixels.
SIDE = 64 * WORD  # The largest width or height. At one bit per word, a row's mask has 64 bits.
LANES = 4  # Output pixels per SIMD vector. Wider float vectors make some Xeons lower their clock.
BAND_STEP = 3  # The horizontal loop is unrolled this many times. Its weights are padded with zeros.
SLACK = SIDE  # The bytes after a screen that the kernel may read, with a weight of zero.
# Fields of `PackedPlan`, with their values for the usual gray 84 x 84 frame of a 210-row screen.
# The kernel has a faster version for plans with these values.
COMMON = {"taps": 3, "band_width": 9, "channels": 1, "integer": 0, "fraction_bits": 0, "floats": 0}


class Tile(Structure):
    """`LANES` adjacent columns of the frame, and the screen columns that they depend on."""

    _fields_ = (
        ("words", c_uint64),  # A mask of the words of a screen row that the tile depends on.
        ("column", c_int32),  # The tile's first column in the frame.
        ("left", c_int32),  # Its first screen column.
        ("weights", c_int32),  # The index in `PackedPlan.bands` of the tile's first weight.
    )


class PackedPlan(Structure):
    """A `Plan` in the form that the kernel reads."""

    _fields_ = (
        *((name, c_int32) for name in ("height", "width")),  # The screen's size.
        *((name, c_int32) for name in ("rows", "columns", "channels")),  # The frame's shape.
        *((name, c_int32) for name in ("taps", "tile_count", "shift_before", "shift_after")),
        *((name, c_int32) for name in ("fraction_bits", "half")),
        ("band_width", c_int32),  # The screen columns that each tile reads.
        ("common", c_uint8),  # Whether the plan has the values in `COMMON`.
        *((name, c_uint8) for name in ("integer", "rounds", "floats")),
        *((name, c_float) for name in ("bias", "gain")),
        ("tiles", Tile * (SIDE // LANES)),
        ("first_sources", c_int32 * SIDE),  # For each frame row, the first screen row it uses.
        ("row_weights", POINTER(c_float)),  # Vertical weights, shaped (rows, taps).
        ("bands", POINTER(c_float)),  # Horizontal weights: (band_width, LANES) for each tile.
        ("pooled", POINTER(c_float)),  # `Plan.pooled`: the color of each pair of palette indices.
    )


class Canvas(Structure):
    """One env's last two screens, its frame, and which pixels have changed since that frame."""

    _fields_ = (
        ("first", c_void_p),  # The addresses of the two screens.
        ("second", c_void_p),
        ("plan", POINTER(PackedPlan)),
        ("frame", c_void_p),  # The address of the output.
        ("changed", c_uint64 * SIDE),  # Per row, a mask of the words changed in either screen.
    )


def attach(canvas: Canvas, plan: Plan) -> np.ndarray:
    """Give a canvas a plan and a new frame, and mark all of its pixels as changed.

    Returns the frame. The canvas only holds its address, so the caller must keep it alive.
    """
    frame = np.zeros(plan.shape, plan.dtype)
    canvas.plan, canvas.frame = pointer(_pack(plan)), frame.ctypes.data
    np.ctypeslib.as_array(canvas.changed)[:] = 2**64 - 1
    return frame


@functools.lru_cache(maxsize=32)
def _pack(plan: Plan) -> PackedPlan:
    packed = PackedPlan(*plan.screen_shape, *plan.shape[:2], len(plan.pooled))
    packed.taps = len(plan.rows.weights)
    packed.first_sources[: packed.rows] = plan.rows.sources[0].tolist()
    packed.integer, packed.rounds = plan.shifts is not None, plan.rounds
    packed.floats = plan.dtype == np.float32
    packed.shift_before, packed.shift_after = plan.shifts or (0, 0)
    packed.fraction_bits, packed.half = plan.fraction_bits, 1 << plan.fraction_bits >> 1
    packed.bias, packed.gain = plan.bias, plan.gain

    weights = np.zeros((2 * packed.width + BAND_STEP, packed.columns + LANES), np.float32)
    weights[plan.columns.sources, np.arange(packed.columns)] = plan.columns.weights
    # The last two tiles may overlap.
    columns = [max(min(at, packed.columns - LANES), 0) for at in range(0, packed.columns, LANES)]
    spans = [np.flatnonzero(weights[:, at : at + LANES].any(axis=1))[[0, -1]] for at in columns]
    width = math.ceil(max(right + 1 - left for left, right in spans) / BAND_STEP) * BAND_STEP
    bands: list[np.ndarray] = []
    for column, (left, right) in zip(columns, spans, strict=True):
        words = (2 << int(right) // WORD) - (1 << int(left) // WORD)
        packed.tiles[len(bands)] = Tile(words, column, left, sum(map(len, bands)))
        bands.append(weights[left : left + width, column : column + LANES].ravel())
    packed.tile_count, packed.band_width = len(bands), width
    packed.common = all(getattr(packed, name) == value for name, value in COMMON.items())

    arrays = plan.rows.weights.T.ravel(), np.concatenate(bands), plan.pooled
    packed.row_weights, packed.bands, packed.pooled = (
        array.ctypes.data_as(POINTER(c_float)) for array in arrays
    )
    vars(packed)["keeps_alive"] = arrays
    return packed
