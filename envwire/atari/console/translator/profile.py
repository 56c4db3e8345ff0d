"""Watches the interpreter, to learn where a game's jumps lead and which of its code is hot."""

from __future__ import annotations

import contextlib
import ctypes
import random
from collections.abc import Iterator

import numpy as np

from envwire.atari.console import resets
from envwire.atari.console.driver import Driver, new_board
from envwire.atari.console.interpreter import VISITS_SHAPE
from envwire.atari.console.machine import OVER
from envwire.atari.games.game import Game

FRAMES = 6_000
_FRAMES_PER_ACTION = 8


@contextlib.contextmanager
def watching(driver: Driver) -> Iterator[np.ndarray]:
    """Yield the array in which the interpreter counts: see `VISITS_SHAPE`."""
    visits = np.zeros(VISITS_SHAPE, np.uint32)
    driver.console.visits = visits.ctypes.data_as(ctypes.POINTER(ctypes.c_uint32))
    try:
        yield visits
    finally:
        driver.console.visits = None


def of_random_play(game: Game, image: bytes) -> np.ndarray:
    """The result is the same every time, and so the translation depends on the ROM alone."""
    driver, rng = Driver(game, image), random.Random(0)
    driver.plug_in(new_board(game, image))  # One without a translation.
    rng_state = resets.power_on(driver, game.default_mode, 0)
    with watching(driver) as visits:
        for step in range(FRAMES // _FRAMES_PER_ACTION):
            if step == 0 or driver.machine.rule_values[OVER]:
                rng_state = resets.next_game(driver, rng_state)
            driver.play(bytes([rng.choice(game.actions)]) * _FRAMES_PER_ACTION, observed=False)
    return visits
