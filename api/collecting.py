"""Starts collectors of shared-memory batches, and connects consumers to them."""

from __future__ import annotations

import contextlib
import json
import os
import select
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from typing import Any

import cloudpickle

from envwire.client.pool import Pool
from envwire.env_specs import EnvName, read_envs
from envwire.protocol import checks
from envwire.protocol.addresses import Address, parse_address
from envwire.protocol.errors import ConnectError, Error, UsageError, UsageTypeError
from envwire.system import machine
from envwire.trainer.batches.collector import (
    Collector,
    channel_to_consumer,
    report_failure,
    ring_shape,
)
from envwire.trainer.batches.consumer import Batches
from envwire.workers import binding

_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop());"
    "from envwire.collecting import main; main()"
)
_GRACE_S = 3.0  # For a collector to close its pool, once its consumer is gone.
_MAX_WAIT_S = 1e6


def open_batches(
    env: EnvName | Sequence[EnvName] | None = None,
    num_envs: int | None = None,
    *,
    groups: int = 2,
    slots: int | None = None,
    timeout_s: float = 600.0,
    **options: Any,
) -> Batches:
    """Start a collector process that owns `make(env, num_envs, **options)`, and attach to it.

    The envs step in `groups` equal parts. The ring has `slots` batches, by default two a group.
    """
    timeout_s = checks.number("timeout_s", timeout_s, 0.001, _MAX_WAIT_S)
    if env is not None and options.get("address") is None:
        env = _portable(env)
    try:
        orders = cloudpickle.dumps((env, num_envs, options, groups, slots))
    except Exception as error:
        raise UsageTypeError(
            f"The arguments cannot be sent to the collector ({error!r:.200}). Pass plain data."
        ) from None
    ours, theirs = socket.socketpair()
    paths = json.dumps([os.fspath(path) for path in sys.path])
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(ours)
        with theirs, tempfile.TemporaryFile() as file:
            file.write(orders)
            file.seek(0)
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, str(theirs.fileno()), paths],
                stdin=file,
                pass_fds=[theirs.fileno()],
                env=machine.ONE_THREAD | dict(os.environ),
                start_new_session=True,  # The consumer decides what a Ctrl-C means.
            )
        cleanup.callback(_reap, process, os.getpid())
        return Batches(ours, timeout_s, cleanup)


def serve_batches(
    pool: Pool,
    address: str | os.PathLike[str],
    *,
    groups: int = 2,
    slots: int | None = None,
    timeout_s: float = 600.0,
) -> None:
    """Be the collector: reset `pool` and serve it to the one consumer that attaches to `address`.

    Returns when the consumer closes. Raises ConnectError if it dies, or none comes in `timeout_s`.
    """
    timeout_s = checks.number("timeout_s", timeout_s, 0.001, _MAX_WAIT_S)
    shape = ring_shape(pool, groups, slots)
    with binding.claimed(_local(address)) as (server, bound):
        if not _wait_for(server, select.POLLIN, timeout_s):
            raise ConnectError(
                f"Nobody attached to {bound} in {timeout_s:g} s. Start the consumer, or raise "
                "timeout_s."
            )
        connection = server.accept()[0]
    with contextlib.closing(channel_to_consumer(connection)) as channel:
        Collector(pool, channel, *shape).run()


def attach_batches(
    address: str | os.PathLike[str], *, connect_timeout_s: float = 10.0, timeout_s: float = 600.0
) -> Batches:
    """Attach to a process on this host that runs `serve_batches`, waiting for it if need be."""
    timeout_s = checks.number("timeout_s", timeout_s, 0.001, _MAX_WAIT_S)
    patience_s = checks.number("connect_timeout_s", connect_timeout_s, 0, _MAX_WAIT_S)
    place, deadline = _local(address), time.monotonic() + patience_s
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


def main() -> None:
    """The process that `open_batches` starts. Its errors are the consumer's to raise."""
    from envwire.factory import make

    connection = socket.socket(fileno=int(sys.argv.pop()))
    connection.set_inheritable(False)
    threading.Thread(target=_exit_with_peer, args=[connection], daemon=True).start()
    channel = channel_to_consumer(connection)
    with contextlib.ExitStack() as cleanup, contextlib.suppress(Error):
        try:
            env, num_envs, options, groups, slots = cloudpickle.load(sys.stdin.buffer)
            pool = cleanup.enter_context(make(env, num_envs, **options))
            collector = Collector(pool, channel, *ring_shape(pool, groups, slots))
        except Exception as error:
            report_failure(channel, error, fatal=True)
        else:
            collector.run()


def _exit_with_peer(connection: socket.socket) -> None:
    """End this process even if it is stuck in an env that hangs. Its workers follow it."""
    _wait_for(connection, select.POLLRDHUP, None)
    time.sleep(_GRACE_S)
    os._exit(1)


def _wait_for(connection: socket.socket, event: int, timeout_s: float | None) -> bool:
    poller = select.poll()
    poller.register(connection, event)
    return bool(poller.poll(timeout_s and timeout_s * 1000))


def _reap(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:
        try:
            process.wait(_GRACE_S + 2)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _portable(env: Any) -> Any:
    """Replace ids that only this process has registered by callables that make them."""
    specs, factories = read_envs(env, None, private=True)
    listed = env if isinstance(env, list | tuple) else [env]
    return [
        cloudpickle.loads(factories[spec.name])
        if spec.kind == "callable" and isinstance(given, str)
        else given
        for given, spec in zip(listed, specs, strict=True)
    ]


def _local(address: str | os.PathLike[str]) -> Address:
    parsed = parse_address(address)
    if not parsed.path:
        raise UsageError(f"Shared memory cannot cross {parsed}. Use an ipc://PATH address.")
    return parsed
