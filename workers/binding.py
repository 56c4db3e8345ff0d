"""Binds the listening sockets of servers and workers.

We bind them ourselves and then pass them to ZeroMQ. That gives precise errors, and lets us set a
unix socket's permissions before anybody can connect.
"""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import os
import socket
import stat
from collections.abc import Iterator
from dataclasses import replace

from envwire.protocol.addresses import Address
from envwire.protocol.errors import ConnectError


def listen(address: Address) -> tuple[socket.socket, Address]:
    """Return a listening socket, and its address with the host and port resolved.

    A unix socket can be opened only by this user.
    """
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    server = socket.socket(socket.AF_UNIX if address.path else family)
    try:
        if address.path:
            server.bind(address.path)
            os.chmod(address.path, 0o600)  # Nobody can connect before `listen`.
        else:
            server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            server.bind((address.host, address.port))
            host, port = server.getsockname()[:2]
            address = replace(address, host=host, port=port)
        server.listen(128)
    except (OSError, UnicodeError) as error:
        server.close()
        raise cannot_bind(address, getattr(error, "strerror", None) or str(error)) from None
    server.setblocking(False)
    return server, address


def is_local(address: Address) -> bool:
    """Say whether only this host can reach an address that `listen` returned."""
    return bool(address.path) or ipaddress.ip_address(address.host).is_loopback


def remove_sockets(address: Address) -> None:
    """Delete the socket files of an ipc address. Files of any other type are left alone."""
    for path in (address.path, address.side_path) if address.path else ():
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.lstat(path).st_mode):
                os.unlink(path)


@contextlib.contextmanager
def claimed(address: Address) -> Iterator[tuple[socket.socket, Address]]:
    """Listen at an address that the operator chose, and remove its files afterwards.

    A socket file stays behind when its process is killed, so its existence proves nothing. A lock
    on the file `PATH.lock` shows whether the address is really in use.
    """
    with contextlib.ExitStack() as cleanup:
        if address.path:
            cleanup.callback(os.close, _lock(address))
            cleanup.callback(os.unlink, address.path + ".lock")
            with socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                if probe.connect_ex(address.path) == 0:
                    raise cannot_bind(address, "another program listens there")
            remove_sockets(address)
        server, bound = listen(address)
        cleanup.callback(remove_sockets, bound)
        cleanup.callback(server.close)
        yield server, bound


def _lock(address: Address) -> int:
    """Lock the address's lock file and return its descriptor, or raise ConnectError."""
    path = address.path + ".lock"
    while True:
        try:
            lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except OSError as error:
            raise cannot_bind(address, str(error.strerror)) from None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(lock)
            raise cannot_bind(address, "it is in use by another envwire daemon") from None
        if os.fstat(lock).st_nlink:  # If 0, the last holder has just deleted the file: try again.
            return lock
        os.close(lock)


def cannot_bind(address: Address, reason: str) -> ConnectError:
    return ConnectError(
        f"Cannot listen at {address}: {reason}. Choose another address, or stop its holder."
    )
