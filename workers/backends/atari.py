"""Builds the back end of an Atari game, on our console or on ALE."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from envwire.atari import emulators
from envwire.atari.games import roms
from envwire.protocol import checks
from envwire.protocol.messages import EMULATORS, Open
from envwire.workers.backends.atari_backend import AtariBackend


def preload(game: str) -> None:
    """Load the console's machine code, and a bundled game's start states and translated code."""
    if emulators.has_console():
        from envwire.atari.console.translator.background import translator_of

        if (path := roms.bundled_roms().get(game)) and (rom := emulators.load_rom(path)).game:
            build(game, {}, Open(envs=[], observe="reduced"))
            translator_of(rom.game, rom.image).take_from_cache()


def build(name: str, options: dict[str, Any], request: Open) -> AtariBackend:
    """Return a game's back end. `name` is a bundled game, or the path of a ROM."""
    checks.keywords("An Atari game", options, ("mode", "difficulty", "game"))
    given = {key: value for key, value in options.items() if value is not None}
    game = str(given.pop("game")) if "game" in given else None
    chosen = {key: checks.integer(key, value, 0, 255) for key, value in given.items()}
    kind = checks.choice("emulator", request.emulator or EMULATORS[0], EMULATORS)
    path = roms.bundled_roms().get(name, Path(name))
    rom = emulators.load_rom(path, game)
    emulator = emulators.open_emulator(rom, kind, **chosen)
    if kind == "console" and emulators.has_console():
        from envwire.atari.console.emulator import ConsoleEmulator
        from envwire.workers.backends.console_backend import CompiledConsoleBackend

        if isinstance(emulator, ConsoleEmulator):
            return CompiledConsoleBackend(emulator, path.stem, f"rom:{rom.md5}", request)
    return AtariBackend(emulator, path.stem, f"rom:{rom.md5}", request)
