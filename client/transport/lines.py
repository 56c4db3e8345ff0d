"""Direct lines to the workers of this host: plain sockets, with no thread in between."""

from __future__ import annotations

import contextlib
import select
import socket
import time
from collections import deque
from collections.abc import Callable

from envwire.client.transport.memory import hand_over
from envwire.client.transport.router_socket import CLOSED, TICK_S, Loss
from envwire.client.transport.servers import WorkerLease
from envwire.protocol.errors import ProtocolError
from envwire.protocol.shortcuts import stream
from envwire.system.spin import Spin

_PROGRESS_BYTES = 4096  # Less is a trickle, which must not put a deadline off.


class Line:
    """Never blocks: a worker may be unable to read, because its own reply is not being read."""

    def __init__(self, end: socket.socket, poller: select.epoll) -> None:
        self.loss: Loss | None = None
        self.moved_at = 0.0  # When part of a message, too large for the kernel to hold, last moved.
        self._flushed = self._noted = 0
        self._end, self._poller = end, poller
        self._splitter = stream.Splitter()
        self._unsent: deque[memoryview] = deque()
        end.setblocking(False)
        poller.register(end, select.EPOLLIN)

    def send(self, frames: list[bytes]) -> None:
        """What is sent to a lost worker is dropped."""
        for piece in stream.pieces(frames):
            if self._unsent:
                self._unsent.append(memoryview(piece))
            elif (sent := self._write(piece)) < len(piece):
                self._unsent.append(memoryview(piece)[sent:])
                self._poller.modify(self._end, select.EPOLLIN | select.EPOLLOUT)

    def doze(self) -> None:
        """Sleep until this line has something to do, at most for a tick."""
        if self.loss is None:
            poller = select.poll()
            poller.register(self._end, select.POLLIN | select.POLLOUT * bool(self._unsent))
            poller.poll(TICK_S * 1000)

    def serve(self, events: int) -> list[list[bytes]]:
        """Move what can be moved, and return the messages that have arrived."""
        if events & select.EPOLLOUT:
            self._flush()
        try:
            if (messages := self._splitter.read(self._end)) is not None:
                if self._splitter.midway:
                    self._note_progress()
                return messages
            self.loss = CLOSED
        except BlockingIOError:
            return []
        except OSError:
            self.loss = CLOSED
        except ProtocolError:
            self.loss = Loss("it announced a message past the limits")
        self.close()
        return []

    def close(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._poller.unregister(self._end)
        with contextlib.suppress(OSError):
            self._end.shutdown(socket.SHUT_RDWR)  # A forked child may hold a copy.
        self._end.close()

    def _note_progress(self) -> None:
        if (count := self._splitter.count + self._flushed) >= self._noted + _PROGRESS_BYTES:
            self._noted, self.moved_at = count, time.monotonic()

    def _flush(self) -> None:
        unsent = self._unsent
        while unsent:
            self._flushed += (sent := self._write(unsent[0]))
            self._note_progress()
            if sent < len(unsent[0]):
                unsent[0] = unsent[0][sent:]
                return
            unsent.popleft()
        self._poller.modify(self._end, select.EPOLLIN)

    def _write(self, data: bytes | memoryview) -> int:
        try:
            return self._end.send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0
        except OSError:  # Reading finds the loss, after any replies that came before it.
            return len(data)


class Lines:
    def __init__(self, spin_s: float) -> None:
        self._poller = select.epoll()
        self._spin = Spin(spin_s) if spin_s else None
        self._lines: dict[int, Line] = {}

    def connect(self, lease: WorkerLease) -> Line | None:
        """Return None if the worker's side socket is out of reach."""
        try:
            with contextlib.ExitStack() as cleanup:
                ours, theirs = map(cleanup.enter_context, socket.socketpair())
                for end in (ours, theirs):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, stream.SEND_BUFFER_BYTES)
                hand_over(lease, theirs.fileno())
                theirs.close()
                cleanup.pop_all()
        except OSError:
            return None
        self._lines[ours.fileno()] = line = Line(ours, self._poller)
        return line

    def wake_for(self, descriptor: int) -> None:
        """End a wait also when this descriptor, of another owner, can be read."""
        with contextlib.suppress(FileExistsError):
            self._poller.register(descriptor, select.EPOLLIN)
        self._lines.pop(descriptor, None)  # A closed line may have had its number.

    def move(self, wait: bool, take: Callable[[Line, list[bytes]], None]) -> bool:
        """Pass on what has arrived, waiting at most one tick. Say whether any bytes moved."""
        if wait and self._spin is not None:
            ready = self._spin.wait(self._poller.poll, TICK_S)
        else:
            ready = self._poller.poll(TICK_S if wait else 0, len(self._lines) + 1)
        moved = False
        for descriptor, events in ready:
            if (line := self._lines.get(descriptor)) is not None:
                for frames in line.serve(events):
                    take(line, frames)
                moved = moved or line.loss is None
        return moved

    def close(self) -> None:
        for line in self._lines.values():
            line.close()
        self._poller.close()
