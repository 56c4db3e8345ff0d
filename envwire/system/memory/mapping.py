"""Maps files and anonymous memory through the C library's `mmap`.

Never pass a descriptor to Python's `mmap.mmap`. It keeps a duplicate of the descriptor open, and on
macOS it first flushes the whole disk cache (F_FULLFSYNC).
"""

from __future__ import annotations

import ctypes
import mmap
import os
from typing import TypeVar

ZEROS = -1  # In place of a descriptor: anonymous memory.

_MAP_FIXED, _MAP_FAILED = 0x10, ctypes.c_void_p(-1).value
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)

_Mapping = TypeVar("_Mapping", bound=mmap.mmap)


def map_at(address: int | None, size: int, descriptor: int, flags: int) -> int:
    """Map a file or ZEROS, readable and writable, and return the address. Raises OSError.

    Any mapping at `address` is replaced atomically. With None, the system chooses the address.
    """
    flags |= _MAP_FIXED * (address is not None) | mmap.MAP_ANONYMOUS * (descriptor == ZEROS)
    mapped: int = _libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
    if mapped == _MAP_FAILED:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return mapped


def unmap(address: int, size: int) -> None:
    _libc.munmap(address, size)


def address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def map_file(descriptor: int, kind: type[_Mapping] = mmap.mmap) -> _Mapping:  # type: ignore[assignment]
    """Return a shared mapping of a whole file. The descriptor may be closed afterwards."""
    size = os.fstat(descriptor).st_size
    # A Python mmap object reserves the addresses, and the file is then mapped over them. The
    # placeholder is a shared mapping, so that `ulimit -d` does not count it.
    memory = kind(ZEROS, size)
    map_at(address_of(memory), size, descriptor, mmap.MAP_SHARED)
    return memory
