"""The settings of Atari pixel preprocessing, or "reduction". `atari/pixels/` implements it."""

from __future__ import annotations

import reprlib
from dataclasses import dataclass

import numpy as np

from envwire.protocol import checks
from envwire.protocol.errors import UsageError, UsageTypeError, suggest

MAX_SIDE = 512
COLORS = ("ale", "rgb", "opencv", "luma")
RESIZES = ("area", "bilinear", "pillow")
DTYPES = ("uint8", "float32")


@dataclass(frozen=True, slots=True, kw_only=True)
class Reduction:
    """How an Atari env's last two screens, given as palette indices, become one observed frame.

    The two screens are max-pooled pixel by pixel, converted to gray or RGB, and resized.

    Attributes:
        size: (height, width) of the frame, or None for the screen's own size.
        color: "ale" takes the maximum in ALE's grayscale, as Gymnasium and EnvPool do. The others
            take it per RGB channel: "rgb" keeps the channels, "opencv" converts them to gray bytes
            as `cv2.cvtColor` does (Stable-Baselines3), and "luma" weighs them by .299, .587 and
            .114 without rounding.
        resize: "area" equals `cv2.resize` with INTER_AREA, byte for byte. "bilinear" samples at
            `(i + 0.5) * source / target - 0.5`, clamped to the edge. "pillow" equals Pillow's
            `resize` with BILINEAR, byte for byte: first along the rows, then down the columns.
        dtype: "uint8", or "float32" for values divided by 255. Floats are first rounded to whole
            gray levels only where the library that we imitate returns bytes: with "pillow", and
            with "area" and any color but "luma".
        rows: If set, the screen is cropped to this many rows from the top before it is resized.
    """

    size: tuple[int, int] | None = (84, 84)
    color: str = "ale"
    resize: str = "area"
    dtype: str = "uint8"
    rows: int | None = None

    def __post_init__(self) -> None:
        if self.size is not None:
            object.__setattr__(self, "size", checked_sides("The frame size", self.size))
        _check_choice("color", self.color, COLORS)
        _check_choice("resize", self.resize, RESIZES)
        _check_choice("dtype", self.dtype, DTYPES)
        if (self.color, self.resize) == ("luma", "pillow"):
            raise UsageError("Pillow resizes bytes, and 'luma' is unrounded. Use another gray.")
        if self.rows is not None:
            checks.integer("The number of rows to resize", self.rows, 1, MAX_SIDE)

    def shape(self, screen_shape: tuple[int, int]) -> tuple[int, ...]:
        """Return the shape of the frame made from screens of (height, width)."""
        height, width = self.size or screen_shape
        return (height, width, 3) if self.color == "rgb" else (height, width)


def checked_sides(name: str, sides: object) -> tuple[int, int]:
    """Validate a (height, width) pair. `name` is for the error message."""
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
