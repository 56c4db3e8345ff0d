"""The unix socket on which a client of the same host hands a worker memory and bells.

docs/protocol.md calls this the side socket.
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
    """Owns descriptors that came batched."""

    def __init__(self, descriptors: list[int]) -> None:
        self._descriptors = descriptors

    def memory(self, position: int, least: int) -> mmap.mmap:
        """Map all of a memfd."""
        with contextlib.suppress(OSError, IndexError):
            descriptor = self._descriptors[position]
            # Without the seal its sender could shrink it, and our next write would be SIGBUS.
            if host.is_sealed(descriptor) and os.fstat(descriptor).st_size >= least:
                return map_file(descriptor)
        raise UsageError(
            f"No memory is waiting. First send the token and a memfd of {least} bytes, sealed "
            "against shrinking, to the worker's side socket. This needs an ipc address."
        )

    def split_off(self, position: int) -> list[int]:
        """Hand over the descriptors from this one on."""
        taken, self._descriptors = self._descriptors[position:], self._descriptors[:position]
        return taken

    def close(self) -> None:
        for descriptor in self.split_off(0):
            os.close(descriptor)


class FdSocket:
    """Owns `server`, a listening socket that never blocks."""

    def __init__(self, server: socket.socket) -> None:
        self._server = server
        self._silent: list[socket.socket] = []  # Connections that have sent nothing yet.
        self._offers: dict[int, Offer] = {}

    def take(self, token: bytes, number: int) -> Offer:
        """Return the latest that the holder of `token` has sent with this number, or 0 for none."""
        waiting, self._silent = self._silent, []
        for connection in waiting:
            self._hear(connection, token)
        with contextlib.suppress(OSError):  # It ends when nobody else is waiting.
            while True:
                self._hear(self._server.accept()[0], token)
        return self._offers.pop(number, Offer([]))

    def _hear(self, connection: socket.socket, token: bytes) -> None:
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
