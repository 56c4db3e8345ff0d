"""The ZeroMQ socket on which a server or a worker receives requests and sends replies."""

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
    """A ROUTER socket with size limits, optional CURVE keys, and tracking of connections.

    Use it and close it from a single thread.

    Args:
        server: A socket that is already listening. The Listener takes ownership of it.
        address: That socket's address.
        keys: If given, only clients with one of the trusted keys can connect.
        headers_only: Accept only small messages, as a server does.
        track: Keep track of connections, for `connected`. `receive` then also returns after TICK_MS
            without a message.
    """

    def __init__(
        self,
        server: socket.socket,
        address: Address,
        keys: Keys | None = None,
        *,
        headers_only: bool = False,
        track: bool = False,
    ) -> None:
        self._context = zmq.Context()
        self._context.linger = 0
        self._socket = router = self._context.socket(zmq.ROUTER)
        router.maxmsgsize = limits.MAX_HEADER_BYTES if headers_only else limits.MAX_PAYLOAD_BYTES
        # A worker gets the longer queue, because a short queue wakes ZeroMQ's I/O thread more
        # often, which would slow its steps.
        router.rcvhwm = router.sndhwm = 8 if headers_only else 64
        router.sndtimeo = TICK_MS
        router.router_mandatory = True  # Report a full queue, instead of dropping the reply.
        router.rcvtimeo = TICK_MS if track else -1
        # The client's kernel answers TCP keepalive probes. So a client that is paused in a debugger
        # stays connected, while a dead host is dropped.
        router.tcp_keepalive, router.tcp_keepalive_idle = 1, 30
        router.tcp_keepalive_intvl, router.tcp_keepalive_cnt = 10, 6
        if keys is not None:
            self._require_keys(keys)
        # Maps each open connection's descriptor to a serial number, which is never reused.
        self._connections: dict[int, int] = {}
        self._serial = 0
        self._track = track
        # Edge-triggered: wait on it only after `poll` has found nothing.
        self.descriptor: int = router.fileno()
        self._events_lock = threading.Lock()
        self._large: zmq.MessageTracker | None = None  # The last large reply.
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
        """Turn on CURVE, and start the thread that checks each new client's key.

        pyzmq's ThreadAuthenticator is no use here. It runs an asyncio loop, whose unnamed sockets
        look like an env's own to `linux_forking`, so the worker would get no standbys.
        """
        zap_socket = self._context.socket(zmq.REP)
        zap_socket.bind("inproc://zeromq.zap.01")
        allowed = {z85.decode(key) for key in keys.trusted}
        threading.Thread(
            target=_check_keys, args=(zap_socket, allowed), name="envwire keys", daemon=True
        ).start()
        # Without both ZAP settings, CURVE admits anybody who knows the server's public key.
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
        """Return a message's (peer, frames, connection), or None if `track` is on and none came.

        Pass `peer` to `send`, and `connection` to `connected`.
        """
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
            if len(frames) <= limits.MAX_FRAMES:  # Keep one too many, so that `decode` raises.
                frames.append(frame.buffer)

    def send(self, peer: bytes, frames: list[bytes], until: threading.Event | None = None) -> None:
        """Send a reply. It is dropped if the peer has disconnected.

        If the peer's queue is full, wait for room, and give up when the event `until` is set. If
        `until` is None, drop the reply at once, so that a peer that does not read cannot stall us.
        """
        router, large = self._socket, len(frames[-1]) > _LARGE_BYTES
        # ZeroMQ limits its queue by messages, not bytes. To bound memory, queue only one large
        # reply at a time.
        while large and self._large is not None and not self._large.done:
            if until is None or until.is_set():
                return
            with contextlib.suppress(zmq.NotDone):
                self._large.wait(TICK_MS / 1000)
            router.get(_EVENTS)  # Lets ZeroMQ free the queue of a peer that has left.
        if until is None:  # Make the socket notice any room in its queue now.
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
        """Update `_connections` from the socket's monitor."""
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
        self._socket.close(linger=200)  # Gives the last reply time to leave.
        self._context.term()


def _check_keys(zap_socket: zmq.Socket[bytes], allowed: set[bytes]) -> None:
    """Answer ZeroMQ's authentication requests (ZAP, RFC 27) until the context is terminated."""
    with zap_socket, contextlib.suppress(zmq.ContextTerminated):
        while True:
            version, sequence, _, _, _, mechanism, *credentials = zap_socket.recv_multipart()
            admitted = mechanism == b"CURVE" and credentials[0] in allowed
            status = b"200" if admitted else b"400"
            zap_socket.send_multipart([version, sequence, status, b"", b"", b""])
