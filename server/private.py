"""A server for one pool, in a fresh interpreter.

Unlike a fork it is safe after threads or CUDA have started, and unlike multiprocessing's spawn it
never imports the owner's `__main__`.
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
    """The owner's handle. `factories` are pickled callables, by the name that an EnvSpec uses.

    For an owner on another host it listens at `bind`, and `keys` admit that owner alone.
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
            self._address = None  # Until it is known, in case of an interrupt.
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
                    start_new_session=True,  # The owner decides what a Ctrl-C means.
                )
            try:
                ours.send((os.getpid(), self._factories, self._bind, self._keys, context))
                answer = ours.recv() if ours.poll(_START_TIMEOUT_S) else _too_slow()
            except (EOFError, OSError):
                answer = None
                # It is on its way out. Our SIGTERM would hide its own exit status.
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
        """Ask, then kill. Return the exit code, if it was running."""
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
        process.send_signal(signal.SIGCONT)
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
    # Imported here: the owner needs only the class above, and no emulator.
    from envwire.server.daemon import serve
    from envwire.server.settings import ServerSettings
    from envwire.workers.backends.catalog import Catalog

    # A stopped server must wake to notice that its owner is gone. At a thread's end it is harmless.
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
        catalog=Catalog(trusting=True, factories=factories),
        max_envs=limits.MAX_ENVS_PER_POOL,
        max_sessions=2,
        max_worker_memory_mib=0,
        drain_timeout_s=0,
        owner=owner_pid,
    )
    set_up = None
    if log_socket is not None:
        os.set_inheritable(log_socket, False)
        logs = socket.socket(fileno=log_socket)
        set_up = owner.OwnerContext(authkey=authkey, log_levels=levels, log_socket=logs).install
    with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # Likewise.
        try:
            serve(settings, pipe.send, set_up)
        except Error as error:
            pipe.send(error)
    os._exit(0)  # Everything is closed, and the owner is waiting.
