"""Where the 64-bit wheel of ale-py 0.12.1 keeps the parts of its console, and what it exports."""

from __future__ import annotations

import ctypes
import functools
import sys
from ctypes import c_bool, c_int16, c_int32, c_size_t, c_uint8, c_uint16, c_uint32
from typing import Any

import ale_py

from envwire.protocol.errors import Error

VERSION = "0.12.1"
LIBRARY = str(sys.modules[ale_py.ALEInterface.__module__].__file__)


def _members(**places: tuple[int, Any]) -> Any:
    """Make a ctypes structure of the members that we need, from their offsets and types."""
    fields: list[tuple[str, Any]] = []
    end = 0
    for name, (offset, kind) in places.items():
        fields += [(f"_before_{name}", ctypes.c_char * (offset - end)), (name, kind)]
        end = offset + ctypes.sizeof(kind)
    return type("Members", (ctypes.Structure,), {"_fields_": fields})


# Pairs are for players or missiles 0 and 1. A clock is the time of a pixel, a third of a cycle.
Tia = _members(
    system=(0x08, c_size_t),
    loses_color=(0x30, c_bool),  # On PAL, after a frame with an odd number of lines.
    half_drawn=(0x31, c_bool),
    current=(0x38, c_size_t),  # The frame buffers, and the next pixel in the current one.
    other=(0x40, c_size_t),
    cursor=(0x48, c_size_t),
    left_margin=(0x50, c_uint32),
    width=(0x54, c_uint32),
    frame_clock=(0x70, c_int32),  # When the frame began.
    first_clock=(0x74, c_int32),  # From when to when it is shown.
    last_clock=(0x78, c_int32),
    drawn_to_clock=(0x7C, c_int32),
    line_clocks_left=(0x80, c_int32),
    last_frame_lines=(0x84, c_int32),
    most_lines=(0x8C, c_int32),
    shown=(0x94, c_uint8),  # One bit per object that has something to draw.
    vblank=(0x96, c_uint8),
    copies=(0x97, c_uint8 * 2),  # NUSIZ
    order=(0x99, c_uint8),  # The score and priority bits of CTRLPF.
    colors=(0x9C, c_uint32 * 4),  # Background, playfield, players; each byte four times.
    control=(0x2D0, c_uint8),  # CTRLPF
    reflected=(0x2D1, c_bool * 2),
    playfield=(0x2D4, c_uint32),
    new_graphics=(0x2D8, c_uint8 * 2),
    old_graphics=(0x2DA, c_uint8 * 2),
    missile_on=(0x2DC, c_bool * 2),
    new_ball_on=(0x2DE, c_bool),
    old_ball_on=(0x2DF, c_bool),
    motions=(0x2E0, c_uint8 * 5),  # Players, missiles, ball.
    delayed=(0x2E5, c_bool * 3),  # Players, ball.
    missile_locked=(0x2E8, c_bool * 2),
    collisions=(0x2EA, c_uint16),
    positions=(0x2EC, c_int16 * 5),
    graphics=(0x2F6, c_uint8 * 2),  # As drawn: new or old, and reflected.
    masks=(0x2F8, c_size_t * 6),  # Ball, missiles, players, playfield: one entry per pixel.
    moved_clock=(0x338, c_int32),  # Of the latest HMOVE.
    blanking=(0x33C, c_bool),  # Whether HMOVE hides this line's first pixels.
    may_blank=(0x33D, c_bool),
    starfield=(0x33E, c_bool),  # The fault that Cosmic Ark draws its stars with.
    grayed=(0x34A, c_bool),
)
Cpu = _members(
    methods=(0x00, c_size_t),
    a=(0x08, c_uint8),
    x=(0x09, c_uint8),
    y=(0x0A, c_uint8),
    sp=(0x0B, c_uint8),
    opcode=(0x0C, c_uint8),
    pc=(0x0E, c_uint16),
    negative=(0x10, c_bool),
    overflow=(0x11, c_bool),
    broke=(0x12, c_bool),
    decimal=(0x13, c_bool),
    masked=(0x14, c_bool),
    nonzero=(0x15, c_bool),
    carry=(0x16, c_bool),
    halted=(0x17, c_uint8),  # 1 at the end of a frame, 2 for good.
    system=(0x18, c_size_t),
    has_just_read=(0x424, c_bool),
)
System = _members(
    pages=(0x08, c_size_t),
    riot=(0x10, c_size_t),
    cartridge=(0x20, c_size_t),
    cpu=(0x338, c_size_t),
    tia=(0x340, c_size_t),
    cycles=(0x350, c_uint32),
    bus=(0x368, c_uint8),  # The byte last read or written.
)
Riot = _members(timer=(0x98, c_uint32), shift=(0x9C, c_uint32), set_at=(0xA0, c_int32))
# 64 addresses: memory to read and to write, or null where the device must be asked.
Page = _members(readable=(0x00, c_size_t), writable=(0x08, c_size_t), device=(0x10, c_size_t))
PAGES, PAGE_BYTES = 128, 64

# Places in the tables of virtual methods.
DEVICE_READ, DEVICE_WRITE, CPU_EXECUTE, CPU_METHODS = 8, 9, 9, 10


def unknown_build() -> Error:
    return Error(
        f"This build of ale-py {ale_py.__version__} lays out its emulator in a way that envwire "
        "does not know, so its states could not be restored exactly. Install the 64-bit wheel "
        f"from PyPI: pip install --force-reinstall --only-binary ale-py ale-py=={VERSION}"
    )


def mangled(owner: str, name: str, arguments: str = "") -> str:
    """Return the linker's name for a member of one of Stella's classes."""
    return f"_ZN3ale6stella{len(owner)}{owner}{len(name)}{name}E{arguments}"


@functools.cache
def symbol(name: str) -> int:
    library = ctypes.CDLL(LIBRARY)
    try:
        return ctypes.addressof(ctypes.c_char.in_dll(library, name))
    except ValueError:
        raise unknown_build() from None


def methods_of(name: str) -> int:
    """Return what the first word of each instance of this class holds."""
    return symbol(f"_ZTVN3ale6stella{len(name)}{name}E") + 0x10
