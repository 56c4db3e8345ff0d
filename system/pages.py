"""Memory that keeps its address, and so its arrays, while it changes whom it is shared with."""

from __future__ import annotations

import ctypes
import mmap
import os

from envwire.system import host
from envwire.system.files import closer

_MAP_FIXED = 0x10
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p


def sealed_file(name: str, size: int) -> int:
    """Return the descriptor of so many zeros in memory, which others can safely map."""
    descriptor = host.memory_file(name)
    try:
        os.ftruncate(descriptor, size)
        host.seal(descriptor)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


class Pages(mmap.mmap):
    """Starts as private zeros. `descriptor` is that of its file while it is shared."""

    address: int
    descriptor: int | None = None

    def __new__(cls, size: int) -> Pages:
        pages = super().__new__(cls, -1, max(size, 1), mmap.MAP_PRIVATE)
        pages.address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        return pages

    @classmethod
    def of_file(cls, descriptor: int, size: int) -> Pages:
        """Share a file for good. Unlike Python's mapping, this keeps no descriptor open."""
        (pages := cls(size))._map(descriptor, mmap.MAP_SHARED)
        return pages

    def share_anew(self, name: str, keep_content: bool = True) -> None:
        """Move to a file that nobody has yet. Whoever has the last one can no longer write here."""
        descriptor = sealed_file(name, len(self))
        close = closer(self, descriptor)
        try:
            if keep_content:
                with mmap.mmap(descriptor, len(self)) as copy:
                    copy[:] = self
            self._map(descriptor, mmap.MAP_SHARED)
        except BaseException:
            close()
            raise
        self._close_file()
        self.descriptor, self._close = descriptor, close

    def make_private(self) -> None:
        """Copy on write from now on, as other memory does after a fork. No one else may write."""
        if self.descriptor is not None:
            self._map(self.descriptor, mmap.MAP_PRIVATE)
            self._close_file()

    def clear(self) -> None:
        """Be private zeros again."""
        self._map(-1, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._close_file()

    def _close_file(self) -> None:
        if self.descriptor is not None:
            self.descriptor = None
            self._close()

    def _map(self, descriptor: int, how: int) -> None:
        place = ctypes.c_void_p(self.address), ctypes.c_size_t(len(self))
        access, offset = mmap.PROT_READ | mmap.PROT_WRITE, ctypes.c_long(0)
        if _libc.mmap(*place, access, how | _MAP_FIXED, descriptor, offset) != self.address:
            raise OSError(number := ctypes.get_errno(), os.strerror(number))
