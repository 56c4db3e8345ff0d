"""Finds states deep in a game, in which to check the console's bytes and to measure its speed."""

from __future__ import annotations

import random

import numpy as np

from envwire.atari.console.driver import new_board
from envwire.atari.console.emulator import ConsoleEmulator
from envwire.atari.console.machine import RAM_BYTES
from envwire.atari.console.translator import translation
from envwire.atari.games.rom_file import Rom


def search(rom: Rom, rounds: int) -> tuple[list[bytes], int]:
    """Search for states that random play would not reach, as Go-Explore does.

    Each round restores a kept state and plays on from it. A state is kept if its score and lives,
    or the value of a RAM byte, are new. Return the states in the order found, and the top score.
    """
    assert rom.game is not None
    console, rng = ConsoleEmulator(rom), random.Random(0)
    console.driver.plug_in(board := new_board(rom.game, rom.image))
    translation.install(board, translation.compiled(rom.game, rom.image))
    console.restart(fresh=True)
    kept, best = [(console.clone(), 0)], (console.clone(), 0)
    seen, ram = np.zeros((RAM_BYTES, 256), bool), np.zeros(RAM_BYTES, np.uint8)
    outcomes: set[tuple[int, int]] = set()
    for _ in range(rounds):
        state, score = best if rng.random() < 0.4 else rng.choice(kept[-rng.choice([8, 10**9]) :])
        console.restore(state)
        for _ in range(4):
            codes = bytes([rng.choice(rom.game.actions)]) * rng.choice([4, 8, 32])
            reward, _, over = console.driver.play(codes, observed=False)
            score += reward
            if over:
                break
            console.ram(ram)
            if (
                not seen[np.arange(RAM_BYTES), ram].all()
                or (score, console.lives()) not in outcomes
            ):
                seen[np.arange(RAM_BYTES), ram] = True
                outcomes.add((score, console.lives()))
                kept.append((console.clone(), score))
                best = max(kept[-1], best, key=lambda each: each[1])
    return [state for state, _ in [*kept, best]], best[1]
