"""Reads and writes the file of `Pool.save`, which holds a snapshot of every env.

The header has the magic, a u16 format and a u32 count of envs. Then, for each env, come the u32
size of its snapshot and the snapshot's bytes.
"""

from __future__ import annotations

import os
import struct

from envwire.client.state.formats import POOL
from envwire.client.state.snapshot import Snapshot
from envwire.protocol import checks
from envwire.protocol.errors import SnapshotError, UsageError
from envwire.system.files import write_atomically

_SIZE = struct.Struct("<I")


def write_pool(path: str | os.PathLike[str], snapshots: list[Snapshot]) -> None:
    write_atomically(path, pool_to_bytes(snapshots))


def pool_to_bytes(snapshots: list[Snapshot]) -> bytes:
    parts = [POOL.pack(len(snapshots))]
    for snapshot in snapshots:
        data = snapshot.to_bytes()
        parts += [_SIZE.pack(len(data)), data]
    return b"".join(parts)


def read_pool(path: str | os.PathLike[str], num_envs: int) -> list[Snapshot]:
    return pool_from_bytes(read_if_magic(path, POOL.magic), repr(os.fspath(path)), num_envs)


def read_if_magic(path: str | os.PathLike[str], magic: bytes) -> bytes:
    """Return a file's bytes, or only its first few if it does not begin with `magic`.

    The caller then refuses the wrong file without having read it all. It may be huge, or a device
    that never ends.
    """
    try:
        with checks.path("The file", path).open("rb") as file:
            head = file.read(len(magic))
            return head + file.read() if head == magic else head
    except OSError as error:
        name = repr(os.fspath(path))
        raise UsageError(f"Cannot read {name}: {error.strerror}. Check the path.") from None


def pool_from_bytes(data: bytes, name: str, num_envs: int) -> list[Snapshot]:
    """Parse a saved pool of exactly `num_envs` envs. Errors call the data `name`."""
    (count,), rest = POOL.unpack(data, name), memoryview(data)[POOL.size :]
    if count != num_envs:
        raise SnapshotError(f"{name} holds {count} envs, not {num_envs}. Make a pool of that size.")
    snapshots = []
    for slot in range(count):
        end = _SIZE.size + int.from_bytes(rest[: _SIZE.size], "little")
        try:
            snapshots.append(Snapshot.from_bytes(rest[_SIZE.size : end]))
        except SnapshotError as error:
            raise SnapshotError(f"{name}, env {slot}: {error}") from None
        rest = rest[end:]
    if len(rest):
        raise SnapshotError(f"{name} is damaged: bytes follow its last env. Use an intact copy.")
    return snapshots
