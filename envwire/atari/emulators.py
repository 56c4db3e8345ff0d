"""The interface that both Atari emulators implement, and the choice of an emulator for a ROM."""

from __future__ import annotations

from pathlib import Path
from typing import Protocol

import numpy as np

from envwire.atari.games.rom_file import REMEDY, Rom, read_rom
from envwire.native.settings import fallback_reason
from envwire.protocol.errors import UsageError


class Emulator(Protocol):
    """A one-player Atari game, running on envwire's console or on ALE.

    Screens hold palette indices; `rgb_palette` and `gray_palette` map them to ALE's colors. A new
    emulator is in the state that ALE has right after `loadROM`. The mode and the difficulty take
    effect at the first `restart`.
    """

    screen_shape: tuple[int, int]
    minimal_actions: tuple[int, ...]
    rgb_palette: np.ndarray
    gray_palette: np.ndarray

    def restart(self, fresh: bool) -> None:
        """Start a new game.

        The RAM survives a reset, so a game can depend on the one before. With `fresh`, the new game
        is always the first one after loading the ROM, whatever has been played since.
        """

    def play(
        self, codes: bytes, screens: np.ndarray, strength: float = 1.0
    ) -> tuple[float, int, bool]:
        """Play one frame for each action code, and stop early at game over.

        Args:
            codes: ALE's action codes, one byte per frame.
            screens: uint8 (2, H, W). Receives the second-to-last frame, then the last. After a
                single frame, or at game over, both entries are the last frame.
            strength: Scales how far each frame turns a paddle.

        Returns:
            The total reward, the number of frames played, and whether the game is over. A game
            that is already over plays no frames.
        """

    def screen(self, out: np.ndarray) -> None:
        """Write the current screen to `out`, uint8 (H, W)."""

    def ram(self, out: np.ndarray) -> None:
        """Write the 128 bytes of RAM to `out`, uint8 (128,)."""

    def lives(self) -> int:
        """Return the number of lives left, as ALE reports it."""

    def frame_number(self) -> int:
        """Return ALE's episode frame number, which includes any frames that the reset counted."""

    def clone(self) -> bytes:
        """Serialize the whole state of the emulator."""

    def restore(self, state: bytes) -> None:
        """Continue from a state that either emulator's `clone` returned for this ROM.

        The mode and the difficulty become those of the state.

        Raises:
            SnapshotError: The state is damaged, or belongs to another ROM. Nothing has changed.
        """


def load_rom(path: Path) -> Rom:
    """Read a ROM file, and raise UsageError if neither emulator can play it."""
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
    rom: Rom, kind: str = "console", *, mode: int | None = None, difficulty: int | None = None
) -> Emulator:
    """Return a new emulator for a ROM. `kind` is "console" or "ale".

    ALE is also the fallback if `games.toml` does not list the ROM, or this process cannot run
    machine code.
    """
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
