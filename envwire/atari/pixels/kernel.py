"""Calls the compiled pixel kernel. Importing this module loads it, or compiles it on first use."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

import numpy as np

from envwire.atari.pixels import code
from envwire.atari.pixels.layout import SLACK, Canvas, attach
from envwire.atari.pixels.plan import Plan
from envwire.native import library, sources
from envwire.native.memory import View
from envwire.native.values import Value


def _update(canvas: View, screens: Value, previous: Value, flicker: Value) -> None:
    code.load_screens(canvas, screens, previous, flicker)
    code.reduce(canvas)


(_compiled_update,) = library.load(
    "reduce",
    sources.fingerprint(__name__),
    {_update: (Canvas, np.ndarray, ctypes.c_void_p, ctypes.c_void_p)},
)


def make_updater(plan: Plan) -> Callable[[np.ndarray], np.ndarray]:
    """Return `update(screens)` for one env. It returns the frame, in an array that it reuses.

    `screens` must be C-contiguous uint8, shaped `(2, *plan.screen_shape)`. This is not checked.
    """
    size = plan.screen_shape[0] * plan.screen_shape[1]
    copies = _screen_buffer(size)
    previous, flicker = np.zeros(size + SLACK, np.uint8), np.zeros(plan.screen_shape[0], np.uint64)
    memory = previous.ctypes.data, flicker.ctypes.data
    canvas = Canvas(copies.ctypes.data, copies.ctypes.data + size)
    frame, address = attach(canvas, plan), ctypes.addressof(canvas)

    def update(screens: np.ndarray) -> np.ndarray:
        _compiled_update(address, screens, *memory)
        return frame

    vars(update)["keeps_alive"] = canvas, copies, previous, flicker
    return update


@functools.lru_cache(32)
def _screen_buffer(size: int) -> np.ndarray:
    """Return a padded buffer for two screens. Envs can share it, as the kernel holds the GIL."""
    return np.zeros(2 * size + SLACK, np.uint8)
