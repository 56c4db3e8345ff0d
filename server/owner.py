"""Gives a private server's workers the owner's logging and `multiprocessing` authentication key.

The owner is the process that started the server, usually a trainer. As under `AsyncVectorEnv`, an
env can then log to the trainer's handlers, and use the trainer's `multiprocessing` proxies.
"""

from __future__ import annotations

import contextlib
import json
import logging
import multiprocessing
import socket
import threading
from dataclasses import dataclass

_MAX_RECORD_BYTES = 1 << 17
_MAX_TEXT = 10_000  # Characters per field of a record. JSON may take twelve bytes for each.


@dataclass(frozen=True, slots=True, kw_only=True)
class OwnerContext:
    authkey: bytes
    log_levels: dict[str, int]
    log_socket: socket.socket

    def install(self) -> None:
        """Call this in each worker."""
        multiprocessing.current_process().authkey = self.authkey
        for name, level in self.log_levels.items():
            logging.getLogger(name).setLevel(level)
        logging.getLogger("envwire").propagate = False  # The pool reports faults itself.
        logging.root.addHandler(_LogSender(self.log_socket))


def log_levels() -> dict[str, int]:
    """Return the levels that are set in this process, by logger."""
    loggers = list(logging.root.manager.loggerDict.items())
    levels = {name: level for name, each in loggers if (level := getattr(each, "level", 0))}
    return levels | {"": logging.root.level}


class _LogSender(logging.Handler):
    def __init__(self, to: socket.socket) -> None:
        super().__init__()
        self._socket = to

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # Sets `record.message` and `record.exc_text`.
            fields = vars(record) | {"msg": record.message, "args": None, "exc_info": None}
            del fields["message"]
            fields = {k: v[:_MAX_TEXT] if isinstance(v, str) else v for k, v in fields.items()}
            message = json.dumps([_logger_for_owner(record.name), fields], default=repr)
            self._socket.send(message.encode())
        except Exception:
            self.handleError(record)


def _logger_for_owner(name: str) -> str:
    """Return the logger at which the owner should start to handle a record of logger `name`.

    Among `name` and its ancestors below the root, find the highest logger with a handler in this
    worker, and return that logger's parent. If none has a handler, return `name`. A module that
    adds a handler on import has done so in both processes, so starting any lower in the hierarchy
    would log the record twice.
    """
    logger = first = logging.getLogger(name)
    while logger.parent is not None:
        if any(type(each) is not logging.NullHandler for each in logger.handlers):
            first = logger.parent
        logger = logger.parent
    return first.name


class LogReceiver:
    """Passes the workers' log records to this process's handlers, on a thread of its own."""

    def __init__(self) -> None:
        self._socket, self.workers_end = socket.socketpair(type=socket.SOCK_DGRAM)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2 * _MAX_RECORD_BYTES)
        self.workers_end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * _MAX_RECORD_BYTES)
        self._thread = threading.Thread(target=self._receive, name="envwire logs", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Return once all records that have been sent are handled."""
        with self.workers_end, contextlib.suppress(OSError):
            self.workers_end.send(b"")
        if threading.current_thread() is not self._thread:  # A finalizer can run on any thread.
            self._thread.join(timeout=5.0)

    def _receive(self) -> None:
        with self._socket:
            while message := self._socket.recv(2 * _MAX_RECORD_BYTES):
                first, fields = json.loads(message)
                logger, record = logging.getLogger(first), logging.makeLogRecord(fields)
                is_wanted = logging.getLogger(record.name).isEnabledFor(record.levelno)
                if is_wanted and (first == record.name or logger.hasHandlers()):
                    logger.handle(record)
