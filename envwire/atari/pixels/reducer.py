"""The Atari pixel reduction: the maximum of two screens, converted to gray or RGB and resized.

The numpy code here is the reference implementation. The compiled kernel in `kernel` gives the
same bytes, and both take their tables from `plan`.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from envwire.atari.pixels.plan import Plan, make_plan
from envwire.native.settings import fallback_reason
from envwire.protocol.errors import UsageError
from envwire.protocol.reduction import Reduction, checked_sides

Reducer = Callable[[np.ndarray, np.ndarray], None]
_MakeUpdater = Callable[[Plan], Callable[[np.ndarray], np.ndarray]]

# Rows are reduced in batches, because larger temporaries come straight from the operating system
# and page-fault on every step.
_BATCH_BYTES = 96 * 1024


def make_reducer(
    reduction: Reduction,
    screen_shape: tuple[int, int],
    rgb_palette: np.ndarray,
    gray_palette: np.ndarray,
    *,
    compiled: bool | None = None,
) -> Reducer:
    """Return a function `reducer(screens, out)` that preprocesses the screens of one env.

    `screens` is C-contiguous uint8, shaped (2, height, width), and is only read. `out` has the
    reduction's shape and dtype, and is overwritten. The reducer keeps no reference to either. It
    does remember the last screens, to recompute only what has changed. So sharing a reducer
    between envs is slow, and sharing one between threads gives wrong results.

    Args:
        reduction: The frame's size, color, resize method and dtype.
        screen_shape: The (height, width) of a screen.
        rgb_palette: The color of each palette index, as uint8 (256, 3).
        gray_palette: ALE's gray level of each palette index, as uint8 (256,).
        compiled: True for the kernel, False for numpy. None takes the kernel if it can run.

    Raises:
        UsageError: An argument is invalid, or `compiled` is True but machine code cannot run.
    """
    plan = plan_for(reduction, screen_shape, rgb_palette, gray_palette)
    update = _choose_updater(compiled)(plan)
    screens_shape, shape, dtype = (2, *plan.screen_shape), plan.shape, plan.dtype
    byte = np.dtype(np.uint8)

    def reducer(screens: np.ndarray, out: np.ndarray) -> None:
        # The kernel checks no bounds, so these checks are what keeps it inside `screens`.
        fits = screens.shape == screens_shape and screens.dtype == byte
        if not (fits and screens.flags.c_contiguous):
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


def plan_for(
    reduction: Reduction,
    screen_shape: tuple[int, int],
    rgb_palette: np.ndarray,
    gray_palette: np.ndarray,
) -> Plan:
    """Validate the arguments of `make_reducer`, and return their (cached) plan."""
    screen_shape = checked_sides("The screen shape", screen_shape)
    rgb = _palette_bytes("rgb_palette", rgb_palette, (256, 3))
    gray = _palette_bytes("gray_palette", gray_palette, (256,))
    return make_plan(reduction, screen_shape, rgb, gray)


def warm_up() -> None:
    """Load the kernel and run it once, so that processes forked afterwards share it.

    One kernel serves every reduction. It starts no threads, so forking remains safe.
    """
    gray = np.arange(256, dtype=np.uint8)
    reducer = make_reducer(Reduction(), (210, 160), np.stack([gray] * 3, axis=1), gray)
    reducer(np.zeros((2, 210, 160), np.uint8), np.empty((84, 84), np.uint8))


class _NumpyUpdater:
    """Holds one env's frame. A call recomputes the rows that the new screens have changed."""

    def __init__(self, plan: Plan) -> None:
        (height, width), (out_height, out_width) = plan.screen_shape, plan.shape[:2]
        channels = len(plan.pooled)
        self._plan = plan
        self._word = np.uint8 if width % 8 else np.uint64  # Compares 8 pixels at once.
        self._previous = np.zeros((2, height, width), np.uint8).view(self._word)
        self._row_sums = np.zeros((channels, height, out_width), np.float32)
        self._frame = np.zeros(plan.shape, plan.dtype)
        self._planes = self._frame.reshape(out_height, out_width, channels).transpose(2, 0, 1)
        self._stale = True
        # The largest temporary of each pass, per row: intp indices, or float32 terms.
        floats = channels * max(width, plan.columns.sources.size)
        self._source_row_bytes = max(8 * width, 4 * floats)
        self._frame_row_bytes = 4 * channels * len(plan.rows.sources) * out_width

    def __call__(self, screens: np.ndarray) -> np.ndarray:
        words = screens.view(self._word)
        unequal = words != self._previous
        changed = np.full(words.shape[1], self._stale)
        changed[(unequal[0] | unequal[1]).ravel().nonzero()[0] // words.shape[2]] = True

        self._stale = True  # After a KeyboardInterrupt below, the next call redoes every row.
        self._previous[...] = words
        for rows in _batches(changed, self._source_row_bytes):
            self._row_sums[:, rows] = self._sum_along_rows(screens.take(rows, axis=1))
        reached = changed[self._plan.rows.sources].any(axis=0)
        for rows in _batches(reached, self._frame_row_bytes):
            self._planes[:, rows] = self._scale_and_round(self._sum_down_columns(rows))
        self._stale = False
        return self._frame

    def _sum_along_rows(self, screens: np.ndarray) -> np.ndarray:
        """Max-pool the screens' colors and resize horizontally, to (channels, rows, width)."""
        plan = self._plan
        pairs = screens[0].astype(np.uint16)
        pairs <<= 8
        pairs |= screens[1]
        # No index is out of range, but "wrap" is twice as fast as the default mode.
        colors = plan.pooled.take(pairs, axis=1, mode="wrap")
        terms = colors[:, :, plan.columns.sources]
        if plan.fraction_bits:
            integers = terms.astype(np.int32) * plan.columns.weights.astype(np.int32)
            return self._round_fixed_point(integers.sum(axis=2))
        terms *= plan.columns.weights
        return _add_in_order(terms.transpose(2, 0, 1, 3))

    def _sum_down_columns(self, rows: np.ndarray) -> np.ndarray:
        """Resize vertically, for these rows of the frame."""
        plan = self._plan
        terms = self._row_sums.take(plan.rows.sources.take(rows, axis=1), axis=1)
        weights = plan.rows.weights.take(rows, axis=1)[:, :, None]
        if plan.shifts is None:
            terms *= weights
            return _add_in_order(terms.swapaxes(0, 1))
        before, after = plan.shifts
        integers = (terms.astype(np.int32) >> before) * weights.astype(np.int32) >> after
        return self._round_fixed_point(_add_in_order(integers.swapaxes(0, 1)))

    def _round_fixed_point(self, sums: np.ndarray) -> np.ndarray:
        bits = self._plan.fraction_bits
        return np.asarray(sums + (1 << bits >> 1) >> bits, np.float32)

    def _scale_and_round(self, total: np.ndarray) -> np.ndarray:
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
    """Split the indices of a mask's true rows into batches of at most `_BATCH_BYTES`."""
    rows, count = mask.nonzero()[0], max(1, _BATCH_BYTES // row_bytes)
    return [rows[start : start + count] for start in range(0, len(rows), count)]


def _add_in_order(terms: np.ndarray) -> np.ndarray:
    """Sum along the first axis, in place and in order. `np.sum` may round differently."""
    total: np.ndarray = terms[0]
    for tap in range(1, len(terms)):
        total += terms[tap]
    return total


def _choose_updater(compiled: bool | None) -> _MakeUpdater:
    if compiled is not None and not compiled:
        return _NumpyUpdater
    if (reason := fallback_reason()) is None:
        from envwire.atari.pixels.kernel import make_updater

        return make_updater
    if compiled:
        raise UsageError(
            f"The compiled pixel reduction needs llvmlite and executable memory, but {reason}. "
            "Leave `compiled` unset to use numpy."
        )
    return _NumpyUpdater


def _palette_bytes(name: str, palette: np.ndarray, shape: tuple[int, ...]) -> bytes:
    palette = np.asarray(palette)
    if palette.shape != shape or palette.dtype != np.uint8:
        raise UsageError(
            f"{name} is {palette.dtype} {palette.shape}. Pass a uint8 array shaped {shape}."
        )
    return palette.tobytes()
