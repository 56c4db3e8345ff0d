"""ALE's NTSC and PAL palettes.

envwire contains none of ALE's tables. It has ALE run a small program that shows all 128 colors,
reads them off the screen, and caches the result on disk.
"""

from __future__ import annotations

import functools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from envwire.native.disk_cache import cached
from envwire.system.folders import user_folder

_WSYNC = (0x85, 0x02)  # STA WSYNC


@functools.cache
def of(pal: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the RGB and the gray value of each palette index, as uint8 (256, 3) and (256,)."""
    measured = cached(f"colors-1-{'pal' if pal else 'ntsc'}", lambda: _measure(pal))
    colors = np.frombuffer(measured, np.uint8).reshape(128, 3)
    rgb = np.repeat(colors, 2, axis=0)
    # An odd index is the gray that a PAL television shows when it loses color.
    rgb[1::2] = np.floor(colors @ [0.2989, 0.587, 0.114] + 0.5)[:, None]
    # ALE's gray for an index is the blue channel of the next entry.
    return rgb, np.append(rgb[1:, 2], np.uint8(0))


def load_as(ale: Any, image: bytes, game: str) -> None:
    """Load a ROM in ale-py's interface. For an unknown MD5, it takes the rules of `game`."""
    with tempfile.TemporaryDirectory(dir=user_folder()) as folder:
        (path := Path(folder) / f"{game}.bin").write_bytes(image)
        ale.loadROM(path)


def padded(palette: np.ndarray) -> np.ndarray:
    """Return a palette as compiled code takes it: a uint32 with the bytes of each color."""
    colors = palette.reshape(len(palette), -1)
    return np.pad(colors, ((0, 0), (0, 4 - colors.shape[1]))).view(np.uint32)


def _measure(pal: bool) -> bytes:
    """Return the RGB bytes of the 128 colors, as ALE shows them."""
    from ale_py import ALEInterface, LoggerMode

    ALEInterface.setLoggerMode(LoggerMode.Error)
    ale = ALEInterface()
    load_as(ale, _color_bars_rom(lines=312 if pal else 262), "boxing")
    indices, places = np.unique(ale.getScreen(), return_index=True)
    assert indices.tolist() == list(range(0, 256, 2))
    return bytes(ale.getScreenRGB().reshape(-1, 3)[places])


def _color_bars_rom(lines: int) -> bytes:
    """Return a ROM that draws `lines` scanlines, each in the next background color."""
    sync = (0xA9, 2, 0x85, 0, *_WSYNC, *_WSYNC, 0xA9, 0, 0x85, 0)  # Turn VSYNC on for two lines.
    # LDY #n; then in a loop: twice (INX; INX; STX COLUBK; STA WSYNC); DEY; BNE.
    stripes = (0xA0, lines // 2 - 1, *(0xE8, 0xE8, 0x86, 0x09, *_WSYNC) * 2, 0x88, 0xD0, 0x100 - 15)
    return bytes((*sync, *stripes, 0x4C, 0x00, 0xF0)).ljust(0xFFC, b"\0") + b"\x00\xf0" * 2
