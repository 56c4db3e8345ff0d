"""The warm process that workers are forked from.

A process with a ZeroMQ context cannot fork safely, so the server forks this one before it makes
its own. The template has imported everything and loaded the games, and a child costs milliseconds.
Where forking is not safe, `host.start_child` starts interpreters instead.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import socket
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

from envwire.atari.games import roms
from envwire.atari.pixels import reducer
from envwire.protocol.addresses import Address
from envwire.protocol.errors import BusyError, ConnectError, Error
from envwire.protocol.keys import Keys
from envwire.server import worker_process
from envwire.server.process_table import ProcessTable, is_running_child, signal_group
from envwire.server.worker_process import (
    COUNTER_BYTES,
    WorkerContext,
    WorkerPlan,
    counters_in,
    standbys_in,
)
from envwire.system import host, machine
from envwire.workers import binding, mailbox, standby
from envwire.workers.backends.catalog import Catalog, preload
from envwire.workers.fd_socket import listen_for_fds

_ANSWER_TIMEOUT_S, _TAKEOVER_TIMEOUT_S, _EXIT_TIMEOUT_S = 120.0, 30.0, 4.0
_REAP_INTERVAL_S = 0.1  # An env's child keeps a dead worker's connection open until it is ended.


class Template:
    """The server's handle. Make it on the main thread, before any ZeroMQ context or socket.

    `set_up` is called first in each worker.
    """

    def __init__(
        self,
        catalog: Catalog,
        keys: Keys | None,
        max_workers: int,
        set_up: Callable[[], None] | None = None,
    ) -> None:
        # Whoever started us may ignore SIGCHLD, and then the kernel discards exit statuses.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        shared = host.zeros_for_children(max_workers * COUNTER_BYTES)
        self.counters = counters_in(shared)
        self._workers: set[int] = set()
        self._pipe, theirs = Pipe()
        with theirs:
            given = theirs, {"catalog": catalog, "keys": keys, "counters": shared, "set_up": set_up}
            self.pid = host.start_child(_serve, given, [self._pipe])

    def spawn(self, plan: WorkerPlan) -> tuple[int, Address, bool]:
        """Return the new worker's pid, its address, which is listening, and if it was a standby."""
        pid, address, resumed = self._ask("spawn", plan)
        self._workers.add(pid)
        return pid, address, resumed

    def end(self, pids: list[int], grace_s: float = 0.0) -> list[int | None]:
        """Kill workers. Return the exit code of each that ended by itself within `grace_s`."""
        codes = list(self._ask("end", pids, grace_s))
        self._workers -= set(pids)
        return codes

    def end_standbys(self, session: bytes) -> None:
        """End those that a session's released workers have left."""
        self._ask("end_standbys", session)

    def exits(self) -> dict[int, int]:
        """Return the exit codes of the workers that have died and are not yet ended."""
        return dict(self._ask("exits"))

    def close(self) -> None:
        """It ends all its descendants when its pipe closes, unless it has been killed itself."""
        self._pipe.close()
        os.kill(self.pid, signal.SIGCONT)
        deadline = time.monotonic() + _EXIT_TIMEOUT_S
        while not os.waitpid(self.pid, os.WNOHANG)[0]:
            if time.monotonic() > deadline:
                os.kill(self.pid, signal.SIGKILL)
            time.sleep(0.001)
        for pid in self._workers:
            signal_group(pid, signal.SIGKILL)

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
    def __init__(self, pipe: Connection[Any, Any], common: dict[str, Any]) -> None:
        self._plans, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        self._pipe, self._common = pipe, WorkerContext(**common, plans=theirs)
        self._processes = processes = ProcessTable()
        self.end, self.exits = processes.end, processes.exits
        self.end_standbys = processes.end_standbys
        self._warm = False

    def serve(self) -> None:
        # It has to outlive a server that is killed, for as long as it takes to end the workers.
        os.setpgid(0, 0)
        host.signal_at_parents_death(signal.SIGCONT)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # Workers may print to the terminal,
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)  # but reading from it would stop them.
        machine.keep_freed_memory()  # For the workers' states.
        try:
            with contextlib.suppress(EOFError, ConnectionError):
                while True:
                    if self._pipe.poll(_REAP_INTERVAL_S if self._processes else None):
                        self._pipe.send(self._answer(*self._pipe.recv()))
                    self._processes.reap()
        finally:
            self._processes.end_all()

    def _answer(self, name: str, *arguments: Any) -> Any:
        try:
            return getattr(self, name)(*arguments)
        except Error as error:
            return error
        except OSError as error:
            return BusyError(f"Cannot start a worker: {error}. Use fewer workers.")
        except Exception as error:
            traceback.print_exc()
            return Error(f"Cannot start a worker: {error!r:.200}. See the daemon's log.")

    def spawn(self, plan: WorkerPlan) -> tuple[int, Address, bool]:
        self._preload(plan)
        with contextlib.ExitStack() as cleanup:
            server, address = _listen(plan)
            sockets = [cleanup.enter_context(server)]
            if address.path:
                sockets.append(cleanup.enter_context(listen_for_fds(address)))
            plan, counters = dataclasses.replace(plan, address=address), self._common.counters
            counters_in(counters)[plan.counter] = 0
            older_files = host.shared_memory_files()
            resumed = self._resume(plan, sockets)
            given = self._common, plan, *sockets
            pid = resumed or host.start_child(worker_process.run, given, [self._pipe, self._plans])
        self._processes.add(pid, plan.session, standbys_in(counters, plan.counter), older_files)
        return pid, address, bool(resumed)

    def _preload(self, plan: WorkerPlan) -> None:
        if game := plan.order.game:
            preload(game if self._common.catalog.serves_game(game) else "")
        if plan.order.mailbox:
            mailbox.compiled_part()
        has_kernel = plan.order.game in roms.bundled_roms()  # The console brings its own.
        if plan.order.reduces and not (has_kernel or self._warm):
            reducer.warm_up()
            self._warm = True

    def _resume(self, plan: WorkerPlan, sockets: list[socket.socket]) -> int | None:
        """Make the standby of the plan's checkpoint a worker, if there is one. Return its pid."""
        if (pid := self._processes.take_standby(plan.session, plan.order.checkpoint or 0)) is None:
            return None
        worker_process.send_plan(self._plans, plan, sockets)
        os.kill(pid, standby.WAKE)
        os.kill(pid, signal.SIGCONT)
        self._plans.settimeout(0.01)
        deadline = time.monotonic() + _TAKEOVER_TIMEOUT_S
        while is_running_child(pid) and time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError):
                if int(self._plans.recv(64)) == pid:
                    return pid
        os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(BlockingIOError):  # Take back the plan, if it has not read that.
            self._common.plans.recv(1, socket.MSG_DONTWAIT)
        standbys_in(self._common.counters, plan.counter)[:] = 0
        return None


def _serve(*arguments: Any) -> None:
    _Forker(*arguments).serve()


def _listen(plan: WorkerPlan) -> tuple[socket.socket, Address]:
    if plan.ports is None:
        return binding.listen(plan.address)
    for port in plan.ports:
        with contextlib.suppress(ConnectError):
            return binding.listen(Address(host=plan.address.host, port=port))
    raise BusyError(
        f"All worker ports from {plan.ports[0]} to {plan.ports[-1]} are in use. Widen "
        "--worker-ports, or use fewer workers with envs_per_worker='auto'."
    )
