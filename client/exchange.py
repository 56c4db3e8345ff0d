"""Moves messages between the links and their workers, and notices when a worker fails."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

from envwire.client.faults import Fault
from envwire.client.journal import Job
from envwire.client.lines import Line, Lines
from envwire.client.link import Link
from envwire.client.switchboard import TICK_S, Loss, Switchboard, new_context
from envwire.protocol.errors import ErrorCode, ProtocolError


class Exchange:
    """Sets `link.fault` and lists the link in `faulty`; repairs are the supervisor's job."""

    def __init__(self, deliver: Callable[[Link, Job, Any], None], spin_s: float) -> None:
        self.faulty: dict[Link, None] = {}
        self._deliver, self._spin_s = deliver, spin_s
        self._context = new_context()
        self._links: dict[Line | bytes, Link] = {}
        self._inspect_at = 0.0
        self._open()

    def _open(self) -> None:
        self._board, self._lines = Switchboard(self._context), Lines(self._spin_s)
        self._has_lines = self._has_peers = False

    def connect(self, link: Link) -> None:
        """Use a direct line where the worker offers one, and otherwise ZeroMQ."""
        self.faulty.pop(link, None)
        lease, source = link.lease, link.source
        assert lease is not None
        direct = lease.address.path and "direct" in source.welcome.capabilities
        if direct and (line := self._lines.connect(lease)):
            self._has_lines = True
            link.connect(line, line.send, direct=True)
        else:
            self._has_peers = True
            self._lines.wake_for(self._board.descriptor)
            peer = self._board.connect(lease.address, source.keys)
            link.connect(peer, functools.partial(self._board.send, peer), direct=False)
        self._links[link.peer] = link

    def disconnect(self, link: Link) -> None:
        if self._links.pop(link.peer, None) is None:
            return
        if type(link.peer) is Line:
            link.peer.close()
        elif link.lease is not None:
            self._board.drop(link.lease.address)

    def renew(self) -> None:
        """Drop all connections, which an interrupt may have left in the middle of a message."""
        self._board.close()
        self._lines.close()
        self._open()
        self._links.clear()

    def fail(self, link: Link, code: ErrorCode, cause: str) -> None:
        if link.fault is None:
            link.fault = Fault(code, cause)
        self.faulty[link] = None

    def pump(self) -> None:
        """Handle what arrives first, waiting at most a tick for it."""
        if not self._move(wait=True) or time.monotonic() >= self._inspect_at:
            self._inspect()

    def doze(self, link: Link) -> None:
        """Let replies gather until this link has one."""
        if type(link.peer) is Line and link.pending and not self.faulty:
            link.peer.doze()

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

    def _move(self, wait: bool) -> bool:
        """Say whether a message, or part of one, has moved."""
        moved = False
        if self._has_peers and (received := self._board.receive(wait and not self._has_lines)):
            self._dispatch(*received)
            moved = True
        return (self._has_lines and self._lines.move(wait and not moved, self._dispatch)) or moved

    def _dispatch(self, peer: Line | bytes, frames: list[Any]) -> None:
        link = self._links.get(peer)
        if link is not None and link.fault is None:
            try:
                job, reply = link.accept(frames)
            except ProtocolError as error:
                self.fail(link, ErrorCode.PROTOCOL, f"answered garbage ({str(error).rstrip('.')})")
            else:
                self._deliver(link, job, reply)

    def _drain(self) -> None:
        # The bound keeps a flood from holding us here.
        for _ in range(sum(len(link.pending) for link in self._links.values())):
            if not self._move(wait=False):
                break

    def _inspect(self) -> None:
        now = time.monotonic()
        self._inspect_at = now + 5 * TICK_S
        lost: dict[Any, Loss] = dict(self._board.lost()) if self._has_peers else {}
        lost |= {peer: peer.loss for peer in self._links if type(peer) is Line and peer.loss}
        if not lost and all(link.deadline > now for link in self._links.values()):
            return
        self._drain()  # It may be we who were late, in a debugger say: what has arrived is on time.
        for peer, link in self._links.items():
            if link.deadline <= now and type(peer) is Line:
                link.extend(peer.moved_at)  # A large message moves only while we are here.
            if peer in lost:
                self.fail(link, ErrorCode.CRASH, f"was lost ({lost[peer].reason})")
            elif link.deadline <= now:
                asked = type(link.pending[0].request).__name__
                cause = f"did not answer {asked} within {link.allowed_s:g} s (step_timeout_s)"
                self.fail(link, ErrorCode.TIMEOUT, cause)

    def close(self) -> None:
        self._lines.close()
        self._board.close()
        self._context.term()
