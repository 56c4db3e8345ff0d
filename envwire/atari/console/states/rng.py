"""Reproduces ALE's two random generators, as far as they affect a game.

Both are Mersenne Twisters ("twisters"), and their draws matter only during a reset:

- The hardware's twister has a fixed seed, and gives the RAM and the timer their initial values.
  Its state follows from the number of resets, so only that number is stored.
- The environment's twister serves ALE's sticky actions, which are off. It matters only in a game
  whose menu holds Select for a random time, and is stored only for such a game.

PettingZoo's build of ALE, for several players, has one "shared" twister for both purposes. It draws
once for each seat in each frame, so a reset depends on all earlier play.
"""

from __future__ import annotations

import functools
import struct
from typing import Any, NamedTuple

import numpy as np

from envwire.atari.console.machine import RAM_BYTES
from envwire.atari.games.game import Game

CONSOLE_SEED = 4_753_849
SHARED_SEED = 1  # Any constant would do, but 0 would seed from the time of day.
# The seed that Gymnasium's `reset(seed=0)` passes to ALE.
ENVIRONMENT_SEED = int(np.random.SeedSequence(0).generate_state(2).view(np.int32)[1])
WORDS = 624
TWISTER = struct.Struct(f"<{WORDS + 1}I")  # A twister as bytes: its words, then its position.
DRAWS_PER_FRAME = 2  # Draws from the environment's twister for each frame that an agent plays.

_MAX_DRAWS = 1 << 30  # Advancing a twister this far takes a few seconds.
_BLOCK = 1 << 16  # The hardware's draws are computed and cached in blocks of this size.
# `loadROM` resets the hardware twice before its final reset, which is reset number 0.
_RESETS_WHILE_LOADING = 2
# The shared twister is stored as its number of draws, which is far smaller. Above this number it is
# stored whole, as it would take too long to advance it from its seed.
_MAX_COUNTED_DRAWS = 1 << 28
_MILESTONE = 1 << 18  # The shared twister's state is cached at each multiple of this many draws.
_milestones: list[bytes] = []


class RngState(NamedTuple):
    """The stored state of both generators.

    For the shared twister, `resets` is instead the number of draws from its seed, and `twister` is
    empty unless that number was too large. Either describes it at `frames`.
    """

    resets: int = 0  # The number of resets since the ROM was loaded.
    twister: bytes = b""  # The environment's twister, or empty unless `uses_env_rng`.
    frames: int = 0  # The value of `Machine.frames` at which `twister` was saved.

    def is_valid(self, game: Game) -> bool:
        """Return whether the twister is well formed, and the number of resets is within bounds."""
        return self.resets <= max_resets(game) and (
            not self.twister
            or (len(self.twister) == TWISTER.size and TWISTER.unpack(self.twister)[-1] <= WORDS)
        )

    def env_rng_after(self, frames: int) -> np.random.MT19937:
        """Return the environment's twister as it stands when `Machine.frames` equals `frames`."""
        draws = DRAWS_PER_FRAME * ((frames - self.frames) % 2**32)
        return advanced(self.twister or seeded(ENVIRONMENT_SEED), min(draws, _MAX_DRAWS))

    def shared_at(self, frames: int, seats: int) -> RngState:
        """Return the shared twister's state when `Machine.frames` equals `frames`."""
        return self.shared_after(min(seats * ((frames - self.frames) % 2**32), _MAX_DRAWS), frames)

    def shared_after(self, draws: int, frames: int) -> RngState:
        """Return the shared twister's state after further draws, which end at `frames`."""
        if self.twister or self.resets + draws > _MAX_COUNTED_DRAWS:
            return RngState(0, packed(advanced(packed(self.shared_twister()), draws)), frames)
        return RngState(self.resets + draws, b"", frames)

    def shared_twister(self) -> np.random.MT19937:
        if self.twister:
            return advanced(self.twister, 0)
        while len(_milestones) <= self.resets // _MILESTONE:
            following = _milestones and packed(advanced(_milestones[-1], _MILESTONE))
            _milestones.append(following or seeded(SHARED_SEED))
        return advanced(_milestones[self.resets // _MILESTONE], self.resets % _MILESTONE)


def max_resets(game: Game) -> int:
    """Return the largest valid `RngState.resets`."""
    if game.seats > 1:
        return _MAX_COUNTED_DRAWS
    return (_MAX_DRAWS - draws_before(game, 0)) // (1 + game.cartridge.ram_bytes)


def uses_env_rng(game: Game, mode: int) -> bool:
    """Return whether resets in this mode draw from the environment's twister."""
    return mode != game.default_mode and any(step.longer_by_up_to for step in game.menu)


def first_ram(seed: int) -> list[int]:
    """Return the random contents of the RAM at power-on."""
    return [_console_draw(seed, index) & 0xFF for index in range(RAM_BYTES)]


def draws_of_reset(game: Game, number: int, seed: int = CONSOLE_SEED) -> list[int]:
    """Return a reset's draws: one for the timer, then one per byte of any cartridge RAM."""
    indices = range(draws_before(game, number), draws_before(game, number + 1))
    return [_console_draw(seed, index) for index in indices]


def draws_before(game: Game, reset: int) -> int:
    """Return the number of draws from the hardware's twister before this reset."""
    each = 1 + game.cartridge.ram_bytes
    return RAM_BYTES + 1 + (reset + _RESETS_WHILE_LOADING) * each


@functools.lru_cache(16)
def seeded(seed: int) -> bytes:
    """Return a twister, as bytes, that is seeded like C++'s `std::mt19937`."""
    _, words, position, *_ = np.random.RandomState(seed % 2**32).get_state()
    return TWISTER.pack(*words, position)


def advanced(
    twister: bytes, draws: int, reused: np.random.MT19937 | None = None
) -> np.random.MT19937:
    """Return a numpy generator, `reused` or a new one, that continues `twister` after `draws`."""
    *words, position = TWISTER.unpack(twister)
    made = reused or np.random.MT19937(0)
    key: Any = words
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


def from_text(text: bytes) -> bytes | None:
    """Parse the result of `as_text`. Return None if it is malformed."""
    words = text.split(b" ")
    if len(words) != WORDS + 1 or not all(word.isdigit() and len(word) <= 10 for word in words):
        return None
    numbers = [*map(int, words)]
    return TWISTER.pack(*numbers) if max(numbers) < 2**32 and numbers[-1] <= WORDS else None


def _console_draw(seed: int, index: int) -> int:
    """Return draw number `index` of the hardware's twister."""
    return int(_console_block(seed, index // _BLOCK)[index % _BLOCK])


@functools.lru_cache(8)
def _console_block(seed: int, number: int) -> np.ndarray:
    return advanced(seeded(seed), number * _BLOCK).random_raw(_BLOCK).astype(np.uint32)
