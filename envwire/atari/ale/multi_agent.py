"""Runs PettingZoo's multi-agent Atari games, on the ROMs that ale-py ships.

ale-py has no second player, so these games run on PettingZoo's own build of ALE. PettingZoo's env
chooses the ROM and the mode. This module then steps that ALE directly, by PettingZoo's rules, which
avoids PettingZoo's RGB copy of every frame.
"""

from __future__ import annotations

import ctypes
import hashlib
import re
import struct
import sys
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from envwire.atari.ale.state_check import StateCheck
from envwire.atari.games import roms
from envwire.protocol.errors import SnapshotError, UsageTypeError
from envwire.protocol.rows import RAM_BYTES

_FORMAT = 1
_HEADER = struct.Struct("<H8sI")  # The format, a hash of the game and mode, a CRC of the rest.
_RESERVED_OPTIONS = {"obs_type", "seed", "full_action_space", "max_cycles", "render_mode"}
_GRAY = (0.2989, 0.587, 0.114)  # The weights of red, green and blue in a gray.
# Matches a serialized state of PettingZoo's ALE. The groups are: four paddles and two frame
# numbers; the mode and difficulty; the size of the rest; ALE's `System` (the bus) up to its cycle
# count; the chips; the length of the random generator's text; that text; the game's own counters.
_STATE = re.compile(
    rb"(?s)(.{24})(.{8})(.{4})(.{40}\x06\0\0\0System.{4})(.*?)(..\0\0)"
    rb"((?:\d{1,10} ){624}\d{1,3})(.*)"
)
_NO_GENERATOR = struct.pack("<3I", 0xBAD1BAD2, 0, 0)  # How ale-py ends a state with no generator.


