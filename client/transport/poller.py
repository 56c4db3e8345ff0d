"""Moves messages between the handles and their workers, and notices when a worker fails."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

from envwire.client.transport.faults import Fault
from envwire.client.transport.lines import Line, Lines
from envwire.client.transport.requests import PendingRequest
from envwire.client.transport.router_socket import TICK_S, Loss, RouterSocket, new_context
from envwire.client.transport.worker_handle import FAILED, SERVING, WorkerHandle
from envwire.protocol.errors import ErrorCode, ProtocolError

Deliver = Callable[[WorkerHandle, PendingRequest, Any], None]


class Poller:
    """Gives `deliver` the replies of workers that are SERVING. Lists the FAILED in `failed`."""

    def __init__(self, deliver: Deliver, spin_s: float) -> None:
        self.failed: dict[WorkerHandle, None] = {}
        self._deliver, self._spin_s = deliver, spin_s
        self._context = new_context()
        self._workers: dict[Line | bytes, WorkerHandle] = {}
        self._inspect_at = 0.0
        self._open()

    def _open(self) -> None:
        self._router, self._lines = RouterSocket(self._context), Lines(self._spin_s)
        self._has_lines = self._has_peers = False

    def connect(self, worker: WorkerHandle) -> None:
        """Use a direct line where the worker offers one, and otherwise ZeroMQ."""
        lease, server = worker.lease, worker.server
        assert lease is not None
        direct = lease.address.path and "direct" in server.welcome.capabilities
        if direct and (line := self._lines.connect(lease)):
            self._has_lines = True
            worker.connect(line, line.send, direct=True)
        else:
            self._has_peers = True
            self._lines.wake_for(self._router.descriptor)
            peer = self._router.connect(lease.address, server.keys)
            worker.connect(peer, functools.partial(self._router.send, peer), direct=False)
        self._workers[worker.peer] = worker

    def disconnect(self, worker: WorkerHandle) -> None:
        self.failed.pop(worker, None)
        if self._workers.pop(worker.peer, None) is None:
            return
        if type(worker.peer) is Line:
            worker.peer.close()
        elif worker.lease is not None:
            self._router.drop(worker.lease.address)

    def renew(self) -> None:
        """Drop all connections, which an interrupt may have left in the middle of a message."""
        self._router.close()
        self._lines.close()
        self._open()
        self._workers.clear()

    def pump(self) -> None:
        """Handle what arrives first, waiting at most a tick for it."""
        if not self._move(wait=True) or time.monotonic() >= self._inspect_at:
            self._inspect()

    def doze(self, worker: WorkerHandle) -> None:
        """Let replies gather until this worker has one."""
        if type(worker.peer) is Line and worker.unanswered and not self.failed:
            worker.peer.doze()

    def catch_up(self) -> None:
        """Handle what has arrived, without waiting."""
        self._drain()
        if time.monotonic() >= self._inspect_at:
            self._inspect()

    def wait_for(self, worker: WorkerHandle, pending: PendingRequest) -> Any:
        """Return the reply of a worker that is STARTING, or None if it fails."""
        while pending.reply is None and worker.state is not FAILED:
            self.pump()
        reply, pending.reply = pending.reply, None
        return reply

    def _move(self, wait: bool) -> bool:
        """Say whether a message, or part of one, has moved."""
        moved = False
        if self._has_peers and (received := self._router.receive(wait and not self._has_lines)):
            self._dispatch(*received)
            moved = True
        return (self._has_lines and self._lines.move(wait and not moved, self._dispatch)) or moved

    def _dispatch(self, peer: Line | bytes, frames: list[Any]) -> None:
        worker = self._workers.get(peer)
        if worker is None or worker.state is FAILED:
            return
        try:
            pending, reply = worker.accept(frames)
        except ProtocolError as error:
            self._fail(worker, ErrorCode.PROTOCOL, f"answered garbage ({str(error).rstrip('.')})")
            return
        if worker.state is SERVING:
            self._deliver(worker, pending, reply)
        else:
            pending.reply = reply

    def _fail(self, worker: WorkerHandle, code: ErrorCode, cause: str) -> None:
        worker.fail(Fault(code, cause))
        self.failed[worker] = None

    def _drain(self) -> None:
        # The bound keeps a flood from holding us here.
        for _ in range(sum(len(worker.unanswered) for worker in self._workers.values())):
            if not self._move(wait=False):
                break

    def _inspect(self) -> None:
        now = time.monotonic()
        self._inspect_at = now + 5 * TICK_S
        lost: dict[Any, Loss] = dict(self._router.lost()) if self._has_peers else {}
        lost |= {peer: peer.loss for peer in self._workers if type(peer) is Line and peer.loss}
        if not lost and all(worker.deadline > now for worker in self._workers.values()):
            return
        self._drain()  # It may be we who were late, in a debugger say: what has arrived is on time.
        for peer, worker in self._workers.items():
            if worker.deadline <= now and type(peer) is Line:
                worker.extend(peer.moved_at)  # A large message moves only while we are here.
            if peer in lost:
                self._fail(worker, ErrorCode.CRASH, f"was lost ({lost[peer].reason})")
            elif worker.deadline <= now:
                asked = type(worker.unanswered[0].request).__name__
                cause = f"did not answer {asked} within {worker.allowed_s:g} s (step_timeout_s)"
                self._fail(worker, ErrorCode.TIMEOUT, cause)

    def close(self) -> None:
        self._lines.close()
        self._router.close()
        self._context.term()
