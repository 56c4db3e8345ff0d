"""Starts and ends the process behind a `WorkerHandle`.

To start a worker, the launcher asks a server for a process, has that process make fresh envs, and
shares memory with it if it is on this host. The handle is then STARTING, and `Recovery` decides
when it begins to serve.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from collections.abc import Sequence
from typing import Any

from envwire.client.recovery.placement import Placement
from envwire.client.state.settings import PoolSettings
from envwire.client.transport.faults import Fault
from envwire.client.transport.mailboxes import ClientMailbox, Mailboxes
from envwire.client.transport.memory import offer_memory
from envwire.client.transport.poller import Poller
from envwire.client.transport.requests import PendingRequest
from envwire.client.transport.schema import read_schema
from envwire.client.transport.servers import ServerConnection
from envwire.client.transport.worker_handle import DOWN, WorkerHandle
from envwire.protocol import messages as m
from envwire.protocol.errors import ConnectError, Error, ErrorCode, error_for

log = logging.getLogger("envwire.client")


class WorkerFailedError(Exception):
    """A worker failed while it was starting. The handle's `fault` has the cause."""


class Launcher:
    """Starts the workers of one pool.

    Methods raise `WorkerFailedError` if the new process fails, or the `envwire.Error` with which a
    server or worker refused a request.
    """

    def __init__(self, workers: list[WorkerHandle], poller: Poller, settings: PoolSettings) -> None:
        self._workers, self._poller = workers, poller
        self.mailboxes: Mailboxes | None = None  # Set if the pool's workers are to have mailboxes.
        self._may_share_memory = settings.transport != "zmq"
        self._placement = Placement(workers, settings.reconnect_timeout_s)

    def open_all(self, workers: list[WorkerHandle]) -> None:
        """Start these workers in parallel, each on its own server. Call `share` next."""
        for server in dict.fromkeys(worker.server for worker in workers):
            self._launch([worker for worker in workers if worker.server is server])
            self._placement.answered(server)
        self._open(workers)

    def start(self, worker: WorkerHandle) -> None:
        """Start one worker, on its own server or else on another. Retry until the timeout."""
        placement, home, pause_s = self._placement, worker.server, 0.02
        while True:
            for server in placement.choices(worker):
                if server is not home:
                    if self._move(worker, server):
                        return
                    continue
                try:
                    self._launch([worker])
                except ConnectError as error:
                    placement.failed(home)
                    self.discard(worker)
                    refusal = error
                else:
                    placement.answered(home)
                    self._open([worker])
                    self.share([worker])
                    return
            if placement.is_overdue(home):
                raise refusal
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, 1.0)

    def retire(
        self, worker: WorkerHandle, withdrawn: Sequence[PendingRequest] = ()
    ) -> tuple[Fault, list[PendingRequest]]:
        """End a failed worker's process. Return its fault and its unanswered requests.

        The fault includes what the server knows of the death. `withdrawn` are the unfinished
        requests from the worker's mailbox (its task queue in shared memory). They count as
        unanswered too.
        """
        fault, lease = worker.fault, worker.lease
        self._poller.disconnect(worker)
        if lease is not None:
            death = worker.server.release(lease, gone=fault.code == ErrorCode.CRASH)
            named = f"the worker (pid {lease.pid} of {worker.server.address})"
            code = ErrorCode.CRASH if death else fault.code
            fault = Fault(code, f"{named} {death or fault.cause}")
        return fault, worker.retire(withdrawn)

    def discard(self, worker: WorkerHandle, code: int = ErrorCode.CRASH) -> bool:
        """End a process whose start went wrong. Return whether there was a process."""
        if launched := worker.state is not DOWN:
            worker.fail(Fault(code, ""))
            self.retire(worker)
        return launched

    def ask(self, worker: WorkerHandle, pending: PendingRequest) -> Any:
        """Send a request to a starting worker, and wait for its reply."""
        worker.send(pending)
        return self._wait(worker, pending)

    def _move(self, worker: WorkerHandle, server: ServerConnection) -> bool:
        """Try to start a worker on another server. On failure, undo that and return False."""
        home = worker.server
        worker.move_to(server)
        try:
            self._launch([worker])
            self._placement.answered(server)
            self._open([worker])
            self.share([worker])
        except (Error, WorkerFailedError) as error:
            if self.discard(worker):
                self._placement.refused(worker, server)
            else:
                self._placement.failed(server)
            log.info("Envs %s cannot move to %s: %r", worker.slots, server.address, error)
            worker.move_to(home)
            return False
        log.warning("Envs %s moved from %s to %s.", worker.slots, home.address, server.address)
        return True

    def _launch(self, workers: list[WorkerHandle]) -> None:
        """Get a process for each of these workers from their common server, and connect."""
        server = workers[0].server
        in_use = [w.lease.number for w in self._workers if w.server is server and w.lease]
        leases = server.launch([worker.order() for worker in workers], in_use)
        for worker, lease in zip(workers, leases, strict=True):
            worker.launch(lease)
            self._poller.connect(worker)

    def _open(self, workers: list[WorkerHandle]) -> None:
        """Have the workers make their envs."""
        openings = [PendingRequest(worker.open_request) for worker in workers]
        for worker, pending in zip(workers, openings, strict=True):
            worker.send(pending)
        for worker, pending in zip(workers, openings, strict=True):
            reply = _unless_error(self._wait(worker, pending))
            worker.opened(read_schema(worker.open_request, reply))

    def share(self, workers: list[WorkerHandle]) -> None:
        """Set up the workers' mailboxes, and the shared memory of those on this host."""
        for worker, pending in [(worker, self._send_share(worker)) for worker in workers]:
            if pending is not None:
                _unless_error(self._wait(worker, pending))

    def _send_share(self, worker: WorkerHandle) -> PendingRequest | None:
        lease, request, mailbox = worker.lease, m.Share(), None
        assert lease is not None
        if self.mailboxes is not None and worker.schema.has_mailbox:
            mailbox = ClientMailbox(self.mailboxes, worker.slots)
            request.mailbox, request.frames = m.MAILBOX, mailbox.form.frames
        elif self.mailboxes is not None:
            log.warning(
                "Envs %s are slower now: %s runs no machine code.", worker.slots, lease.address
            )
        pending = PendingRequest(request)
        if self._may_share_memory and lease.address.path:
            size = mailbox.memory.size if mailbox else worker.schema.row.itemsize * len(worker.envs)
            # If the socket that passes descriptors is unreachable, the worker counts as remote.
            with contextlib.suppress(OSError):
                memory = offer_memory(lease, size, mailbox.descriptors if mailbox else [])
                if mailbox is not None:
                    mailbox.use_shared(memory)
                worker.share(memory, mailbox)
                worker.send(pending)
                return pending
        if mailbox is None:
            return None
        request.remote = True
        mailbox.use_remote(lease, worker.generation)
        worker.share(None, mailbox)
        worker.send(pending, functools.partial(mailbox.connect, worker.server.keys))
        return pending

    def _wait(self, worker: WorkerHandle, pending: PendingRequest) -> Any:
        if (reply := self._poller.wait_for(worker, pending)) is None:
            raise WorkerFailedError
        return reply


def _unless_error(reply: Any) -> Any:
    if type(reply) is m.Error:
        raise error_for(reply.code, reply.message, reply.traceback)
    return reply
