"""Memory that keeps its address, and so its arrays, while it changes whom it is shared with."""

from __future__ import annotations

import mmap
import os

from envwire.system import host
from envwire.system.files import closer
from envwire.system.memory import mapping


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
        pages = super().__new__(cls, mapping.ZEROS, max(size, 1), mmap.MAP_PRIVATE)
        pages.address = mapping.address_of(pages)
        return pages

    def share_anew(self, name: str) -> None:
        """Move to a file that nobody has yet. Whoever has the last one can no longer write here."""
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
        """Be private zeros again."""
        mapping.map_at(self.address, len(self), mapping.ZEROS, mmap.MAP_PRIVATE)
        self._close_file()

    def discard(self) -> None:
        """Return the memory to the system, and stay shared if it is. The content is undefined."""
        if self.descriptor is None:
            self.clear()
        else:
            host.free_pages(self.descriptor, 0, len(self))

    def _close_file(self) -> None:
        if self.descriptor is not None:
            self.descriptor = None
            self._close()
