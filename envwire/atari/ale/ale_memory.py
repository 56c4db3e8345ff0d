"""Reads and writes the parts of ALE's emulator state that are reachable only through its memory.

ALE's `restoreState` leaves out the following, and its Python API gives no access to any of it:

- Both frame buffers. They alternate and are never cleared, so a frame that ends early shows rows
  from two frames before (amidar, koolaid, trondead, tic_tac_toe_3d).
- Whether a frame is half drawn, and where the next pixel goes. qbert and tetris start mid-frame.
  Without these, a restored game runs different cycles, and repeated restores overrun the buffer.
- The pixel masks of the six objects (two players, two missiles, the ball and the playfield). A mask
  decides its object's pixels and collisions until the game next moves that object.
- Which ROM slices an E0 cartridge has mapped in (jamesbond, montezuma_revenge, tutankham). ALE
  saves their numbers, but does not map them on a restore.
- A few fields of individual games, listed in `_UNSAVED`.

With `AleInternals`, a restore is exact without any replay, and playing is no slower. The class
knows the layout of ale-py 0.12.1 only, and checks that layout before its first write.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import struct
import threading
from collections.abc import Iterator

import numpy as np
from ale_py import ALEInterface

from envwire.atari.ale import ale_layout
from envwire.atari.ale.ale_layout import mangled, symbol, unknown_build
from envwire.atari.console.states.ale_machine import BLANK_MASK
from envwire.atari.console.states.format1 import masks_are_valid
from envwire.system import host, meters

# Fields that ALE saves wrongly or not at all: game -> (owning object, byte offset, length). "rules"
# is the game's `RomSettings` object. The list was found by passing every byte of every game's
# object through a save and a load.
_UNSAVED = {
    "atlantis2": ("rules", 0x14, 4),  # Lives.
    "chopper_command": ("rules", 0x08, 1),  # Whether the game has begun, and so can end.
    "hangman": ("rules", 0x0C, 8),  # The last two readings of the timer that ends the game.
    "miniature_golf": ("rules", 0x08, 20),  # Five counters behind the reward, saved as booleans.
    "pitfall2": ("cartridge", 0x5170, 8),  # The phase of the music chip, saved truncated.
    "video_checkers": ("rules", 0x10, 1),  # Whether the mode reverses the reward.
    "video_cube": ("rules", 0x14, 8),  # The last two readings of the timer that ends the game.
}

_OTHER_NOOP = 18  # The second player's NOOP action.
_loading = threading.Lock()


class AleInternals:
    """Views of the hidden state of an `ALEInterface`, valid until it loads another ROM."""

    _MASK_TABLES = ("BallMask", *["MissleMask"] * 2, *["PlayerMask"] * 2, "Playfield")

    def __init__(self, ale: ALEInterface, game: str) -> None:
        self._ale = ale  # Keeps alive the memory that the views below point into.
        self._tables = [_tia_table(f"our{name}Table") for name in self._MASK_TABLES]
        self._blank = _tia_table("ourDisabledMaskTable")

        # nanobind stores the C++ object's offset right after the Python object's header.
        interface = id(ale) + ctypes.c_int32.from_address(id(ale) + object.__basicsize__).value
        self._environment = _pointer_at(interface + 0x18)
        console = _pointer_at(_pointer_at(interface) + 0x28)  # theOSystem->myConsole
        tia = _pointer_at(console + 0x28) - 0x10  # This pointer is to the TIA's second base class.
        if not _is_instance(tia, "TIA"):
            raise unknown_build()
        self.tia = ale_layout.Tia.from_address(tia)

        screen = ale.getScreen()
        has_masks = masks_are_valid(self.mask_offsets())
        if not (has_masks and _read(self.tia.current, screen.size) == screen.tobytes()):
            raise unknown_build()
        self.buffers: dict[int, np.ndarray] = {
            address: _view(address, screen.size).reshape(screen.shape)
            for address in (self.tia.current, self.tia.other)
        }

        owner, offset, size = _UNSAVED.get(game, ("rules", 0, 0))
        self._cartridge = _pointer_at(self.tia.system + ale_layout.System.cartridge.offset)
        owners = {"rules": _pointer_at(interface + 0x10), "cartridge": self._cartridge}
        self.unsaved = _view(owners[owner] + offset, size)

        self._slice_mappers = []
        if _is_instance(self._cartridge, "CartridgeE0"):
            method = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint16)
            self._slice_mappers = [
                method(symbol(mangled("CartridgeE0", name, "t")))
                for name in ("segmentZero", "segmentOne", "segmentTwo")
            ]

    def map_slices(self, saved: bytes) -> None:
        """For an E0 cartridge, map in the ROM slices that ALE's serialized state `saved` names."""
        if self._slice_mappers:
            numbers = struct.unpack_from("<4x3I", saved.rpartition(b"CartridgeE0")[2])
            for map_slice, number in zip(self._slice_mappers, numbers, strict=True):
                map_slice(self._cartridge, number % 8)

    def mask_offsets(self) -> tuple[int, ...]:
        """Return the six mask pointers as table offsets, which are valid in any process."""
        pairs = zip(self.tia.masks, self._tables, strict=True)
        return tuple(BLANK_MASK if mask == self._blank else mask - table for mask, table in pairs)

    def set_masks(self, offsets: tuple[int, ...]) -> None:
        """Set the six mask pointers from what `mask_offsets` returned."""
        pairs = zip(offsets, self._tables, strict=True)
        self.tia.masks[:] = [self._blank if at == BLANK_MASK else table + at for at, table in pairs]

    def play_uncounted(self, action: int) -> None:
        """Play one frame as ALE does during a reset, without advancing the frame numbers.

        Unlike ALE's `act`, this takes any action code, and plays even after game over.
        """
        kinds = ctypes.c_void_p, *[ctypes.c_int] * 2, *[ctypes.c_float] * 2, ctypes.c_size_t
        emulate = symbol("_ZN3ale17StellaEnvironment7emulateENS_6ActionES1_ffm")
        ctypes.CFUNCTYPE(None, *kinds)(emulate)(self._environment, action, _OTHER_NOOP, 1, 1, 1)


