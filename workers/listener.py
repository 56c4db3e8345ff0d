"""The ROUTER socket of a worker or a daemon: limits, keys, and who is still connected."""

from __future__ import annotations

import contextlib
import logging
import socket
import struct
import threading
from typing import Any

import zmq
from zmq.utils import z85

from envwire.protocol import limits
from envwire.protocol.addresses import Address
from envwire.protocol.keys import Keys
from envwire.system import backlog

log = logging.getLogger("envwire.server")

_ZAP_DOMAIN = b"envwire"
_LARGE_BYTES = 1 << 20
_SOURCE = int(zmq.SRCFD)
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
        headers_only: bool = False,
        track: bool = False,
    ) -> None:
        """With `track`, `receive` gives up after a tick and `connected` works."""
        self._context = zmq.Context()
        self._context.linger = 0
        self._socket = router = self._context.socket(zmq.ROUTER)
        router.maxmsgsize = limits.MAX_HEADER_BYTES if headers_only else limits.MAX_PAYLOAD_BYTES
        # A shallow queue wakes the other thread more often, which a worker's steps would feel.
        router.rcvhwm = router.sndhwm = 8 if headers_only else 64
        router.sndtimeo = TICK_MS
        router.router_mandatory = True  # A full queue must hold a reply back, not drop it.
        router.rcvtimeo = TICK_MS if track else -1
        # The kernel answers these probes, so a client in a debugger stays and a dead host goes.
        router.tcp_keepalive, router.tcp_keepalive_idle = 1, 30
        router.tcp_keepalive_intvl, router.tcp_keepalive_cnt = 10, 6
        if keys is not None:
            self._require_keys(keys)
        self._connections: dict[int, int] = {}  # Descriptors are reused, their serials are not.
        self._serial = 0
        self._track = track
        self.descriptor: int = router.fileno()  # Stirs after a `poll` that found nothing.
        self._events_lock = threading.Lock()
        self._large: zmq.MessageTracker | None = None
        self._monitor = self._backlog = None
        if track or address.host:
            self._monitor = router.get_monitor_socket(zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
            self._monitor.rcvhwm = 0  # ZeroMQ's I/O thread would block on a full queue.
        router.ipv6 = ":" in address.host
        router.setsockopt(zmq.USE_FD, server.detach())
        router.bind(str(address))
        if address.host:
            limit = limits.MAX_SERVER_BACKLOG_BYTES if headers_only else limits.MAX_BACKLOG_BYTES

            def report(_: object) -> None:
                log.warning("Cut a connection to %s: its backlog is past %d bytes", address, limit)

            self._backlog = backlog.BacklogLimiter(
                self._open_connections, report, limit, shared=True
            )

    def _require_keys(self, keys: Keys) -> None:
        gate = self._context.socket(zmq.REP)
        gate.bind("inproc://zeromq.zap.01")
        allowed = {z85.decode(key) for key in keys.trusted}
        threading.Thread(
            target=_check_keys, args=(gate, allowed), name="envwire keys", daemon=True
        ).start()
        # Without both of these, CURVE admits anybody who knows the server's public key.
        self._socket.zap_domain = _ZAP_DOMAIN
        self._socket.zap_enforce_domain = True
        self._socket.curve_secretkey, self._socket.curve_publickey = keys.secret, keys.public
        self._socket.curve_server = True

    def poll(self, timeout_ms: float) -> bool:
        """Say whether a message is waiting."""
        if timeout_ms:
            return bool(self._socket.poll(int(timeout_ms)))
        return bool(self._socket.get(_EVENTS) & _READABLE)  # type: ignore[operator]

    def receive(self) -> tuple[bytes, list[Any], int] | None:
        """Return a message's sender, frames and connection, or None after a quiet tick."""
        router = self._socket
        try:
            peer = router.recv()
        except zmq.Again:
            self._read_events()
            return None
        frame = router.recv(copy=False)
        frames: list[Any] = [frame.bytes]
        connection = descriptor = 0
        if self._monitor is not None:
            descriptor = frame.get(_SOURCE)
            if self._track:
                self._read_events()
                connection = self._connections.get(descriptor, 0)
        while True:
            if self._backlog is not None:
                self._backlog.note_read(descriptor, len(frame))
            if not frame.more:
                return peer, frames, connection
            frame = router.recv(copy=False)
            if len(frames) <= limits.MAX_FRAMES:  # One too many is enough to be refused.
                frames.append(frame.buffer)

    def send(self, peer: bytes, frames: list[bytes], until: threading.Event | None = None) -> None:
        """Send a reply, unless the peer is gone. One that is not reading is awaited `until`."""
        router, large = self._socket, len(frames[-1]) > _LARGE_BYTES
        # ZeroMQ's queue counts messages, not bytes, so only one large reply at a time goes in.
        while large and self._large is not None and not self._large.done:
            if until is None or until.is_set():
                return
            with contextlib.suppress(zmq.NotDone):
                self._large.wait(TICK_MS / 1000)
            router.get(_EVENTS)  # Lets ZeroMQ free the queue of a peer that has left.
        if until is None:  # A busy socket is slow to learn that its queue has room again.
            router.get(_EVENTS)
        while True:
            try:
                router.send(peer, _MORE | _NOW if until is None else _MORE)
                break
            except zmq.ZMQError as error:
                if error.errno != zmq.EAGAIN or until is None or until.is_set():
                    return
        if len(frames) > 1:
            router.send(frames[0], _MORE)
        if large:
            self._large = router.send(frames[-1], copy=False, track=True)
        else:
            router.send(frames[-1])

    def connected(self, connection: int) -> bool:
        with self._events_lock:
            return connection in self._connections.values()

    def _open_connections(self) -> dict[int, object]:
        self._read_events()
        with self._events_lock:
            return dict(self._connections)

    def _read_events(self) -> None:
        with self._events_lock:
            while self._monitor is not None and self._monitor.get(_EVENTS) & _READABLE:  # type: ignore[operator]
                event, descriptor = struct.unpack("=HI", self._monitor.recv_multipart()[0])
                if event == zmq.EVENT_ACCEPTED:
                    self._serial += 1
                    self._connections[descriptor] = self._serial
                else:
                    self._connections.pop(descriptor, None)

    def close(self) -> None:
        if self._backlog is not None:
            self._backlog.close()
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
