"""The template: the server's child process from which all workers are forked.

A process with a ZeroMQ context cannot fork safely, so the server forks the template before it
creates its own context. The template has all imports done and games loaded, so a new worker takes
milliseconds. On the POSIX back end (macOS), each worker is a new interpreter instead of a fork.

`Template` runs in the server, and calls `_TemplateProcess`'s methods through a pipe.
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
from envwire.server import worker_process
from envwire.server.process_table import ProcessTable, is_running_child, signal_group
from envwire.server.settings import ServerSettings
from envwire.server.worker_process import (
    COUNTER_BYTES,
    WorkerContext,
    WorkerPlan,
    counters_in,
    standbys_in,
)
from envwire.system import host, machine
from envwire.workers import binding, mailbox, standby
from envwire.workers.backends.catalog import preload
from envwire.workers.fd_socket import listen_for_fds

_ANSWER_TIMEOUT_S, _TAKEOVER_TIMEOUT_S, _EXIT_TIMEOUT_S = 120.0, 30.0, 4.0
# How often to check for dead workers. If an env has started a subprocess, that subprocess keeps the
# dead worker's connection open. The client then cannot see the crash until we end the subprocess.
_REAP_INTERVAL_S = 0.1


class Template:
    """The server's handle on the template process.

    Create it on the main thread, before any ZeroMQ context or socket.

    Args:
        settings: Gives the workers' catalog and keys, and limits how many can exist at once.
        set_up: Called first in each new worker.

    Attributes:
        counters: Shared int64 memory with a row per worker, which begins with the worker's counts
            of steps and errors.
    """

    def __init__(self, settings: ServerSettings, set_up: Callable[[], None] | None = None) -> None:
        # We may have inherited SIG_IGN for SIGCHLD, which makes the kernel discard exit statuses.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        shared = host.zeros_for_children(settings.max_envs * COUNTER_BYTES)
        self.counters = counters_in(shared)
        self._workers: set[int] = set()
        self._pipe, theirs = Pipe()
        with theirs:
            common = {"catalog": settings.catalog, "keys": settings.keys}
            given = theirs, common | {"counters": shared, "set_up": set_up}
            self.pid = host.start_child(_serve, given, [self._pipe])

    def spawn(self, plan: WorkerPlan) -> tuple[int, Address, bool]:
        """Start a worker. Return its pid, its listening address, and whether it was a standby."""
        pid, address, resumed = self._ask("spawn", plan)
        self._workers.add(pid)
        return pid, address, resumed

    def end(self, pids: list[int], grace_s: float = 0.0) -> list[int | None]:
        """Kill workers. Return the exit code of each that ended by itself within `grace_s`."""
        codes = list(self._ask("end", pids, grace_s))
        self._workers -= set(pids)
        return codes

    def end_standbys(self, session: bytes) -> None:
        """End the standbys of a session's released workers."""
        self._ask("end_standbys", session)

    def exits(self) -> dict[int, int]:
        """Return exit codes by pid, for dead workers that have not been passed to `end`."""
        return dict(self._ask("exits"))

    def close(self) -> None:
        """Stop the template and all workers.

        The template ends its descendants when its pipe closes. This method also kills the workers'
        process groups, in case the template was killed before it could end them.
        """
        self._pipe.close()
        os.kill(self.pid, signal.SIGCONT)  # If it was stopped, it must resume in order to exit.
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


class _TemplateProcess:
    """The template's side of the pipe. Each request names one of its methods."""

    def __init__(self, pipe: Connection[Any, Any], common: dict[str, Any]) -> None:
        self._plans, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        self._pipe, self._common = pipe, WorkerContext(**common, plans=theirs)
        self._processes = processes = ProcessTable()
        self.end, self.exits = processes.end, processes.exits
        self.end_standbys = processes.end_standbys
        self._has_pixel_kernel = False

    def serve(self) -> None:
        # Leave the server's process group. If that group is killed, we must live long enough to end
        # the workers.
        os.setpgid(0, 0)
        host.signal_at_parents_death(signal.SIGCONT)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # Lets workers print to the terminal.
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)  # Reading the terminal would stop a background process.
        machine.keep_freed_memory()  # Workers inherit this, which speeds up cloning states.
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
        """Load the game and code named in `plan.order`, for this and later workers to inherit."""
        if game := plan.order.game:
            preload(game if self._common.catalog.serves_game(game) else "")
        if plan.order.mailbox:
            mailbox.compiled_part()
        has_kernel = plan.order.game in roms.bundled_roms()  # The console reduces pixels itself.
        if plan.order.reduces and not (has_kernel or self._has_pixel_kernel):
            reducer.warm_up()
            self._has_pixel_kernel = True

    def _resume(self, plan: WorkerPlan, sockets: list[socket.socket]) -> int | None:
        """Turn the standby from the order's recovery checkpoint into a worker, and return its pid.

        Returns None if there is no such standby, or if it does not confirm in time.
        """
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
        with contextlib.suppress(BlockingIOError):  # Discard the plan if the standby never read it.
            self._common.plans.recv(1, socket.MSG_DONTWAIT)
        standbys_in(self._common.counters, plan.counter)[:] = 0
        return None


def _serve(*arguments: Any) -> None:
    _TemplateProcess(*arguments).serve()


def _listen(plan: WorkerPlan) -> tuple[socket.socket, Address]:
    """Bind the worker's socket, on the first free port of `plan.ports` if that is set."""
    if plan.ports is None:
        return binding.listen(plan.address)
    for port in plan.ports:
        with contextlib.suppress(ConnectError):
            return binding.listen(Address(host=plan.address.host, port=port))
    raise BusyError(
        f"All worker ports from {plan.ports[0]} to {plan.ports[-1]} are in use. Widen "
        "--worker-ports, or use fewer workers with envs_per_worker='auto'."
    )
