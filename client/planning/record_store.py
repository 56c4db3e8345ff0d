"""An in-memory store of byte strings by integer key, which returns freed memory to the system."""

from __future__ import annotations

import contextlib
from array import array
from collections.abc import Iterable, Iterator

from envwire.system.memory.pages import Pages

_SEGMENT_BYTES = 1 << 20
# A segment is compacted once this share of it has been removed. A lower share wastes less memory,
# but moves records more often.
_COMPACT_AT = 0.4
# A position packs a record's segment number, offset and size into one int, which saves memory.
_OFFSET_SHIFT, _SEGMENT_SHIFT = 32, 72
_SIZE_MASK, _OFFSET_MASK = (1 << _OFFSET_SHIFT) - 1, (1 << _SEGMENT_SHIFT - _OFFSET_SHIFT) - 1


class _Segment:
    def __init__(self, size: int) -> None:
        self.memory = Pages(size)
        self.keys = array("q")  # The key of every record written here, even if removed since.
        self.used = self.removed = 0  # In bytes.


class RecordStore:
    """A log-structured store. Each segment of the log is a separate memory mapping.

    Growth adds a segment, and copies nothing. Once much of a segment has been removed, its
    remaining records are appended to the log again and the segment is unmapped. That returns the
    memory to the system, which `malloc` and `free` would not do.

    The index is updated last, and a segment is unmapped only when the index no longer points into
    it. So a KeyboardInterrupt loses no record.
    """

    def __init__(self) -> None:
        self._positions: dict[int, int] = {}
        self._segments: dict[int, _Segment] = {}
        self._newest = 0  # The number of the segment that is being filled, if that exists.

    def __len__(self) -> int:
        return len(self._positions)

    def missing(self, keys: Iterable[int]) -> list[int]:
        return [key for key in keys if key not in self._positions]

    def read(self, keys: Iterable[int]) -> Iterator[bytes]:
        segments = self._segments
        for position in map(self._positions.__getitem__, keys):
            start = position >> _OFFSET_SHIFT & _OFFSET_MASK
            stop = start + (position & _SIZE_MASK)
            yield segments[position >> _SEGMENT_SHIFT].memory[start:stop]

    def write(self, keys: list[int], records: list[bytes]) -> None:
        """Store records side by side, or raise OSError if there is no memory for them."""
        content, segment = b"".join(records), self._segments.get(self._newest)
        if segment is None or segment.used + len(content) > len(segment.memory):
            self._newest += 1
            segment = self._segments[self._newest] = _Segment(max(len(content), _SEGMENT_BYTES))
        start = segment.used
        segment.memory[start : start + len(content)] = content
        segment.used += len(content)
        segment.keys.extend(keys)
        position = self._newest << _SEGMENT_SHIFT | start << _OFFSET_SHIFT
        for key, size in zip(keys, map(len, records), strict=True):
            self._positions[key] = position | size
            position += size << _OFFSET_SHIFT

    def remove(self, keys: Iterable[int]) -> None:
        """Remove these keys' records. Keys that are not in the store are ignored."""
        removed: dict[int, int] = {}
        for key in keys:
            if position := self._positions.pop(key, 0):
                number = position >> _SEGMENT_SHIFT
                removed[number] = removed.get(number, 0) + (position & _SIZE_MASK)
        for number, size in removed.items():
            segment = self._segments[number]
            segment.removed += size
            if segment.removed >= _COMPACT_AT * segment.used:
                with contextlib.suppress(OSError):  # Out of memory: the next removal retries.
                    self._compact(number)

    def shrink_index(self) -> None:
        """Rebuild the index, because a dict does not shrink when keys are removed."""
        self._positions = dict(self._positions.items())

    def clear(self) -> None:
        self._positions, self._segments = {}, {}

    def _compact(self, number: int) -> None:
        """Move a segment's remaining records to the end of the log, and unmap the segment."""
        if number == self._newest:
            self._newest += 1
        position_of, keys = self._positions.get, self._segments[number].keys
        if live := [key for key in keys if position_of(key, 0) >> _SEGMENT_SHIFT == number]:
            self.write(live, list(self.read(live)))
        del self._segments[number]
