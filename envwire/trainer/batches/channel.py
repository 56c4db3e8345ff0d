"""The socket between a collector and its consumer. Each message is a msgpack list.

    collector to consumer                consumer to collector
    hello  version, description          want     how many batches it has asked for in all
    batch  slot, group                   release  slot
    done   the answer to a request       step     group, the bytes of each action array
    failed fatal, code, text, traceback  clone / restore states / reset seed: the requests
    ring   a new one, for later batches  follow   it takes `ring`, if the description "renews"
                                         close

A slot belongs to the consumer from `batch` to `release`, and otherwise to the collector. The
messages are also the memory barriers. A ring's descriptor travels with its message's first byte.
"""

from __future__ import annotations

import os
import select
import socket
import struct
import time
import weakref
from typing import Any

import msgpack

from envwire.protocol import checks
from envwire.protocol.errors import ConnectError, ProtocolError
from envwire.system import host

VERSION = 1
MAX_WAIT_S = 1e6
_MAX_MESSAGE_BYTES = 2**31 - 1
_open: weakref.WeakSet[Channel] = weakref.WeakSet()


class Channel:
    """Owns `connection`. If the peer is gone, a ConnectError says `when_lost`."""

    def __init__(self, connection: socket.socket, when_lost: str) -> None:
        self.descriptors: list[int] = []  # Received, and the owner's to close.
        self._socket, self._when_lost = connection, when_lost
        self._socket.setblocking(True)
        self._unpacker = msgpack.Unpacker(max_buffer_size=_MAX_MESSAGE_BYTES)
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)
        _open.add(self)

    def limit_sends(self, timeout_s: float) -> None:
        seconds, fraction = divmod(timeout_s, 1)
        limit = struct.pack("ll", int(seconds), int(fraction * 1e6))
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)

    def send(self, *message: Any, descriptor: int | None = None) -> None:
        data = msgpack.packb(message)
        try:
            if descriptor is not None:
                socket.send_fds(self._socket, [data[:1]], [descriptor])
                data = data[1:]
            self._socket.sendall(data, host.NO_SIGPIPE)
        except OSError:
            raise ConnectError(self._when_lost) from None

    def receive(self, timeout_s: float | None) -> list[Any] | None:
        """Return the next message, or None if there is none in time."""
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        while (message := self._unpack()) is None:
            left_ms = None if deadline is None else max(deadline - time.monotonic(), 0) * 1000
            if not self._poller.poll(left_ms):
                return None
            try:
                data, descriptors, _, _ = socket.recv_fds(self._socket, 1 << 16, 1)
            except OSError:
                raise ConnectError(self._when_lost) from None
            self.descriptors += descriptors
            if not data:
                raise ConnectError(self._when_lost)
            self._unpacker.feed(data)
        return message

    def _unpack(self) -> list[Any] | None:
        try:
            message = self._unpacker.unpack()
        except msgpack.OutOfData:
            return None
        except (ValueError, msgpack.UnpackException):
            message = None
        if not (isinstance(message, list) and message):
            raise ProtocolError("The peer does not speak of batches. Check the address.")
        return message

    @property
    def closed(self) -> bool:
        return self._socket.fileno() < 0

    def close(self) -> None:
        self._socket.close()
        while self.descriptors:
            os.close(self.descriptors.pop())


def checked_timeout(timeout_s: float) -> float:
    return checks.number("timeout_s", timeout_s, 0.001, MAX_WAIT_S)


def becomes_readable(connection: socket.socket, timeout_s: float) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(timeout_s * 1000))


def _close_inherited() -> None:
    """A forked child that kept the socket open would hide its parent's death from the peer."""
    for channel in _open:
        channel.close()


os.register_at_fork(after_in_child=_close_inherited)
