"""Runs the collector as a child process of its consumer: starting, main function and shutdown."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle

from envwire.client.pool import Pool
from envwire.client.state.settings import PoolSettings
from envwire.protocol.errors import Error, UsageTypeError
from envwire.system import host, machine
from envwire.trainer.batches.channel import Channel, checked_timeout
from envwire.trainer.batches.collector import (
    Collector,
    channel_to_consumer,
    checked_ring_shape,
    report_failure,
)
from envwire.trainer.batches.consumer import Batches

# The child's program: adopt the parent's sys.path, then import and call the entry point.
_BOOT = "import json, sys; sys.path[:] = json.loads(sys.argv.pop());from {0} import {1}; {1}()"
_GRACE_S = 3.0  # How long a collector may take to notice that its consumer is gone.


@dataclass(frozen=True, slots=True)
class CollectorArguments:
    """The arguments for `make` and for the ring. The child unpickles them from standard input."""

    env: Any
    num_envs: int | None
    options: dict[str, Any]
    groups: int
    slots: int | None

    @property
    def close_timeout_s(self) -> float:
        given = self.options.get("close_timeout_s")
        return given if isinstance(given, int | float) else PoolSettings(num_envs=1).close_timeout_s


def start_collector(
    main: Callable[[], None], arguments: CollectorArguments, timeout_s: float
) -> Batches:
    """Start the child process, and connect to it.

    The child imports and calls `main`, which must call `run_collector`.
    """
    timeout_s = checked_timeout(timeout_s)
    boot = _BOOT.format(main.__module__, main.__name__)
    try:
        pickled = cloudpickle.dumps(arguments)
    except Exception as error:
        raise UsageTypeError(
            f"The arguments cannot be sent to the collector ({error!r:.200}). Pass plain data."
        ) from None
    ours, theirs = socket.socketpair()
    # A second socket pair, the lifeline, tells the child when this process closes the batches or
    # dies. Nothing is ever sent on the lifeline, so the child's read returns only at end of file.
    # The first pair cannot do this, because POSIX has no way to wait for a socket's end of file
    # without also waking for its messages.
    our_lifeline, their_lifeline = socket.socketpair()
    inherited = [their_lifeline.fileno(), theirs.fileno()]
    paths = json.dumps([os.fspath(path) for path in sys.path])
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(ours)
        lifeline = Channel(our_lifeline, "")  # As a Channel, it is closed in forked children.
        cleanup.callback(lifeline.close)
        with theirs, their_lifeline, open(host.memory_file("envwire-arguments"), "w+b") as file:
            file.write(pickled)
            file.seek(0)
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", boot, *map(str, inherited), paths],
                stdin=file,
                pass_fds=inherited,
                env=machine.ONE_THREAD | dict(os.environ),
                start_new_session=True,  # Ctrl-C must reach only the consumer.
            )
        cleanup.callback(_reap, process, os.getpid(), arguments.close_timeout_s)
        cleanup.callback(lifeline.close)  # Callbacks run in reverse, so this precedes `_reap`.
        return Batches(ours, timeout_s, cleanup)


def run_collector(make: Callable[..., Pool]) -> None:
    """The child's main function. Errors are sent to the consumer, which raises them."""
    connection, lifeline = (socket.socket(fileno=int(sys.argv.pop())) for _ in range(2))
    for each in (connection, lifeline):
        each.set_inheritable(False)
    closing = threading.Event()
    threading.Thread(target=_exit_with_peer, args=[lifeline, closing], daemon=True).start()
    channel = channel_to_consumer(connection)
    with contextlib.ExitStack() as cleanup, contextlib.suppress(Error):
        try:
            given: CollectorArguments = cloudpickle.load(sys.stdin.buffer)
            pool = cleanup.enter_context(make(given.env, given.num_envs, **given.options))
            groups, slots = checked_ring_shape(pool, given.groups, given.slots)
            collector = Collector(pool, channel, groups, slots)
        except Exception as error:
            report_failure(channel, error, fatal=True)
        else:
            collector.run()
            closing.set()


def _exit_with_peer(lifeline: socket.socket, closing: threading.Event) -> None:
    """Exit once the consumer is gone, even if the main thread waits for an env that hangs.

    The workers exit with this process. If `closing` is set within `_GRACE_S`, this thread does not
    force the exit: the pool is then being closed normally, and its `close` has its own timeout.
    """
    lifeline.setblocking(True)  # The consumer may have set a default timeout for sockets.
    lifeline.recv(1)
    if not closing.wait(_GRACE_S):
        os._exit(1)


def _reap(process: subprocess.Popen[bytes], owner: int, close_timeout_s: float) -> None:
    """Wait for the child to exit, and kill it if it does not.

    `owner` is the pid of the process that started the child. In a fork of that process, do nothing.
    """
    if os.getpid() == owner:
        try:
            process.wait(_GRACE_S + 2 + max(close_timeout_s, 0))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
