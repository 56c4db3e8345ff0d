"""Starts real daemons and workers for tests, in a subprocess or a thread."""

from __future__ import annotations

import contextlib
import select
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

from envwire.protocol.addresses import parse_address
from envwire.protocol.errors import ConnectError
from envwire.server.settings import ServerSettings
from envwire.server.standalone import standalone_worker
from envwire.system.folders import socket_folder

_START_TIMEOUT_S = 120.0


@dataclass(frozen=True, slots=True)
class Daemon:
    """A running `envwire serve` or `envwire worker`, from `server_process` or `worker_process`."""

    address: str  # Where it listens. Pass this to `envwire.make`.
    process: subprocess.Popen[str]  # Its process, which a test may signal.
    _log: IO[str]

    def log(self) -> str:
        """Read the process's log.

        Returns:
            All that the process has written to standard error so far.
        """
        self._log.seek(0)
        return self._log.read()


def server_process(
    *flags: str, bind: str | None = None
) -> contextlib.AbstractContextManager[Daemon]:
    """Run `envwire serve` in a subprocess for the length of a `with` block.

    Args:
        *flags: Further command-line arguments, such as `"--max-envs", "8"`.
        bind: The address to listen on. By default a private ipc address. `"tcp://127.0.0.1:0"`
            picks a free port.

    Returns:
        A context manager that yields the `Daemon` once it is listening.

    Raises:
        ConnectError: The daemon did not start. The message includes its log.

    Examples:
        >>> import envwire
        >>> from envwire.testing import server_process
        >>> with server_process() as daemon, envwire.make("mock", address=daemon.address) as pool:
        ...     pool.reset()[0].shape
        (1, 4, 84, 84)
    """
    return _daemon(["serve", *flags], bind)


def worker_process(
    env: str = "mock", *flags: str, bind: str | None = None
) -> contextlib.AbstractContextManager[Daemon]:
    """Run `envwire worker` in a subprocess for the length of a `with` block.

    Args:
        env: The env that the worker offers: a game, a Gymnasium id or `"mock"`.
        *flags: Further command-line arguments.
        bind: The address to listen on. By default a private ipc address. `"tcp://127.0.0.1:0"`
            picks a free port.

    Returns:
        A context manager that yields the `Daemon` once it is listening.

    Raises:
        ConnectError: The worker did not start. The message includes its log.
    """
    return _daemon(["worker", env, *flags], bind)


@contextlib.contextmanager
def worker_thread(env: str = "mock", *, bind: str | None = None) -> Iterator[str]:
    """Run a worker in a thread of this process, where a debugger can step into it.

    Args:
        env: The env that the worker offers: a game, a Gymnasium id or `"mock"`.
        bind: The address to listen on. By default a private ipc address. `"tcp://127.0.0.1:0"`
            picks a free port.

    Yields:
        The worker's address. The worker stops when the `with` block ends.

    Examples:
        >>> import envwire
        >>> from envwire.testing import worker_thread
        >>> with worker_thread("CartPole-v1") as address, envwire.make(address=address) as pool:
        ...     pool.reset()[0].shape
        (1, 4)
    """
    settings = ServerSettings(address=None if bind is None else parse_address(bind))
    with standalone_worker(env, settings) as (worker, address):
        thread = threading.Thread(target=worker.run, name=f"envwire worker {env}", daemon=True)
        thread.start()
        try:
            yield str(address)
        finally:
            worker.stop.set()
            thread.join(10)


@contextlib.contextmanager
def _daemon(arguments: Sequence[str], bind: str | None) -> Iterator[Daemon]:
    """Run an `envwire` command, and wait until it prints the address that it listens on."""
    with socket_folder() as folder, tempfile.TemporaryFile("a+", dir=folder) as log:
        command = [sys.executable, "-P", "-m", "envwire", *arguments]
        command += ["--bind", bind or f"ipc://{folder}/socket"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process:
            try:
                assert process.stdout is not None
                ready = select.select([process.stdout], [], [], _START_TIMEOUT_S)[0]
                daemon = Daemon(process.stdout.readline().strip() if ready else "", process, log)
                if not daemon.address:
                    raise ConnectError(f"`envwire {arguments[0]}` did not start: {daemon.log()}")
                yield daemon
            finally:
                _stop(process)


def _stop(process: subprocess.Popen[str]) -> None:
    # SIGCONT wakes a process that a test has stopped. SIGTERM makes a daemon wait for its clients
    # to leave, and SIGINT then ends that wait.
    for stop in (signal.SIGCONT, signal.SIGTERM, signal.SIGINT):
        process.send_signal(stop)
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.kill()
