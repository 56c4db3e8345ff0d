"""The Atari pixel reduction: the maximum of two frames, turned gray and resized.

The numpy code here is the definition. `pixel_kernels` is its compiled twin and gives the same
bytes; both take their numbers from `pixel_plan`.
"""

from __future__ import annotations

import functools
import os
import reprlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from envwire.protocol import checks
from envwire.protocol.errors import UsageError, UsageTypeError, suggest
from envwire.protocol.pixel_plan import Plan, make_plan

MAX_SIDE = 512
COLORS = ("ale", "rgb", "opencv", "luma")
RESIZES = ("area", "bilinear")
DTYPES = ("uint8", "float32")

Reducer = Callable[[np.ndarray, np.ndarray], None]
_MakeUpdater = Callable[[Plan], Callable[[np.ndarray], np.ndarray]]

# Rows are reduced in batches, because larger temporaries come straight from the operating system
# and page-fault on every step.
_BATCH_BYTES = 96 * 1024


@dataclass(frozen=True, slots=True, kw_only=True)
class Reduction:
    """How two screens of palette indices become one frame.

    size: (height, width) of the frame, or None for the screen's own.
    color: "ale" takes the maximum in ALE's gray, as Gymnasium and EnvPool do. The others take it
        per RGB channel, which "rgb" keeps, "opencv" turns into `cv2.cvtColor`'s gray bytes
        (Stable-Baselines3), and "luma" weighs by .299, .587 and .114 without rounding.
    resize: "area" is `cv2.resize` with INTER_AREA, byte for byte. "bilinear" samples at
        `(i + 0.5) * source / target - 0.5`, clamped to the edge.
    dtype: "uint8", or "float32" for values divided by 255. Floats are rounded to whole gray levels
        only where OpenCV would return bytes: under "area", with any color but "luma".
    rows: If set, only so many rows from the top are resized to `size`.
    """

    size: tuple[int, int] | None = (84, 84)
    color: str = "ale"
    resize: str = "area"
    dtype: str = "uint8"
    rows: int | None = None

    def __post_init__(self) -> None:
        if self.size is not None:
            object.__setattr__(self, "size", _checked_sides("The frame size", self.size))
        _check_choice("color", self.color, COLORS)
        _check_choice("resize", self.resize, RESIZES)
        _check_choice("dtype", self.dtype, DTYPES)
        if self.rows is not None:
            checks.integer("The number of rows to resize", self.rows, 1, MAX_SIDE)

    def shape(self, screen_shape: tuple[int, int]) -> tuple[int, ...]:
        """Return the shape of the frame made from screens of (height, width)."""
        height, width = self.size or screen_shape
        return (height, width, 3) if self.color == "rgb" else (height, width)


def make_reducer(
    reduction: Reduction,
    screen_shape: tuple[int, int],
    rgb_palette: np.ndarray,
    gray_palette: np.ndarray,
    *,
    compiled: bool | None = None,
) -> Reducer:
    """Return `reducer(screens, out)` for one env. The palettes are uint8 (256, 3) and (256,).

    `screens` is C-contiguous uint8 (2, height, width) and is only read. `out` has the reduction's
    shape and dtype and is written whole. The reducer keeps neither. It remembers its last call in
    order to redo only what changed, so sharing it between envs is slow, and between threads wrong.

    `compiled=None` compiles unless llvmlite can't be used or ENVWIRE_NO_COMPILE is set.
    """
    screen_shape = _checked_sides("The screen shape", screen_shape)
    plan = make_plan(
        screen_shape,
        min(screen_shape[0], (reduction.size and reduction.rows) or MAX_SIDE),
        reduction.shape(screen_shape),
        reduction.color,
        reduction.resize,
        reduction.dtype,
        _palette_bytes("rgb_palette", rgb_palette, (256, 3)),
        _palette_bytes("gray_palette", gray_palette, (256,)),
    )
    update = _choose_updater(compiled)(plan)
    screens_shape, shape, dtype, byte = (2, *screen_shape), plan.shape, plan.dtype, np.dtype("u1")

    def reducer(screens: np.ndarray, out: np.ndarray) -> None:
        # The kernel checks no bounds, so these checks are what keeps it inside `screens`.
        if (
            screens.shape != screens_shape
            or screens.dtype != byte
            or not screens.flags.c_contiguous
        ):
            raise UsageError(
                f"The screens are {screens.dtype} {screens.shape} with strides {screens.strides}. "
                f"Pass a C-contiguous uint8 array shaped {screens_shape}."
            )
        if out.shape != shape or out.dtype != dtype:
            raise UsageError(
                f"The output is {out.dtype} {out.shape}. Pass a {dtype} array shaped {shape}."
            )
        out[...] = update(screens)

    return reducer


def warm_up() -> None:
    """Load the kernel and run it once, so that processes forked afterwards share it.

    One kernel serves every reduction, and it starts no threads.
    """
    gray = np.arange(256, dtype=np.uint8)
    reducer = make_reducer(Reduction(), (210, 160), np.stack([gray] * 3, axis=1), gray)
    reducer(np.zeros((2, 210, 160), np.uint8), np.empty((84, 84), np.uint8))


