"""Compare the console with ALE in all games.

The comparison covers long random play, every mode, and hard-to-reach states that `search` finds.

    python scripts/console_sweep.py [GAME...]

It prints a line for each game, with how much of the ROM's code was run.
"""

import concurrent.futures
import itertools
import random
import sys

import numpy as np

from envwire.atari.ale.exact import ExactAle
from envwire.atari.console.chips import bus, cartridge
from envwire.atari.console.driver import new_board
from envwire.atari.console.translator import discovery, profile, translation
from envwire.atari.games.game import game_names
from envwire.atari.games.rom_file import read_rom
from envwire.atari.games.roms import bundled_roms
from envwire.atari.search import search
from envwire.atari.verification import Comparison, DifferenceError
from envwire.system import host

FRAMES, FRAMES_PER_MODE = 100_000, 2_000
SEARCH_ROUNDS, DEEP_STATES, DEEP_STEPS = 4_000, 40, 25


def compared(rom, mode=None, difficulty=None, reference=None):
    comparison = Comparison(rom, mode, difficulty, reference)
    comparison.add("interpreter", None)
    comparison.add("translation", translation.compiled(rom.game, rom.image))
    return comparison


def play_from(comparison, states, steps):
    """Compare random play from each of `states`. The comparison's ALE must be an ExactAle."""
    rng = random.Random(0)
    for state in states:
        for emulator in (comparison.ale, *comparison.consoles.values()):
            emulator.restore(state)
        for _ in range(steps):
            comparison.step(bytes([rng.randrange(18)]) * 4)


def code_reached(board, visits):
    """Return how many instructions ran, and how many a disassembly finds by starting from them."""
    ran = {
        cartridge.rom_offset(mapped, address, board.bank_bit)
        for mapped, address in np.argwhere(visits).tolist()
        if bus.is_cartridge(address)
    }
    regions = discovery.discover(board, visits)
    found = {each.rom_offset(board, at) for each in regions for at in each.instructions}
    return len(ran), len(ran | found)


def sweep(name):
    """Check one game. Return whether the emulators agreed, and a line for the report."""
    rom = read_rom(bundled_roms()[name])
    game, visits, frames = rom.game, 0, 0

    def watched(comparison, play, *arguments):
        nonlocal visits, frames
        with profile.watching(comparison.consoles["interpreter, skipping"].driver) as counts:
            play(comparison, *arguments)
        visits, frames = visits | counts, frames + comparison.frames

    choices = list(itertools.product(game.modes, game.difficulties))
    states, score = search(rom, SEARCH_ROUNDS)
    deep = states[:: -max(len(states) // DEEP_STATES, 1)]
    case = "default"
    try:
        watched(compared(rom), Comparison.play_randomly, FRAMES, 0)
        for case in choices:
            watched(compared(rom, *case), Comparison.play_randomly, FRAMES_PER_MODE, 1)
        case = "deep states"
        watched(compared(rom, reference=ExactAle(rom)), play_from, deep, DEEP_STEPS)
    except DifferenceError as difference:
        return False, f"{name}, {case}: {difference}"
    ran, known = code_reached(new_board(game, rom.image), visits)
    return True, (
        f"{name:20} equal in {frames:9,} frames, {len(choices):3} settings; searched up to a score "
        f"of {score:7,}; ran {ran:5,} of {known:5,} instructions ({ran / known:.0%})"
    )


if __name__ == "__main__":
    names, equal = sys.argv[1:] or game_names(), 0
    with concurrent.futures.ProcessPoolExecutor(host.usable_cores()) as pool:
        for same, line in pool.map(sweep, names):
            equal += same
            print(line, flush=True)
    print(f"{equal} of {len(names)} games equal")
    sys.exit(equal < len(names))
