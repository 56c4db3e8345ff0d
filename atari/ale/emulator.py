"""One Atari console that can be cloned and restored exactly, at any moment.

It adds to ALE's own state the parts that `ale_memory` reaches.

A state is laid out as follows. Numbers are little-endian.

    offset  bytes  content
         0      2  format version, 1
         2     16  MD5 of the ROM
        18      4  mode
        22      4  difficulty
        26      8  resets since the ROM was loaded, which stand for the console's random generator
        34      1  whether a frame is half drawn
        35      1  whether its undrawn rows have been grayed
        36      4  position of the next pixel in the current frame buffer
        40     24  six int32 byte offsets of the masks in their tables (ball, missiles 0 and 1,
                   players 0 and 1, playfield); -1 for the blank mask
        64      4  A, the length of ALE's part
        68      A  `ALEState.serialize()`, with the console's random generator as an empty string
                U  the game's fields that ALE does not save; none for most games
            H * W  the current frame buffer, as palette indices
            H * W  the other frame buffer XOR the current one, which compresses better
                4  CRC-32 of all that precedes the frame buffers, then of their sum as uint64 words

The checksum catches damage, not forgery. ALE's parser trusts what it is given, so `ale_state`
checks its part first.
"""

from __future__ import annotations

import functools
import hashlib
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ale_py import ALEInterface, ALEState, LoggerMode

from envwire.atari.ale import fast_core
from envwire.atari.ale.ale_layout import unknown_build
from envwire.atari.ale.ale_memory import Internals, without_blend_tables
from envwire.atari.ale.ale_state import StateCheck
from envwire.protocol.errors import SnapshotError, UsageError
from envwire.system import memfd

FORMAT_VERSION = 1

_HEADER = struct.Struct("<H16sIIQ??I6iI")
_UINT = struct.Struct("<I")
_LAST_ACTION = 17
_MAX_ROM_BYTES = 1 << 20

# In `ALEState.serialize()`: the mode and difficulty, the length of the console's state, and the
# length of the text of the console's random generator.
_ALE_MODE_AT, _ALE_CONSOLE_AT, _ALE_GENERATOR_AT = 16, 24, 78
_GENERATOR_WORDS = 624
# Winding the generator this far takes a few seconds. A reset draws one number in most games.
_MAX_DRAWS = 1 << 30

# With sticky actions off, ALE's own generator matters only in these modes, where it decides for
# how long a reset holds the select switch.
_RANDOM_MODES = {("adventure", 1), ("adventure", 2)}
# What Gymnasium's `reset(seed=0)` hands to ALE.
_ALE_SEED = int(np.random.SeedSequence(0).generate_state(2).view(np.int32)[1])

_check_like = functools.lru_cache(128)(StateCheck)  # Making one is a sixth of loading a game.


