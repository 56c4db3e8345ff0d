"""The warm process that workers are forked from.

A process with a ZeroMQ context cannot fork safely, so the server forks this one before it makes
its own. The template has imported everything and loaded the games, and a child costs milliseconds.
"""

from __future__ import annotations

import contextlib
import gc
import mmap
import os
import random
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

import numpy as np

from envwire.atari.games import roms
from envwire.atari.pixels import reducer
from envwire.protocol.addresses import Address
from envwire.protocol.errors import BusyError, ConnectError, Error
from envwire.protocol.keys import Keys
from envwire.protocol.messages import Order
from envwire.system import machine
from envwire.workers import binding, mailbox
from envwire.workers.backends.catalog import Catalog, preload
from envwire.workers.config import WorkerConfig
from envwire.workers.fd_socket import listen_for_fds
from envwire.workers.loop import Worker

_ANSWER_TIMEOUT_S = 120.0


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
        shared = mmap.mmap(-1, max_workers * 64)  # A cache line each.
        self.counters = np.frombuffer(shared, np.int64).reshape(max_workers, 8)
        self._pipe, theirs = Pipe()

        def serve() -> None:
            self._pipe.close()
            _Forker(catalog, keys, self.counters, theirs).serve()

        self.pid = _fork(serve)
        theirs.close()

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
        os.kill(self.pid, signal.SIGKILL)  # The kernel passes it on to any workers left.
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
        self, catalog: Catalog, keys: Keys | None, counters: np.ndarray, pipe: Connection[Any, Any]
    ) -> None:
        self._catalog, self._keys, self._counters, self._pipe = catalog, keys, counters, pipe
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
            gc.freeze()  # Or each child's collector would copy the pages it shares with us.
            pid = _fork(self._work(plan, server, address, fd_server))
        self._children[pid] = None
        return pid, address

    def _work(
        self, plan: Plan, server: socket.socket, address: Address, fd_server: socket.socket | None
    ) -> Callable[[], None]:
        self._counters[plan.counter] = 0
        config = WorkerConfig(
            catalog=self._catalog,
            max_envs=plan.order.envs,
            keys=self._keys,
            session=plan.session,
            spin_s=plan.spin_s,
            counters=self._counters[plan.counter],
        )

        def work() -> None:
            self._pipe.close()
            np.random.seed()  # Or all children would share the global streams.
            random.seed()
            # With a core to itself, a worker is better off if its I/O thread wakes at once.
            with machine.batch_threads(not plan.spin_s):
                worker = Worker(server, address, config, fd_server)
            if plan.memory_bytes is not None:
                machine.limit_memory(plan.memory_bytes)
            with machine.batch_threads():
                worker.run()

        return work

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


def _fork(main: Callable[[], None]) -> int:
    """Run `main` in a child that the kernel kills when we die, even if it is stopped then."""
    parent = os.getpid()
    ours, theirs = Pipe(duplex=False)
    with ours:
        with theirs:
            if not (pid := os.fork()):
                _run_child(main, parent, [ours, theirs])
        # A child that was stopped before it asked for that signal would outlive us.
        if not ours.poll(_ANSWER_TIMEOUT_S / 2):
            os.kill(pid, signal.SIGKILL)
    return pid


def _run_child(main: Callable[[], None], parent: int, armed: list[Any]) -> NoReturn:
    code = 1
    try:
        machine.signal_at_parents_death(signal.SIGKILL)
        for end in armed:
            end.close()
        if os.getppid() == parent:
            main()
        code = 0
    except SystemExit as leaving:
        code = leaving.code if isinstance(leaving.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        os._exit(code)
