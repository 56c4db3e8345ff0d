"""The interface that both Atari emulators implement, and the choice of an emulator for a ROM."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from envwire.atari.games import multi_agent, roms
from envwire.atari.games.rom_file import REMEDY, Rom, read_rom
from envwire.native.settings import fallback_reason
from envwire.protocol.errors import UsageError, suggest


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

    def play(self, codes: Any, screens: np.ndarray, strength: float = 1.0) -> tuple[Any, int, bool]:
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

    def set_ram(self, values: Mapping[int, int]) -> None:
        """Write bytes of RAM, by their address from 0 to 127."""

    def hold_ram(self, values: Mapping[int, int]) -> None:
        """From now on, write just these bytes of RAM before each frame of `play`."""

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


class MultiAgentEmulator(Emulator, Protocol):
    """A game with several players. A seat is one player's place in the game.

    `play` takes the codes as an array shaped (frames, seats), or as bytes to give all seats the
    same. It returns an array with each seat's reward. A seat that is out plays NOOP and earns
    nothing, and the game is over once all are. `lives` are the first seat's.
    """

    seat_names: list[str]
    identity: str

    @property
    def alive(self) -> np.ndarray:
        """Whether each seat is still in the game."""


def load_rom(path: Path, game: str | None = None) -> Rom:
    """Read a ROM file, and raise UsageError if neither emulator can play it.

    A ROM whose MD5 is unknown, such as a patched one, gets the rules of `game`, or else those of
    the game that the file is named after.
    """
    rom, named = read_rom(path), roms.game_name(game or "")
    if game is not None and named is None:
        near = suggest(game, roms.bundled_roms())
        raise UsageError(f"There is no game named {game!r:.80}.{near} `envwire games` lists them.")
    if rom.game is not None:
        if named not in (None, rom.name):
            raise UsageError(f"{str(path)!r} is {rom.name}, and not {named}. Leave `game` out.")
        return rom
    from envwire.atari.ale import patched, plain

    if not rom.image:
        raise UsageError(f"Cannot load the ROM {str(path)!r}: it is empty. {REMEDY}")
    if known := plain.game_in(rom.image):  # A later ale-py may know more games than we do.
        return rom._replace(name=known)
    if not (name := named or roms.game_name(path.stem)):
        raise UsageError(
            f"Cannot load the ROM {str(path)!r}: it is none of the single-player games that ALE "
            "knows. If it is a patch of one, name the file after that game, as in pong.bin, or "
            "pass game='pong' to make(). Combat, Joust, Maze Craze and Warlords need several "
            "players: use make_multi_agent()."
        )
    return rom._replace(name=name, game=patched.game_for(name, rom.image, rom.md5))


def load_multi_agent_rom(env: str, options: Mapping[str, Any]) -> Rom | None:
    """Return the ROM for one of PettingZoo's envs, or None if only PettingZoo could play it.

    `options` are PettingZoo's. Raises UsageError if they choose no variant of the game.
    """
    if env not in multi_agent.envs():
        return None
    variant = dict(options)
    folder = Path(variant.pop("auto_rom_install_path", None) or roms.bundled_folder())
    game = multi_agent.game_for(env, variant)
    # PettingZoo looks in these three places.
    paths = [folder / inner / f"{game.name}.bin" for inner in ("", "roms", f"ROM/{game.name}")]
    rom = read_rom(next(filter(Path.exists, paths), paths[0]))
    return rom._replace(name=game.name, game=game) if rom.md5 == game.md5 else None


def open_emulator(
    rom: Rom, kind: str = "console", *, mode: int | None = None, difficulty: int | None = None
) -> Emulator:
    """Return a new emulator for a ROM. `kind` is "console" or "ale".

    ALE is also the fallback if the console cannot play the ROM, or this process cannot run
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
