"""Profiles a game in the interpreter, to find its jump targets and hot code for the translator."""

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
    """Yield an array that counts the instructions which this console interprets in the context.

    `interpreter.VISITS_SHAPE` describes the array.
    """
    visits = np.zeros(VISITS_SHAPE, np.uint32)
    driver.console.visits = visits.ctypes.data_as(ctypes.POINTER(ctypes.c_uint32))
    try:
        yield visits
    finally:
        driver.console.visits = None


def of_random_play(game: Game, image: bytes) -> np.ndarray:
    """Return the profile of `FRAMES` frames of random play.

    The seed is fixed, so that a translation depends on nothing but the ROM.
    """
    driver, rng = Driver(game, image), random.Random(0)
    driver.plug_in(new_board(game, image))  # The shared board may already have a translation.
    rng_state = resets.power_on(driver, game.default_mode, 0)
    with watching(driver) as visits:
        for step in range(FRAMES // _FRAMES_PER_ACTION):
            if step == 0 or driver.machine.rule_values[OVER]:
                rng_state = resets.next_game(driver, rng_state)
            codes = (
                bytes([rng.choice(game.actions)]) * _FRAMES_PER_ACTION for _ in range(game.seats)
            )
            driver.play(b"".join(codes), observed=False)
    return visits
