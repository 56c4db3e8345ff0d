"""Messages on a plain byte stream: each is the sizes of its two frames, then the frames."""

from __future__ import annotations

import struct
from typing import Any, Protocol

import numpy as np

from envwire.protocol import limits
from envwire.protocol.errors import ProtocolError

_SIZES = struct.Struct("<II")
_USUAL_BYTES = 1 << 13  # Each read allocates so much.
_SMALL_BYTES = 1 << 16  # Cheaper to copy than to write apart.
SEND_BUFFER_BYTES = 4 << 20  # To ask of the kernel: a checkpoint then goes in one piece.


class Readable(Protocol):
    def recv(self, size: int, /) -> bytes: ...
    def recv_into(self, buffer: memoryview, /) -> int: ...


def pieces(frames: list[bytes]) -> list[bytes]:
    """Return the bytes to write. A large payload is not copied."""
    header, payload = frames if len(frames) == 2 else (frames[0], b"")
    front = _SIZES.pack(len(header), len(payload)) + header
    return [front, payload] if len(payload) > _SMALL_BYTES else [front + payload]


class Splitter:
    """Reads one stream's messages, in whatever portions its bytes come."""

    def __init__(self) -> None:
        self.count = 0  # Of the bytes read, but for small messages that came whole.
        self._held = bytearray()
        self._large: list[Any] = []  # A message whose payload is being read in place.
        self._missing: memoryview | None = None

    @property
    def midway(self) -> bool:
        return bool(self._held or self._large)

    def read(self, source: Readable) -> list[list[Any]] | None:
        """Read once. Return the frames of each message that is now complete, or None at the end.

        Raises ProtocolError as soon as a message announces sizes past the limits.
        """
        if self._missing is not None:
            self.count += (count := source.recv_into(self._missing))
            self._missing = self._missing[count:] if count < len(self._missing) else None
            if self._missing is not None:
                return [] if count else None
            frames, self._large = self._large, []
            return [frames]
        data, start = source.recv(_SMALL_BYTES if self._held else _USUAL_BYTES), _SIZES.size
        if not self._held and len(data) > start:  # Nearly always one small message, whole.
            header, payload = _SIZES.unpack_from(data)
            if start + header + payload == len(data) and not (header and payload):
                return [[data[start:]] if header else [b"", data[start:]]]
        self._held += data
        self.count += len(data)
        return self._split() if data else None

    def _split(self) -> list[list[Any]]:
        held, start, messages = self._held, _SIZES.size, []
        while len(held) >= start:
            header, payload = _SIZES.unpack_from(held)
            if header > limits.MAX_HEADER_BYTES or payload > limits.MAX_PAYLOAD_BYTES:
                raise ProtocolError(f"Frames of {header:,} and {payload:,} bytes are too large.")
            middle, end = start + header, start + header + payload
            if len(held) < middle:
                break
            first, second = bytes(held[start:middle]), bytes(held[middle:end])
            del held[:end]
            if len(second) == payload:
                messages.append([first, second] if payload else [first])
            else:
                whole = np.empty(payload, np.uint8).data
                whole[: len(second)] = second
                self._large, self._missing = [first, whole.toreadonly()], whole[len(second) :]
        return messages
