"""Files in memory, and their seals.

Python has these only if it was built against a recent C library, and conda's is not. So they come
from the C library that is running, and the numbers from Linux's headers.
"""

from __future__ import annotations

import ctypes
import fcntl
import os

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1, 2, 4

_libc = ctypes.CDLL(None, use_errno=True)


def create(name: str) -> int:
    """Return the descriptor of an empty file. The name only shows in /proc."""
    descriptor: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return descriptor


def of_size(name: str, size: int) -> int:
    """Likewise of zeros, for good: a file that shrinks gives SIGBUS to whoever has mapped it."""
    descriptor = create(name)
    try:
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def cannot_shrink(descriptor: int) -> bool:
    """Raises OSError for a file that can have no seals."""
    return bool(fcntl.fcntl(descriptor, _F_GET_SEALS) & _F_SEAL_SHRINK)
