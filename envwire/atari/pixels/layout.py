"""What the compiled pixel reduction is given: a plan, and a canvas for each env."""

from __future__ import annotations

import functools
from ctypes import POINTER, Structure, c_float, c_int32, c_uint8, c_uint64, c_void_p, pointer

import numpy as np

from envwire.atari.pixels.plan import Plan

WORD = 8  # Changes are noted in words of so many pixels.
SIDE = 64 * WORD  # At one bit per word, a row's changes fit 64 bits.
LANES = 4  # Outputs that are summed at once. Wider floats make some Xeons lower their clock.
BAND_STEP = 2  # Pixels that are summed in one round. Zeros pad the weights.
SLACK = 32  # So many bytes after a screen may be read.


class Tile(Structure):
    """`LANES` neighbouring columns of the frame, and the window of the screen that they show."""

    _fields_ = (
        ("words", c_uint64),  # Those that the window reaches.
        *((name, c_int32) for name in ("column", "left", "width")),
        ("weights", c_int32),  # Where in `bands` they begin: one for each pixel and lane.
    )


class PackedPlan(Structure):
    _fields_ = (
        *((name, c_int32) for name in ("height", "width", "rows", "columns", "channels")),
        *((name, c_int32) for name in ("taps", "tile_count", "shift_before", "shift_after")),
        *((name, c_int32) for name in ("fraction_bits", "half")),
        *((name, c_uint8) for name in ("integer", "rounds", "floats")),
        *((name, c_float) for name in ("bias", "gain")),
        ("tiles", Tile * (SIDE // LANES)),
        ("first_sources", c_int32 * SIDE),  # By row of the frame.
        ("row_weights", POINTER(c_float)),  # By row, then by tap.
        ("bands", POINTER(c_float)),
        ("pooled", POINTER(c_float)),
    )


class Canvas(Structure):
    """Two screens, and the frame that was last made of them."""

    _fields_ = (
        ("first", c_void_p),
        ("second", c_void_p),
        ("plan", POINTER(PackedPlan)),
        ("frame", c_void_p),
        ("changed", c_uint64 * SIDE),  # By row: the words that differ since then, in either screen.
    )


def attach(canvas: Canvas, plan: Plan) -> np.ndarray:
    """Give a canvas a plan and a frame. The frame is returned, and must be kept."""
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

    weights = np.zeros((packed.width + BAND_STEP, packed.columns + LANES), np.float32)
    weights[plan.columns.sources, np.arange(packed.columns)] = plan.columns.weights
    bands: list[np.ndarray] = []
    for wanted in range(0, packed.columns, LANES):
        column = max(min(wanted, packed.columns - LANES), 0)  # The last two tiles may overlap.
        left, right = np.flatnonzero(weights[:, column : column + LANES].any(axis=1))[[0, -1]]
        words = (2 << int(right) // WORD) - (1 << int(left) // WORD)
        packed.tiles[len(bands)] = Tile(words, column, left, right + 1 - left, sum(map(len, bands)))
        bands.append(weights[left : right + BAND_STEP, column : column + LANES].ravel())
    packed.tile_count = len(bands)

    arrays = plan.rows.weights.T.ravel(), np.concatenate(bands), plan.pooled
    packed.row_weights, packed.bands, packed.pooled = (
        array.ctypes.data_as(POINTER(c_float)) for array in arrays
    )
    vars(packed)["keeps_alive"] = arrays
    return packed
