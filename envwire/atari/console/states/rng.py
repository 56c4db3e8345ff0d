"""The two Mersenne Twisters of ALE that show in a game. Only resets draw on them.

The console's has a fixed seed, and fills the RAM and the timer. The environment's serves sticky
actions, which are off, and so matters only where a menu holds Select for a random time.
"""

from __future__ import annotations

import functools
import struct
from typing import NamedTuple

import numpy as np

from envwire.atari.console.machine import RAM_BYTES
from envwire.atari.games.game import Game

CONSOLE_SEED = 4_753_849
# What Gymnasium's `reset(seed=0)` hands to ALE.
ENVIRONMENT_SEED = int(np.random.SeedSequence(0).generate_state(2).view(np.int32)[1])
WORDS = 624
TWISTER = struct.Struct(f"<{WORDS + 1}I")  # Its words, then its position among them.
DRAWS_PER_FRAME = 2  # From the environment's, for each frame that the agent plays.

_MAX_DRAWS = 1 << 30  # Winding a twister this far takes a few seconds.
_BLOCK = 1 << 16
_RESETS_WHILE_LOADING = 2  # Before the one that `loadROM` ends with, which is number 0.


class RngState(NamedTuple):
    resets: int = 0  # Since the ROM was loaded.
    twister: bytes = b""  # The environment's, in the modes where it matters,
    frames: int = 0  # as it was when so many frames had been played.

    def is_valid(self, game: Game) -> bool:
        return draws_before(game, self.resets) <= _MAX_DRAWS and (
            not self.twister
            or (len(self.twister) == TWISTER.size and TWISTER.unpack(self.twister)[-1] <= WORDS)
        )

    def env_rng_after(self, frames: int) -> np.random.MT19937:
        """Return the environment's, as it is once so many frames have been played in all."""
        draws = DRAWS_PER_FRAME * ((frames - self.frames) % 2**32)
        return advanced(self.twister or seeded(ENVIRONMENT_SEED), min(draws, _MAX_DRAWS))


def uses_env_rng(game: Game, mode: int) -> bool:
    """Say whether the environment's twister does."""
    return mode != game.default_mode and any(step.longer_by_up_to for step in game.menu)


def first_ram() -> list[int]:
    return [_console_draw(index) & 0xFF for index in range(RAM_BYTES)]


def draws_of_reset(game: Game, number: int) -> list[int]:
    """Return a draw for the timer, and one for each byte of any RAM in the cartridge."""
    return [*map(_console_draw, range(draws_before(game, number), draws_before(game, number + 1)))]


def draws_before(game: Game, reset: int) -> int:
    each = 1 + RAM_BYTES * game.cartridge.endswith("SC")
    return RAM_BYTES + 1 + (reset + _RESETS_WHILE_LOADING) * each


@functools.cache
def seeded(seed: int) -> bytes:
    """Seed a twister as C++ does."""
    _, words, position, *_ = np.random.RandomState(seed % 2**32).get_state()
    return TWISTER.pack(*words, position)


def advanced(twister: bytes, draws: int) -> np.random.MT19937:
    *words, position = TWISTER.unpack(twister)
    made = np.random.MT19937(0)
    key = np.array(words, np.uint32)
    made.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": position}}
    made.random_raw(draws, output=False)
    return made


def packed(twister: np.random.MT19937) -> bytes:
    state = twister.state["state"]
    return TWISTER.pack(*state["key"].tolist(), state["pos"])


def as_text(twister: bytes) -> bytes:
    """Write a twister as C++ does."""
    return " ".join(map(str, TWISTER.unpack(twister))).encode()


def _console_draw(index: int) -> int:
    return int(_console_block(index // _BLOCK)[index % _BLOCK])


@functools.lru_cache(8)
def _console_block(number: int) -> np.ndarray:
    return advanced(seeded(CONSOLE_SEED), number * _BLOCK).random_raw(_BLOCK).astype(np.uint32)
