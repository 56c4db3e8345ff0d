"""One ZeroMQ socket with a connection to each peer, so that one `recv` waits for all of them."""

from __future__ import annotations

import contextlib
import itertools
import socket
import struct
from dataclasses import dataclass, replace
from typing import Any

import zmq

from envwire.protocol import limits
from envwire.protocol.addresses import Address
from envwire.protocol.errors import ConnectError
from envwire.protocol.keys import Keys

TICK_S = 0.02
_MORE, _NOW = int(zmq.SNDMORE), int(zmq.DONTWAIT)
_names = itertools.count(1)


@dataclass(frozen=True, slots=True)
class Loss:
    """Why a connection is over."""

    reason: str
    keys_refused: bool = False


_LOSSES = {
    zmq.EVENT_CLOSED: Loss("nobody is listening"),
    zmq.EVENT_DISCONNECTED: Loss("the connection was closed"),
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: Loss("it hung up during the handshake", True),
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: Loss(
        "only one side uses keys, or they do not match", True
    ),
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: Loss("it does not allow this client's key", True),
}


def new_context() -> zmq.Context[Any]:
    context = zmq.Context()
    context.linger = 0  # Before any connect: a connection keeps the value it started with.
    return context


class Switchboard:
    """Never reconnects by itself: a queued request must not reach a restarted peer."""

    def __init__(self, context: zmq.Context[Any]) -> None:
        self._socket = router = context.socket(zmq.ROUTER)
        router.reconnect_ivl = -1
        router.maxmsgsize = limits.MAX_PAYLOAD_BYTES
        router.rcvtimeo = int(TICK_S * 1000)
        router.sndhwm, router.rcvhwm = 0, 64
        events = f"inproc://events-{next(_names)}"
        router.monitor(events, sum(_LOSSES))
        self._monitor = context.socket(zmq.PAIR)
        self._monitor.rcvhwm = 0  # ZeroMQ's I/O thread would block on a full queue.
        self._monitor.connect(events)
        self._peers: dict[str, bytes] = {}
        self._lost: dict[bytes, Loss] = {}

    def connect(self, address: Address, keys: Keys | None) -> bytes:
        """Return the name under which the peer is reached. Failure shows later, in `lost`."""
        router, endpoint = self._socket, str(address)
        self.lost()  # Earlier events of this endpoint belong to an earlier connection.
        peer = b"p%d" % next(_names)
        router.ipv6 = ":" in address.host
        if keys is not None:
            router.curve_publickey, router.curve_secretkey = keys.public, keys.secret
            router.curve_serverkey = keys.trusted[0]
        router.setsockopt(zmq.CONNECT_ROUTING_ID, peer)
        try:
            router.connect(endpoint)
        except zmq.ZMQError as error:
            raise ConnectError(f"Cannot connect to {endpoint}: {error}.") from None
        self._peers[endpoint] = peer
        return peer

    def drop(self, address: Address) -> None:
        self._lost.pop(self._peers.pop(str(address), b""), None)
        with contextlib.suppress(zmq.ZMQError):
            self._socket.disconnect(str(address))

    def send(self, peer: bytes, frames: list[bytes]) -> None:
        """Never blocks. What is sent to a lost peer is dropped."""
        router = self._socket
        router.send(peer, _MORE)
        if len(frames) > 1:
            router.send(frames[0], _MORE)
        router.send(frames[-1])

    def receive(self, wait: bool = True) -> tuple[bytes, list[Any]] | None:
        """Return the next message and its sender, waiting at most one tick."""
        router = self._socket
        try:
            peer = router.recv(0 if wait else _NOW)
        except zmq.Again:
            return None
        frame = router.recv(0, False)
        frames = [frame.bytes]
        while frame.more:
            frame = router.recv(0, False)
            if len(frames) <= limits.MAX_FRAMES:  # One too many is enough to be refused.
                frames.append(frame.buffer)
        return peer, frames

    def lost(self) -> dict[bytes, Loss]:
        """Return the peers, not yet dropped, whose connection has failed or ended."""
        while self._monitor.poll(0):
            event, endpoint = self._monitor.recv_multipart()
            if peer := self._peers.get(endpoint.decode(errors="replace")):
                self._lost.setdefault(peer, _LOSSES[struct.unpack("=HI", event)[0]])
        return self._lost

    def close(self) -> None:
        if not self._socket.closed:
            self._socket.disable_monitor()
        self._monitor.close()
        self._socket.close()


def numeric(address: Address) -> Address:
    """Resolve a host name, IPv4 first. ZeroMQ's events name endpoints by number."""
    if address.path:
        return address
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ConnectError(f"Cannot find the host of {address}: {error}. Check its name.") from None
    return replace(address, host=str(min(found, key=lambda entry: entry[0])[4][0]))
