"""One ZeroMQ socket with a connection to each peer, so that one `recv` waits for all of them."""

from __future__ import annotations

import contextlib
import itertools
import socket
import struct
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import zmq

from envwire.protocol import limits
from envwire.protocol.addresses import Address
from envwire.protocol.errors import ConnectError
from envwire.protocol.keys import Keys
from envwire.system import backlog

TICK_S = 0.02  # The longest that one wait blocks.
_MORE = int(zmq.SNDMORE)
_SOURCE, _EVENTS, _READABLE = int(zmq.SRCFD), int(zmq.EVENTS), 1
_names = itertools.count(1)


@dataclass(frozen=True, slots=True)
class Loss:
    """Why a connection failed or ended."""

    reason: str
    keys_refused: bool = False


CLOSED = Loss("the connection was closed")
_LOSSES = {
    zmq.EVENT_CLOSED: Loss("nobody is listening"),
    zmq.EVENT_DISCONNECTED: CLOSED,
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: Loss("it hung up during the handshake", True),
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: Loss(
        "only one side uses keys, or they do not match", True
    ),
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: Loss("it does not allow this client's key", True),
}
_FLOODED = Loss(f"it sent more than {limits.MAX_BACKLOG_BYTES:,} bytes that were not yet readable")


class _Context(zmq.Context):  # type: ignore[type-arg]
    """A context that outlives its sockets, also if an interrupt has left them open as garbage.

    When pyzmq frees a context, it waits for the sockets to close. That wait would never end if the
    garbage collector came to the context before the sockets.
    """

    def socket(self, *arguments: Any, **keywords: Any) -> Any:
        made = super().socket(*arguments, **keywords)
        weakref.finalize(made, id, self)  # Only there to hold a reference to the context.
        return made


def new_context() -> zmq.Context[Any]:
    context = _Context()
    context.linger = 0  # Set before any connect, since a connection keeps the value it began with.
    return context


