"""Relay threads, which receive remote workers' rows so that the pool's thread does not have to.

A relay has its own ZeroMQ socket, with a second connection to each of its workers. It runs only
generated code (`steppath/relay_code.py`), and never takes the GIL. To the rest of the client, a
remote worker thus looks like a local one: its results appear in a mailbox, already stacked.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import inspect
import os
import threading
import time
from collections.abc import Iterator
from ctypes import POINTER

import zmq

from envwire.client.transport.router_socket import Loss, RouterSocket, new_context
from envwire.protocol.addresses import Address
from envwire.protocol.keys import Keys
from envwire.steppath.mailbox import Channel, Dispatch
from envwire.system import host
from envwire.system.files import closer

MALFORMED = Loss("it sent a malformed row frame")


@functools.cache
def zmq_function(name: str) -> int:
    """Return the address of a function of the libzmq that pyzmq uses, or 0 if it is hidden."""
    function = getattr(ctypes.CDLL(inspect.getfile(zmq.backend.Socket)), name, None)
    return 0 if function is None else ctypes.cast(function, ctypes.c_void_p).value or 0


class Relay:
    """One relay thread. Only the pool's thread may call its methods.

    The socket and the channels belong to the relay thread, except within `paused`. The thread
    starts when the first `paused` ends. By then the relay has an owner that will close it.
    """

    def __init__(self, dispatch: Dispatch) -> None:
        from envwire.native.library import without_gil
        from envwire.steppath import relay_code

        self._code, context = relay_code, new_context()
        self._router = RouterSocket(context, count_read=self._newly_read)
        self._waker = self._router.local_peer()
        self.channels: dict[bytes, Channel] = {}  # By the worker's id at the socket.
        self._counted: dict[bytes, int] = {}  # The bytes that `_newly_read` has reported.
        self._unfinished_frame = b""
        resume_fd = host.new_wakeup_fd()
        os.set_blocking(resume_fd, True)
        self._close_file = closer(self, resume_fd)
        functions = {name: zmq_function(name) for name in relay_code.ZMQ_FUNCTIONS}
        self._state = state = relay_code.RelayState(resume_fd=resume_fd, **functions)
        state.socket, state.dispatch = self._router.address, ctypes.pointer(dispatch)
        serve = without_gil(relay_code.serve)
        self._thread = threading.Thread(
            target=lambda: serve(ctypes.addressof(state), 0), name="envwire relay", daemon=True
        )

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Keep the thread idle within this block."""
        try:
            self._order(self._code.PAUSE)
            yield
        finally:
            self._order(self._code.RUN)

    def _order(self, order: int) -> None:
        """Give an order, and wake the thread wherever it sleeps. Wait until it has stopped."""
        self._state.order = order
        if order == self._code.RUN and self._thread.ident is None:
            self._thread.start()
        if order != self._code.PAUSE:
            os.write(self._state.resume_fd, (1).to_bytes(8, "little"))
        if order != self._code.RUN:
            with contextlib.suppress(zmq.Again):  # The queue is full of earlier wake-ups.
                self._waker.send(b"", zmq.DONTWAIT)
            while self._state.active:
                time.sleep(50e-6)

    def add(
        self, channel: Channel, address: Address, keys: Keys | None, share: list[bytes]
    ) -> None:
        """Connect to a worker, and send it the frames of its Share request."""
        with self.paused():
            if self._unfinished_frame:  # An interrupt may have left a message half sent.
                self._router.mend_sending(self._unfinished_frame)
            peer = self._router.connect(address, keys)
            channel.relay_peer = ctypes.c_int64.from_buffer_copy(peer).value
            self._set_channels(self.channels | {peer: channel})
            self._unfinished_frame = share[-1]
            self._router.send(peer, share)
            self._unfinished_frame = b""

    def remove(self, channel: Channel, address: Address) -> None:
        """Disconnect from a worker. Nothing is written to its mailbox afterwards."""
        with self.paused():
            self._set_channels(
                {p: each for p, each in self.channels.items() if each is not channel}
            )
            self._router.drop(address)

    def _set_channels(self, channels: dict[bytes, Channel]) -> None:
        pointers = [*map(ctypes.pointer, channels.values())]
        self._state.channel_count = 0  # An interrupt must not pair the old count with a new array.
        self._state.channels = (POINTER(Channel) * len(pointers))(*pointers)
        self._state.channel_count, self.channels = len(pointers), channels
        self._counted = {peer: self._counted.get(peer, 0) for peer in channels}

    def loss_of(self, channel: Channel) -> Loss | None:
        """Return why a worker's rows can no longer arrive, or None if they can."""
        if not self._state.active:  # An interrupt may have cut `paused` short.
            self._order(self._code.RUN)
        if channel.malformed:
            return MALFORMED
        return self._router.lost().get(bytes(ctypes.c_int64(channel.relay_peer)))

    def _newly_read(self, peer: bytes) -> int:
        total = self.channels[peer].received_bytes if peer in self.channels else 0
        before, self._counted[peer] = self._counted.get(peer, 0), total
        return total - before

    def close(self) -> None:
        if not self._waker.closed:
            self._order(self._code.END)
            self._waker.close()
        self._router.close_with_context()
        if self._thread.is_alive():
            self._thread.join()
        self._close_file()
