"""Connects a collector and a consumer that the user started separately, through a unix socket."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections.abc import Callable

from envwire.client.pool import Pool
from envwire.protocol import checks
from envwire.protocol.addresses import Address, parse_address
from envwire.protocol.errors import ConnectError, UsageError
from envwire.trainer.batches.channel import MAX_WAIT_S, becomes_readable, checked_timeout
from envwire.trainer.batches.collector import Collector, channel_to_consumer, checked_ring_shape
from envwire.trainer.batches.consumer import Batches

# A context manager that yields a listening socket and its address, and removes the socket on exit.
Listen = Callable[[Address], contextlib.AbstractContextManager[tuple[socket.socket, Address]]]


def serve(
    listen: Listen,
    pool: Pool,
    address: str | os.PathLike[str],
    groups: int,
    slots: int | None,
    timeout_s: float,
) -> None:
    """Implement `envwire.serve_batches`. `listen` comes from a layer that we may not import."""
    timeout_s = checked_timeout(timeout_s)
    shape = checked_ring_shape(pool, groups, slots)
    with listen(_unix_address(address)) as (server, bound):
        if not becomes_readable(server, timeout_s):
            raise ConnectError(
                f"Nobody attached to {bound} in {timeout_s:g} s. Start the consumer, or raise "
                "timeout_s."
            )
        connection = server.accept()[0]
    with contextlib.closing(channel_to_consumer(connection)) as channel:
        Collector(pool, channel, *shape).run()


def attach(address: str | os.PathLike[str], connect_timeout_s: float, timeout_s: float) -> Batches:
    """Implement `envwire.attach_batches`: retry until a collector accepts the connection."""
    timeout_s = checked_timeout(timeout_s)
    wait_s = checks.number("connect_timeout_s", connect_timeout_s, 0, MAX_WAIT_S)
    place, deadline = _unix_address(address), time.monotonic() + wait_s
    with contextlib.ExitStack() as cleanup:
        connection = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        connection.setblocking(False)
        while code := connection.connect_ex(place.path):
            if time.monotonic() > deadline:
                raise ConnectError(
                    f"No collector is free at {place}: {os.strerror(code)}. Start "
                    "envwire.serve_batches there; each serves one consumer."
                )
            time.sleep(0.02)
        return Batches(connection, timeout_s, cleanup)


def _unix_address(address: str | os.PathLike[str]) -> Address:
    parsed = parse_address(address)
    if not parsed.path:
        raise UsageError(f"Shared memory cannot cross {parsed}. Use an ipc://PATH address.")
    return parsed