class Emulator:
    """A single-player Atari game, without sticky actions or a frame cap.

    Screens hold palette indices; `rgb_palette` and `gray_palette` turn them into ALE's colors.
    A new emulator stands where `loadROM` leaves it: call `restart` to apply mode and difficulty.
    """

    def __init__(
        self, rom: Path, *, mode: int | None = None, difficulty: int | None = None
    ) -> None:
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self._ale = ale = ALEInterface()
        ale.setFloat("repeat_action_probability", 0.0)
        ale.setInt("max_num_frames_per_episode", 0)
        ale.setInt("random_seed", _ALE_SEED)
        self._game, self._digest = _load_rom(ale, Path(rom))
        modes, difficulties = ale.getAvailableModes(), ale.getAvailableDifficulties()
        default = ale.cloneState()  # Not always on offer: backgammon's difficulty is not.
        self._modes = {*modes, default.getCurrentMode()}
        self._difficulties = {*difficulties, default.getDifficulty()}
        if mode is not None:
            ale.setMode(self._checked("mode", mode, modes))
        if difficulty is not None:
            ale.setDifficulty(self._checked("difficulty", difficulty, difficulties))

        height, width = ale.getScreenDims()
        self.screen_shape: tuple[int, int] = (height, width)
        self.minimal_actions = tuple(action.value for action in ale.getMinimalActionSet())
        self.rom_md5 = self._digest.hex()

        self._act, self._game_over = ale.act, ale.game_over
        self._internals = Internals(ale, self._game)
        self._tia, self._buffers = self._internals.tia, self._internals.buffers
        self.compiled = fast_core.install(self._tia)
        self._resets = 0
        self._generator_is_stale = False
        self._mode = ale.cloneState().getCurrentMode()

        self._first_generator = _generator_numbers(ale)
        loaded = self.clone()
        self.restart(fresh=False)
        self._fresh = self.clone()
        self._check = _check_like(_ale_part(self._fresh))
        drawn = _generator_numbers(ale)[-1] - self._first_generator[-1]
        self._draws_per_reset = drawn % _GENERATOR_WORDS
        self._load(loaded)  # Measuring plays a frame, and some modes are over right after a reset.
        self.rgb_palette, self.gray_palette = self._internals.measure_palettes()
        self._load(loaded)

    def restart(self, fresh: bool) -> None:
        """Start a new game: the first one after loading the ROM if `fresh`, else the next one.

        A console keeps its RAM through a reset, so the next game may depend on the last.
        """
        if fresh:
            self._load(self._fresh)
            return
        if self._generator_is_stale:
            draws = self._resets * self._draws_per_reset
            self._load(self.clone(), _generator_text(self._first_generator, draws))
        self._ale.reset_game()
        self._resets += 1

    def play(self, codes: bytes, screens: np.ndarray) -> tuple[int, int, bool]:
        """Play one frame per action code, up to game over. Return (reward, frames, game over).

        `screens`, uint8 (2, H, W), receives the frame before the last, then the last. After a
        single frame or at game over both are the last. A game that is already over plays none.
        """
        if not codes or max(codes) > _LAST_ACTION:  # ALE exits the process on an unknown code.
            raise UsageError(
                f"Cannot play the action codes {list(codes[:20])}. Give at least one, each from 0 "
                f"to {_LAST_ACTION}."
            )
        # Plain ints and no keywords take the cheapest way through ALE's bindings.
        act, game_over = self._act, self._game_over
        reward = frames = 0
        before_last = len(codes) - 1
        over = game_over()
        for code in codes:
            if over:
                break
            reward += act(code)
            over = game_over()
            frames += 1
            if frames == before_last:
                screens[0] = self._buffers[self._tia.current]
        if over or not before_last:
            screens[:] = self._buffers[self._tia.current]
        else:
            screens[1] = self._buffers[self._tia.current]
        return reward, frames, over

    def screen(self, out: np.ndarray) -> None:
        """Write the palette indices now shown to `out`, uint8 (H, W)."""
        # `getScreen` returns a copy made after the last frame played, which a restore leaves stale.
        out[:] = self._buffers[self._tia.current]

    def ram(self, out: np.ndarray) -> None:
        """Write the console's RAM to `out`, uint8 (128,)."""
        self._ale.getRAM(out)

    def lives(self) -> int:
        return self._ale.lives()

    def frame_number(self) -> int:
        """Count this game's frames as ALE's frame cap does, with any that its reset played."""
        return self._ale.getEpisodeFrameNumber()

    def clone(self) -> bytes:
        """Return the whole state, as laid out at the top of this module."""
        state = self._ale.cloneState(include_rng=(self._game, self._mode) in _RANDOM_MODES)
        # The generator's 7 KB of digits neither compress nor parse quickly.
        saved = _with_generator(state.serialize(), b"")
        header = _HEADER.pack(
            FORMAT_VERSION,
            self._digest,
            self._mode,
            state.getDifficulty(),
            self._resets,
            self._tia.half_drawn,
            self._tia.grayed,
            self._tia.cursor - self._tia.current,
            *self._internals.mask_offsets(),
            len(saved),
        )
        front = header + saved + self._internals.unsaved.tobytes()
        current = self._buffers[self._tia.current]
        pixels = np.empty((2, *self.screen_shape), np.uint8)
        pixels[0] = current
        np.bitwise_xor(current, self._buffers[self._tia.other], out=pixels[1])
        return b"".join((front, pixels.data, _checksum(front, pixels)))

    def restore(self, state: bytes) -> None:
        """Continue from a `clone` of any emulator of this ROM, in the mode that it was playing.

        Raises SnapshotError, with nothing changed, if the state is damaged or of another ROM.
        """
        self._verify(state)
        self._load(state)

    def _checked(self, name: str, value: int, available: list[int]) -> int:
        if isinstance(value, bool | float) or value not in available:
            raise UsageError(
                f"{self._game} has no {name} {value!r}. Choose one of {available}, or leave it out."
            )
        return int(value)

    def _verify(self, state: bytes) -> None:
        if len(state) < _HEADER.size:
            raise _damaged(f"it has only {len(state)} bytes")
        header = _Header.of(state)
        if header.version != FORMAT_VERSION:
            raise SnapshotError(
                f"The emulator state is in format {header.version}; this envwire reads format "
                f"{FORMAT_VERSION}. Restore it with the envwire that saved it."
            )
        if header.digest != self._digest:
            raise SnapshotError(
                f"The emulator state is not from this ROM of {self._game}. Restore it in an env of "
                "the game that it was taken from."
            )
        pixels_at = _HEADER.size + header.saved_bytes + self._internals.unsaved.size
        size = pixels_at + 2 * self.screen_shape[0] * self.screen_shape[1] + _UINT.size
        if len(state) != size:
            raise _damaged(f"it has {len(state)} bytes, not {size}")
        if state[-_UINT.size :] != _checksum(state[:pixels_at], self._pixels(state)):
            raise _damaged("its checksum is wrong")
        if (
            not self._check.passes(_ale_part(state), header.half_drawn, header.cursor)
            or header.mode not in self._modes
            or header.difficulty not in self._difficulties
            or (header.mode, header.difficulty)
            != struct.unpack_from("<II", state, _HEADER.size + _ALE_MODE_AT)
            or header.resets * self._draws_per_reset > _MAX_DRAWS
            or not self._internals.can_hold(header.cursor, header.masks)
        ):
            raise _damaged("it holds values out of range")

    def _pixels(self, state: bytes) -> np.ndarray:
        count = 2 * self.screen_shape[0] * self.screen_shape[1]
        pixels = np.frombuffer(state, np.uint8, count, len(state) - _UINT.size - count)
        return pixels.reshape(2, *self.screen_shape)

    def _load(self, state: bytes, generator: bytes = b"") -> None:
        """Take on a sound state. Only a reset draws from the generator, so that can wait."""
        header = _Header.of(state)
        unsaved_at = _HEADER.size + header.saved_bytes
        saved = _ale_part(state)
        self._ale.restoreState(ALEState(_with_generator(saved, generator) if generator else saved))
        self._mode, self._resets = header.mode, header.resets
        self._generator_is_stale = not generator

        unsaved = self._internals.unsaved
        unsaved[:] = np.frombuffer(state, np.uint8, unsaved.size, unsaved_at)
        self._tia.half_drawn, self._tia.grayed = header.half_drawn, header.grayed
        self._tia.cursor = self._tia.current + header.cursor
        self._internals.set_masks(header.masks)
        self._internals.map_slices(saved)
        current, difference = self._pixels(state)
        self._buffers[self._tia.current][:] = current
        np.bitwise_xor(current, difference, out=self._buffers[self._tia.other])


