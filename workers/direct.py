"""A launched worker's direct line: its client's messages on a plain socket, beside ZeroMQ.

Through ZeroMQ a request and its reply each wake two more threads, which on one host costs more than
the rest of the messaging together.
"""

from __future__ import annotations

import itertools
import select
import socket
import threading
from collections import deque
from typing import Any

from envwire.protocol import stream
from envwire.protocol.errors import ProtocolError
from envwire.protocol.spin import Spin
from envwire.workers.listener import Listener
from envwire.workers.side import Side


class DirectListener:
    """Stands in for `listener`, and adds the latest line that came through `side`."""

    def __init__(self, listener: Listener, side: Side, token: bytes, spin_s: float) -> None:
        self._listener, self._side, self._token = listener, side, token
        self._spin = Spin(spin_s)
        self._line: socket.socket | None = None
        self._names = (b"line %d" % number for number in itertools.count())
        self._requests: deque[list[bytes]] = deque()
        self._stirred = True  # ZeroMQ's descriptor signals only a change, not what is queued.
        self._replace_line(None)

    def receive(self) -> tuple[bytes, list[Any], int] | None:
        """Return a message's sender, frames and connection, or None if something else happened."""
        if self._side.changed:
            self._follow_side()
        if not self._requests:
            if self._stirred:
                if self._listener.poll(0):
                    return self._listener.receive()
                self._stirred = False
            for descriptor, _ in self._spin.wait(self._poll, -1):
                if descriptor == self._descriptor:
                    self._read()
                elif descriptor == self._listener.descriptor:
                    self._stirred = True
                else:
                    self._side.admit(self._token)
        return (self._peer, self._requests.popleft(), 0) if self._requests else None

    def send(self, peer: bytes, frames: list[bytes], until: threading.Event | None = None) -> None:
        if peer is not self._peer or self._line is None:
            self._listener.send(peer, frames, until)
        else:
            try:
                self._line.sendall(stream.join(frames), socket.MSG_NOSIGNAL)
            except OSError:
                self._replace_line(None)

    def connected(self, connection: int) -> bool:
        return self._listener.connected(connection)

    def close(self) -> None:
        if self._line is not None:
            self._line.close()
        self._listener.close()

    def _read(self) -> None:
        assert self._line is not None
        try:
            if data := self._line.recv(stream.READ_BYTES):
                self._requests += self._splitter.feed(data)
                return
        except (OSError, ProtocolError):
            pass
        self._replace_line(None)

    def _follow_side(self) -> None:
        self._side.changed = False
        if (line := self._side.take_line()) is not None:
            line.setblocking(True)
            self._replace_line(line)
        else:
            self._watch()

    def _replace_line(self, line: socket.socket | None) -> None:
        """What the old line has brought and is not yet begun is dropped with it."""
        if self._line is not None:
            self._line.close()
        self._line, self._peer, self._splitter = line, next(self._names), stream.Splitter()
        self._descriptor = -1 if line is None else line.fileno()
        self._requests.clear()
        self._watch()

    def _watch(self) -> None:
        poller = select.poll()
        for each in (self._line, self._listener.descriptor, self._side.server, *self._side.silent):
            if each is not None:
                poller.register(each, select.POLLIN)
        self._poll = poller.poll
