"""The ROUTER socket of a worker or a daemon: limits, keys, and who is still connected."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import threading
import time
from typing import Any

import zmq
from zmq.utils import z85

from envwire.protocol import limits
from envwire.protocol.addresses import Address
from envwire.protocol.keys import Keys

_ZAP_DOMAIN = b"envwire"
_MORE, _NOW, _EVENTS, _READABLE = int(zmq.SNDMORE), int(zmq.DONTWAIT), int(zmq.EVENTS), 1
TICK_MS = 200


class Listener:
    """Takes over a listening socket. One thread uses it, and closes it."""

    def __init__(
        self,
        server: socket.socket,
        address: Address,
        keys: Keys | None = None,
        *,
        max_frame_bytes: int = limits.MAX_PAYLOAD_BYTES,
        track: bool = False,
    ) -> None:
        """With `track`, `receive` gives up after a tick and `connected` works."""
        self._context = zmq.Context()
        self._context.linger = 0
        self._socket = router = self._context.socket(zmq.ROUTER)
        router.maxmsgsize = max_frame_bytes
        router.rcvhwm = router.sndhwm = 64
        router.router_mandatory = True  # A full queue must hold a reply back, not drop it.
        router.rcvtimeo = TICK_MS if track else -1
        # The kernel answers these probes, so a client in a debugger stays and a dead host goes.
        router.tcp_keepalive, router.tcp_keepalive_idle = 1, 30
        router.tcp_keepalive_intvl, router.tcp_keepalive_cnt = 10, 6
        if keys is not None:
            self._require_keys(keys)
        self._connections: dict[int, int] = {}  # Descriptors are reused, their serials are not.
        self._serial = 0
        self._monitor = None
        if track:
            router.monitor("inproc://events", zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
            self._monitor = self._context.socket(zmq.PAIR)
            self._monitor.rcvhwm = 0  # ZeroMQ's I/O thread would block on a full queue.
            self._monitor.connect("inproc://events")
        router.ipv6 = ":" in address.host
        router.setsockopt(zmq.USE_FD, server.detach())
        router.bind(str(address))

    def _require_keys(self, keys: Keys) -> None:
        gate = self._context.socket(zmq.REP)
        gate.bind("inproc://zeromq.zap.01")
        allowed = {z85.decode(key) for key in keys.trusted}
        threading.Thread(target=_check_keys, args=(gate, allowed), daemon=True).start()
        # Without both of these, CURVE admits anybody who knows the server's public key.
        self._socket.zap_domain = _ZAP_DOMAIN
        self._socket.zap_enforce_domain = True
        self._socket.curve_secretkey, self._socket.curve_publickey = keys.secret, keys.public
        self._socket.curve_server = True

    def receive(self, spin_s: float = 0.0) -> tuple[bytes, list[Any], int] | None:
        """Return a message's sender, frames and connection, or None after a quiet tick."""
        router = self._socket
        if spin_s:
            give_up = time.perf_counter() + spin_s
            while not router.get(_EVENTS) & _READABLE and time.perf_counter() < give_up:  # type: ignore[operator]
                os.sched_yield()
        try:
            peer = router.recv()
        except zmq.Again:
            self._read_events()
            return None
        frame = router.recv(copy=False)
        frames: list[Any] = [frame.bytes]
        connection = 0
        if self._monitor is not None:
            self._read_events()
            connection = self._connections.get(frame.get(zmq.SRCFD), 0)
        while frame.more:
            frame = router.recv(copy=False)
            if len(frames) <= limits.MAX_FRAMES:  # One too many is enough to be refused.
                frames.append(frame.buffer)
        return peer, frames, connection

    def send(self, peer: bytes, frames: list[bytes], wait: bool = False) -> None:
        """Send a reply, unless the peer is gone or, without `wait`, is not reading."""
        router = self._socket
        try:
            router.send(peer, _MORE if wait else _MORE | _NOW)
        except zmq.ZMQError:
            return
        if len(frames) > 1:
            router.send(frames[0], _MORE)
        router.send(frames[-1])

    def connected(self, connection: int) -> bool:
        return connection in self._connections.values()

    def _read_events(self) -> None:
        while self._monitor is not None and self._monitor.poll(0):
            event, descriptor = struct.unpack("=HI", self._monitor.recv_multipart()[0])
            if event == zmq.EVENT_ACCEPTED:
                self._serial += 1
                self._connections[descriptor] = self._serial
            else:
                self._connections.pop(descriptor, None)

    def close(self) -> None:
        if self._monitor is not None:
            self._socket.disable_monitor()
            self._monitor.close()
        self._socket.close(linger=200)  # Lets the answer to Close out.
        self._context.term()


def _check_keys(gate: zmq.Socket[bytes], allowed: set[bytes]) -> None:
    """Answer ZeroMQ's authentication requests (RFC 27) until the context ends."""
    with gate, contextlib.suppress(zmq.ContextTerminated):
        while True:
            version, sequence, _, _, _, mechanism, *credentials = gate.recv_multipart()
            admitted = mechanism == b"CURVE" and credentials[0] in allowed
            gate.send_multipart([version, sequence, b"200" if admitted else b"400", b"", b"", b""])