@contextlib.contextmanager
def without_blend_tables() -> Iterator[None]:
    """Stop ALE from computing its `color_averaging` tables, which take most of a ROM's load time.

    The function that computes them is redirected for the whole process, so load one ROM inside this
    context and do nothing else.
    """
    if not ale_layout.is_known_version():
        raise unknown_build()
    with _loading:
        slots = _got_entries("_ZN3ale13PhosphorBlend18makeAveragePaletteEv")
        before = [slot.value for slot in slots]
        try:
            for slot in slots:  # Any harmless function will do as the replacement.
                slot.value = ctypes.cast(ctypes.CDLL(None).getpid, ctypes.c_void_p).value or 0
            yield
        finally:
            for slot, value in zip(slots, before, strict=True):
                slot.value = value


@functools.cache
def _got_entries(name: str) -> list[ctypes.c_size_t]:
    """Return the global offset table's entries through which ALE calls one of its own functions."""
    found: list[ctypes.c_size_t] = []
    for span in meters.writable_mappings(ale_layout.LIBRARY):
        places = np.flatnonzero(_view(span.start, len(span)).view(np.uint64) == symbol(name))
        found += [ctypes.c_size_t.from_address(span.start + 8 * int(place)) for place in places]
    return found


def _is_instance(address: int, name: str) -> bool:
    """Return whether the C++ object at `address` is of the class `name`."""
    return _pointer_at(address) == ale_layout.vtable_of(name)


def _tia_table(name: str) -> int:
    return symbol(mangled("TIA", name))


def _view(address: int, size: int) -> np.ndarray:
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


def _read(address: int, size: int) -> bytes:
    """Copy memory through the kernel, so that a bad address raises an error instead of crashing."""
    with open(host.memory_file("probe"), "r+b", buffering=0) as file:
        try:
            file.write((ctypes.c_char * size).from_address(address))
        except OSError:
            raise unknown_build() from None
        return os.pread(file.fileno(), size, 0)


def _pointer_at(address: int) -> int:
    return int.from_bytes(_read(address, 8), "little")
