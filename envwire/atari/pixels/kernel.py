"""Runs the compiled twin of the numpy pixel reduction. Importing this module loads it."""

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


def _update(canvas: View, screens: Value, previous: Value, unsettled: Value) -> None:
    code.absorb(canvas, screens, previous, unsettled)
    code.reduce(canvas)


(_run,) = library.load(
    "reduce",
    sources.fingerprint(__name__),
    {_update: (Canvas, np.ndarray, ctypes.c_void_p, ctypes.c_void_p)},
)


def make_updater(plan: Plan) -> Callable[[np.ndarray], np.ndarray]:
    """Return `update(screens)`, which returns a frame that it owns and reuses.

    `screens` must be a C-contiguous uint8 array of the plan's shape: nothing here checks bounds.
    """
    size = plan.screen_shape[0] * plan.screen_shape[1]
    copies = _room(size)
    previous, unsettled = (
        np.zeros(size + SLACK, np.uint8),
        np.zeros(plan.screen_shape[0], np.uint64),
    )
    memory = previous.ctypes.data, unsettled.ctypes.data
    canvas = Canvas(copies.ctypes.data, copies.ctypes.data + size)
    frame, address = attach(canvas, plan), ctypes.addressof(canvas)

    def update(screens: np.ndarray) -> np.ndarray:
        _run(address, screens, *memory)
        return frame

    vars(update)["keeps_alive"] = canvas, copies, previous, unsettled
    return update


@functools.lru_cache(32)
def _room(size: int) -> np.ndarray:
    """For two screens, and the slack after them. Python's lock lets all envs share it."""
    return np.zeros(2 * size + SLACK, np.uint8)
