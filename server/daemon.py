"""The server's request loop. It starts workers for clients, and ends them when a client leaves."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from envwire.protocol import codec
from envwire.protocol import messages as m
from envwire.protocol.addresses import Address
from envwire.protocol.errors import BusyError, Error, ProtocolError, UsageError
from envwire.server.sessions import Sessions
from envwire.server.settings import ServerSettings
from envwire.server.status import StatusReporter
from envwire.server.template import Template
from envwire.system import host, machine
from envwire.system.folders import socket_folder
from envwire.workers import binding
from envwire.workers.listener import Listener

log = logging.getLogger("envwire.server")


def serve(
    settings: ServerSettings,
    ready: Callable[[Address], None],
    set_up_worker: Callable[[], None] | None = None,
) -> None:
    """Serve until SIGTERM or SIGINT. Call this on the main thread.

    Args:
        settings: The address, the allow-lists and the limits.
        ready: Called with the bound address once the server listens.
        set_up_worker: Called in each new worker process before it makes any env.
    """
    machine.reserve_files(2 * settings.max_sessions + 64)
    with contextlib.ExitStack() as cleanup:
        # Fork the template first, so that workers do not inherit the server's socket or locks.
        template = Template(settings, set_up_worker)
        cleanup.callback(template.close)
        folder = cleanup.enter_context(socket_folder())
        wanted = settings.address or Address(path=str(folder / "server"))
        server, address = cleanup.enter_context(binding.claimed(wanted))
        settings.check_exposure(address)
        listener = Listener(server, address, settings.keys, headers_only=True, track=True)
        cleanup.callback(listener.close)
        daemon = _Daemon(settings, listener, Sessions(settings, template, address, folder))
        if settings.metrics is not None:
            cleanup.enter_context(_exporting(settings, settings.metrics, daemon.report))
        for stop in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop, daemon.drain)
        log.info("Listening at %s", address)
        ready(address)
        daemon.run()


@contextlib.contextmanager
def _exporting(
    settings: ServerSettings, wanted: Address, report: Callable[[], dict[str, Any]]
) -> Iterator[None]:
    """Serve Prometheus metrics at the `wanted` address within the block."""
    from envwire.server import metrics

    probe, address = binding.listen(wanted)  # Resolves the host, and a port of 0.
    probe.close()
    if not (binding.is_local(address) or settings.insecure):
        raise UsageError(
            f"Metrics have no keys, and {address} is open to other hosts. Pass only a port to keep "
            "them on loopback, or --insecure."
        )
    with metrics.exporting(address, report):
        log.info("Metrics at %s/metrics", str(address).replace("tcp", "http", 1))
        yield


class _Daemon:
    def __init__(self, settings: ServerSettings, listener: Listener, sessions: Sessions) -> None:
        self._settings, self._listener, self._sessions = settings, listener, sessions
        self._status = StatusReporter(sessions)
        self._stop_at: float | None = None
        self._lock = threading.RLock()  # The metrics server's threads also read the sessions.

    def report(self) -> dict[str, Any]:
        with self._lock:
            return self._status.report() | {"draining": self._stop_at is not None}

    def drain(self, *_: Any) -> None:
        """The signal handler: refuse new sessions, and stop when the last one has closed.

        The server stops after the drain timeout even if sessions remain. A second call to `drain`
        stops the server at once.
        """
        wait_s = self._settings.drain_timeout_s if self._stop_at is None else 0.0
        self._stop_at = time.monotonic() + wait_s

    def run(self) -> None:
        sessions, next_sample, announced = self._sessions, 0.0, False
        while self._stop_at is None or (sessions.live and time.monotonic() < self._stop_at):
            if self._stop_at is not None and not announced:
                log.info("Draining %d sessions; signal again to stop now", len(sessions.live))
                announced = True
            received = self._listener.receive()
            with self._lock:
                if received:
                    self._answer(*received)
                for session in list(sessions.live.values()):
                    if not self._listener.connected(session.connection):
                        sessions.close(session, "its client is gone")
                if time.monotonic() >= next_sample:
                    next_sample = time.monotonic() + 1.0
                    sessions.template.exits()  # Reaps dead workers, and exits if the template died.
                    self._status.sample()
            # A private server stops when its owner, the process that started it, has died.
            if self._settings.owner not in (None, os.getppid()):
                break
        with self._lock:
            for session in list(sessions.live.values()):
                sessions.close(session, "the daemon is stopping")
        log.info("Stopped")

    def _answer(self, peer: bytes, frames: list[Any], connection: int) -> None:
        id = 0
        try:
            request, id, token, _ = codec.decode(frames)
            frames = codec.encode(self._handle(request, token, connection), id)
        except Error as error:
            id = error.request_id if isinstance(error, ProtocolError) else id
            frames = codec.encode(codec.describe(error), id)
        except Exception:
            log.exception("A request failed unexpectedly")
            failure = Error("The daemon failed at this request. Its log says why.")
            frames = codec.encode(codec.describe(failure), id)
        self._listener.send(peer, frames)

    def _handle(self, request: Any, token: bytes, connection: int) -> Any:
        sessions = self._sessions
        session = sessions.live.get(token)
        match request:
            case m.Hello():
                return m.Welcome(
                    version=codec.agree_on_version(request),
                    role="server",
                    software=f"envwire {machine.version_of()}",
                    capabilities=["launch", "status", "conventions"],
                    cores=host.usable_cores(),
                    pid=os.getpid(),
                )
            case m.Launch():
                if self._stop_at is not None and session is None:
                    raise BusyError("The daemon is shutting down. Try again once it is back.")
                return sessions.launch(request, token, connection)
            case m.Release():
                return sessions.release(session, request) if session else m.Released()
            case m.Status():
                return m.Report(status=self.report())
            case m.Close():
                if session is not None:
                    sessions.close(session, "its client closed it")
                if self._settings.owner is not None:
                    self.drain()
                return m.Done()
            case m.Ping():
                return m.Done()
        raise UsageError(f"A server does not take {type(request).__name__}. Send it to a worker.")
