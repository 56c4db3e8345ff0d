"""One contiguous mapping in equal parts. Each part is unmapped when its last array is freed."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import weakref
from collections.abc import Mapping
from typing import Any

from envwire.system import host
from envwire.system.files import closer
from envwire.system.memory import mapping
from envwire.system.memory.pages import sealed_file


class SplitPages:
    """Zeroed memory in `count` parts, private or in a memory file that other processes can map.

    With several parts, `part_bytes` must be a multiple of the page size. With `file_name=None` the
    memory is private. Raises OSError if it cannot be mapped.

    Attributes:
        parts: A buffer for each part. An array on one of them keeps only that part mapped.
        whole: A buffer of all parts, which keeps them all mapped.
        descriptor: The memory file while it is shared. None if no file could be made.
    """

    def __init__(self, count: int, part_bytes: int, file_name: str | None) -> None:
        self._part_bytes, self._size = part_bytes, count * part_bytes
        self.descriptor: int | None = None
        if file_name is not None and count:
            with contextlib.suppress(OSError):  # For example under `ulimit -f` or `ulimit -n`.
                self.descriptor = sealed_file(file_name, self._size)
                self._close = closer(self, self.descriptor)
        if self.descriptor is None:
            source = mapping.ZEROS, mmap.MAP_PRIVATE
        else:
            source = self.descriptor, mmap.MAP_SHARED
        self._address = mapping.map_at(None, self._size, *source) if count else 0
        self.parts = [
            _owner_of(self._address + index * part_bytes, part_bytes) for index in range(count)
        ]
        self.whole: Any = bytearray()
        if count:
            self.whole = (ctypes.c_uint8 * self._size).from_address(self._address)
            self.whole.keeps_mapped = self.parts

    def make_private(self, needed: Mapping[int, list[range]] | None) -> None:
        """Stop sharing the memory. Arrays on it keep their addresses.

        Args:
            needed: By part, the ranges of addresses whose content must stay. They are copied into
                this process's own memory and the file is emptied, because a private mapping of any
                part of a file keeps the whole file in memory. With None, the file keeps its
                content, for other processes that still read it.
        """
        if (descriptor := self.descriptor) is None:
            return
        mapping.map_at(self._address, self._size, descriptor, mmap.MAP_PRIVATE)
        # Set this before copying: a call repeated after an interrupt must not map the file again,
        # which would discard the pages already copied.
        self.descriptor = None
        if needed is not None:
            for index in range(len(self.parts)):  # Part by part, so that memory use never doubles.
                if all(host.copy_pages(span.start, span.stop) for span in needed.get(index, ())):
                    host.free_pages(descriptor, index * self._part_bytes, self._part_bytes)
        self._close()


def _owner_of(address: int, size: int) -> Any:
    """Return a buffer of these addresses that unmaps them when it is garbage collected."""
    buffer = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(buffer, mapping.unmap, address, size).atexit = False
    return buffer
