"""Makes the memory that one worker writes its rows to.

A memfd has no name to leak, and does not count against a small /dev/shm.
"""

from __future__ import annotations

import mmap
import os
import socket

from envwire.client.transport.servers import WorkerLease
from envwire.system import memfd


def offer_memory(lease: WorkerLease, size: int) -> mmap.mmap:
    """Send fresh memory to the worker's side socket, where a Share request finds it."""
    descriptor = memfd.create("envwire-rows")
    try:
        os.ftruncate(descriptor, size)
        memfd.fix_size(descriptor)
        hand_over(lease, descriptor)
        return mmap.mmap(descriptor, size, prot=mmap.PROT_READ)
    finally:
        os.close(descriptor)


def hand_over(lease: WorkerLease, descriptor: int) -> None:
    """Send a descriptor to the worker's side socket, or raise OSError."""
    with socket.socket(socket.AF_UNIX) as side:
        side.settimeout(5)
        side.connect(lease.address.side_path)
        socket.send_fds(side, [lease.token], [descriptor])
