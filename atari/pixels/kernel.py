"""Runs the compiled twin of the numpy pixel reduction. Importing this module loads it."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from envwire.atari.pixels import code
from envwire.atari.pixels.layout import SLACK, Canvas, attach
from envwire.atari.pixels.plan import Plan
from envwire.native import jit
from envwire.native.codegen import export
from envwire.native.memory import Array, View
from envwire.native.values import Value


def _update(canvas: View, screens: Value, previous: Value, unsettled: Value) -> None:
    # numpy's ABI puts an array's data first. Asking for it in Python takes microseconds.
    code.absorb(
        canvas, Array(screens.offset(object.__basicsize__), ctypes.c_void_p)[0], previous, unsettled
    )
    code.reduce(canvas)


def _write(module: Any) -> None:
    export(module, _update, Canvas, *[ctypes.c_void_p] * 3)


_library = jit.load("reduce", jit.fingerprint(Path(__file__).parent), _write)
_run = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p)(
    _library(_update.__name__)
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
