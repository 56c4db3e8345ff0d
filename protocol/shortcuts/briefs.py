"""The brief forms of a step's two messages, for direct lines. Their header frame is empty.

With caches cold from emulating, even a shortcut through the codec takes longer than the messages'
way between the processes.
"""

from __future__ import annotations

import struct

from envwire.protocol.errors import ProtocolError

_HEAD = struct.Struct("<QH")


def step(id: int, envs: list[int] | None, actions: bytes) -> list[bytes]:
    """Return a Step whose one array is formed as in the last full Step. None means all envs."""
    if envs is None:
        return [b"", _HEAD.pack(id, 0) + actions]
    return [b"", struct.pack(f"<QH{len(envs)}H", id, len(envs), *envs) + actions]


def read_step(payload: bytes) -> tuple[int, list[int] | None, bytes]:
    """Undo `step`, or raise ProtocolError."""
    try:
        id, count = _HEAD.unpack_from(payload)
        envs = list(struct.unpack_from(f"<{count}H", payload, _HEAD.size)) if count else None
    except struct.error:
        raise ProtocolError("A brief Step ends within its id or its envs.") from None
    return id, envs, bytes(payload[_HEAD.size + 2 * count :])


def result(id: int) -> list[bytes]:
    """Return a Result that has no fields."""
    return [b"", id.to_bytes(8, "little")]
