"""Runs the compiled twin of the numpy pixel reduction. Importing this module loads it."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from envwire.atari.pixels.layout import SIDE, WORD, Axis, Memory, PackedPlan
from envwire.atari.pixels.plan import Plan, Taps
from envwire.native import jit


def _write(module: Any) -> None:
    from envwire.atari.pixels.code import write_reduce

    write_reduce(module)


_SOURCES = [Path(__file__).with_name(f"{name}.py").read_bytes() for name in ("code", "layout")]
_reduce = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_size_t)(
    jit.load("reduce", _write, _SOURCES)
)


def make_updater(plan: Plan) -> Callable[[np.ndarray], np.ndarray]:
    """Return `update(screens)`, which returns a frame that it owns and reuses.

    `screens` must be a C-contiguous uint8 array of the plan's shape: nothing here checks bounds.
    """
    height, width = plan.screen_shape
    previous = np.zeros((height, width), np.uint8)
    # Words in which the two screens differed count as changed in the next call too. That way one
    # remembered screen is enough, and the first call needs no special case.
    unsettled = np.full(height, (1 << (width + WORD - 1) // WORD) - 1, np.uint64)
    frame, packed = np.zeros(plan.shape, plan.dtype), _pack(plan)
    memory = Memory(
        ctypes.addressof(packed), *(a.ctypes.data for a in (previous, unsettled, frame))
    )
    address = ctypes.addressof(memory)

    def update(screens: np.ndarray) -> np.ndarray:
        _reduce(screens, address)
        return frame

    vars(update)["keeps_alive"] = (memory, plan, packed, previous, unsettled)
    return update


@functools.lru_cache(maxsize=32)
def _pack(plan: Plan) -> PackedPlan:
    assert plan.pooled.dtype == np.float32
    assert plan.pooled.flags.c_contiguous
    packed = PackedPlan(_pack_axis(plan.rows), _pack_axis(plan.columns))
    word_starts = np.arange(0, SIDE, WORD)
    packed.reach_start[:] = np.searchsorted(plan.columns.sources[-1], word_starts).tolist()
    packed.reach_stop[:] = np.searchsorted(plan.columns.sources[0], word_starts + WORD).tolist()
    packed.pooled, packed.channels = plan.pooled.ctypes.data, len(plan.pooled)
    packed.height, packed.width = plan.screen_shape
    packed.integer, packed.rounds = plan.shifts is not None, plan.rounds
    packed.floats = plan.dtype == np.float32
    packed.shift_before, packed.shift_after = plan.shifts or (0, 0)
    packed.bias, packed.gain = plan.bias, plan.gain
    return packed


def _pack_axis(taps: Taps) -> Axis:
    axis = Axis()
    axis.taps, axis.outputs = taps.weights.shape
    axis.starts[: axis.outputs] = taps.sources[0].tolist()
    axis.weights[: taps.weights.size] = taps.weights.ravel().tolist()
    return axis
