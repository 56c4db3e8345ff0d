"""Moves messages between the handles and their workers, and notices when a worker fails."""

from __future__ import annotations

import functools
import select
import time
from collections.abc import Callable
from typing import Any

from envwire.client.transport.faults import Fault
from envwire.client.transport.requests import PendingRequest
from envwire.client.transport.router_socket import CLOSED, TICK_S, RouterSocket, new_context
from envwire.client.transport.worker_handle import FAILED, SERVING, WorkerHandle
from envwire.protocol.errors import ErrorCode, ProtocolError
from envwire.system import host
from envwire.system.spin import Spin

Deliver = Callable[[WorkerHandle, PendingRequest, Any], None]


class Poller:
    """Gives `deliver` the replies of workers that are SERVING. Lists the FAILED in `failed`.

    A wait also ends at the `wakeup_fd` of the pool's mailboxes.
    """

    def __init__(self, deliver: Deliver, spin_s: float, wakeup_fd: int | None) -> None:
        self.failed: dict[WorkerHandle, None] = {}
        self._deliver, self._spin_s, self._wakeup_fd = deliver, spin_s, wakeup_fd
        self._rung = [(wakeup_fd, select.POLLIN)]
        self._context = new_context()
        self._workers: dict[bytes, WorkerHandle] = {}
        self._inspect_at = 0.0
        self._open()

    def _open(self) -> None:
        self._router, self._waiter = RouterSocket(self._context), host.Waiter()
        poll = self._waiter.poll
        self._wait = functools.partial(Spin(self._spin_s).wait, poll) if self._spin_s else poll
        for descriptor in (self._router.descriptor, self._router.loss_descriptor):
            self._waiter.watch(descriptor)
        if self._wakeup_fd is not None:
            self._waiter.listen(self._wakeup_fd)

    def connect(self, worker: WorkerHandle) -> None:
        assert worker.lease is not None
        peer = self._router.connect(worker.lease.address, worker.server.keys)
        worker.connect(peer, functools.partial(self._router.send, peer))
        self._workers[peer] = worker

    def disconnect(self, worker: WorkerHandle) -> None:
        self.failed.pop(worker, None)
        if self._workers.pop(worker.peer, None) is not None and worker.lease is not None:
            self._router.drop(worker.lease.address)

    def renew(self) -> None:
        """Drop all connections, which an interrupt may have left in the middle of a message."""
        self._router.close()
        self._waiter.close()
        self._open()
        self._workers.clear()

    def pump(self) -> None:
        """Handle one message, or wait up to a tick. Check for failed workers when that is due."""
        if not (self._router.may_have_input and self._move()):
            events = self._wait(TICK_S)
            if events != self._rung:
                self._heed(events or [(self._router.loss_descriptor, 0)])
        if time.monotonic() >= self._inspect_at:
            self._inspect()

    def catch_up(self) -> None:
        """Handle what has arrived, without waiting."""
        self._heed(self._waiter.poll(0))
        if self._router.may_have_input:
            self._drain()
        if time.monotonic() >= self._inspect_at:
            self._inspect()

    def wait_for(self, worker: WorkerHandle, pending: PendingRequest) -> Any:
        """Return the reply of a worker that is STARTING, or None if it fails."""
        while pending.reply is None and worker.state is not FAILED:
            self.pump()
        reply, pending.reply = pending.reply, None
        return reply

    def _heed(self, events: list[tuple[int, int]]) -> None:
        for descriptor, _ in events:
            if descriptor != self._wakeup_fd:
                self._router.may_have_input = True
                if descriptor == self._router.loss_descriptor:
                    self._inspect_at = 0.0

    def _move(self) -> bool:
        """Say whether a message was waiting."""
        if (received := self._router.receive(wait=False)) is None:
            return False
        worker = self._workers.get(received[0])
        if worker is None or worker.state is FAILED:
            return True
        try:
            pending, reply = worker.accept(received[1])
        except ProtocolError as error:
            self._fail(worker, ErrorCode.PROTOCOL, f"answered garbage ({str(error).rstrip('.')})")
            return True
        if worker.state is SERVING:
            self._deliver(worker, pending, reply)
        else:
            pending.reply = reply
        return True

    def _fail(
        self, worker: WorkerHandle, code: ErrorCode, cause: str, hung_up: bool = False
    ) -> None:
        worker.fail(Fault(code, cause), hung_up)
        self.failed[worker] = None

    def _drain(self) -> None:
        # The bound keeps a flood from holding us here. A run of tasks may bring a message too.
        for _ in range(sum(len(w.unanswered) + len(w.envs) for w in self._workers.values())):
            if not self._move():
                break

    def _inspect(self) -> None:
        now = time.monotonic()
        self._inspect_at = now + 5 * TICK_S
        lost = self._router.lost()
        if not (lost or any([worker.overdue(now) for worker in self._workers.values()])):  # noqa: C419
            return
        self._drain()  # It may be we who were late, in a debugger say: what has arrived is on time.
        for peer, worker in self._workers.items():
            if loss := lost.get(peer):
                self._fail(worker, ErrorCode.CRASH, f"was lost ({loss.reason})", loss is CLOSED)
            elif cause := worker.overdue(now):
                self._fail(worker, ErrorCode.TIMEOUT, cause)

    def close(self) -> None:
        self._waiter.close()
        self._router.close_with_context()
