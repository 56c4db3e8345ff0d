"""Gives a handle that is DOWN a process with fresh envs, and ends one that has FAILED."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from typing import Any

from envwire.client.recovery.placement import Placement
from envwire.client.state.settings import PoolSettings
from envwire.client.transport.faults import Fault
from envwire.client.transport.mailboxes import Mailboxes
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
    """A worker that was STARTING has FAILED. Its `fault` says how."""


class Launcher:
    """Its methods raise `WorkerFailedError`, or the `Error` with which a peer refused."""

    def __init__(
        self,
        workers: list[WorkerHandle],
        poller: Poller,
        mailboxes: Mailboxes | None,
        settings: PoolSettings,
    ) -> None:
        self._workers, self._poller, self._mailboxes = workers, poller, mailboxes
        self._shares = settings.transport != "zmq"
        self._placement = Placement(workers, settings.reconnect_timeout_s)

    def start_all(self) -> None:
        """Start a new pool's workers side by side."""
        for server in dict.fromkeys(worker.server for worker in self._workers):
            self._launch([worker for worker in self._workers if worker.server is server])
        self._open(self._workers)

    def start(self, worker: WorkerHandle) -> None:
        """Start one worker: on its own server, or failing that on another."""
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
                    return
            if placement.is_overdue(home):
                raise refusal
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, 1.0)

    def retire(
        self, worker: WorkerHandle, withdrawn: Sequence[PendingRequest] = ()
    ) -> tuple[Fault, list[PendingRequest]]:
        """Return the fault with all that is known of its cause, and the unanswered requests."""
        fault, lease = worker.fault, worker.lease
        self._poller.disconnect(worker)
        if lease is not None:
            death = worker.server.release(lease, gone=fault.code == ErrorCode.CRASH)
            named = f"the worker (pid {lease.pid} of {worker.server.address})"
            code = ErrorCode.CRASH if death else fault.code
            fault = Fault(code, f"{named} {death or fault.cause}")
        return fault, worker.retire(withdrawn)

    def discard(self, worker: WorkerHandle, code: int = ErrorCode.CRASH) -> bool:
        """End a process whose start went wrong, and say whether there was one."""
        if launched := worker.state is not DOWN:
            worker.fail(Fault(code, ""))
            self.retire(worker)
        return launched

    def ask(self, worker: WorkerHandle, pending: PendingRequest) -> Any:
        """Return the reply of a worker that is STARTING."""
        worker.send(pending)
        return self._wait(worker, pending)

    def _move(self, worker: WorkerHandle, server: ServerConnection) -> bool:
        """Say whether `server` has taken the envs. If not, the handle is as it was."""
        home = worker.server
        worker.move_to(server)
        try:
            self._launch([worker])
            self._placement.answered(server)
            self._open([worker])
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
        server = workers[0].server
        in_use = [w.lease.number for w in self._workers if w.server is server and w.lease]
        leases = server.launch([worker.order() for worker in workers], in_use)
        for worker, lease in zip(workers, leases, strict=True):
            worker.launch(lease)
            self._poller.connect(worker)

    def _open(self, workers: list[WorkerHandle]) -> None:
        openings = [PendingRequest(worker.open_request) for worker in workers]
        for worker, pending in zip(workers, openings, strict=True):
            worker.send(pending)
        offers = []
        for worker, pending in zip(workers, openings, strict=True):
            worker.opened(read_schema(worker.open_request, _granted(self._wait(worker, pending))))
            assert worker.lease is not None
            if self._shares and worker.lease.address.path:
                boxes = self._mailboxes
                mailbox = boxes.mailbox_for(worker.slots, worker.schema) if boxes else None
                size = mailbox.size if mailbox else worker.schema.row.itemsize * len(worker.envs)
                try:
                    memory = offer_memory(
                        worker.lease, size, mailbox.descriptors if mailbox else []
                    )
                except OSError:  # No side socket: rows come in frames, as over TCP.
                    continue
                worker.send(pending := PendingRequest(mailbox.request if mailbox else m.Share()))
                offers.append((worker, pending, memory, mailbox))
        for worker, pending, memory, mailbox in offers:
            _granted(self._wait(worker, pending))
            worker.share(memory, mailbox)

    def _wait(self, worker: WorkerHandle, pending: PendingRequest) -> Any:
        if (reply := self._poller.wait_for(worker, pending)) is None:
            raise WorkerFailedError
        return reply


def _granted(reply: Any) -> Any:
    if type(reply) is m.Error:
        raise error_for(reply.code, reply.message, reply.traceback)
    return reply
