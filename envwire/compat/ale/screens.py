"""The screen of an `ALEInterface`, which is drawn only when it is read."""

from __future__ import annotations

import functools

import numpy as np

from envwire.atari.console import core, palettes
from envwire.atari.console.driver import Driver
from envwire.atari.console.machine import WIDTH
from envwire.protocol.errors import UsageError

_BRIGHTER_SHARE = 77  # In `color_averaging`, the percentage that the brighter of two values gets.


class Screens:
    """Reads one console's screen as "indices", "gray" or "rgb". `averaged` blends two frames."""

    def __init__(self, driver: Driver, averaged: bool) -> None:
        self._driver, self._averaged = driver, averaged
        rgb, gray = palettes.of(driver.game.pal)
        self._palettes = forms = {
            "indices": np.arange(256, dtype=np.uint8),
            "gray": gray,
            "rgb": rgb,
        }
        self._padded = {form: palettes.padded(palette) for form, palette in forms.items()}
        self.shapes = {form: (driver.game.height, WIDTH, *forms[form].shape[1:]) for form in forms}

    def read(self, form: str, out: np.ndarray | None) -> np.ndarray | None:
        """Return the screen as a new array, or else write it to `out` and return None."""
        shape = self.shapes[form]
        target = np.empty(shape, np.uint8) if out is None else checked_buffer(out, shape)
        if self._averaged:
            self._palettes[form].take(self._blended(), axis=0, out=target)
        else:
            channels = 3 if form == "rgb" else 1
            core.convert_screen(self._driver.address, self._padded[form], channels, target)
        return target if out is None else None

    def _blended(self) -> np.ndarray:
        current, previous = self._driver.last_two_frames()
        blended: np.ndarray = _blends(self._driver.game.pal)[current >> 1, previous >> 1]
        return blended


def checked_buffer(out: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return `out`, or raise UsageError unless compiled code may fill it as uint8 of this shape."""
    if not (
        isinstance(out, np.ndarray)
        and (out.shape, out.dtype.char) == (shape, "B")
        and out.flags.carray
    ):
        raise UsageError(f"Pass a writable, contiguous uint8 array shaped {shape}, or no array.")
    return out


@functools.cache
def _blends(pal: bool) -> np.ndarray:
    """Return the palette index that is nearest to the blend of each two colors, as (128, 128).

    ALE searches for it with the two lowest bits of the blend's red, green and blue left out.
    """
    colors = palettes.of(pal)[0][::2].astype(np.int16)
    low, high = np.minimum(colors[:, None], colors), np.maximum(colors[:, None], colors)
    blends = low + (high - low) * _BRIGHTER_SHARE // 100 & ~3
    nearest: np.ndarray = 2 * np.abs(blends[:, :, None] - colors).sum(axis=3).argmin(axis=2)
    return nearest
