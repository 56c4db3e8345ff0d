"""Moves messages between the links and their workers, and notices when a worker fails."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from envwire.client.faults import Fault
from envwire.client.journal import Job
from envwire.client.link import Link
from envwire.client.switchboard import TICK_S, Switchboard, new_context
from envwire.protocol.errors import ErrorCode, ProtocolError


class Exchange:
    """Sets `link.fault` and lists the link in `faulty`; repairs are the supervisor's job."""

    def __init__(self, deliver: Callable[[Link, Job, Any], None]) -> None:
        self.faulty: dict[Link, None] = {}
        self._deliver = deliver
        self._context = new_context()
        self._board = Switchboard(self._context)
        self._links: dict[bytes, Link] = {}
        self._inspect_at = 0.0

    def connect(self, link: Link) -> None:
        self.faulty.pop(link, None)
        link.connect(self._board)
        self._links[link.peer] = link

    def disconnect(self, link: Link) -> None:
        if self._links.pop(link.peer, None) and link.lease is not None:
            self._board.drop(link.lease.address)

    def renew(self) -> None:
        """Drop all connections with the socket, which an interrupt may have left mid-message."""
        self._board.close()
        self._board = Switchboard(self._context)
        self._links.clear()

    def fail(self, link: Link, code: ErrorCode, cause: str) -> None:
        if link.fault is None:
            link.fault = Fault(code, cause)
        self.faulty[link] = None

    def pump(self) -> None:
        """Handle one message, or wait a tick for it."""
        received = self._board.receive()
        if received is not None:
            self._dispatch(*received)
        if received is None or time.monotonic() >= self._inspect_at:
            self._inspect()

    def catch_up(self) -> None:
        """Handle what has arrived, without waiting."""
        self._drain()
        if time.monotonic() >= self._inspect_at:
            self._inspect()

    def wait_for(self, link: Link, job: Job) -> Any:
        """Return the reply to one of the link's own jobs, or None if the worker failed."""
        while job.reply is None and link.fault is None:
            self.pump()
        reply, job.reply = job.reply, None
        return reply

    def _dispatch(self, peer: bytes, frames: list[Any]) -> None:
        link = self._links.get(peer)
        if link is not None and link.fault is None:
            try:
                job, reply = link.accept(frames)
            except ProtocolError as error:
                self.fail(link, ErrorCode.PROTOCOL, f"answered garbage ({str(error).rstrip('.')})")
            else:
                self._deliver(link, job, reply)

    def _drain(self) -> None:
        for _ in range(sum(len(link.pending) for link in self._links.values())):
            if (received := self._board.receive(wait=False)) is None:
                break
            self._dispatch(*received)

    def _inspect(self) -> None:
        now = time.monotonic()
        self._inspect_at = now + 5 * TICK_S
        lost = dict(self._board.lost())
        if not lost and all(link.deadline > now for link in self._links.values()):
            return
        self._drain()  # It may be we who were late, in a debugger say: what has arrived is on time.
        for peer, link in self._links.items():
            if peer in lost:
                self.fail(link, ErrorCode.CRASH, f"was lost ({lost[peer].reason})")
            elif link.deadline <= now:
                asked = type(link.pending[0].request).__name__
                cause = f"did not answer {asked} within {link.allowed_s:g} s (step_timeout_s)"
                self.fail(link, ErrorCode.TIMEOUT, cause)

    def close(self) -> None:
        self._board.close()
        self._context.term()
