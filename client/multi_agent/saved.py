"""A whole multi-agent pool as bytes.

They are the magic, a u16 format, and the u32 size and CRC-32 of the JSON that follows: for each
policy, the versions that serve and those that are queued. Then come the envs, as in a pool's file.
"""

from __future__ import annotations

import json
import struct
import zlib
from typing import Any

from envwire.client.multi_agent.versions import Versions
from envwire.client.state import pool_file
from envwire.client.state.snapshot import Snapshot
from envwire.protocol.errors import SnapshotError, UsageTypeError

FORMAT = 1
MAGIC = b"ENVWSEAT"
_HEAD = struct.Struct("<8sHII")


def pack(versions: Versions, snapshots: list[Snapshot]) -> bytes:
    text = json.dumps(versions.to_data()).encode()
    head = _HEAD.pack(MAGIC, FORMAT, len(text), zlib.crc32(text))
    return head + text + pool_file.pool_to_bytes(snapshots)


def unpack(
    data: Any, name: str, num_envs: int, num_policies: int
) -> tuple[Versions, list[Snapshot]]:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise UsageTypeError(f"Pass the bytes from clone_all(), not a {type(data).__name__}.")
    data = bytes(data)
    if len(data) < _HEAD.size or not data.startswith(MAGIC):
        raise SnapshotError(
            f"{name} is no saved multi-agent pool. Pass what its save() or clone_all() made."
        )
    _, version, size, crc = _HEAD.unpack_from(data)
    if version != FORMAT:
        raise SnapshotError(
            f"{name} has format {version}; this envwire reads {FORMAT}. Upgrade it."
        )
    text = data[_HEAD.size : _HEAD.size + size]
    if zlib.crc32(text) != crc:
        raise SnapshotError(f"{name} is damaged: its checksum does not match. Use an intact copy.")
    snapshots = pool_file.pool_from_bytes(data[_HEAD.size + size :], name, num_envs)
    try:
        return Versions.from_data(json.loads(text), num_policies), snapshots
    except (TypeError, ValueError, LookupError, RecursionError):
        raise SnapshotError(
            f"{name} does not hold the versions of {num_policies} policies. Make a pool with the "
            "same policies."
        ) from None
