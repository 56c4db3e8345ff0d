"""What an emulator offers, and which one plays a ROM."""

from __future__ import annotations

from pathlib import Path
from typing import Protocol

import numpy as np

from envwire.atari.games.rom_file import REMEDY, Rom, read_rom
from envwire.native.settings import fallback_reason
from envwire.protocol.errors import UsageError


class Emulator(Protocol):
    """A one-player game. Screens hold palette indices, and the palettes give ALE's colors.

    A new one stands where ALE's `loadROM` leaves it: `restart` applies mode and difficulty.
    """

    screen_shape: tuple[int, int]
    minimal_actions: tuple[int, ...]
    rgb_palette: np.ndarray
    gray_palette: np.ndarray

    def restart(self, fresh: bool) -> None:
        """Start a new game: the first one after loading the ROM if `fresh`, else the next one."""

    def play(
        self, codes: bytes, screens: np.ndarray, strength: float = 1.0
    ) -> tuple[float, int, bool]:
        """Play one frame per action code, up to game over. Return (reward, frames, game over).

        `screens`, uint8 (2, H, W), receives the frame before the last, then the last. After a
        single frame or at game over both are the last. A game that is already over plays none.
        `strength` scales how far a frame turns a paddle.
        """

    def screen(self, out: np.ndarray) -> None:
        """Write what is now shown to `out`, uint8 (H, W)."""

    def ram(self, out: np.ndarray) -> None:
        """Write the console's RAM to `out`, uint8 (128,)."""

    def lives(self) -> int: ...

    def frame_number(self) -> int:
        """Count this game's frames as ALE's frame cap does, with any that its reset played."""

    def clone(self) -> bytes: ...

    def restore(self, state: bytes) -> None:
        """Continue from a `clone` of any emulator of this ROM, in the mode that it was playing.

        Raises SnapshotError, with nothing changed, if the state is damaged or of another ROM.
        """


def load_rom(path: Path) -> Rom:
    """Refuse a file that neither emulator can play."""
    rom = read_rom(path)
    if rom.game is None:
        from envwire.atari.ale.plain import game_in

        if not (rom.image and game_in(rom.image)):
            problem = "none of the single-player games that ALE knows" if rom.image else "empty"
            raise UsageError(
                f"Cannot load the ROM {str(path)!r}: it is {problem}. {REMEDY} "
                "Combat, Joust, Maze Craze and Warlords need several players: use PettingZoo's."
            )
    return rom


def open_emulator(
    rom: Rom,
    kind: str = "console",
    *,
    mode: int | None = None,
    difficulty: int | None = None,
) -> Emulator:
    """`kind` is "console" or "ale". ALE also steps in where the console cannot run."""
    if kind == "console" and rom.game is not None and has_console():
        from envwire.atari.console.emulator import ConsoleEmulator

        return ConsoleEmulator(rom, mode, difficulty)
    from envwire.atari.ale import ale_layout
    from envwire.atari.ale.exact import ExactAle
    from envwire.atari.ale.plain import PlainAle

    exact = rom.game is not None and ale_layout.is_known_version()
    return (ExactAle if exact else PlainAle)(rom, mode, difficulty)


def has_console() -> bool:
    """Load the console's machine code, and return False if this process cannot run any."""
    if fallback_reason():
        return False
    from envwire.atari.console import core  # noqa: F401

    return True