class _Header(NamedTuple):
    version: int
    digest: bytes
    mode: int
    difficulty: int
    resets: int
    half_drawn: bool
    grayed: bool
    cursor: int
    masks: tuple[int, ...]
    saved_bytes: int

    @classmethod
    def of(cls, state: bytes) -> _Header:
        fields = _HEADER.unpack_from(state)
        return cls._make((*fields[:8], fields[8:-1], fields[-1]))


def _ale_part(state: bytes) -> bytes:
    (size,) = _UINT.unpack_from(state, _HEADER.size - _UINT.size)
    return bytes(state[_HEADER.size : _HEADER.size + size])


def _checksum(front: bytes, pixels: np.ndarray) -> bytes:
    # A CRC of the pixels themselves would cost as much as a frame of play.
    total = np.add.reduce(pixels.reshape(-1).view("<u8"))
    return _UINT.pack(zlib.crc32(int(total).to_bytes(8, "little"), zlib.crc32(front)))


def _damaged(reason: str) -> SnapshotError:
    return SnapshotError(
        f"The emulator state is damaged: {reason}. Restore an intact copy, or take a new snapshot."
    )


def _load_rom(ale: ALEInterface, rom: Path) -> tuple[str, bytes]:
    """Load a ROM that ALE supports, and return the game's name and the ROM's MD5."""
    remedy = "Give the path of an unmodified, unzipped ROM of a game that ALE supports."
    try:
        if not rom.is_file():
            problem = "is not a regular file" if rom.exists() else "does not exist"
            raise UsageError(f"The ROM {str(rom)!r} {problem}. {remedy}")
        with rom.open("rb") as file:
            image = file.read(_MAX_ROM_BYTES)
    except OSError as error:
        raise UsageError(f"Cannot read the ROM {str(rom)!r}: {error.strerror}. {remedy}") from None

    # ALE picks a game's rules by file name as well as by hash, so it must not see the real name.
    with open(memfd.create("rom"), "wb", buffering=0) as copy:
        copy.write(image)
        path = Path(f"/proc/self/fd/{copy.fileno()}")
        game = ALEInterface.isSupportedROM(path) if image else None
        if game is None:
            problem = "none of the single-player games that ALE knows" if image else "empty"
            raise UsageError(
                f"Cannot load the ROM {str(rom)!r}: it is {problem}. {remedy} "
                "Combat, Joust, Maze Craze and Warlords need several players: use PettingZoo's."
            )
        with without_blend_tables():
            ale.loadROM(path)
    return game, hashlib.md5(image, usedforsecurity=False).digest()


