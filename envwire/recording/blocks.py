"""The framing of a recording: a header, and then compressed blocks that each have a checksum."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from envwire.client.state.formats import Header
from envwire.protocol import limits, values
from envwire.protocol.errors import ProtocolError, SnapshotError

HEADER = Header(b"ENVWPLAY", 1, "", "is no recording. Pass a file that make(record=...) wrote.")
SETTINGS, ENTRIES, STARTS, END = b"SETS", b"ENTR", b"STRT", b"DONE"  # The kinds of block.

# An entry's flags. The two low bits say what the env did.
STEP, RESET, RESTORE, KIND = 1, 2, 3, 3
ENDED = 4  # The episode has ended.
SAME_GAME = 8  # This reset continued the game after a lost life.
REWARDED, CHECKED = 16, 32  # The entry has an item in its block's `rewards`, or `checks`.

# The kinds of start. A start is a seed or a state, and applies before its env's next entry.
SEED = "seed"  # That entry is a reset with this seed.
RESTORED = "restored"  # That entry is a RESTORE: an episode begins in this state.
EDITED = "edited"  # The episode goes on, but the user may have changed the env.
KEYFRAME = "keyframe"  # The state that the entries lead to anyway. Play can begin here.

_HEAD = struct.Struct("<4sII")  # The kind, and the size and CRC-32 of the body.
_CRC = struct.Struct("<I")  # Of the head, so that a damaged size does not look like the file's end.
_MAX_BYTES = limits.MAX_PAYLOAD_BYTES + limits.MAX_HEADER_BYTES + 4


def pack(kind: bytes, content: Any) -> bytes:
    body = zlib.compress(values.to_blob(content), 1)
    head = _HEAD.pack(kind, len(body), zlib.crc32(body))
    return head + _CRC.pack(zlib.crc32(head)) + body


def read(file: BinaryIO, name: str) -> Iterator[tuple[bytes, Any]]:
    """Yield each block's kind and content, except for a last block that was not written in full.

    Raises SnapshotError for damage. The message calls the file `name`.
    """
    HEADER.unpack(file.read(HEADER.size), name)
    while len(head := file.read(_HEAD.size + _CRC.size)) == _HEAD.size + _CRC.size:
        place = f"the block at byte {file.tell() - len(head):,}"
        kind, size, crc = _HEAD.unpack_from(head)
        if head[_HEAD.size :] != _CRC.pack(zlib.crc32(head[: _HEAD.size])):
            raise damaged(name, f"the head of {place} does not match its checksum")
        if len(body := file.read(size)) < size:
            return
        if zlib.crc32(body) != crc:
            raise damaged(name, f"{place} does not match its checksum")
        try:
            yield kind, values.from_blob(zlib.decompressobj().decompress(body, _MAX_BYTES))
        except (zlib.error, ProtocolError):
            raise damaged(name, f"{place} cannot be read") from None


def damaged(name: str, what: str) -> SnapshotError:
    return SnapshotError(f"{name} is damaged: {what}. Use an intact copy.")
