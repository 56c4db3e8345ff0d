"""Validates a request's action arrays, and splits them into one action per env."""

from __future__ import annotations

import abc
from typing import Any

import numpy as np

from envwire.protocol import checks, limits, ragged, spaces
from envwire.protocol.actions import ActionFormat
from envwire.protocol.errors import UsageError
from envwire.protocol.messages import ACTION_MEANINGS, MAX_STRENGTH, NO_FRAME

PADDING = bytes([NO_FRAME])
_CODES = bytes(range(len(ACTION_MEANINGS)))


class ActionReader(abc.ABC):
    """Turns the arrays of a Step into what each back end's `step` takes."""

    @abc.abstractmethod
    def read(self, arrays: list[np.ndarray], count: int) -> list[Any]:
        """Return an action for each of `count` envs. Raises UsageError if any is invalid."""


class SpaceActions(ActionReader):
    """For Gymnasium spaces. An action is a tuple with one value for each leaf of the space."""

    def __init__(self, space: spaces.Space) -> None:
        self._format = ActionFormat(space)
        self._ragged = [
            (at, leaf) for at, leaf in enumerate(spaces.leaves(space)) if not spaces.is_array(leaf)
        ]

    def read(self, arrays: list[np.ndarray], count: int) -> list[Any]:
        # Copy: an env may modify its action, and arrays in a message are read-only.
        parts = [*map(np.ndarray.copy, self._format.check(arrays, (count,)))]
        for at, leaf in self._ragged:
            ragged.read(leaf, parts[at])  # Raises for malformed bytes before any env is stepped.
        return list(zip(*parts, strict=True))


class FrameCodes(ActionReader):
    """For Atari envs. An action is a byte string with one ALE action code per frame."""

    def read(self, arrays: list[np.ndarray], count: int) -> list[Any]:
        return _frame_codes(arrays, count)


class CodesWithStrengths(ActionReader):
    """For continuous Atari actions. An action is (codes, strengths), with one of each per frame.

    A strength scales how far that frame turns a paddle.
    """

    def read(self, arrays: list[np.ndarray], count: int) -> list[Any]:
        codes, strengths = _frame_codes(arrays[:1], count), arrays[-1]
        if len(arrays) != 2 or strengths.dtype != np.float32 or strengths.shape != arrays[0].shape:
            raise UsageError("These envs take an array with a float32 strength for each code.")
        if not ((strengths >= 0) & (strengths <= MAX_STRENGTH)).all():
            raise UsageError(f"Strengths go from 0 to {MAX_STRENGTH:g}.")
        return list(zip(codes, strengths, strict=True))


class MultiAgentFrameCodes(ActionReader):
    """For multi-agent Atari envs. An action is an array of ALE codes, shaped (seats, frames)."""

    def __init__(self, seats: int) -> None:
        self._seats = seats

    def read(self, arrays: list[np.ndarray], count: int) -> list[Any]:
        codes, shape = arrays[0] if len(arrays) == 1 else np.empty(0), (count, self._seats)
        if codes.dtype != np.uint8 or codes.shape[:-1] != shape:
            raise UsageError(
                f"These Atari envs take one uint8 array of ALE codes, shaped {shape} + (frames,)."
            )
        checks.integer("A step's frames", codes.shape[-1], 1, limits.MAX_FRAMES_PER_STEP)
        if codes.max() >= len(_CODES):
            raise UsageError("ALE action codes go from 0 to 17. With seats, nothing is padded.")
        return list(codes.copy())


def check_prologue(prologue: np.ndarray, count: int) -> None:
    """Refuse a Reset's malformed prologue, even for envs that would ignore it."""
    _frame_codes([prologue], count, may_be_empty=True)


def _rows_of_codes(arrays: list[np.ndarray], count: int) -> tuple[bytes, int]:
    """Check the dtype and shape. Return the bytes of all rows, and the width of a row."""
    codes = arrays[0] if len(arrays) == 1 else np.empty(0)
    if codes.dtype != np.uint8 or codes.ndim != 2 or len(codes) != count:
        raise UsageError(f"Atari envs take one uint8 array of ALE codes, shaped ({count}, frames).")
    if not 1 <= (width := codes.shape[1]) <= limits.MAX_FRAMES_PER_STEP:
        raise UsageError(f"A step has 1 to {limits.MAX_FRAMES_PER_STEP} frames, not {width}.")
    return codes.tobytes(), width


def _frame_codes(arrays: list[np.ndarray], count: int, may_be_empty: bool = False) -> list[bytes]:
    """Return each env's ALE action codes, one per frame, without their padding."""
    raw, width = _rows_of_codes(arrays, count)
    codes_by_env = [raw[at : at + width].rstrip(PADDING) for at in range(0, len(raw), width)]
    if b"".join(codes_by_env).translate(None, _CODES) or not (may_be_empty or all(codes_by_env)):
        raise UsageError("ALE action codes go from 0 to 17; 255 pads a row after its last frame.")
    return codes_by_env
