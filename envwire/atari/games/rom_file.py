"""Reads a ROM file, and identifies its game by the MD5 of its contents."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from envwire.atari.games.game import Game, game_of
from envwire.protocol.errors import UsageError

REMEDY = "Give the path of an unzipped ROM of a game that ALE supports."
_MAX_BYTES = 1 << 20


class Rom(NamedTuple):
    """A ROM file's contents (`image`). `name` is the game's, or else the file's."""

    name: str
    image: bytes
    md5: str
    game: Game | None  # None if the console cannot play this ROM.


def read_rom(path: Path) -> Rom:
    """Read and identify a ROM. Raise UsageError if the file cannot be read."""
    try:
        if not path.is_file():
            problem = "is not a regular file" if path.exists() else "does not exist"
            raise UsageError(f"The ROM {str(path)!r} {problem}. {REMEDY}")
        with path.open("rb") as file:
            image = file.read(_MAX_BYTES)
    except OSError as error:
        raise UsageError(f"Cannot read the ROM {str(path)!r}: {error.strerror}. {REMEDY}") from None
    md5 = hashlib.md5(image, usedforsecurity=False).hexdigest()
    game = game_of(md5)
    return Rom(game.name if game else path.stem, image, md5, game)


def checked_choice(game: str, name: str, value: int, available: Sequence[int]) -> int:
    """Return `value` if it is `available`, or raise UsageError. `name` is mode or difficulty."""
    if isinstance(value, bool | float) or value not in available:
        raise UsageError(
            f"{game} has no {name} {value!r}. Choose one of {list(available)}, or leave it out."
        )
    return int(value)
