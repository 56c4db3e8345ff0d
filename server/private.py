"""A private server: the server that a pool starts for itself when it is given no address.

The pool's process is the server's "owner". The server runs in a fresh interpreter, because a fork
is unsafe after the owner has started threads or CUDA. Unlike a child of multiprocessing's spawn,
the server never imports the owner's `__main__`.
"""

from __future__ import annotations

import contextlib
import json
import logging
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe
from typing import Any

from envwire.protocol import limits
from envwire.protocol.addresses import Address
from envwire.protocol.errors import ConnectError, Error
from envwire.protocol.keys import Keys
from envwire.server import owner
from envwire.system import host, machine

_START_TIMEOUT_S, _EXIT_TIMEOUT_S = 120.0, 5.0
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop());"
    "from envwire.server.private import main; main()"
)


class PrivateServer:
    """Starts and stops a private server, from the owner's process.

    Args:
        factories: Pickled env factories, by the name that their EnvSpec uses.
        bind: A TCP address to listen at, for a pool on another host. A unix socket by default.
        keys: With `bind`, the keys that admit only that pool.
    """

    def __init__(
        self, factories: dict[str, bytes], bind: Address | None = None, keys: Keys | None = None
    ) -> None:
        self._factories, self._bind, self._keys = factories, bind, keys
        self._process: subprocess.Popen[bytes] | None = None
        self._address: Address | None = None
        self._logs: owner.LogReceiver | None = None

    def address(self) -> Address:
        """Return where the server listens, starting it if it is not running."""
        if self._address is None or self._process is None or self._process.poll() is not None:
            self._address = None  # So that an interrupt during the start leaves no stale address.
            self.stop()
            try:
                self._address = self._start()
            except BaseException:
                self.stop()
                raise
        return self._address

    def _start(self) -> Address:
        ours, theirs = Pipe()
        paths = json.dumps([os.fspath(path) for path in sys.path])
        self._logs = logs = owner.LogReceiver() if self._factories else None
        log_socket = logs.workers_end.fileno() if logs else None
        context = bytes(multiprocessing.current_process().authkey), owner.log_levels(), log_socket
        with ours:
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _BOOT, str(theirs.fileno()), paths],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno(), *filter(None, [log_socket])],
                    env=machine.ONE_THREAD | dict(os.environ),
                    start_new_session=True,  # Ctrl-C reaches only the owner.
                )
            try:
                ours.send((os.getpid(), self._factories, self._bind, self._keys, context))
                answer = ours.recv() if ours.poll(_START_TIMEOUT_S) else _too_slow()
            except (EOFError, OSError):
                answer = None
                # The server is exiting. Wait for it, since our SIGTERM would hide its real exit
                # code.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(_EXIT_TIMEOUT_S)
        if not isinstance(answer, Address):
            code = self.stop()
            raise answer or ConnectError(
                f"The private server {machine.describe_exit(code or 0)} before it was ready. Its "
                "error output says why."
            )
        return answer

    def stop(self) -> int | None:
        """Send SIGTERM, then SIGKILL if needed. Return the exit code, or None if never started."""
        try:
            return self._end_process()
        finally:
            if (logs := self._logs) is not None:
                self._logs = None
                logs.close()

    def _end_process(self) -> int | None:
        if (process := self._process) is None:
            return None
        process.terminate()
        process.send_signal(signal.SIGCONT)  # A stopped process handles SIGTERM only once resumed.
        try:
            return process.wait(_EXIT_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            process.kill()
            return process.wait()


def _too_slow() -> ConnectError:
    return ConnectError(
        f"The private server was not ready after {_START_TIMEOUT_S:g} s. Check the machine's load "
        "and the disk that Python is on."
    )


def main() -> None:
    """The entry point of the server's process."""
    # Imported here because the owner also imports this module, and should not load an emulator.
    from envwire.server.daemon import serve
    from envwire.server.settings import ServerSettings
    from envwire.workers.backends.catalog import Catalog

    # Ask for SIGCONT when the owner dies, so that a stopped server (SIGSTOP) resumes and notices.
    # Linux also sends this signal when the thread that started the server ends while the owner
    # lives on. SIGCONT is then harmless.
    host.signal_at_parents_death(signal.SIGCONT)
    logging.getLogger("envwire").addHandler(logging.NullHandler())  # The pool reports faults.
    pipe: Connection[object, Any] = Connection(int(sys.argv.pop()))
    try:
        owner_pid, factories, bind, keys, (authkey, levels, log_socket) = pipe.recv()
    except (EOFError, OSError):  # The owner was interrupted.
        return
    settings = ServerSettings(
        address=bind,
        keys=keys,
        catalog=Catalog(trusting=True, factories=factories),  # The owner may ask for any env.
        max_envs=limits.MAX_ENVS_PER_POOL,
        max_sessions=2,  # After a lost connection, the pool's old session may not have ended yet.
        max_worker_memory_mib=0,  # No limit.
        drain_timeout_s=0,
        owner=owner_pid,
    )
    set_up = None
    if log_socket is not None:
        os.set_inheritable(log_socket, False)
        logs = socket.socket(fileno=log_socket)
        set_up = owner.OwnerContext(authkey=authkey, log_levels=levels, log_socket=logs).install
    with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # The owner was interrupted.
        try:
            serve(settings, pipe.send, set_up)
        except Error as error:
            pipe.send(error)
    os._exit(0)  # Skip Python's slow shutdown: all is closed, and the owner is waiting.
