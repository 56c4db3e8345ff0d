"""Reproduces ALE's two random generators, as far as they affect a game.

Both are Mersenne Twisters ("twisters"), and their draws matter only during a reset:

- The hardware's twister has a fixed seed, and gives the RAM and the timer their initial values.
  Its state follows from the number of resets, so only that number is stored.
- The environment's twister serves ALE's sticky actions, which are off. It matters only in a game
  whose menu holds Select for a random time, and is stored only for such a game.
"""

from __future__ import annotations

import functools
import struct
from typing import NamedTuple

import numpy as np

from envwire.atari.console.machine import RAM_BYTES
from envwire.atari.games.game import Game

CONSOLE_SEED = 4_753_849
# The seed that Gymnasium's `reset(seed=0)` passes to ALE.
ENVIRONMENT_SEED = int(np.random.SeedSequence(0).generate_state(2).view(np.int32)[1])
WORDS = 624
TWISTER = struct.Struct(f"<{WORDS + 1}I")  # A twister as bytes: its words, then its position.
DRAWS_PER_FRAME = 2  # Draws from the environment's twister for each frame that an agent plays.

_MAX_DRAWS = 1 << 30  # Advancing a twister this far takes a few seconds.
_BLOCK = 1 << 16  # The hardware's draws are computed and cached in blocks of this size.
# `loadROM` resets the hardware twice before its final reset, which is reset number 0.
_RESETS_WHILE_LOADING = 2


class RngState(NamedTuple):
    """The stored state of both generators."""

    resets: int = 0  # The number of resets since the ROM was loaded.
    twister: bytes = b""  # The environment's twister, or empty unless `uses_env_rng`.
    frames: int = 0  # The value of `Machine.frames` at which `twister` was saved.

    def is_valid(self, game: Game) -> bool:
        """Return whether the twister is well formed, and the number of resets is within bounds."""
        return draws_before(game, self.resets) <= _MAX_DRAWS and (
            not self.twister
            or (len(self.twister) == TWISTER.size and TWISTER.unpack(self.twister)[-1] <= WORDS)
        )

    def env_rng_after(self, frames: int) -> np.random.MT19937:
        """Return the environment's twister as it stands when `Machine.frames` equals `frames`."""
        draws = DRAWS_PER_FRAME * ((frames - self.frames) % 2**32)
        return advanced(self.twister or seeded(ENVIRONMENT_SEED), min(draws, _MAX_DRAWS))


def uses_env_rng(game: Game, mode: int) -> bool:
    """Return whether resets in this mode draw from the environment's twister."""
    return mode != game.default_mode and any(step.longer_by_up_to for step in game.menu)


def first_ram() -> list[int]:
    """Return the random contents of the RAM at power-on."""
    return [_console_draw(index) & 0xFF for index in range(RAM_BYTES)]


def draws_of_reset(game: Game, number: int) -> list[int]:
    """Return a reset's draws: one for the timer, then one per byte of any cartridge RAM."""
    return [*map(_console_draw, range(draws_before(game, number), draws_before(game, number + 1)))]


def draws_before(game: Game, reset: int) -> int:
    """Return the number of draws from the hardware's twister before this reset."""
    each = 1 + RAM_BYTES * game.cartridge.endswith("SC")
    return RAM_BYTES + 1 + (reset + _RESETS_WHILE_LOADING) * each


@functools.cache
def seeded(seed: int) -> bytes:
    """Return a twister, as bytes, that is seeded like C++'s `std::mt19937`."""
    _, words, position, *_ = np.random.RandomState(seed % 2**32).get_state()
    return TWISTER.pack(*words, position)


def advanced(twister: bytes, draws: int) -> np.random.MT19937:
    """Return a numpy generator that continues `twister` after skipping `draws` draws."""
    *words, position = TWISTER.unpack(twister)
    made = np.random.MT19937(0)
    key = np.array(words, np.uint32)
    made.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": position}}
    made.random_raw(draws, output=False)
    return made


def packed(twister: np.random.MT19937) -> bytes:
    """Return a numpy generator's state as bytes."""
    state = twister.state["state"]
    return TWISTER.pack(*state["key"].tolist(), state["pos"])


def as_text(twister: bytes) -> bytes:
    """Format a twister as C++'s `operator<<` does, which is how ALE serializes it."""
    return " ".join(map(str, TWISTER.unpack(twister))).encode()


def _console_draw(index: int) -> int:
    """Return draw number `index` of the hardware's twister."""
    return int(_console_block(index // _BLOCK)[index % _BLOCK])


@functools.lru_cache(8)
def _console_block(number: int) -> np.ndarray:
    return advanced(seeded(CONSOLE_SEED), number * _BLOCK).random_raw(_BLOCK).astype(np.uint32)
