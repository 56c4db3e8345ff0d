"""Messages on a plain byte stream: each is the sizes of its two frames, then the frames."""

from __future__ import annotations

import struct

from envwire.protocol import limits
from envwire.protocol.errors import ProtocolError

_SIZES = struct.Struct("<II")
READ_BYTES = 1 << 16  # Small enough for malloc to serve from its heap.


def join(frames: list[bytes]) -> bytes:
    header, payload = frames if len(frames) == 2 else (frames[0], b"")
    return _SIZES.pack(len(header), len(payload)) + header + payload


class Splitter:
    """Takes a stream's bytes in any portions. `held` are those of an unfinished message."""

    def __init__(self) -> None:
        self.held = bytearray()

    def feed(self, data: bytes) -> list[list[bytes]]:
        """Return the frames of each message that is now complete, or raise ProtocolError."""
        held, start = self.held, _SIZES.size
        if not held and len(data) > start:  # Nearly always one small message, whole.
            header, payload = _SIZES.unpack_from(data)
            if start + header + payload == len(data) and not (header and payload):
                return [[data[start:]] if header else [b"", data[start:]]]
        held += data
        messages = []
        while len(held) >= start:
            header, payload = _SIZES.unpack_from(held)
            if header > limits.MAX_HEADER_BYTES or payload > limits.MAX_PAYLOAD_BYTES:
                raise ProtocolError(f"Frames of {header:,} and {payload:,} bytes are too large.")
            middle, end = start + header, start + header + payload
            if len(held) < end:
                break
            with memoryview(held) as view:
                frames = [bytes(view[start:middle]), bytes(view[middle:end])]
            messages.append(frames if payload else frames[:1])
            del held[:end]
        return messages
