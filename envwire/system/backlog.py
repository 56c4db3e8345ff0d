"""Limits how much unread input a TCP peer can queue in a ZeroMQ socket.

ZeroMQ limits the size of a frame, but not the number of frames in a message, and delivers nothing
before the last frame. A peer could fill our memory with one message that never ends. So a thread
compares the bytes that the kernel has received on each connection with the bytes that we have read,
and closes a connection whose difference, its backlog, is too large. docs/security.md has the
limits.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import socket
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass

from envwire.system import meters

# The time between checks: normally, and while a backlog is building up.
_INTERVAL_S, _ALERT_INTERVAL_S = 0.1, 0.01
FRAME_OVERHEAD = 64  # An upper bound on the bytes that framing and encryption add to a frame.
_TRIM_BYTES = 4 << 20  # When the backlog falls by this much, its memory is returned to the system.
# SO_LINGER with a timeout of zero closes with a TCP reset. Without a reset, a sender that is
# blocked on a full buffer would wait for ever.
_RESET = struct.pack("ii", 1, 0)
_libc = ctypes.CDLL(None)


@dataclass(slots=True)
class _ByteCounts:
    connection: object
    received: int = 0  # The kernel's total at the last check.
    unread: int = 0


class BacklogLimiter:
    """Watches the TCP connections of one ZeroMQ socket from a thread, until `close`.

    Args:
        connections: Returns an id for each open connection, by file descriptor. Descriptors are
            reused, so only the id tells two connections apart. Called from the thread.
        on_cut: Called from the thread with the id of a connection that is about to be closed.
        limit_bytes: The largest backlog that is allowed.
        shared: If True, the limit is for all connections together, and those with the largest
            backlog are closed first. If False, each connection has the whole limit.
    """

    def __init__(
        self,
        connections: Callable[[], dict[int, object]],
        on_cut: Callable[[object], None],
        limit_bytes: int,
        shared: bool,
    ) -> None:
        self._connections, self._on_cut = connections, on_cut
        self._limit_bytes, self._shared = limit_bytes, shared
        self._read: dict[int, int] = {}  # Bytes read since the last check, by descriptor.
        self._counts: dict[int, _ByteCounts] = {}
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="envwire backlog", daemon=True)
        self._thread.start()

    def note_read(self, descriptor: int, size: int) -> None:
        """Record that the socket's owner has read a frame of `size` bytes from this connection."""
        self._read[descriptor] = self._read.get(descriptor, 0) + size + FRAME_OVERHEAD

    def close(self) -> None:
        self._closed.set()
        if threading.current_thread() is not self._thread:  # A finalizer can run on any thread.
            self._thread.join()

    def _watch(self) -> None:
        total = trims_due = 0
        while not self._closed.wait(
            _ALERT_INTERVAL_S if total > self._limit_bytes // 16 else _INTERVAL_S
        ):
            before, total = total, self._check()
            if before - total > _TRIM_BYTES:
                trims_due = 5  # ZeroMQ takes a moment to free a large backlog.
            elif trims_due and hasattr(_libc, "malloc_trim"):
                trims_due -= 1
                _libc.malloc_trim(0)  # Otherwise glibc would keep the freed memory.

    def _check(self) -> int:
        """Close the connections that are past the limit. Return the unread bytes of the others."""
        self._counts = {fd: self._updated(fd, id) for fd, id in self._connections().items()}
        total = sum(counts.unread for counts in self._counts.values())
        for descriptor, counts in sorted(self._counts.items(), key=lambda item: -item[1].unread):
            unread = total if self._shared else counts.unread
            if unread <= self._limit_bytes or self._closed.is_set():
                break
            total, counts.unread = total - counts.unread, 0
            self._cut(descriptor, counts.connection)
        return total

    def _updated(self, descriptor: int, connection: object) -> _ByteCounts:
        counts = self._counts.get(descriptor)
        if counts is None or counts.connection != connection:
            counts = _ByteCounts(connection)
        # Take our count before the kernel's, so that the kernel's includes every byte in ours.
        read = self._read.pop(descriptor, 0)
        arrived = max(meters.tcp_bytes(descriptor)[1] - counts.received, 0)
        counts.received += arrived
        counts.unread = max(counts.unread + arrived - read, 0)
        return counts

    def _cut(self, descriptor: int, connection: object) -> None:
        with contextlib.suppress(OSError):
            copy = os.dup(descriptor)
            # ZeroMQ reports a disconnect before it closes the descriptor. So if the connection is
            # still listed, `copy` refers to it, and not to a newer user of that descriptor.
            if self._connections().get(descriptor) == connection:
                self._on_cut(connection)
                _libc.setsockopt(copy, socket.SOL_SOCKET, socket.SO_LINGER, _RESET, len(_RESET))
                _libc.shutdown(copy, socket.SHUT_RDWR)
            os.close(copy)
