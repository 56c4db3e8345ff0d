"""Checks a request's actions, and hands them out one per env."""

from __future__ import annotations

from typing import Any

import numpy as np

from envwire.protocol import checks, limits
from envwire.protocol.actions import ActionFormat
from envwire.protocol.errors import UsageError
from envwire.protocol.messages import ACTION_MEANINGS
from envwire.workers.backends.console import PADDING

_CODES = bytes(range(len(ACTION_MEANINGS)))


def frame_codes(arrays: list[np.ndarray], count: int, may_be_empty: bool = False) -> list[bytes]:
    """Return each console's ALE action codes, one per frame, without their padding."""
    codes = arrays[0] if len(arrays) == 1 else np.empty(0)
    if codes.dtype != np.uint8 or codes.ndim != 2 or len(codes) != count:
        raise UsageError(f"Consoles take one uint8 array of ALE codes, shaped ({count}, frames).")
    raw, width = codes.tobytes(), codes.shape[1]
    if not 1 <= width <= limits.MAX_FRAMES_PER_STEP:
        raise UsageError(f"A step has 1 to {limits.MAX_FRAMES_PER_STEP} frames, not {width}.")
    windows = [raw[at : at + width].rstrip(PADDING) for at in range(0, len(raw), width)]
    if b"".join(windows).translate(None, _CODES) or not (may_be_empty or all(windows)):
        raise UsageError("ALE action codes go from 0 to 17; 255 pads a row after its last frame.")
    return windows


def plain_codes(data: bytes, count: int, width: int) -> list[bytes] | None:
    """Return what `frame_codes` would, if these are valid codes without padding."""
    if len(data) != count * width or data.translate(None, _CODES):
        return None
    return [data] if count == 1 else [data[at : at + width] for at in range(0, len(data), width)]


class SeatCodes:
    """Checks the actions of consoles with seats, as `ActionFormat` does those of other envs."""

    def __init__(self, seats: int) -> None:
        self._seats = seats

    def check(self, parts: list[np.ndarray], batch: tuple[int, ...]) -> list[np.ndarray]:
        codes, shape = parts[0] if len(parts) == 1 else np.empty(0), (*batch, self._seats)
        if codes.dtype != np.uint8 or codes.shape[:-1] != shape:
            raise UsageError(
                f"These consoles take one uint8 array of ALE codes, shaped {shape} + (frames,)."
            )
        checks.integer("A step's frames", codes.shape[-1], 1, limits.MAX_FRAMES_PER_STEP)
        if codes.max() >= len(_CODES):
            raise UsageError("ALE action codes go from 0 to 17. With seats, nothing is padded.")
        return [codes]


def per_env(
    arrays: list[np.ndarray], count: int, form: ActionFormat | SeatCodes | None
) -> list[Any]:
    """Return what each back end's `step` takes. Consoles of one player have no `form`."""
    if form is None:
        return frame_codes(arrays, count)
    # Copies, because an env may write to its action and a frame is read-only.
    return list(zip(*(leaf.copy() for leaf in form.check(arrays, (count,))), strict=True))
