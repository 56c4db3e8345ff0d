"""Sends shared memory and wakeup fds to a worker on this host, as file descriptors.

The memory files have no name, so they cannot leak. On Linux they do not count against /dev/shm,
which is often small in containers.
"""

from __future__ import annotations

import mmap
import os
import socket
from collections.abc import Sequence

from envwire.client.transport.servers import WorkerLease
from envwire.system.memory.mapping import map_file
from envwire.system.memory.pages import sealed_file


def offer_memory(lease: WorkerLease, size: int, others: Sequence[int] = ()) -> mmap.mmap:
    """Send new memory and the `others` descriptors to the worker, and return our mapping.

    The worker picks them up when it gets a Share request.
    """
    descriptor = sealed_file("envwire-rows", size)
    try:
        hand_over(lease, [descriptor, *others])
        return map_file(descriptor)
    finally:
        os.close(descriptor)


def hand_over(lease: WorkerLease, descriptors: list[int], number: int = 0) -> None:
    """Send descriptors over the unix socket that the worker keeps for them, or raise OSError.

    A later Attach request refers to the descriptors by `number`. Share needs no number.
    """
    with socket.socket(socket.AF_UNIX) as side:
        side.settimeout(5)
        side.connect(lease.address.side_path)
        label = number.to_bytes(4, "little") if number else b""
        socket.send_fds(side, [lease.token + label], descriptors)
