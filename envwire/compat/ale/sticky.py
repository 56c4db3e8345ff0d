"""ALE's own random draws for sticky actions.

In each frame ALE draws a number for each of two players from a Mersenne Twister ("twister"). The
first player's previous action is repeated if the first number is below the probability.
"""

from __future__ import annotations

import math

import numpy as np

from envwire.atari.console.states import rng

_MOST_AHEAD = 4096


def threshold_of(probability: float) -> int:
    """Return the number below which a draw is sticky. ALE keeps the probability as a float32."""
    return math.ceil(float(np.float32(probability)) * 2**32)


class Draws:
    """One env's twister, with a list of its next draws, which is fast to read from Python."""

    def __init__(self, twister: bytes) -> None:
        self._generator = np.random.MT19937(0)
        self.left: list[int] = []  # In reverse order, so that `pop` gives the next.
        self.restore(twister)

    def restore(self, twister: bytes) -> None:
        self._at_fill, self._filled = twister, 0
        self.left.clear()

    def fill(self) -> None:
        """Draw ahead: little at first, as a planner soon restores again, and then more."""
        self._at_fill, self._filled = self.state(), min(8 * self._filled or 64, _MOST_AHEAD)
        rng.advanced(self._at_fill, 0, self._generator)
        self.left[:] = self._generator.random_raw(self._filled)[::-1].tolist()

    def state(self) -> bytes:
        """Return the twister as it is before the next draw."""
        if not (used := self._filled - len(self.left)):
            return self._at_fill
        return rng.packed(rng.advanced(self._at_fill, used, self._generator))
