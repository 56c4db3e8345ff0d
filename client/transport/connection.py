"""A blocking request-and-reply connection to one server or worker."""

from __future__ import annotations

import time
from typing import Any

from envwire.client.transport.router_socket import Loss, RouterSocket, new_context, numeric
from envwire.protocol import codec, limits
from envwire.protocol import messages as m
from envwire.protocol.addresses import Address
from envwire.protocol.errors import (
    ConnectError,
    DeniedError,
    ProtocolError,
    VersionMismatchError,
    error_for,
)
from envwire.protocol.keys import Keys


class Connection:
    """Connects at the first request, and again after a failure. Use it as a context manager."""

    def __init__(self, address: Address, keys: Keys | None = None) -> None:
        self.address = address
        self.resolved = address  # Once connected, its host is a numeric IP address.
        self._keys = keys
        self._router = RouterSocket(new_context())
        self._peer = b""
        self._last_id = 0
        # The last ZeroMQ frame of the request in progress. If it is still set when the next request
        # begins, the previous request was interrupted.
        self._unfinished_frame: bytes | None = None

    def hello(self, timeout_s: float) -> m.Welcome:
        """Return the peer's Welcome, after checking its protocol version and its role."""
        welcome: m.Welcome = self.ask(m.Hello(version=limits.PROTOCOL_VERSION), timeout_s)
        if welcome.version != limits.PROTOCOL_VERSION:
            raise VersionMismatchError(
                f"{self.address} speaks protocol {welcome.version}; this client speaks "
                f"{limits.PROTOCOL_VERSION}. Upgrade the older side."
            )
        if welcome.role not in ("server", "worker") or not 0 <= welcome.pid < 2**31:
            raise ProtocolError(f"{self.address} is neither an envwire server nor a worker.")
        return welcome

    def ask(self, request: Any, timeout_s: float, token: bytes = b"") -> Any:
        """Send a request and return its reply. An Error reply is raised as an exception."""
        self._last_id += 1
        deadline = time.monotonic() + timeout_s
        reply = self.exchange(codec.encode(request, self._last_id, token), timeout_s)
        while 0 < reply.id < self._last_id:  # Skip replies to requests that were interrupted.
            if (left_s := deadline - time.monotonic()) <= 0:
                raise ProtocolError(f"{self.address} keeps answering earlier requests.")
            reply = self.exchange([], left_s)
        message = reply.message
        if isinstance(message, m.Error):
            raise error_for(message.code, message.message, message.traceback)
        if reply.id != self._last_id or type(message) is not m.REPLY_TO[type(request)]:
            raise ProtocolError(
                f"{self.address} answered {type(request).__name__} with {type(message).__name__}."
            )
        return message

    def exchange(self, frames: list[bytes], timeout_s: float) -> codec.Envelope:
        """Send raw frames, or nothing if there are none, and return the next message received."""
        # An interrupt may have left the socket in the middle of a message. Reconnecting would fix
        # that too, but a server ends the session when its connection closes.
        if self._unfinished_frame is not None:
            self._router.mend(self._unfinished_frame)
        self._unfinished_frame = frames[-1] if frames else b""
        envelope = self._exchange(frames, timeout_s)
        self._unfinished_frame = None
        return envelope

    def _exchange(self, frames: list[bytes], timeout_s: float) -> codec.Envelope:
        router = self._router
        if not self._peer or self._peer in router.lost():
            self.disconnect()
            self.resolved = numeric(self.address)
            self._peer = router.connect(self.resolved, self._keys)
        if frames:
            router.send(self._peer, frames)
        deadline = time.monotonic() + timeout_s
        while True:
            late = time.monotonic() > deadline
            if (received := router.receive()) and received[0] == self._peer:
                return codec.decode(received[1])
            loss = router.lost().get(self._peer)
            if loss or late:
                self.disconnect()
                raise self._failure(loss or Loss(f"no answer within {timeout_s:g} s"))

    def _failure(self, loss: Loss) -> ConnectError:
        if loss.keys_refused:
            return DeniedError(
                f"Cannot use {self.address}: {loss.reason}. If an envwire daemon with keys listens "
                "there, pass an allowed client key as `key` and its public key as `server_key`; "
                "if it has none, pass neither."
            )
        return ConnectError(
            f"Cannot reach {self.address}: {loss.reason}. Check the address, and that `envwire "
            "serve` or `envwire worker` is running there under a user who lets you in."
        )

    def disconnect(self) -> None:
        if self._peer:
            self._peer = b""
            self._router.drop(self.resolved)

    def close(self) -> None:
        self._router.close_with_context()

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
