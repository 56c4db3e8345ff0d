"""Bounds the memory that TCP peers can fill with messages that are not yet delivered.

ZeroMQ limits the size of a frame, but buffers any number of frames, and shows nothing until a
message's last one. So a thread compares what the kernel has received on each connection with what
the socket's owner has taken. A step pays one addition for this.

Small frames take far more memory than their size on the wire. That part shows as page faults of
ZeroMQ's I/O thread, which are charged to the connections whose backlog grew at the time.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import socket
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass

from envwire.system import meters

_TICK_S, _ALERT_TICK_S = 0.1, 0.01
_ALERT_BYTES = 1 << 20
_FRAME_OVERHEAD = 64  # More than ZMTP and CURVE add to a frame.
_MAX_BLOWUP = 256  # A frame of 36 bytes can pin a read buffer of 8 KB.
_RESET = struct.pack("ii", 1, 0)  # Closes with a reset, or the sender would wait for room for ever.
_libc = ctypes.CDLL(None)
_labels = itertools.cycle(range(1, 10_000))


def new_label() -> int:
    """Return a THREAD_NAME_PREFIX for a new ZeroMQ context, by which its I/O thread is found."""
    return next(_labels)


@dataclass(slots=True)
class _Account:
    name: object
    received: int = 0
    waiting: int = 0  # Bytes received and not yet taken.
    held: int = 0  # The memory that they take.


class Backlog:
    """Watches one ZeroMQ socket until `close`.

    `connections` returns a name for each open TCP connection, by descriptor. `on_cut` gets the name
    of one that is about to be cut. Both are called from the watching thread. With `shared` the
    limit holds for all connections together, and the largest is cut; else it holds for each.
    """

    def __init__(
        self,
        label: int,
        connections: Callable[[], dict[int, object]],
        on_cut: Callable[[object], None],
        limit_bytes: int,
        shared: bool,
    ) -> None:
        self._label, self._connections, self._on_cut = label, connections, on_cut
        self._limit_bytes, self._shared = limit_bytes, shared
        self._taken: dict[int, int] = {}
        self._accounts: dict[int, _Account] = {}
        self._io_thread: int | None = None
        self._touched = 0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="envwire backlog", daemon=True)
        self._thread.start()

    def credit(self, descriptor: int, size: int) -> None:
        """Note that the owner has taken a frame of `size` bytes from this connection."""
        self._taken[descriptor] = self._taken.get(descriptor, 0) + size + _FRAME_OVERHEAD

    def close(self) -> None:
        self._closed.set()
        if threading.current_thread() is not self._thread:  # A finalizer can run on any thread.
            self._thread.join()

    def _watch(self) -> None:
        held = trims = 0
        while not self._closed.wait(_ALERT_TICK_S if held > self._limit_bytes // 16 else _TICK_S):
            self._update()
            if self._closed.is_set():
                return
            self._enforce()
            before, held = held, sum(account.held for account in self._accounts.values())
            if before - held > 16 * _ALERT_BYTES:
                trims = 5  # ZeroMQ needs a moment to free a large backlog.
            elif trims and hasattr(_libc, "malloc_trim"):
                # Memory that malloc kept would be filled again without a page fault.
                trims -= 1
                _libc.malloc_trim(0)

    def _update(self) -> None:
        accounts, grown, active = {}, [], False
        for descriptor, name in self._connections().items():
            account = self._accounts.get(descriptor)
            if account is None or account.name != name:
                account = _Account(name)
            accounts[descriptor] = account
            taken = self._taken.pop(descriptor, 0)  # First, so that it is part of `received`.
            arrived = max(meters.tcp_bytes(descriptor)[1] - account.received, 0)
            account.received += arrived
            active = active or arrived > 0
            before, account.waiting = account.waiting, max(account.waiting + arrived - taken, 0)
            if account.waiting > before:
                grown.append((account, account.waiting - before))
            elif before:
                account.held = account.held * account.waiting // before
        self._accounts = accounts
        if active:
            blowup = self._newly_touched() / max(sum(growth for _, growth in grown), 1)
            for account, growth in grown:
                account.held += int(growth * min(max(blowup, 1), _MAX_BLOWUP))

    def _enforce(self) -> None:
        total = sum(account.held for account in self._accounts.values())
        if total <= self._limit_bytes:
            return
        for descriptor, account in sorted(self._accounts.items(), key=lambda item: -item[1].held):
            if (total if self._shared else account.held) <= self._limit_bytes:
                return
            total -= account.held
            with contextlib.suppress(OSError):
                copy = os.dup(descriptor)
                # ZeroMQ reports a connection's end before its descriptor is free for another use.
                if self._connections().get(descriptor) == account.name:
                    self._on_cut(account.name)
                    _libc.setsockopt(copy, socket.SOL_SOCKET, socket.SO_LINGER, _RESET, len(_RESET))
                    _libc.shutdown(copy, socket.SHUT_RDWR)
                os.close(copy)
            account.waiting = account.held = 0

    def _newly_touched(self) -> int:
        """Return the bytes of fresh memory that the I/O thread has used since the last call."""
        before = self._touched
        with contextlib.suppress(OSError):
            self._io_thread = self._io_thread or meters.thread_named(f"{self._label}/ZMQbg/IO")
            if self._io_thread is not None:
                self._touched = meters.touched_bytes(self._io_thread)
        return self._touched - before
