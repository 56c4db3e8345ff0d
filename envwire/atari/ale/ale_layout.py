"""The memory layout and the exported C++ symbols of the Linux wheel of ale-py 0.12.1.

`ale_memory` uses these to reach emulator state that ALE's Python API does not expose.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from ctypes import POINTER, c_bool, c_size_t, c_uint8, c_uint16, c_uint32
from typing import Any

import ale_py

from envwire.protocol.errors import Error

VERSION = "0.12.1"
LIBRARY = str(sys.modules[ale_py.ALEInterface.__module__].__file__)


def _members(**places: tuple[int, Any]) -> Any:
    """Return a ctypes structure for some members of a C++ class, given their offsets and types."""
    fields: list[tuple[str, Any]] = []
    end = 0
    for name, (offset, kind) in places.items():
        fields += [(f"_before_{name}", ctypes.c_char * (offset - end)), (name, kind)]
        end = offset + ctypes.sizeof(kind)
    return type("Members", (ctypes.Structure,), {"_fields_": fields})


# Members of ALE's C++ classes for the video chip (TIA), the bus (System) and the CPU.
Tia = _members(
    system=(0x08, c_size_t),
    half_drawn=(0x31, c_bool),
    current=(0x38, c_size_t),  # The two frame buffers.
    other=(0x40, c_size_t),
    cursor=(0x48, c_size_t),  # The address of the next pixel to draw, in the current frame buffer.
    # Pointers to the pixel masks of the ball, the two missiles, the two players and the playfield.
    masks=(0x2F8, c_size_t * 6),
    grayed=(0x34A, c_bool),
)
System = _members(
    pages=(0x08, POINTER(c_size_t)),  # Three words for each 64 bytes of the address space.
    cartridge=(0x20, c_size_t),
    cpu=(0x338, c_size_t),
    cycle=(0x350, c_uint32),
)
RAM_IN_PAGES = 6  # The index in `System.pages` of the pointer to the RAM.
Cpu = _members(
    vtable=(0x00, c_size_t),
    **{name: (offset, c_uint8) for offset, name in enumerate(("a", "x", "y", "sp"), 0x08)},
    pc=(0x0E, c_uint16),
    flags=(0x10, c_bool * 7),  # N, V, B, D, I, not Z, C
    halted=(0x17, c_uint8),
)


def is_known_version() -> bool:
    """Return whether the installed ale-py is the build that this module describes."""
    return bool(ale_py.__version__ == VERSION) and sys.platform == "linux"


def unknown_build() -> Error:
    """Return the error to raise when ALE's memory does not match this layout."""
    return Error(
        f"This build of ale-py {ale_py.__version__} lays out its emulator in a way that envwire "
        "does not know, so its states could not be restored exactly. Install the 64-bit wheel "
        f"from PyPI: pip install --force-reinstall --only-binary ale-py ale-py=={VERSION}"
    )


def mangled(owner: str, name: str, arguments: str = "") -> str:
    """Return the mangled C++ name of a member of class `owner`, in ALE's namespace `stella`."""
    return f"_ZN3ale6stella{len(owner)}{owner}{len(name)}{name}E{arguments}"


@functools.cache
def symbol(name: str) -> int:
    """Return the address of a symbol in ALE's shared library."""
    library = ctypes.CDLL(LIBRARY)
    try:
        return ctypes.addressof(ctypes.c_char.in_dll(library, name))
    except ValueError:
        raise unknown_build() from None


def vtable_of(name: str) -> int:
    """Return the vtable pointer with which every instance of this C++ class begins."""
    return symbol(f"_ZTVN3ale6stella{len(name)}{name}E") + 0x10