class RouterSocket:
    """A ZeroMQ ROUTER socket that connects to many peers, and reports lost connections.

    It never reconnects by itself, because a queued request must not reach a restarted peer.

    Attributes:
        address: The address of libzmq's socket, for generated code.
        descriptor: A file descriptor to wait on for messages. ZeroMQ makes it edge-triggered, so it
            can only be trusted while `may_have_input` is False.
        may_have_input: True if the socket has been used since `receive` last found it empty. Call
            `receive` before waiting on `descriptor`.
        loss_descriptor: A file descriptor that becomes readable when a connection may be lost.
    """

    def __init__(
        self, context: zmq.Context[Any], count_read: Callable[[bytes], int] | None = None
    ) -> None:
        """Pass `count_read` if generated code will do the receiving, with no timeout.

        It is called with a peer's id, and returns the bytes read from that peer since the last
        call.
        """
        self._count_read = count_read
        self._socket = router = context.socket(zmq.ROUTER)
        router.reconnect_ivl = -1
        router.maxmsgsize = limits.MAX_PAYLOAD_BYTES
        router.rcvtimeo = -1 if count_read else int(TICK_S * 1000)
        self.address: int = router.underlying
        router.sndhwm, router.rcvhwm = 0, 64
        self.descriptor: int = router.fileno()
        self.may_have_input = True
        events = f"inproc://events-{next(_names)}"
        self._monitor = router.get_monitor_socket(sum(_LOSSES) | zmq.EVENT_CONNECTED, events)
        self._monitor.rcvhwm = 0  # ZeroMQ's I/O thread would block on a full queue.
        self.loss_descriptor: int = self._monitor.fileno()
        self._peers: dict[str, bytes] = {}
        self._lost: dict[bytes, Loss] = {}
        # Its thread starts with the first TCP peer.
        self._backlog: backlog.BacklogLimiter | None = None
        self._descriptors: dict[bytes, int] = {}
        self._events_lock = threading.RLock()

    def connect(self, address: Address, keys: Keys | None) -> bytes:
        """Start connecting, and return an id for the peer. A failure shows up later, in `lost`."""
        router, endpoint, self.may_have_input = self._socket, str(address), True
        self.lost()  # Consume old events, which belong to an earlier connection to this address.
        peer = b"p" + next(_names).to_bytes(7, "little")  # Generated code reads it as an int64.
        router.ipv6 = ":" in address.host
        if keys is not None:
            router.curve_publickey, router.curve_secretkey = keys.public, keys.secret
            router.curve_serverkey = keys.trusted[0]
        router.setsockopt(zmq.CONNECT_ROUTING_ID, peer)
        if address.host and self._backlog is None:
            self._backlog = backlog.BacklogLimiter(
                self._open_connections, self._flooded, limits.MAX_BACKLOG_BYTES, shared=False
            )
        with self._events_lock:
            try:
                router.connect(endpoint)
            except zmq.ZMQError as error:
                raise ConnectError(f"Cannot connect to {endpoint}: {error}.") from None
            self._peers[endpoint] = peer
        return peer

    def local_peer(self) -> zmq.Socket[bytes]:
        """Return a socket through which another thread can send messages to this one."""
        self._socket.bind(endpoint := f"inproc://peer-{next(_names)}")
        peer: zmq.Socket[bytes] = self._socket.context.socket(zmq.DEALER)
        peer.connect(endpoint)
        return peer

    def drop(self, address: Address) -> None:
        with self._events_lock:
            peer = self._peers.pop(str(address), b"")
            self._lost.pop(peer, None)
            self._descriptors.pop(peer, None)
        self.may_have_input = True
        with contextlib.suppress(zmq.ZMQError):
            self._socket.disconnect(str(address))

    def send(self, peer: bytes, frames: list[bytes]) -> None:
        """Never blocks. What is sent to a lost peer is dropped."""
        router, self.may_have_input = self._socket, True
        router.send(peer, _MORE)
        if len(frames) > 1:
            router.send(frames[0], _MORE)
        router.send(frames[-1])

    def receive(self, wait: bool = True) -> tuple[bytes, list[Any]] | None:
        """Return the next message's (peer, frames), or None. With `wait`, block up to TICK_S."""
        router = self._socket
        self.may_have_input = wait or bool(router.get(_EVENTS) & _READABLE)
        if not self.may_have_input:
            return None
        try:
            peer = router.recv()
        except zmq.Again:
            return None
        frame = router.recv(0, False)
        frames = [frame.bytes]
        limiter = self._backlog
        descriptor: Any = limiter and frame.get(_SOURCE)
        while True:
            if limiter is not None:
                limiter.note_read(descriptor, len(frame))
            if not frame.more:
                return peer, frames
            frame = router.recv(0, False)
            if len(frames) <= limits.MAX_FRAMES:  # Keep one extra, so that decoding refuses it.
                frames.append(frame.buffer)

    def mend(self, last_frame: bytes) -> None:
        """Return to a message boundary after an interrupt in the middle of `send` or `receive`."""
        self.mend_sending(last_frame)
        while self._socket.get(zmq.RCVMORE):
            self._socket.recv()

    def mend_sending(self, last_frame: bytes) -> None:
        """Complete a half-sent message, whose final frame is `last_frame`.

        If no message was open, the socket drops the lone frame.
        """
        self._socket.send(last_frame)

    def lost(self) -> dict[bytes, Loss]:
        """Return the peers, not yet dropped, whose connection has failed or ended."""
        with self._events_lock:
            while not self._monitor.closed and self._monitor.get(_EVENTS) & _READABLE:
                frames = self._monitor.recv_multipart()
                peer = self._peers.get(frames[-1].decode(errors="replace"))
                if peer is None or len(frames) < 2:  # An interrupt can leave half an event.
                    continue
                # Not zmq.utils.monitor's parser: it imports asyncio, 30 ms for every start.
                event, descriptor = struct.unpack("=HI", frames[0])
                if event != zmq.EVENT_CONNECTED:
                    self._lost.setdefault(peer, _LOSSES[event])
                    self._descriptors.pop(peer, None)
                elif frames[1].startswith(b"tcp"):
                    self._descriptors[peer] = descriptor
            return dict(self._lost)

    def _open_connections(self) -> dict[int, object]:
        with self._events_lock:
            self.lost()
            if self._count_read is not None and self._backlog is not None:
                for peer, descriptor in self._descriptors.items():
                    self._backlog.note_read(descriptor, self._count_read(peer))
            return {descriptor: peer for peer, descriptor in self._descriptors.items()}

    def _flooded(self, peer: Any) -> None:
        with self._events_lock:
            self._lost[peer] = _FLOODED

    def close(self) -> None:
        if self._backlog is not None:
            self._backlog.close()
        if not self._socket.closed:
            self._socket.disable_monitor()
        self._monitor.close()
        self._socket.close()

    def close_with_context(self) -> None:
        try:
            self.close()
        finally:
            self.close()  # An interrupt may have left a socket open, which would block `term`.
            self._socket.context.term()


def numeric(address: Address) -> Address:
    """Resolve a host name to an IP address, preferring IPv4.

    ZeroMQ's monitor events name an endpoint by IP address, so we must connect by one to match them.
    """
    if address.path:
        return address
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ConnectError(f"Cannot find the host of {address}: {error}. Check its name.") from None
    return replace(address, host=str(min(found, key=lambda entry: entry[0])[4][0]))
