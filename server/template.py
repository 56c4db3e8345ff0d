"""The warm process that workers are forked from.

A process with a ZeroMQ context cannot fork safely, so the server forks this one before it makes
its own. The template has imported everything and loaded the games, and a child costs milliseconds.
Where forking is not safe, `host.start_child` starts interpreters instead.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import random
import signal
import socket
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import Any

import numpy as np

from envwire.atari.games import roms
from envwire.atari.pixels import reducer
from envwire.protocol.addresses import Address
from envwire.protocol.errors import BusyError, ConnectError, Error
from envwire.protocol.keys import Keys
from envwire.protocol.messages import Order
from envwire.system import host, machine
from envwire.workers import binding, mailbox
from envwire.workers.backends.catalog import Catalog, preload
from envwire.workers.config import WorkerConfig
from envwire.workers.fd_socket import listen_for_fds
from envwire.workers.loop import Worker

_ANSWER_TIMEOUT_S = 120.0
_COUNTER_BYTES = 64  # A cache line for each worker.


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """One worker to fork."""

    order: Order
    session: bytes
    address: Address
    ports: range | None  # The TCP ports to try; None leaves the choice to the kernel.
    counter: int  # Its row in `Template.counters`.
    spin_s: float
    memory_bytes: int | None  # How much it may allocate.


class Template:
    """The server's handle. Make it on the main thread, before any ZeroMQ context or socket."""

    def __init__(self, catalog: Catalog, keys: Keys | None, max_workers: int) -> None:
        # Whoever started us may ignore SIGCHLD, and then the kernel discards exit statuses.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        shared = host.zeros_for_children(max_workers * _COUNTER_BYTES)
        self.counters = _counters_in(shared)
        self._pipe, theirs = Pipe()
        with theirs:
            self.pid = host.start_child(_serve, (catalog, keys, shared, theirs), [self._pipe])

    def spawn(self, plan: Plan) -> tuple[int, Address]:
        """Return the new worker's pid and its address, which is already listening."""
        pid, address = self._ask("spawn", plan)
        return pid, address

    def end(self, pids: list[int], grace_s: float = 0.0) -> list[int | None]:
        """Kill workers. Return the exit code of each that ended by itself within `grace_s`."""
        return list(self._ask("end", pids, grace_s))

    def exits(self) -> dict[int, int]:
        """Return the exit codes of the workers that have died and are not yet ended."""
        return dict(self._ask("exits"))

    def close(self) -> None:
        os.kill(self.pid, signal.SIGKILL)  # Any workers left go with it.
        os.waitpid(self.pid, 0)
        self._pipe.close()

    def _ask(self, *request: Any) -> Any:
        try:
            self._pipe.send(request)
            if not self._pipe.poll(_ANSWER_TIMEOUT_S):
                raise EOFError
            answer = self._pipe.recv()
        except (EOFError, OSError):
            raise SystemExit(
                "The process that forks workers is gone. Restart the server."
            ) from None
        if isinstance(answer, Error):
            raise answer
        return answer


class _Forker:
    def __init__(
        self, catalog: Catalog, keys: Keys | None, shared: mmap.mmap, pipe: Connection[Any, Any]
    ) -> None:
        self._catalog, self._keys, self._shared, self._pipe = catalog, keys, shared, pipe
        self._children: dict[int, int | None] = {}
        self._warm = False

    def serve(self) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        machine.keep_freed_memory()  # For the workers' states.
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                name, *arguments = self._pipe.recv()
                try:
                    answer = getattr(self, name)(*arguments)
                except Error as error:
                    answer = error
                except OSError as error:
                    answer = BusyError(f"Cannot start a worker: {error}. Use fewer workers.")
                except Exception as error:
                    traceback.print_exc()
                    answer = Error(f"Cannot start a worker: {error!r:.200}. See the daemon's log.")
                self._pipe.send(answer)

    def spawn(self, plan: Plan) -> tuple[int, Address]:
        if game := plan.order.game:
            preload(game if self._catalog.serves_game(game) else "")
        if plan.order.mailbox:
            mailbox.compiled_part()
        has_kernel = plan.order.game in roms.bundled_roms()  # The console brings its own.
        if plan.order.reduces and not (has_kernel or self._warm):
            reducer.warm_up()
            self._warm = True
        with contextlib.ExitStack() as sockets:
            server, address = _listen(plan)
            sockets.enter_context(server)
            fd_server = sockets.enter_context(listen_for_fds(address)) if address.path else None
            _counters_in(self._shared)[plan.counter] = 0
            given = self._catalog, self._keys, self._shared, plan, server, address, fd_server
            pid = host.start_child(_work, given, [self._pipe])
        self._children[pid] = None
        return pid, address

    def end(self, pids: list[int], grace_s: float) -> list[int | None]:
        self._wait(pids, grace_s)
        codes = [self._children[pid] for pid in pids]
        for pid, code in zip(pids, codes, strict=True):
            if code is None:
                os.kill(pid, signal.SIGKILL)
        self._wait(pids, 5.0)
        for pid in pids:
            del self._children[pid]
        return codes

    def exits(self) -> dict[int, int]:
        with contextlib.suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                if found[0] in self._children:
                    self._children[found[0]] = os.waitstatus_to_exitcode(found[1])
        return {pid: code for pid, code in self._children.items() if code is not None}

    def _wait(self, pids: list[int], timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not self.exits().keys() >= set(pids) and time.monotonic() < deadline:
            time.sleep(0.001)


def _serve(*arguments: Any) -> None:
    _Forker(*arguments).serve()


def _work(
    catalog: Catalog,
    keys: Keys | None,
    shared: mmap.mmap,
    plan: Plan,
    server: socket.socket,
    address: Address,
    fd_server: socket.socket | None,
) -> None:
    catalog.import_modules()
    np.random.seed()  # Or all children would share the global streams.
    random.seed()
    config = WorkerConfig(
        catalog=catalog,
        max_envs=plan.order.envs,
        keys=keys,
        session=plan.session,
        spin_s=plan.spin_s,
        counters=_counters_in(shared)[plan.counter],
    )
    # With a core to itself, a worker is better off if its I/O thread wakes at once.
    with host.batch_threads(not plan.spin_s):
        worker = Worker(server, address, config, fd_server)
    if plan.memory_bytes is not None:
        host.limit_memory(plan.memory_bytes)
    with host.batch_threads():
        worker.run()


def _counters_in(shared: mmap.mmap) -> np.ndarray:
    return np.frombuffer(shared, np.int64).reshape(-1, _COUNTER_BYTES // 8)


def _listen(plan: Plan) -> tuple[socket.socket, Address]:
    if plan.ports is None:
        return binding.listen(plan.address)
    for port in plan.ports:
        with contextlib.suppress(ConnectError):
            return binding.listen(Address(host=plan.address.host, port=port))
    raise BusyError(
        f"All worker ports from {plan.ports[0]} to {plan.ports[-1]} are in use. Widen "
        "--worker-ports, or use fewer workers with envs_per_worker='auto'."
    )
