"""Makes the memory that one worker writes its rows to.

A memfd has no name to leak, and does not count against a small /dev/shm.
"""

from __future__ import annotations

import fcntl
import mmap
import os
import socket

from envwire.client.sources import Lease


def offer_memory(lease: Lease, size: int) -> mmap.mmap:
    """Send fresh memory to the worker's side socket, where a Share request finds it."""
    descriptor = os.memfd_create("envwire-rows", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(descriptor, size)
        seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, seals)
        hand_over(lease, descriptor)
        return mmap.mmap(descriptor, size, prot=mmap.PROT_READ)
    finally:
        os.close(descriptor)


def hand_over(lease: Lease, descriptor: int) -> None:
    """Send a descriptor to the worker's side socket, or raise OSError."""
    with socket.socket(socket.AF_UNIX) as side:
        side.settimeout(5)
        side.connect(lease.address.side_path)
        socket.send_fds(side, [lease.token], [descriptor])
