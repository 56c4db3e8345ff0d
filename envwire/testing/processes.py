"""Real daemons and workers for tests, in a process or a thread."""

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
    """A running `envwire serve` or `envwire worker`."""

    address: str
    process: subprocess.Popen[str]
    _log: IO[str]

    def log(self) -> str:
        """Return its error output so far."""
        self._log.seek(0)
        return self._log.read()


def server_process(
    *flags: str, bind: str | None = None
) -> contextlib.AbstractContextManager[Daemon]:
    """Run `envwire serve`, on a private ipc address unless `bind` is given. Port 0 picks one."""
    return _daemon(["serve", *flags], bind)


def worker_process(
    env: str = "mock", *flags: str, bind: str | None = None
) -> contextlib.AbstractContextManager[Daemon]:
    """Run `envwire worker`, likewise."""
    return _daemon(["worker", env, *flags], bind)


@contextlib.contextmanager
def worker_thread(env: str = "mock", *, bind: str | None = None) -> Iterator[str]:
    """Run a worker in this process, where a debugger can follow it. Yields its address."""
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
    with socket_folder() as folder, tempfile.TemporaryFile("a+", dir=folder) as log:
        command = [sys.executable, "-P", "-m", "envwire", *arguments]
        command += ["--bind", bind or f"ipc://{folder}/socket"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process:
            try:
                assert process.stdout is not None
                spoke = select.select([process.stdout], [], [], _START_TIMEOUT_S)[0]
                daemon = Daemon(process.stdout.readline().strip() if spoke else "", process, log)
                if not daemon.address:
                    raise ConnectError(f"`envwire {arguments[0]}` did not start: {daemon.log()}")
                yield daemon
            finally:
                _stop(process)


def _stop(process: subprocess.Popen[str]) -> None:
    # The second signal cuts a drain short.
    for stop in (signal.SIGCONT, signal.SIGTERM, signal.SIGINT):
        process.send_signal(stop)
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.kill()
