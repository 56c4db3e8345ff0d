"""A bell wakes a process that sleeps: it is a descriptor, to which the ringer writes a count."""

from __future__ import annotations

import ctypes
import os
import select

_libc = ctypes.CDLL(None, use_errno=True)
WRITE = ctypes.cast(_libc.write, ctypes.c_void_p).value  # For generated code to ring with.


def create() -> int:
    descriptor: int = _libc.eventfd(0, os.O_CLOEXEC | os.O_NONBLOCK)
    if descriptor < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return descriptor


def listen(poller: select.epoll, bell: int) -> None:
    """Each ring ends one wait, and the bell need never be read."""
    poller.register(bell, select.EPOLLIN | select.EPOLLET)
