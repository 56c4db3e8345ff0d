"""A launched worker's direct line: its client's messages on a plain socket, beside ZeroMQ.

Through ZeroMQ a request and its reply each wake two more threads, which on one host costs more than
the rest of the messaging together.
"""

from __future__ import annotations

import itertools
import select
import socket
import threading
from collections.abc import Callable

from envwire.protocol.errors import ProtocolError
from envwire.protocol.shortcuts import stream
from envwire.system.spin import Spin
from envwire.workers.fd_socket import FdSocket
from envwire.workers.listener import Listener

Answer = Callable[[bytes, list[bytes]], list[bytes]]  # From a line's name and a request's frames.


class Direct:
    """Serves the latest line that came through `fd_socket`, and watches `listener` meanwhile."""

    def __init__(
        self, listener: Listener, fd_socket: FdSocket, token: bytes, spin_s: float
    ) -> None:
        self._listener, self._fd_socket, self._token = listener, fd_socket, token
        self._spin = Spin(spin_s) if spin_s else None
        self._line: socket.socket | None = None
        self._names = (b"line %d" % number for number in itertools.count())
        self._replace_line(None)

    def serve(self, answer: Answer, stop: threading.Event) -> None:
        """Return at `stop`, or when the listener has a message."""
        fd_socket, spin = self._fd_socket, self._spin
        if self._listener.poll(0):  # Its descriptor signals only a change, not what is queued.
            return
        while not stop.is_set():
            if fd_socket.changed:
                self._follow_fd_socket()
            for descriptor, _ in spin.wait(self._poll, -1) if spin else self._poll():
                if descriptor == self._descriptor:
                    self._read(answer)
                elif descriptor != self._listener.descriptor:
                    fd_socket.admit(self._token)
                elif self._listener.poll(0):
                    return

    def close(self) -> None:
        if self._line is not None:
            self._line.close()

    def _read(self, answer: Answer) -> None:
        line = self._line
        assert line is not None
        try:
            if (requests := self._splitter.read(line)) is not None:
                for frames in requests:
                    if reply := answer(self._name, frames):
                        for piece in stream.pieces(reply):
                            line.sendall(piece, socket.MSG_NOSIGNAL)
                return
        except (OSError, ProtocolError):
            pass
        self._replace_line(None)

    def _follow_fd_socket(self) -> None:
        self._fd_socket.changed = False
        if (line := self._fd_socket.take_line()) is not None:
            line.setblocking(True)
            self._replace_line(line)
        else:
            self._watch()

    def _replace_line(self, line: socket.socket | None) -> None:
        """What the old line has brought and is not yet begun is dropped with it."""
        self.close()
        self._line, self._name, self._splitter = line, next(self._names), stream.Splitter()
        self._descriptor = -1 if line is None else line.fileno()
        self._watch()

    def _watch(self) -> None:
        poller = select.poll()
        for each in (
            self._line,
            self._listener.descriptor,
            self._fd_socket.server,
            *self._fd_socket.silent,
        ):
            if each is not None:
                poller.register(each, select.POLLIN)
        self._poll = poller.poll