class _NumpyUpdater:
    """Keep one env's frame up to date, by redoing the rows in which its screens changed."""

    def __init__(self, plan: Plan) -> None:
        (height, width), (out_height, out_width) = plan.screen_shape, plan.shape[:2]
        channels = len(plan.pooled)
        self._plan = plan
        self._word = np.uint8 if width % 8 else np.uint64
        self._previous = np.zeros((2, height, width), np.uint8).view(self._word)
        self._narrowed = np.zeros((channels, height, out_width), np.float32)
        self._frame = np.zeros(plan.shape, plan.dtype)
        self._planes = self._frame.reshape(out_height, out_width, channels).transpose(2, 0, 1)
        self._stale = True
        # The largest temporary of each pass, per row: intp indices, or float32 terms.
        self._source_row_bytes = max(
            8 * width, 4 * channels * max(width, plan.columns.sources.size)
        )
        self._frame_row_bytes = 4 * channels * len(plan.rows.sources) * out_width

    def __call__(self, screens: np.ndarray) -> np.ndarray:
        words = screens.view(self._word)
        unequal = words != self._previous
        changed = np.full(words.shape[1], self._stale)
        changed[(unequal[0] | unequal[1]).ravel().nonzero()[0] // words.shape[2]] = True

        self._stale = True  # A KeyboardInterrupt below must not leave half a frame behind.
        self._previous[...] = words
        for rows in _batches(changed, self._source_row_bytes):
            self._narrowed[:, rows] = self._sum_along_rows(screens.take(rows, axis=1))
        reached = changed[self._plan.rows.sources].any(axis=0)
        for rows in _batches(reached, self._frame_row_bytes):
            self._planes[:, rows] = self._finish(self._sum_down_columns(rows))
        self._stale = False
        return self._frame

    def _sum_along_rows(self, screens: np.ndarray) -> np.ndarray:
        plan = self._plan
        pairs = screens[0].astype(np.uint16)
        pairs <<= 8
        pairs |= screens[1]
        # No index wraps, but this mode is twice as fast as the one that checks.
        colors = plan.pooled.take(pairs, axis=1, mode="wrap")
        terms = colors[:, :, plan.columns.sources]
        terms *= plan.columns.weights
        return _add_in_order(terms.transpose(2, 0, 1, 3))

    def _sum_down_columns(self, rows: np.ndarray) -> np.ndarray:
        plan = self._plan
        terms = self._narrowed.take(plan.rows.sources.take(rows, axis=1), axis=1)
        weights = plan.rows.weights.take(rows, axis=1)[:, :, None]
        if plan.shifts is None:
            terms *= weights
            return _add_in_order(terms.swapaxes(0, 1))
        before, after = plan.shifts
        integers = (terms.astype(np.int32) >> before) * weights.astype(np.int32) >> after
        return _add_in_order(integers.swapaxes(0, 1)).astype(np.float32)

    def _finish(self, total: np.ndarray) -> np.ndarray:
        plan = self._plan
        if plan.shifts:
            total += plan.bias
            total *= plan.gain
        if plan.rounds:
            np.rint(total, out=total)
        else:
            np.minimum(total, 255, out=total)  # Float32 weights can add up to a little over 1.
        if plan.dtype == np.float32:
            total /= 255
        return total


def _batches(mask: np.ndarray, row_bytes: int) -> list[np.ndarray]:
    rows, count = mask.nonzero()[0], max(1, _BATCH_BYTES // row_bytes)
    return [rows[start : start + count] for start in range(0, len(rows), count)]


def _add_in_order(terms: np.ndarray) -> np.ndarray:
    """Sum along the first axis, in place. `np.sum` promises no order, and so no last bit."""
    total: np.ndarray = terms[0]
    for tap in range(1, len(terms)):
        total += terms[tap]
    return total


def may_compile() -> bool:
    return os.environ.get("ENVWIRE_NO_COMPILE", "") in ("", "0")


def _choose_updater(compiled: bool | None) -> _MakeUpdater:
    if compiled is None and not may_compile():
        compiled = False
    if compiled is not None and not compiled:
        return _NumpyUpdater
    imported = _import_compiled_updater()
    if not isinstance(imported, Exception):
        return imported
    if compiled:
        raise UsageError(
            f"The compiled pixel reduction needs llvmlite, which can't be used here: {imported}. "
            "Install a recent llvmlite, or leave `compiled` unset to use numpy."
        ) from imported
    return _NumpyUpdater


@functools.cache  # Python repeats a failed import in full, and a pool asks once per env.
def _import_compiled_updater() -> _MakeUpdater | Exception:
    try:
        from envwire.protocol.pixel_kernels import make_updater
    except Exception as error:  # llvmlite may be missing, too new, or forbidden to map code.
        return error
    return make_updater


def _checked_sides(name: str, sides: object) -> tuple[int, int]:
    if not (
        isinstance(sides, tuple | list)
        and len(sides) == 2
        and all(isinstance(side, int | np.integer) and not isinstance(side, bool) for side in sides)
    ):
        raise UsageTypeError(
            f"{name} is {reprlib.repr(sides)}. Pass (height, width) as two integers, like (84, 84)."
        )
    if not all(1 <= side <= MAX_SIDE for side in sides):
        raise UsageError(f"{name} is {reprlib.repr(sides)}. Choose sides from 1 to {MAX_SIDE}.")
    return int(sides[0]), int(sides[1])


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if isinstance(value, str) and value in choices:
        return
    message = (
        f"The pixel reduction's {name} is {reprlib.repr(value)}. "
        f"Pass one of the strings {', '.join(map(repr, choices))}."
    )
    if isinstance(value, str):
        raise UsageError(message + suggest(value, choices))
    raise UsageTypeError(message)


def _palette_bytes(name: str, palette: np.ndarray, shape: tuple[int, ...]) -> bytes:
    palette = np.asarray(palette)
    if palette.shape != shape or palette.dtype != np.uint8:
        raise UsageError(
            f"{name} is {palette.dtype} {palette.shape}. Pass a uint8 array shaped {shape}."
        )
    return palette.tobytes()
