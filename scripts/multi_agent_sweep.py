"""Compare the console with PettingZoo's emulator in every variant of its 24 Atari envs.

    python scripts/multi_agent_sweep.py [ENV...]

Each variant gets long random play. Then states move from each emulator to the other, and play goes
on. It prints a line for each variant.
"""

import concurrent.futures
import sys

import numpy as np

from envwire.atari import emulators
from envwire.atari.console.translator import translation
from envwire.atari.games import multi_agent
from envwire.atari.verification import Comparison, DifferenceError
from envwire.system import host
from envwire.workers.backends.multi_agent.building import reference_emulator

FRAMES, EXCHANGES, FRAMES_PER_EXCHANGE = 100_000, 10, 200


def compare(env, options, frames=FRAMES, exchanges=EXCHANGES, translated=True):
    """Return the finished comparison of one variant, or raise DifferenceError."""
    rom = emulators.load_multi_agent_rom(env, options)
    comparison = Comparison(rom, reference=reference_emulator(env, options))
    code = translation.compiled(rom.game, rom.image) if translated else None
    comparison.add("translation" if translated else "interpreter", code)
    ale, (one, other) = comparison.ale, comparison.consoles.values()
    for trait in ("identity", "seat_names", "minimal_actions", "screen_shape"):
        assert getattr(one, trait) == getattr(ale, trait), trait
    assert (one.rgb_palette == ale.rgb_palette).all()
    assert (one.gray_palette == ale.gray_palette).all()
    comparison.play_randomly(frames, seed=0)
    for seed in range(exchanges):
        while shows_older_frames(other):
            comparison.play_randomly(1, seed, reset=False)
        one.restore(ale.clone())
        ale.restore(other.clone())
        comparison.play_randomly(FRAMES_PER_EXCHANGE, seed, reset=seed % 4 == 3)
    return comparison


def shows_older_frames(console):
    """Whether the next screens keep pixels of earlier frames, which ALE's state lacks."""
    state, screens = console.clone(), np.zeros((2, *console.screen_shape), np.uint8)
    console.play(np.zeros((2, console.game.seats), np.uint8), screens)
    undrawn = any(screen.covered == 0 for screen in console.driver.screens())
    console.restore(state)
    return undrawn


def sweep(variant):
    """Return whether the emulators agreed, and a line for the report."""
    label = " ".join([variant[0], *(f"{name}={value}" for name, value in variant[1].items())])
    try:
        comparison = compare(*variant)
    except DifferenceError as difference:
        return False, f"{label}: {difference}"
    return True, f"{label}: equal in {comparison.frames:,} frames and {comparison.resets} resets"


if __name__ == "__main__":
    envs, equal = sys.argv[1:] or multi_agent.envs(), 0
    # Some envs are variants of another, as `foozpong_v3` is of `pong_v3`. Each is played once.
    variants = {
        game: (env, options) for env in envs for game, options in multi_agent.variants(env).items()
    }
    with concurrent.futures.ProcessPoolExecutor(host.usable_cores()) as pool:
        for same, line in pool.map(sweep, variants.values()):
            equal += same
            print(line, flush=True)
    print(f"{equal} of {len(variants)} variants equal")
    sys.exit(equal < len(variants))
