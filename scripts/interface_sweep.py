"""Compare envwire's `ALEInterface` with ale-py's, under sticky actions and random RAM edits.

python scripts/interface_sweep.py [GAME...]
"""

import concurrent.futures
import contextlib
import random
import sys

import ale_py
import numpy as np

from envwire.atari.ale.ale_memory import without_blend_tables
from envwire.atari.games.roms import bundled_roms
from envwire.bench.harness.bare_emulators import precompile
from envwire.compat.ale import ALEInterface
from envwire.system import host

ACTS, ACTS_PER_GAME = 10_000, 2_500
GETTERS = ["getRAM", "lives", "game_over", "game_truncated"]
GETTERS += ["getFrameNumber", "getEpisodeFrameNumber"]
SCREENS = ["getScreen", "getScreenGrayscale", "getScreenRGB"]
OFFERS = ["getScreenDims", "getLegalActionSet", "getMinimalActionSet"]
OFFERS += ["getAvailableModes", "getAvailableDifficulties"]
SETTERS = {bool: "setBool", int: "setInt", float: "setFloat"}


class Both:
    """Calls each method on both interfaces, and asserts that the results are equal."""

    def __init__(self, rom, **settings):
        ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self.ours, self.theirs = ALEInterface(), ale_py.ALEInterface()
        for key, value in settings.items():
            self.call(SETTERS[type(value)], key, value)
        self.ours.loadROM(rom)
        with contextlib.nullcontext() if "color_averaging" in settings else without_blend_tables():
            self.theirs.loadROM(rom)
        self.compare(OFFERS + GETTERS + SCREENS)

    def call(self, name, *arguments):
        ours, theirs = (getattr(each, name)(*arguments) for each in (self.ours, self.theirs))
        same = np.array_equal(ours, theirs) if type(ours) is np.ndarray else ours == theirs
        assert type(ours) is type(theirs), name
        assert same, f"{name} differs after frame {self.theirs.getFrameNumber()}"
        return ours

    def compare(self, names):
        for name in names:
            self.call(name)

    def play(self, acts, rng, edit_share=0.01):
        """Play random actions, with RAM edits and resets. Most screens are never asked for."""
        action = 0
        for count in range(1, acts + 1):
            if rng.random() < edit_share:
                self.call("setRAM", rng.randrange(128), rng.randrange(256))
            action = rng.randrange(18) if rng.random() < 0.3 else action
            self.call("act", action, rng.choice([1.0, 1.0, 1.0, 0.3]))
            self.compare(GETTERS + [rng.choice(SCREENS)] * (rng.random() < 0.2))
            if count % ACTS_PER_GAME == 0 or (self.ours.game_over() and rng.random() < 0.3):
                self.call("reset_game")
                self.compare(GETTERS + SCREENS)


def sweep(name):
    """Return whether the interfaces agreed in one game, and a line for the report."""
    precompile(name)
    rom, rng = bundled_roms()[name], random.Random(0)
    try:
        both = Both(rom, random_seed=1)
        both.play(ACTS, rng)
        # In Atlantis II, ALE compares the lives with a number that it has never set.
        truncates = name != "atlantis2"
        both = Both(rom, random_seed=2, frame_skip=3, truncate_on_loss_of_life=truncates)
        both.call("setMode", both.ours.getAvailableModes()[-1])
        both.call("setDifficulty", both.ours.getAvailableDifficulties()[-1])
        both.call("reset_game")
        both.play(ACTS // 10, rng, edit_share=0)
    except AssertionError as difference:
        return False, f"{name}: {difference}"
    return True, f"{name}: equal"


if __name__ == "__main__":
    names, equal = sys.argv[1:] or list(bundled_roms()), 0
    with concurrent.futures.ProcessPoolExecutor(host.usable_cores()) as pool:
        for same, line in pool.map(sweep, names):
            equal += same
            print(line, flush=True)
    print(f"{equal} of {len(names)} games equal")
    sys.exit(equal < len(names))
