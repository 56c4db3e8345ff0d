"""Gets workers for a pool, from a server or from a standalone worker."""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
import threading
from dataclasses import dataclass
from typing import Protocol

from envwire.client.transport.connection import Connection
from envwire.protocol import messages as m
from envwire.protocol.addresses import MAX_PATH_BYTES, Address
from envwire.protocol.errors import Error, ProtocolError, VersionMismatchError
from envwire.protocol.keys import Keys
from envwire.system import machine

_LAUNCH_TIMEOUT_S = 120.0
_RESTART_S = 5.0  # How long a supervisor such as systemd may take to restart a daemon.


class OwnServer(Protocol):
    """A private server. Calling `address()` starts it if it is not running."""

    def address(self) -> Address: ...
    def stop(self) -> object: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerLease:
    """How to reach one worker process. `number` is the server's id for it."""

    address: Address
    token: bytes
    pid: int
    number: int = 0
    # Whether the process is a standby: a fork that the failed worker left at its last recovery
    # checkpoint. Its envs are then at that checkpoint already.
    resumed: bool = False


class ServerConnection:
    """A pool's session with one server, or with a standalone worker.

    The constructor exchanges Hello, so that a wrong address fails before anything is started.
    """

    def __init__(self, place: Address | OwnServer, keys: Keys | None, timeout_s: float) -> None:
        self.keys = keys
        self._place = place
        self._timeout_s = timeout_s
        self._token = b""
        self._lock, self._is_closed = threading.Lock(), False  # For `answers`.
        self._unreleased: list[WorkerLease] = []  # To release once the server answers again.
        address, self.keys = self._locate()
        self._connection = Connection(address, self.keys)
        try:
            self.welcome = self._greet()
        except BaseException:
            self.close()
            raise

    @property
    def address(self) -> Address:
        return self._connection.address

    @property
    def is_server(self) -> bool:
        return self.welcome.role == "server"

    @property
    def is_own(self) -> bool:
        """Whether the pool has started this server, and so may exchange pickles with it."""
        return not isinstance(self._place, Address)

    def grace_s(self) -> float:
        """Return how long to wait for this server to come back before its envs move to another."""
        return _RESTART_S

    def answers(self) -> bool:
        """Return whether the server answers a Hello now. Any thread may call this."""
        try:
            with self._lock:
                if self._is_closed:  # Locating a private server would start it again.
                    return False
                found = self._locate()
            with Connection(*found) as connection:
                return connection.hello(self._timeout_s).role == "server"
        except Error:
            return False

    def _locate(self) -> tuple[Address, Keys | None]:
        place = self._place
        return place if isinstance(place, Address) else place.address(), self.keys

    def _greet(self) -> m.Welcome:
        welcome = self._connection.hello(self._timeout_s)
        if welcome.software.startswith("envwire 0.1."):
            raise VersionMismatchError(
                f"{self.address} runs envwire 0.1, which is too old for this pool. Upgrade envwire "
                f"there to {machine.version_of()}, and restart the daemon."
            )
        return welcome

    def launch(self, orders: list[m.Order], keep: list[int] | None = None) -> list[WorkerLease]:
        """Start a worker for each order. A standalone worker returns a lease for itself.

        `keep`, if given, lists the lease numbers of the workers in use. The server then ends this
        session's other workers.
        """
        if (found := self._locate()) != (self.address, self.keys):  # The server was restarted.
            old, self._connection, self.keys = self._connection, Connection(*found), found[1]
            old.close()
        connection = self._connection
        self.welcome = welcome = self._greet()
        if not self.is_server:
            self._token = self._token or secrets.token_bytes(16)
            return [WorkerLease(address=connection.resolved, token=self._token, pid=welcome.pid)]
        while self._unreleased:
            self._release(self._unreleased[-1], gone=False)
            self._unreleased.pop()
        label = f"{socket.gethostname()} pid {os.getpid()}"
        launched: m.Launched = connection.ask(
            m.Launch(workers=orders, label=label, keep=keep), _LAUNCH_TIMEOUT_S, self._token
        )
        if not 0 < len(launched.session) <= 64:
            raise ProtocolError(f"{self.address} gave a session token of a bad length.")
        self._token = launched.session
        leases = [self._lease(each) for each in launched.workers]
        if len({lease.address for lease in leases}) != len(orders) or len(leases) != len(orders):
            raise ProtocolError(
                f"{self.address} did not launch the {len(orders)} workers asked for."
            )
        return leases

    def _lease(self, offer: m.Lease) -> WorkerLease:
        # A server on TCP can name only a port of its own host, never a path or another host.
        server = self._connection.resolved
        is_path = offer.path[:1] == "/" and offer.path.isprintable()
        if not 0 <= offer.pid < 2**31:
            raise ProtocolError(f"{self.address} launched a worker with a bad pid.")
        if server.path and is_path and len(os.fsencode(offer.path)) <= MAX_PATH_BYTES:
            address = Address(path=offer.path)
        elif server.host and 0 < offer.port < 65536:
            address = Address(host=server.host, port=offer.port)
        else:
            raise ProtocolError(f"{self.address} launched a worker without a usable address.")
        return WorkerLease(
            address=address,
            token=self._token,
            pid=offer.pid,
            number=offer.worker,
            resumed=bool(offer.resumed),
        )

    def release(self, lease: WorkerLease, gone: bool) -> str:
        """Ask the server to end a faulty worker. Return how it died, or "" if that is unknown.

        `gone` says that the worker's connection has closed. If the server cannot be reached, the
        request is repeated at the next `launch`.
        """
        if self._unreleased:  # The server is unreachable: do not wait for a timeout per worker.
            self._unreleased.append(lease)
        elif self.is_server:
            try:
                code = self._release(lease, gone)
                return "" if code is None else machine.describe_exit(code)
            except Error:
                self._unreleased.append(lease)
        return ""

    def _release(self, lease: WorkerLease, gone: bool) -> int | None:
        request = m.Release(worker=lease.number, gone=gone)
        released: m.Released = self._connection.ask(request, self._timeout_s, lease.token)
        return released.exit_code

    def close(self) -> None:
        try:
            if self._token and self.is_server:
                with contextlib.suppress(Error):  # The server also notices that we hung up.
                    self._connection.ask(m.Close(), min(self._timeout_s, 5.0), self._token)
        finally:
            with self._lock:
                self._is_closed = True
            self._connection.close()
            if not isinstance(self._place, Address):
                self._place.stop()
