"""Builds the back end of an Atari game, from an emulator loaded before the fork if there is one."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from envwire.atari.ale.emulator import Emulator
from envwire.atari.games import roms
from envwire.protocol import checks
from envwire.protocol.messages import Open
from envwire.workers.backends.console import ConsoleBackend

# A load takes 0.12 s, during which the server answers nobody, and keeps 0.5 MB.
_MAX_SPARE_PER_GAME, _MAX_SPARE = 32, 256
_spare: dict[str, list[Emulator]] = {}  # Loaded before a fork; each child uses its own copies.


def preload(game: str, count: int) -> None:
    """Keep spare emulators of a bundled game."""
    if rom := roms.bundled_roms().get(game):
        spare = _spare.setdefault(game, [])
        room = _MAX_SPARE - sum(map(len, _spare.values()))
        spare += [
            Emulator(rom) for _ in range(min(min(count, _MAX_SPARE_PER_GAME) - len(spare), room))
        ]


def check_rom(path: Path) -> None:
    """Refuse a file that the emulator cannot load."""
    Emulator(path)


def build(name: str, options: dict[str, Any], request: Open) -> ConsoleBackend:
    """`name` is a bundled game, or the path of a ROM."""
    checks.keywords("An Atari game", options, ("mode", "difficulty"))
    chosen = {k: checks.integer(k, v, 0, 255) for k, v in options.items() if v is not None}
    rom = roms.bundled_roms().get(name, Path(name))
    emulator = _spare[name].pop() if _spare.get(name) and not chosen else Emulator(rom, **chosen)
    return ConsoleBackend(emulator, rom.stem, f"rom:{emulator.rom_md5}", request)