def _with_generator(saved: bytes, text: bytes) -> bytes:
    """Return ALE's serialized state with another text for the console's random generator."""
    (console_bytes,) = _UINT.unpack_from(saved, _ALE_CONSOLE_AT)
    (old_bytes,) = _UINT.unpack_from(saved, _ALE_GENERATOR_AT)
    return b"".join(
        (
            saved[:_ALE_CONSOLE_AT],
            _UINT.pack(console_bytes - old_bytes + len(text)),
            saved[_ALE_CONSOLE_AT + _UINT.size : _ALE_GENERATOR_AT],
            _UINT.pack(len(text)),
            text,
            saved[_ALE_GENERATOR_AT + _UINT.size + old_bytes :],
        )
    )


def _generator_numbers(ale: ALEInterface) -> list[int]:
    """Return the words of the console's Mersenne Twister, then its position among them."""
    saved = ale.cloneState().serialize()
    (text_bytes,) = _UINT.unpack_from(saved, _ALE_GENERATOR_AT)
    numbers = saved[_ALE_GENERATOR_AT + _UINT.size :][:text_bytes].split()
    if len(numbers) != _GENERATOR_WORDS + 1:
        raise unknown_build()
    return [int(number) for number in numbers]


def _generator_text(numbers: list[int], draws: int) -> bytes:
    """Return, in ALE's notation, the generator that `numbers` becomes after so many draws."""
    twister = np.random.MT19937(0)
    words = np.array(numbers[:-1], np.uint32)
    twister.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": numbers[-1]}}
    twister.random_raw(draws, output=False)
    state = twister.state["state"]
    return " ".join(map(str, [*state["key"].tolist(), state["pos"]])).encode()
