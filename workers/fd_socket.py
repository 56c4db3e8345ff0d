"""The side socket, on which a worker receives file descriptors from a client on its host.

ZeroMQ cannot pass descriptors. So the client first sends its shared memory and wakeup descriptors
to this unix socket, and then sends the request that uses them (Share, Attach or Branch).
"""

from __future__ import annotations

import contextlib
import hmac
import mmap
import os
import socket

from envwire.protocol.addresses import Address
from envwire.protocol.errors import UsageError
from envwire.system import host
from envwire.system.memory.mapping import map_file
from envwire.workers import binding

_MAX_SILENT, _MAX_OFFERS, _MAX_DESCRIPTORS = 16, 8, 4
_NUMBER_BYTES = 4


def listen_for_fds(address: Address) -> socket.socket:
    """Return the listening socket for the FdSocket of a worker at this ipc address."""
    return binding.listen(Address(path=address.side_path))[0]


class Offer:
    """The descriptors that a client sent in one message. `close` closes those still held."""

    def __init__(self, descriptors: list[int]) -> None:
        self._descriptors = descriptors

    def memory(self, position: int, least: int) -> mmap.mmap:
        """Map the memory file at `position`.

        Raises UsageError if the file is missing, is not sealed, or has fewer than `least` bytes.
        """
        with contextlib.suppress(OSError, IndexError):
            descriptor = self._descriptors[position]
            # Without the seal the client could shrink the file, and our next write would be SIGBUS.
            if host.is_sealed(descriptor) and os.fstat(descriptor).st_size >= least:
                return map_file(descriptor)
        raise UsageError(
            f"No memory is waiting. First send the token and a memfd of {least} bytes, sealed "
            "against shrinking, to the worker's side socket. This needs an ipc address."
        )

    def split_off(self, position: int) -> list[int]:
        """Remove and return the descriptors from `position` on. The caller must close them."""
        taken, self._descriptors = self._descriptors[position:], self._descriptors[:position]
        return taken

    def close(self) -> None:
        for descriptor in self.split_off(0):
            os.close(descriptor)


class FdSocket:
    """Collects Offers. Takes ownership of `server`, a non-blocking listening socket."""

    def __init__(self, server: socket.socket) -> None:
        self._server = server
        self._silent: list[socket.socket] = []  # Connections that have sent nothing yet.
        self._offers: dict[int, Offer] = {}

    def take(self, token: bytes, number: int) -> Offer:
        """Return the latest Offer that came with this token and number, or an empty one.

        Descriptors sent without a number, as for Share, have the number 0.
        """
        waiting, self._silent = self._silent, []
        for connection in waiting:
            self._receive(connection, token)
        with contextlib.suppress(OSError):  # `accept` raises when no connection is waiting.
            while True:
                self._receive(self._server.accept()[0], token)
        return self._offers.pop(number, Offer([]))

    def _receive(self, connection: socket.socket, token: bytes) -> None:
        """Read one connection's message, and store its descriptors if it has the right token."""
        connection.setblocking(False)
        try:
            claim, descriptors, _, _ = socket.recv_fds(connection, 256, _MAX_DESCRIPTORS)
        except BlockingIOError:
            self._silent.append(connection)
            if len(self._silent) > _MAX_SILENT:
                self._silent.pop(0).close()
            return
        except OSError:
            claim, descriptors = b"", []
        connection.close()
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        offer, label = Offer(descriptors), claim[len(token) :]
        known = hmac.compare_digest(claim[: len(token)], token) and len(label) in (0, _NUMBER_BYTES)
        if not (known and descriptors):
            offer.close()
            return
        self._offers.pop(number := int.from_bytes(label, "little"), Offer([])).close()
        self._offers[number] = offer
        if len(self._offers) > _MAX_OFFERS:
            self._offers.pop(next(iter(self._offers))).close()

    def close(self) -> None:
        for each in (self._server, *self._silent):
            each.close()
        for offer in self._offers.values():
            offer.close()
