"""The unix socket between a collector and its consumer.

Each message is a msgpack list that begins with its kind. The collector sends:

    hello    version, description          The first message. Carries the ring's file descriptor.
    batch    slot, group                   This slot now holds the group's next step.
    ring                                   Carries the descriptor of a new ring, for later batches.
    done     result                        The reply to clone, restore or reset.
    failed   fatal, code, text, traceback  An error. After a fatal error the collector exits.

The consumer sends:

    step     group, bytes of each action array
    want     count                         The consumer is waiting for its `count`-th batch.
    release  slot
    clone                                  A request, answered by `done` or `failed`.
    restore  states                        A request, answered by `done` or `failed`.
    reset    seed                          A request, answered by `done` or `failed`.
    close

A slot belongs to the consumer from `batch` to `release`, and otherwise to the collector. Sending
and receiving a message are also the memory barriers for the shared slots. A file descriptor is
attached to the first byte of its message.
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

VERSION = 2
MAX_WAIT_S = 1e6
_MAX_MESSAGE_BYTES = 2**31 - 1
_open_channels: weakref.WeakSet[Channel] = weakref.WeakSet()


class Channel:
    """One end of the socket. It owns `connection`.

    If the peer is gone, `send` and `receive` raise `ConnectError(lost_message)`.
    """

    def __init__(self, connection: socket.socket, lost_message: str) -> None:
        self.descriptors: list[int] = []  # Received file descriptors. Close those that you pop.
        self._socket, self._lost_message = connection, lost_message
        self._socket.setblocking(True)
        self._unpacker = msgpack.Unpacker(max_buffer_size=_MAX_MESSAGE_BYTES)
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)
        _open_channels.add(self)

    def set_send_timeout(self, timeout_s: float) -> None:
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
            raise ConnectError(self._lost_message) from None

    def receive(self, timeout_s: float | None) -> list[Any] | None:
        """Return the next message, or None on a timeout. A `timeout_s` of None waits for ever."""
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        while (message := self._unpack()) is None:
            left_ms = None if deadline is None else max(deadline - time.monotonic(), 0) * 1000
            if not self._poller.poll(left_ms):
                return None
            try:
                data, descriptors, _, _ = socket.recv_fds(self._socket, 1 << 16, 1)
            except OSError:
                raise ConnectError(self._lost_message) from None
            self.descriptors += descriptors
            if not data:
                raise ConnectError(self._lost_message)
            self._unpacker.feed(data)
        return message

    def _unpack(self) -> list[Any] | None:
        """Return the next complete message among the bytes received so far, or None."""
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
    """Close all channels in a forked child.

    If the child kept its copy of a socket open, the peer would not notice the parent's death.
    """
    for channel in _open_channels:
        channel.close()


os.register_at_fork(after_in_child=_close_inherited)
