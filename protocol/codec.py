"""Encodes messages as ZeroMQ frames, and decodes them.

A message's class name is its wire type, and its field names are its keys. Decoding checks each
field against the type annotation in `messages`.
"""

from __future__ import annotations

import dataclasses
import traceback
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from envwire.protocol import errors, limits, messages, values
from envwire.protocol.errors import ErrorCode, ProtocolError

_Reader = Callable[[Any], Any]


class Envelope(NamedTuple):
    """A decoded message with its routing fields.

    Attributes:
        message: One of the classes in `messages`.
        id: The request's number. Its reply has the same id.
        token: The secret that identifies the client's session. Replies have none.
        generation: How often this worker has been replaced. A reply repeats the request's.
    """

    message: Any
    id: int
    token: bytes = b""
    generation: int = 0


class _MismatchError(Exception):
    """A value does not have the type that its field declares."""

    pass


def _reader(hint: Any) -> _Reader:
    """Return a function that checks an unpacked value against the annotation `hint`.

    The function also turns maps into the dataclasses that `hint` names.
    """
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return values.settle
    # The only unions in messages are `X | None`.
    if origin is types.UnionType:
        present = _reader(arguments[0])
        return lambda value: None if value is None else present(value)
    if dataclasses.is_dataclass(hint):
        return _record_reader(hint)

    def exactly(value: Any) -> Any:
        if type(value) is not (origin or hint):
            raise _MismatchError(
                f"expected {(origin or hint).__name__}, got {type(value).__name__}"
            )
        return value

    if origin is dict:
        key = _reader(arguments[0])
        return lambda value: {key(k): values.settle(v) for k, v in exactly(value).items()}
    if origin is list:
        item, only = _reader(arguments[0]), {arguments[0]}
        return lambda value: (
            value if set(map(type, exactly(value))) == only else [item(each) for each in value]
        )
    return exactly


def _record_reader(record: Any) -> _Reader:
    """Return a function that builds the dataclass `record` from an unpacked map."""
    readers = {key: _reader(hint) for key, hint in typing.get_type_hints(record).items()}

    def read(data: Any) -> Any:
        if type(data) is not dict:
            raise _MismatchError(f"expected a map, got {type(data).__name__}")
        found = {}
        for name, reader in readers.items():  # Unknown keys are ignored, so fields can be added.
            if name in data:
                try:
                    found[name] = reader(data[name])
                except _MismatchError as error:
                    raise _MismatchError(f"{name}: {error}") from None
        try:
            return record(**found)
        except TypeError as error:
            raise _MismatchError(str(error).partition("() ")[2]) from None

    return read


_READERS = {kind.__name__: _record_reader(kind) for kind in messages.MESSAGES}


def encode(message: Any, id: int, token: bytes = b"", generation: int = 0) -> list[bytes]:
    """Return one or two frames. Raises UsageError if the message is unsendable or too large."""
    header = {"type": type(message).__name__, "id": id}
    if token:
        header["token"] = token
    if generation:
        header["generation"] = generation
    for name in message.__slots__:
        if (value := getattr(message, name)) is not None:
            header[name] = value
    # A Result is packed leniently, so that an unsendable object in an env's info does not lose the
    # whole step.
    return values.pack(header, lenient=type(message) is messages.Result)


def decode(frames: Sequence[Any]) -> Envelope:
    """Return the validated message.

    Raises:
        ProtocolError: The frames are malformed. Its `request_id` is set if the id was readable.
    """
    if not 1 <= len(frames) <= limits.MAX_FRAMES:
        raise ProtocolError(f"A message has 1 or {limits.MAX_FRAMES} frames, not {len(frames)}.")
    header = values.unpack(*frames)
    if type(header) is not dict:
        raise ProtocolError("The header must be a msgpack map.")
    kind, id = header.get("type"), header.get("id")
    token, generation = header.get("token", b""), header.get("generation", 0)
    if not (type(kind) is str and type(id) is type(generation) is int and type(token) is bytes):
        raise ProtocolError(
            "The header needs a string 'type' and an integer 'id'; 'token' is binary and "
            "'generation' an integer."
        )
    try:
        if kind not in _READERS:
            raise _MismatchError("no such type")
        return Envelope(_READERS[kind](header), id, token, generation)
    except (_MismatchError, ProtocolError) as error:
        raise ProtocolError(f"Bad {kind[:40]!r} message: {error}.", request_id=id) from None


def describe(error: BaseException, code: ErrorCode = ErrorCode.ENV_ERROR) -> messages.Error:
    """Turn an exception into an Error message for the peer.

    An envwire error keeps its own code. Any other exception gets `code` and a traceback.
    """
    limit = limits.MAX_TEXT_LENGTH

    def sendable(text: str) -> str:
        return text.encode(errors="backslashreplace").decode()

    if isinstance(error, errors.Error):
        return messages.Error(code=int(error.code), message=sendable(str(error)[:limit]))
    try:
        message = f"{type(error).__name__}: {error}"
    except Exception:  # An env's exception can have a broken __str__.
        message = type(error).__name__
    if type(error).__name__ == "BdbQuit":
        message = (
            "A debugger cannot prompt in this worker, which has no terminal. Run `envwire worker "
            "ID --import MODULE --bind ipc:///tmp/debug` in one, and pass that address and a "
            "long step_timeout_s to make(); or set PYTHONBREAKPOINT to a remote debugger."
        )
    if isinstance(error, MemoryError):
        message += ". Ask for less, or have a daemon's operator raise --max-worker-memory."
    return messages.Error(
        code=int(code),
        message=sendable(message[:limit]),
        traceback=sendable("".join(traceback.format_exception(error))[-limit:]),
    )


def agree_on_version(hello: messages.Hello) -> int:
    """Return the protocol version to use: the lower of the client's version and ours."""
    if hello.version < 1:
        raise errors.VersionMismatchError(
            f"Protocol {hello.version} is unknown here; use 1 to {limits.PROTOCOL_VERSION}."
        )
    return min(hello.version, limits.PROTOCOL_VERSION)
