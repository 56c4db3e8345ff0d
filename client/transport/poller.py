"""Waits for the replies of all of a pool's workers, and detects workers that fail."""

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
    """Receives replies, and passes those of SERVING workers to `deliver`.

    Args:
        deliver: Called with the worker, the request and its reply.
        spin_s: How long a wait may busy-poll before it blocks.
        wakeup_fd: If the pool has mailboxes, the descriptor through which workers end a wait.

    Attributes:
        failed: The FAILED workers that are not yet disconnected, as an ordered set.
    """

    def __init__(self, deliver: Deliver, spin_s: float, wakeup_fd: int | None) -> None:
        self.failed: dict[WorkerHandle, None] = {}
        self._deliver, self._spin_s, self._wakeup_fd = deliver, spin_s, wakeup_fd
        self._only_woken = [(wakeup_fd, select.POLLIN)]  # `poll`'s result if no socket is ready.
        self._context = new_context()
        self._workers: dict[bytes, WorkerHandle] = {}
        self._next_check_at = 0.0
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
        """Handle one message, or wait up to `TICK_S`. Periodically check for failed workers."""
        if not (self._router.may_have_input and self._receive_one()):
            events = self._wait(TICK_S)
            if events != self._only_woken:
                self._note_events(events or [(self._router.loss_descriptor, 0)])
        if time.monotonic() >= self._next_check_at:
            self._detect_failures()

    def catch_up(self) -> None:
        """Handle what has arrived, without waiting."""
        self._note_events(self._waiter.poll(0))
        if self._router.may_have_input:
            self._drain()
        if time.monotonic() >= self._next_check_at:
            self._detect_failures()

    def wait_for(self, worker: WorkerHandle, pending: PendingRequest) -> Any:
        """Return the reply of a worker that is STARTING, or None if it fails."""
        while pending.reply is None and worker.state is not FAILED:
            self.pump()
        reply, pending.reply = pending.reply, None
        return reply

    def _note_events(self, events: list[tuple[int, int]]) -> None:
        for descriptor, _ in events:
            if descriptor != self._wakeup_fd:
                self._router.may_have_input = True
                if descriptor == self._router.loss_descriptor:
                    self._next_check_at = 0.0

    def _receive_one(self) -> bool:
        """Handle one message if there is one, and return whether there was."""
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
        """Handle the messages that have already arrived."""
        # Bounded, so that a flooding peer cannot keep us here. Expect at most one reply per
        # request, and one per env for task batches.
        for _ in range(sum(len(w.unanswered) + len(w.envs) for w in self._workers.values())):
            if not self._receive_one():
                break

    def _detect_failures(self) -> None:
        """Fail the workers whose connection is lost or whose reply is overdue."""
        now = time.monotonic()
        self._next_check_at = now + 5 * TICK_S
        lost = self._router.lost()
        # A list, because `overdue` also starts timers and must be called for every worker.
        if not (lost or any([worker.overdue(now) for worker in self._workers.values()])):  # noqa: C419
            return
        # The delay may have been in this process, such as at a breakpoint. So read the replies that
        # have arrived, and count them as on time.
        self._drain()
        for peer, worker in self._workers.items():
            if loss := lost.get(peer):
                self._fail(worker, ErrorCode.CRASH, f"was lost ({loss.reason})", loss is CLOSED)
            elif cause := worker.overdue(now):
                self._fail(worker, ErrorCode.TIMEOUT, cause)

    def close(self) -> None:
        self._waiter.close()
        self._router.close_with_context()
