"""Memory that can switch between private and shared without moving, so arrays on it stay valid."""

from __future__ import annotations

import mmap
import os

from envwire.system import host
from envwire.system.files import closer
from envwire.system.memory import mapping


def sealed_file(name: str, size: int) -> int:
    """Return the descriptor of a memory file of `size` zeros that others can safely map."""
    descriptor = host.memory_file(name)
    try:
        os.ftruncate(descriptor, size)
        host.seal(descriptor)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


class Pages(mmap.mmap):
    """A memory mapping at a fixed address. It starts private and filled with zeros.

    Attributes:
        address: The address of its first byte.
        descriptor: Its memory file while it is shared, else None.
    """

    address: int
    descriptor: int | None = None

    def __new__(cls, size: int) -> Pages:
        pages = super().__new__(cls, mapping.ZEROS, max(size, 1), mmap.MAP_PRIVATE)
        pages.address = mapping.address_of(pages)
        return pages

    def share_anew(self, name: str) -> None:
        """Copy the content to a new memory file, and map that in place.

        A process that has mapped the previous file can no longer write to this memory.
        """
        descriptor = sealed_file(name, len(self))
        close = closer(self, descriptor)
        try:
            with open(descriptor, "wb", closefd=False) as file:
                file.write(self)
            mapping.map_at(self.address, len(self), descriptor, mmap.MAP_SHARED)
        except BaseException:
            close()
            raise
        self._close_file()
        self.descriptor, self._close = descriptor, close

    def clear(self) -> None:
        """Stop sharing, and replace the content with zeros."""
        mapping.map_at(self.address, len(self), mapping.ZEROS, mmap.MAP_PRIVATE)
        self._close_file()

    def _close_file(self) -> None:
        if self.descriptor is not None:
            self.descriptor = None
            self._close()
