"""`Snapshot`, and its conversion to and from bytes. docs/snapshots.md describes the format."""

from __future__ import annotations

import struct
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from envwire.client.state.formats import SNAPSHOT, SNAPSHOT_KEYS
from envwire.client.state.records import Record
from envwire.protocol import limits, values
from envwire.protocol.errors import ProtocolError, SnapshotError, UsageTypeError

_CRC = struct.Struct("<I")
_MAX_BYTES = limits.MAX_PAYLOAD_BYTES + limits.MAX_HEADER_BYTES + 4


@dataclass(frozen=True, slots=True, eq=False)
class Snapshot:
    """All that decides one env's future, from `pool.clone_state`.

    A snapshot can be restored any number of times, in any pool of the same env and settings.

    Attributes:
        env: The env's name.
        identity: Identifies the env. A restore needs an env with the same identity. For an Atari
            game, it is `"rom:"` followed by the ROM's MD5.
        settings: The settings that affect the env's results.

    Examples:
        >>> import envwire
        >>> with envwire.make("pong") as pool:
        ...     obs, info = pool.reset()
        ...     data = pool.clone_state()[0].to_bytes()
        >>> envwire.Snapshot.from_bytes(data).settings["frame_skip"]
        4
    """

    env: str
    identity: str
    settings: dict[str, Any]
    _record: Record = field(repr=False)  # The client's part: the env's rows of `EnvState`.
    _state: np.ndarray = field(repr=False)  # The worker's part. Empty for a faulted env.

    def to_bytes(self) -> bytes:
        """Serialize the snapshot.

        Returns:
            Compressed, checksummed bytes, which `from_bytes` of any later envwire can read.
        """
        fields = (self.env, self.identity, self.settings, dict(self._record), self._state)
        raw = values.to_blob(dict(zip(SNAPSHOT_KEYS, fields, strict=True)))
        body = zlib.compress(raw, 6)
        data = SNAPSHOT.pack(len(raw), len(body)) + body
        return data + _CRC.pack(zlib.crc32(data))

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview) -> Snapshot:
        """Read a serialized snapshot. Nothing is unpickled.

        Args:
            data: The bytes from `to_bytes`.

        Returns:
            The snapshot.

        Raises:
            SnapshotError: The data is no snapshot, is truncated or damaged, or has a later format.
        """
        if not isinstance(data, bytes | bytearray | memoryview):
            raise UsageTypeError(f"Pass the bytes from to_bytes(), not a {type(data).__name__}.")
        try:
            saved = values.from_blob(_checked_body(bytes(data)))
            snapshot = cls(*(saved[key] for key in SNAPSHOT_KEYS))
        except (ProtocolError, zlib.error, TypeError, LookupError):
            raise _refusal("is damaged: its content cannot be read") from None
        if not (
            type(snapshot.env) is type(snapshot.identity) is str
            and type(snapshot.settings) is type(snapshot._record) is dict
            and all(type(a) is np.ndarray for a in (snapshot._state, *snapshot._record.values()))
        ):
            raise _refusal("is damaged: its fields have the wrong types")
        return snapshot


def _checked_body(data: bytes) -> bytes:
    """Check the header, size and checksum, and return the decompressed body."""
    if not SNAPSHOT.magic.startswith(data[: len(SNAPSHOT.magic)]):
        raise SnapshotError(f"This {SNAPSHOT.refusal}")
    if len(data) < SNAPSHOT.size:
        raise _refusal(f"is truncated: it has only {len(data)} bytes")
    raw_size, body_size = SNAPSHOT.unpack(data, "The snapshot")
    end = SNAPSHOT.size + body_size
    if len(data) < end + _CRC.size:
        raise _refusal(f"is truncated: it has {len(data)} of {end + _CRC.size} bytes")
    if data[end:] != _CRC.pack(zlib.crc32(data[:end])):
        raise _refusal("is damaged: its checksum does not match")
    if not 0 < raw_size <= _MAX_BYTES:
        raise _refusal(f"is damaged: it claims {raw_size:,} bytes, and the limit is {_MAX_BYTES:,}")
    return zlib.decompressobj().decompress(data[SNAPSHOT.size : end], raw_size)


def _refusal(what: str) -> SnapshotError:
    return SnapshotError(f"The snapshot {what}. Use an intact copy, saved in binary mode.")
