"""Waits for the replies of all of a pool's workers, and detects workers that fail."""

from __future__ import annotations

import functools
import select
import time
from collections.abc import Callable
from typing import Any

from envwire.client.transport.faults import Fault
from envwire.client.transport.relay import MALFORMED
from envwire.client.transport.requests import PendingRequest
from envwire.client.transport.router_socket import CLOSED, TICK_S, Loss, RouterSocket, new_context
from envwire.client.transport.worker_handle import FAILED, SERVING, WorkerHandle
from envwire.protocol import codec
from envwire.protocol.errors import ErrorCode, ProtocolError
from envwire.system import host
from envwire.system.files import closer
from envwire.system.spin import Spin

Deliver = Callable[[WorkerHandle, PendingRequest, Any], None]


class Poller:
    """Receives replies, and passes those of SERVING workers to `deliver`.

    Args:
        deliver: Called with the worker, the request and its reply.
        spin_s: How long a wait may busy-poll before it blocks.

    Attributes:
        wakeup_fd: The descriptor through which workers and relays end a wait.
        failed: The FAILED workers that are not yet disconnected, as an ordered set.
    """

    def __init__(self, deliver: Deliver, spin_s: float) -> None:
        self.failed: dict[WorkerHandle, None] = {}
        self._deliver, self._spin_s = deliver, spin_s
        self.wakeup_fd = wakeup_fd = host.new_wakeup_fd()
        self._close_wakeup_fd = closer(self, wakeup_fd)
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
        self._waiter.listen(self.wakeup_fd)

    def connect(self, worker: WorkerHandle) -> None:
        """Connect to a worker's process, unless there is a connection to it already."""
        assert worker.lease is not None
        if worker.peer in self._workers:
            return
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

    def socket_for_tasks(self) -> int:
        """Return the socket's address, for generated code that is about to send on it."""
        self._router.may_have_input = True
        return self._router.address

    def pump(self) -> None:
        """Handle one message, or wait up to `TICK_S`. Periodically check for failed workers."""
        if not (self._router.may_have_input and self._receive_one()):
            events = self._wait(TICK_S)
            if not events:  # Another thread may have read the event of a lost connection.
                self._router.may_have_input = True
                if self._router.lost():
                    self._next_check_at = 0.0
            elif events != self._only_woken:
                self._note_events(events)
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
        """Return the reply to a request that is not delivered, or None if the worker fails."""
        while pending.reply is None and worker.state is not FAILED:
            self.pump()
        reply, pending.reply = pending.reply, None
        return reply

    def _note_events(self, events: list[tuple[int, int]]) -> None:
        for descriptor, _ in events:
            if descriptor != self.wakeup_fd:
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
            envelope = codec.decode(received[1])
            if envelope.id and not self._await_rows(worker):
                return True
            pending, reply = worker.accept(envelope)
        except ProtocolError as error:
            self._fail(worker, ErrorCode.PROTOCOL, f"answered garbage ({str(error).rstrip('.')})")
            return True
        if worker.state is SERVING and not pending.is_aside:
            self._deliver(worker, pending, reply)
        else:
            pending.reply = reply
        return True

    def _await_rows(self, worker: WorkerHandle) -> bool:
        """Wait for the rows of the tasks that were posted before the request now being answered.

        A remote worker sends them first, but on another connection. Recovery relies on the order.
        Returns False if the worker has failed meanwhile.
        """
        while worker.state is SERVING and worker.reply_is_early():
            self._check(worker, self._router.lost(), time.monotonic())
            time.sleep(50e-6)
        return worker.state is not FAILED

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
        late = [w.overdue(now) or (w.mailbox and w.mailbox.loss()) for w in self._workers.values()]
        if lost or any(late):
            # The delay may have been in this process, such as at a breakpoint. So read the replies
            # that have arrived, and count them as on time.
            self._drain()
            for worker in self._workers.values():
                self._check(worker, lost, now)

    def _check(self, worker: WorkerHandle, lost: dict[bytes, Loss], now: float) -> None:
        loss = lost.get(worker.peer) or (worker.mailbox and worker.mailbox.loss())
        if loss is MALFORMED:
            self._fail(worker, ErrorCode.PROTOCOL, f"answered garbage ({loss.reason})")
        elif loss:
            self._fail(worker, ErrorCode.CRASH, f"was lost ({loss.reason})", loss is CLOSED)
        elif cause := worker.overdue(now):
            self._fail(worker, ErrorCode.TIMEOUT, cause)

    def close(self) -> None:
        self._waiter.close()
        self._router.close_with_context()
        self._close_wakeup_fd()
