"""Finds out what hardware ALE gives a ROM whose MD5 it does not know, by loading it in ALE."""

from __future__ import annotations

import functools
import re
from pathlib import Path

import ale_py

from envwire.atari.console.palettes import load_as
from envwire.atari.games.cartridges import CARTRIDGES
from envwire.atari.games.game import PAL_HEIGHT, Game, patched_game
from envwire.protocol.errors import UsageError

# ALE crashes on a ROM of another size.
_SIZES = sorted({12288, 32768}.union(*(each.sizes for each in CARTRIDGES.values())))


@functools.lru_cache(64)
def game_for(name: str, image: bytes, md5: str) -> Game | None:
    """Return a ROM's `Game` under the rules of the game `name`, or None if only ALE can play it.

    That is so for a kind of cartridge that the console lacks, and for a release of a game that is
    in ALE's own database of controllers and screens, which we do not have.

    Raises:
        UsageError: No cartridge has the ROM's size.
    """
    if len(image) not in _SIZES:
        raise UsageError(
            f"The ROM for {name} has {len(image):,} bytes, and a cartridge has one of {_SIZES}. "
            "Unzip it, or apply the patch again."
        )
    if md5.encode() in Path(ale_py._ale_py.__file__).read_bytes():  # type: ignore[attr-defined]
        return None
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    ale = ale_py.ALEInterface()
    load_as(ale, image, "boxing")  # Boxing has no menu, in which a patched game could hang.
    found = re.search(rb"(?s)(.)\0\0\0Cartridge(.{1,8})", ale.cloneState().serialize())
    kind = found[2][: found[1][0] - len("Cartridge")].decode() if found else ""
    if kind not in CARTRIDGES:
        return None
    return patched_game(name, md5, kind, ale.getScreenDims()[0] == PAL_HEIGHT)
