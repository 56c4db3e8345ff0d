"""envwire's exceptions, and the error codes that represent them on the wire."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from enum import IntEnum


class ErrorCode(IntEnum):
    """Why an env failed, or why a request was refused.

    Codes below 16 are faults of an env or its worker, and appear in `info["error_code"]`. The
    others mostly say why a request was refused. docs/protocol.md explains each code.
    """

    NONE = 0
    STEP_ERROR = 1
    RESET_ERROR = 2
    CRASH = 3
    TIMEOUT = 4
    PROTOCOL = 5
    BAD_REQUEST = 16
    VERSION_MISMATCH = 17
    NEEDS_RESET = 18
    BAD_STATE = 19
    DENIED = 20
    BUSY = 21
    ENV_ERROR = 22
    NOT_DETERMINISTIC = 23
    BAD_TYPE = 24


class Error(Exception):
    """The base class of all envwire exceptions.

    Attributes:
        code: The `ErrorCode` that represents this exception on the wire.
    """

    code = ErrorCode.ENV_ERROR


class UsageError(Error, ValueError):
    """The caller passed a bad value or called at the wrong time.

    The call has changed nothing, so the pool can still be used. This is also a `ValueError`.
    """

    code = ErrorCode.BAD_REQUEST


class UsageTypeError(UsageError, TypeError):
    """The caller passed a value of the wrong type, or an unknown keyword."""

    code = ErrorCode.BAD_TYPE


class NeedsResetError(UsageError):
    """An env was used before its first reset, or after a fault that only a reset clears."""

    code = ErrorCode.NEEDS_RESET


class SnapshotError(UsageError):
    """A snapshot is damaged, belongs to another env, or cannot be taken.

    This is also a `UsageError`.
    """

    code = ErrorCode.BAD_STATE


class NotDeterministicError(SnapshotError):
    """Replaying a snapshot's episode gave other results than the original.

    Unlike other usage errors, this one loses the env's previous state. Reset the env.
    """

    code = ErrorCode.NOT_DETERMINISTIC


class ProtocolError(Error):
    """A peer sent bytes that break the wire protocol or its limits.

    Args:
        message: What was wrong.
        request_id: The id of the malformed request, or 0 if it could not be read.
    """

    code = ErrorCode.PROTOCOL

    def __init__(self, message: str, request_id: int = 0) -> None:
        super().__init__(message)
        self.request_id = request_id


class ConnectError(Error, ConnectionError):
    """An address cannot be reached or bound, or the daemon there turned the client away.

    This is also a `ConnectionError`.
    """

    code = ErrorCode.CRASH


class VersionMismatchError(ConnectError):
    """The peer's protocol version or envwire release is not supported."""

    code = ErrorCode.VERSION_MISMATCH


class DeniedError(ConnectError):
    """The operator has not allowed this client, env, option or attribute."""

    code = ErrorCode.DENIED


class BusyError(ConnectError):
    """The daemon or worker is at one of its limits, or is shutting down."""

    code = ErrorCode.BUSY


class WorkerError(Error):
    """An env raised an exception, or its worker died, timed out or sent a malformed reply.

    The arguments after `message` are also attributes.

    Args:
        message: Which envs failed, and why.
        code: The kind of fault.
        envs: The pool indices of the envs that failed.
        remote_traceback: The traceback from the worker, or "" if there is none.
    """

    def __init__(
        self,
        message: str,
        code: ErrorCode = ErrorCode.ENV_ERROR,
        envs: Iterable[int] = (),
        remote_traceback: str = "",
    ) -> None:
        super().__init__(message)
        self.code = code
        self.envs = tuple(envs)
        self.remote_traceback = remote_traceback

    def __str__(self) -> str:
        if not self.remote_traceback:
            return str(self.args[0])
        return f"{self.args[0]}\n\nIn the worker:\n{self.remote_traceback}"


class FaultWarning(RuntimeWarning):
    """A worker was replaced, or an episode was truncated because of a fault.

    The pool is still usable. This is also a `RuntimeWarning`.
    """


_REFUSALS = {
    kind.code: kind
    for kind in (
        UsageError,
        NeedsResetError,
        SnapshotError,
        NotDeterministicError,
        UsageTypeError,
        VersionMismatchError,
        DeniedError,
        BusyError,
    )
}


def error_for(code: int, message: str, traceback: str = "", envs: Iterable[int] = ()) -> Error:
    """Build the exception for a peer's error code. Unknown codes are read as ENV_ERROR."""
    known = next((each for each in ErrorCode if each == code), ErrorCode.ENV_ERROR)
    message, traceback = printable(message, keep="\n"), printable(traceback, keep="\n")
    if known in _REFUSALS:
        return _REFUSALS[known](message)
    return WorkerError(message, known or ErrorCode.ENV_ERROR, envs, traceback)


def printable(text: str, keep: str = "") -> str:
    """Escape control characters, except those in `keep`.

    This stops a peer's text from forging a log line or sending commands to a terminal.
    """
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the choices nearest to a mistyped word, or ""."""
    by_folded = {choice.casefold(): choice for choice in choices}
    near = difflib.get_close_matches(word[:100].casefold(), by_folded, n=3)
    return f" Did you mean {' or '.join(repr(by_folded[n]) for n in near)}?" if near else ""