def pettingzoo_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords for PettingZoo's env: the user's `options`, and those that we set."""
    for name in _RESERVED_OPTIONS & options.keys():
        raise UsageTypeError(f"{name} is not for the game to decide. Use the pool's own settings.")
    folder = next(iter(roms.bundled_roms().values())).parent
    # As in one-player games, the pool's seed affects sticky actions and no-ops, never the emulator.
    # So ALE's seed is fixed. It is 1, because 0 would seed from the time of day.
    return {"auto_rom_install_path": str(folder), "seed": 1, "obs_type": "ram"} | options


class MultiAgentEmulator:
    """An `Emulator` for a game with several players. A seat is one player's place in the game.

    A state consists of a header, a flag for each seat that is still alive, the RAM, the screen and
    ALE's own state. The RAM and the screen are stored because, after a restore, ALE would go on
    returning the RAM and the screen that it had before the restore.
    """

    kind = "ale"

    def __init__(self, env: Any) -> None:
        self._ale = ale = env.ale
        self._library = library = sys.modules[type(ale).__module__].ale_lib
        self.seat_names = [str(agent) for agent in env.possible_agents]
        width, height = ale.getScreenDims()
        self.screen_shape = (height, width)
        self.minimal_actions = tuple(ale.getMinimalActionSet().tolist())
        rom = hashlib.md5(Path(env.rom_path).read_bytes(), usedforsecurity=False).hexdigest()
        self.identity = f"rom:{rom}:mode {env.mode}:{len(self.seat_names)} seats"
        self._identity_hash = hashlib.sha256(self.identity.encode()).digest()[:8]

        # A PAL game's screen has 250 rows or more. In both the PAL and the NTSC palette, each odd
        # entry is the gray version of the even entry before it.
        symbol = "_ZN3ale10PALPaletteE" if height >= 250 else "_ZN3ale11NTSCPaletteE"
        colors = np.array((ctypes.c_uint32 * 256).in_dll(library, symbol))
        self.rgb_palette = (colors[::2, None] >> [16, 8, 0] & 255).astype(np.uint8).repeat(2, 0)
        self.gray_palette = np.floor(self.rgb_palette @ _GRAY + 0.5).astype(np.uint8)
        self.rgb_palette[1::2] = self.gray_palette[1::2, None]

        seats = len(self.seat_names)
        # One buffer holds the alive flags, the RAM and the screen, in the order of a stored state.
        self._visible = np.zeros(seats + RAM_BYTES + height * width, np.uint8)
        alive, self._ram, screen = np.split(self._visible, [seats, seats + RAM_BYTES])
        self.alive, self._screen = alive.view(np.bool_), screen.reshape(height, width)
        self._codes, self._rewards = np.zeros((2, seats), np.intc)
        self._lives = np.zeros(max(seats, len(ale.allLives())), np.intc)
        self._env, self._first_state = env, env.clone_full_state()
        self._check = StateCheck(_in_ale_py_layout(self._first_state.tobytes()))

    def restart(self, fresh: bool) -> None:
        if fresh:
            self._env.restore_full_state(self._first_state)
        self._ale.reset_game()
        self.alive[:] = True
        self._refresh()

    def play(self, codes: Any, screens: np.ndarray, strength: float = 1.0) -> tuple[Any, int, bool]:
        """Play as `Emulator.play` does, but return one reward per seat.

        `codes` is an array of shape (frames, seats), or bytes to give all seats the same actions.
        `strength` is ignored.
        """
        library, ale, alive = self._library, self._ale.obj, self.alive
        chosen, rewards, lives = (a.ctypes.data for a in (self._codes, self._rewards, self._lives))
        total, frames = np.zeros(len(alive)), 0
        for code in codes:
            np.multiply(code, alive, out=self._codes)  # A seat that is not alive plays NOOP.
            library.actMulti(ale, chosen, rewards)
            total += self._rewards * alive
            frames += 1
            library.lives(ale, lives)
            alive &= (self._lives[: len(alive)] >= 0) & (not library.game_over(ale))
            if not alive.any():
                break
            if frames == len(codes) - 1:
                self._ale.getScreen(screens[0].reshape(-1))
        self._refresh()
        over = not alive.any()
        screens[0 if over or frames == 1 else 1 :] = self._screen
        return total, frames, over

    def _refresh(self) -> None:
        """Copy the screen and the RAM out of ALE."""
        self._library.getScreen(self._ale.obj, self._screen.ctypes.data)
        self._library.getRAM(self._ale.obj, self._ram.ctypes.data)

    def screen(self, out: np.ndarray) -> None:
        out[:] = self._screen

    def ram(self, out: np.ndarray) -> None:
        out[:] = self._ram

    def lives(self) -> int:
        return int(self._ale.lives())

    def frame_number(self) -> int:
        return int(self._ale.getEpisodeFrameNumber())

    def clone(self) -> bytes:
        body: bytes = self._visible.tobytes() + self._env.clone_full_state().tobytes()
        return _HEADER.pack(_FORMAT, self._identity_hash, zlib.crc32(body)) + body

    def restore(self, state: bytes) -> None:
        body = np.frombuffer(state[_HEADER.size :], np.uint8).copy()
        shown, saved = np.split(body, [len(self._visible)])
        if not (
            state.startswith(_HEADER.pack(_FORMAT, self._identity_hash, zlib.crc32(body.data)))
            and saved[24:32].tobytes() == self._first_state[24:32].tobytes()  # Mode and difficulty.
            and self._check.passes(_in_ale_py_layout(saved.tobytes()))
        ):
            raise SnapshotError("This is no state of this game. Use what CloneState returned.")
        self._env.restore_full_state(saved)
        self._visible[:] = shown
        self.alive[:] = shown[: len(self.alive)] != 0


def _in_ale_py_layout(state: bytes) -> bytes:
    """Rearrange a state into ale-py's layout, which `StateCheck` reads.

    Return empty bytes, which fail the check, if the state's lengths or its generator are invalid.
    """
    if not (parsed := _STATE.fullmatch(state)):
        return b""
    counts, mode, size, system, chips, text_size, text, game = parsed.groups()
    numbers = [int(word) for word in text.split()]
    if not (
        int.from_bytes(size, "little") == parsed.end() - parsed.end(3) - 8
        and int.from_bytes(text_size, "little") == len(text)
        and max(numbers) < 2**32
        and numbers[-1] < len(numbers)
    ):
        return b""
    return b"".join((counts[8:], mode, bytes(4), system, bytes(4), chips, game, _NO_GENERATOR))
