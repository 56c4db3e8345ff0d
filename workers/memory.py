"""Takes a client's shared memory from the side socket."""

from __future__ import annotations

import contextlib
import fcntl
import hmac
import mmap
import os
import socket

from envwire.protocol.errors import UsageError


def take_memory(side: socket.socket | None, token: bytes, size: int) -> mmap.mmap:
    """Map the memfd that the holder of `token` has already sent to `side`."""
    memory = None
    while side is not None:
        try:
            connection, _ = side.accept()
        except BlockingIOError:
            break
        with connection, contextlib.ExitStack() as cleanup, contextlib.suppress(OSError):
            connection.setblocking(False)
            claim, descriptors, _, _ = socket.recv_fds(connection, 256, 1)
            for descriptor in descriptors:
                cleanup.callback(os.close, descriptor)
                # Without the seal its sender could shrink it, and our next write would be SIGBUS.
                sealed = fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
                if sealed and hmac.compare_digest(claim, token):
                    fits = os.fstat(descriptor).st_size >= size
                    memory = mmap.mmap(descriptor, size) if fits else None
    if memory is None:
        raise UsageError(
            f"No memory is waiting. First send the token and a memfd of {size} bytes, sealed "
            "against shrinking, to the worker's side socket. This needs an ipc address."
        )
    return memory
