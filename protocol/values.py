"""Serializes plain data and numpy arrays with msgpack. Decoding never runs code or imports.

The result is a header frame, which is msgpack, and for large arrays a payload frame with their
bytes. msgpack extension types represent arrays and numpy scalars. A tuple, an object array or a
pickle is a list whose first item is an empty extension, called a mark.
"""

from __future__ import annotations

import dataclasses
import math
import struct
from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np

from envwire.protocol import limits
from envwire.protocol.errors import ProtocolError, UsageError, UsageTypeError

_ARRAY, _ARRAY_IN_PAYLOAD, _SCALAR, _TUPLE, _OBJECTS, _PICKLED = 1, 2, 3, 4, 5, 6
INLINE_BYTES = 512  # Larger arrays go in the payload frame.
_MARKS = {code: msgpack.ExtType(code, b"") for code in (_TUPLE, _OBJECTS, _PICKLED)}
_TUPLE_MARK, _OBJECTS_MARK, _PICKLED_MARK = _MARKS.values()

DTYPES = {
    name: np.dtype("<" + name)
    for name in ("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_TAGS = {dtype: name.encode() for name, dtype in DTYPES.items()}
_BY_TAG = {tag: dtype for dtype, tag in _TAGS.items()}
_SHAPES = [struct.Struct(f"<{ndim}I") for ndim in range(limits.MAX_ARRAY_DIMENSIONS + 1)]
_PLAIN = frozenset({type(None), bool, int, float, str, bytes, np.ndarray})


@dataclasses.dataclass(frozen=True, slots=True)
class Pickled:
    """A pickle's bytes, which this module never loads. See `system.processes.pickles`."""

    content: np.ndarray


def is_plain(value: Any, depth: int = 4) -> bool:
    """Return whether a value can be sent and would arrive with exactly the same types.

    `depth` is how deeply the value is nested within its message.
    """
    kind = type(value)
    if kind is int:
        return bool(-(2**63) <= value < 2**64)
    if kind is np.ndarray or isinstance(value, np.generic):
        return value.dtype in _TAGS and value.ndim < len(_SHAPES)
    if kind not in (list, tuple, dict):
        return kind in _PLAIN
    if depth >= limits.MAX_DEPTH or len(value) >= limits.MAX_CONTAINER_LENGTH:
        return False
    if kind is dict and not _PLAIN.issuperset(map(type, value)):
        return False
    return all(is_plain(item, depth + 1) for item in (value.values() if kind is dict else value))


def pack(value: Any, lenient: bool = False) -> list[bytes]:
    """Return the header frame, and a payload frame if `value` holds large arrays.

    An object that is not plain data raises UsageError. If `lenient`, its `repr` is sent instead.
    """
    payload: list[Any] = []

    def extend(item: Any) -> Any:
        if isinstance(item, np.ndarray) and item.dtype in _TAGS and item.ndim < len(_SHAPES):
            head = _TAGS[item.dtype] + bytes((item.ndim,)) + _SHAPES[item.ndim].pack(*item.shape)
            if item.nbytes <= INLINE_BYTES:
                return _ext(_ARRAY, head + item.tobytes())
            payload.append(item.data if item.flags.c_contiguous else item.tobytes())
            if item.nbytes % 8:
                payload.append(bytes(-item.nbytes % 8))
            return _ext(_ARRAY_IN_PAYLOAD, head)
        try:
            return _simplify(item)
        except UsageError:
            if lenient:
                return repr(item)[: limits.MAX_TEXT_LENGTH]
            raise

    try:
        header: bytes = msgpack.packb(value, default=extend, strict_types=True, buf_size=1024)
    except UsageError:
        raise
    except (ValueError, OverflowError, struct.error) as error:
        raise UsageError(f"This value cannot be sent: {error}.") from None
    frames = [header, b"".join(payload)] if payload else [header]
    if len(header) > limits.MAX_HEADER_BYTES or len(frames[-1]) > limits.MAX_PAYLOAD_BYTES:
        raise UsageError(
            f"A message of {sum(map(len, frames)):,} bytes is past the limit of "
            f"{limits.MAX_HEADER_BYTES:,} for plain data and {limits.MAX_PAYLOAD_BYTES:,} for "
            "arrays. Send less at once, or lower envs_per_worker."
        )
    return frames


def _ext(code: int, data: bytes) -> Any:
    return tuple.__new__(msgpack.ExtType, (code, data))  # Skips checks that cost a microsecond.


def _simplify(item: Any) -> Any:
    """Convert an object that msgpack does not know to one that it does, or raise UsageError."""
    if isinstance(item, np.generic) and item.dtype in _TAGS:
        return _ext(_SCALAR, _TAGS[item.dtype] + item.tobytes())
    if type(item) is Pickled:
        return [_PICKLED_MARK, item.content]
    if isinstance(item, tuple):
        return [_TUPLE_MARK, *item]
    if isinstance(item, np.ndarray) and item.dtype == object and item.ndim < len(_SHAPES):
        return [_OBJECTS_MARK, list(item.shape), *item.flat]
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    if isinstance(item, Mapping):
        return dict(item)
    if isinstance(item, int) and not -(2**63) <= item < 2**64:
        raise UsageError("An integer beyond 64 bits cannot be sent. Send it as a string.")
    if isinstance(item, str):
        return item.encode().decode()
    plain: Any = next((kind for kind in (int, float, list) if isinstance(item, kind)), None)
    if plain is not None:
        return plain(item)
    what = f"array of {item.dtype}" if isinstance(item, np.ndarray) else type(item).__name__
    raise UsageTypeError(
        f"A value of type {what} cannot be sent. Use None, numbers, text, bytes, numeric arrays, "
        "or lists, tuples, dicts and object arrays of these."
    )


def unpack(header: bytes, payload: bytes | memoryview = b"") -> Any:
    """Decode frames, or raise ProtocolError. Arrays in the result are views of the frames.

    Tuples, object arrays and pickles are still marked lists. `settle` converts them.
    """
    if len(header) > limits.MAX_HEADER_BYTES or len(payload) > limits.MAX_PAYLOAD_BYTES:
        raise ProtocolError(
            f"A frame is past the limit of {limits.MAX_HEADER_BYTES:,} bytes for the header or "
            f"{limits.MAX_PAYLOAD_BYTES:,} for the payload."
        )
    used = 0

    def extension(code: int, data: bytes) -> Any:
        nonlocal used
        if code in _MARKS:
            return _MARKS[code]
        dtype = _BY_TAG[data[:2]]
        if code == _SCALAR:
            (scalar,) = np.frombuffer(data, dtype, offset=2)
            return scalar
        dimensions = _SHAPES[data[2]]
        shape, start = dimensions.unpack_from(data, 3), 3 + dimensions.size
        if 0 in shape and math.prod(n or 1 for n in shape) > limits.MAX_CONTAINER_LENGTH:
            raise ValueError("an empty array with huge dimensions")
        if code == _ARRAY:
            return np.frombuffer(data, dtype, offset=start).reshape(shape)
        if code != _ARRAY_IN_PAYLOAD:
            raise ValueError(f"unknown extension type {code}")
        # Arrays lie one after another and cannot overlap. So a small payload cannot be made to
        # decode to many large arrays.
        array = np.frombuffer(payload, dtype, math.prod(shape), used).reshape(shape)
        used += array.nbytes + -array.nbytes % 8
        return array

    try:
        return msgpack.unpackb(
            header,
            ext_hook=extension,
            strict_map_key=False,
            max_array_len=min(len(header), limits.MAX_CONTAINER_LENGTH),
            max_map_len=min(len(header), limits.MAX_CONTAINER_LENGTH),
        )
    except Exception as error:  # msgpack's own errors share no base class.
        reason = f"{type(error).__name__}: {str(error)[:200]}"
        raise ProtocolError(f"The header is no valid envwire msgpack ({reason}).") from None


def settle(value: Any, depth: int = 0) -> Any:
    """Finish decoding a value from `unpack`: convert its marked lists, and limit its depth."""
    kind = type(value)
    if kind in _PLAIN or isinstance(value, np.generic):
        return value
    if depth >= limits.MAX_DEPTH:
        raise ProtocolError(f"A value is nested more than {limits.MAX_DEPTH} deep.")
    if kind is dict:
        return {settle(key): settle(item, depth + 1) for key, item in value.items()}
    if kind is not list:
        raise ProtocolError(f"A {kind.__name__} is no envwire value.")
    if value and value[0] is _TUPLE_MARK:
        return tuple(settle(item, depth + 1) for item in value[1:])
    if len(value) == 2 and value[0] is _PICKLED_MARK and type(value[1]) is np.ndarray:
        return Pickled(value[1])
    if value and value[0] is _OBJECTS_MARK:
        return _objects([settle(item, depth + 1) for item in value[1:]])
    return [settle(item, depth + 1) for item in value]


def _objects(parts: list[Any]) -> np.ndarray:
    """Build an object array. `parts[0]` is its shape, and the remaining parts are its items."""
    try:
        return np.fromiter(parts[1:], object, len(parts) - 1).reshape(parts[0])
    except (TypeError, ValueError, IndexError, OverflowError):
        raise ProtocolError("An array of objects does not have the items of its shape.") from None


def to_blob(value: Any, lenient: bool = False) -> bytes:
    """Serialize a value to one byte string: the header's length as a u32, header, payload."""
    frames = pack(value, lenient)
    return b"".join([struct.pack("<I", len(frames[0])), *frames])


def from_blob(blob: bytes) -> Any:
    """Undo `to_blob`. Arrays are read-only views of `blob`."""
    end = 4 + int.from_bytes(blob[:4], "little")
    return settle(unpack(blob[4:end], memoryview(blob)[end:]))
