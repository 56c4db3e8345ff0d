"""The bytes of `MultiAgentPool.clone_all` and `save`.

The header has the magic, a u16 format, and the u32 size and CRC-32 of the JSON that follows. The
JSON lists, for each policy, the versions that are playing and those that are queued. Then come the
envs, in the format of `state/pool_file.py`.
"""

from __future__ import annotations

import json
import zlib
from typing import Any

from envwire.client.multi_agent.versions import PolicyVersions
from envwire.client.state import pool_file
from envwire.client.state.formats import MULTI_AGENT_POOL as HEADER
from envwire.client.state.snapshot import Snapshot
from envwire.protocol.errors import SnapshotError, UsageTypeError


def pack(versions: PolicyVersions, snapshots: list[Snapshot]) -> bytes:
    text = json.dumps(versions.to_data()).encode()
    head = HEADER.pack(len(text), zlib.crc32(text))
    return head + text + pool_file.pool_to_bytes(snapshots)


def unpack(
    data: Any, name: str, num_envs: int, num_policies: int
) -> tuple[PolicyVersions, list[Snapshot]]:
    """Parse and check the bytes from `pack`. Errors call the data `name`."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise UsageTypeError(f"Pass the bytes from clone_all(), not a {type(data).__name__}.")
    data = bytes(data)
    size, crc = HEADER.unpack(data, name)
    text = data[HEADER.size : HEADER.size + size]
    if zlib.crc32(text) != crc:
        raise SnapshotError(f"{name} is damaged: its checksum does not match. Use an intact copy.")
    snapshots = pool_file.pool_from_bytes(data[HEADER.size + size :], name, num_envs)
    try:
        return PolicyVersions.from_data(json.loads(text), num_policies), snapshots
    except (TypeError, ValueError, LookupError, RecursionError):
        raise SnapshotError(
            f"{name} does not hold the versions of {num_policies} policies. Make a pool with the "
            "same policies."
        ) from None
