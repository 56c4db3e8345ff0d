"""The unix socket on which a client of the same host hands a worker file descriptors.

They are a memfd for the rows, or one end of a socket pair for a direct line. docs/protocol.md
calls this the side socket.
"""

from __future__ import annotations

import contextlib
import hmac
import mmap
import os
import socket
import stat

from envwire.protocol.addresses import Address
from envwire.protocol.errors import UsageError
from envwire.system import memfd
from envwire.workers import binding

_MAX_SILENT = 16


def listen_for_fds(address: Address) -> socket.socket:
    """Return the listening socket for the FdSocket of a worker at this ipc address."""
    return binding.listen(Address(path=address.side_path))[0]


class FdSocket:
    """Owns `server`, a listening socket that never blocks."""

    def __init__(self, server: socket.socket) -> None:
        self.server = server
        self.silent: list[socket.socket] = []  # Connections that have sent nothing yet.
        self.changed = False  # Set when `silent` or the line may have changed.
        self._memory: int | None = None
        self._line: socket.socket | None = None

    def admit(self, token: bytes) -> None:
        """Keep the latest descriptor of each kind that the holder of `token` has sent."""
        waiting, self.silent, self.changed = self.silent, [], True
        for connection in waiting:
            self._hear(connection, token)
        with contextlib.suppress(OSError):  # It ends when nobody else is waiting.
            while True:
                self._hear(self.server.accept()[0], token)

    def take_line(self) -> socket.socket | None:
        line, self._line = self._line, None
        return line

    def take_memory(self, token: bytes, size: int) -> mmap.mmap:
        self.admit(token)
        descriptor, self._memory = self._memory, None
        if descriptor is not None:
            with contextlib.ExitStack() as cleanup, contextlib.suppress(OSError):
                cleanup.callback(os.close, descriptor)
                # Without the seal its sender could shrink it, and our next write would be SIGBUS.
                sealed = memfd.cannot_shrink(descriptor)
                if sealed and os.fstat(descriptor).st_size >= size:
                    return mmap.mmap(descriptor, size)
        raise no_memory(size)

    def _hear(self, connection: socket.socket, token: bytes) -> None:
        connection.setblocking(False)
        try:
            claim, descriptors, _, _ = socket.recv_fds(connection, 256, 1)
        except BlockingIOError:
            self.silent.append(connection)
            if len(self.silent) > _MAX_SILENT:
                self.silent.pop(0).close()
            return
        except OSError:
            claim, descriptors = b"", []
        connection.close()
        for descriptor in descriptors:
            if not hmac.compare_digest(claim, token):
                os.close(descriptor)
                continue
            os.set_inheritable(descriptor, False)
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                if self._line is not None:
                    self._line.close()
                self._line = socket.socket(socket.AF_UNIX, fileno=descriptor)
            else:
                if self._memory is not None:
                    os.close(self._memory)
                self._memory = descriptor

    def close(self) -> None:
        for each in (self.server, *self.silent, self.take_line()):
            if each is not None:
                each.close()
        if self._memory is not None:
            os.close(self._memory)
            self._memory = None


def no_memory(size: int) -> UsageError:
    return UsageError(
        f"No memory is waiting. First send the token and a memfd of {size} bytes, sealed "
        "against shrinking, to the worker's side socket. This needs an ipc address."
    )
