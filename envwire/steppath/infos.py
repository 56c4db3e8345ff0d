"""Info buffers: the place in a mailbox for the `info` that an env has returned.

A buffer begins with a u64 id, the u32 size of its content, and the u32 size of a layout. There are
three kinds of content:

- With id NO_INFO there is none.
- With id ANY_INFO it is the info, encoded as in a message.
- Otherwise the info is a flat dict of numbers and arrays. The content is its layout, which lists
  the keys and types, and then the values as a C structure. The id is a hash of the layout. From
  such buffers the client reads one key for all envs at once, as a column.
"""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from envwire.protocol import values
from envwire.protocol.errors import ProtocolError
from envwire.protocol.limits import INFO_BUFFER_BYTES

Info = dict[Any, Any]
NO_INFO, ANY_INFO = 0, 1
_HEADER = struct.Struct("<QII")
_ROOM = INFO_BUFFER_BYTES - _HEADER.size
_MAX_LAYOUTS = 256  # An env whose keys keep changing must not fill the memory with layouts.
_PYTHON_TYPES = {"float": float, "int": int, "bool": bool}
# The `struct` code of each type of number that Gymnasium batches into an array of its own dtype.
_CODES: dict[type, str] = {float: "d", int: "q", bool: "?"}
_CODES |= {np.dtype(code).type: np.dtype(code).char.replace("l", "q") for code in "bBhHilfd"}


class Column(NamedTuple):
    """One key of a layout. `kind` is "float", "int" or "bool" for a Python number, else "numpy"."""

    key: str
    kind: str
    dtype: str
    shape: list[int] | None  # None for a number, as opposed to an array.


class InfoWriter:
    """Writes a worker's infos to `buffers`, uint8 (envs, INFO_BUFFER_BYTES).

    `sendable` converts an info to what a message can carry.
    """

    def __init__(self, buffers: np.ndarray, sendable: Callable[[Info], Info]) -> None:
        self._buffers, self._sendable = [buffer.data for buffer in buffers], sendable
        self._packers: dict[Any, tuple[struct.Struct, bytes] | None] = {}

    def write(self, env: int, info: Info | None) -> bool:
        """Store an env's info, and return True. Return False if the info is too large."""
        buffer = self._buffers[env]
        if not info:
            _HEADER.pack_into(buffer, 0, NO_INFO, 0, 0)
            return True
        if type(info) is dict and self._write_columns(buffer, info):
            return True
        if len(blob := values.to_blob(self._sendable(info), lenient=True)) > _ROOM:
            return False
        buffer[: _HEADER.size + len(blob)] = _HEADER.pack(ANY_INFO, len(blob), 0) + blob
        return True

    def _write_columns(self, buffer: memoryview, info: Info) -> bool:
        items = [*info.values()]
        form = (*info, *map(type, items))
        if np.ndarray in form:
            for index, item in enumerate(items):
                if type(item) is np.ndarray and item.nbytes <= _ROOM:
                    form, items[index] = (*form, item.dtype, item.shape), item.tobytes()
        if form not in self._packers:
            if len(self._packers) == _MAX_LAYOUTS:
                self._packers.clear()
            self._packers[form] = _packer_for(info)
        if (packer := self._packers[form]) is None:
            return False
        try:
            packer[0].pack_into(buffer, 0, packer[1], *items)
        except struct.error:  # An int needs more than 64 bits.
            return False
        return True


def _packer_for(info: Info) -> tuple[struct.Struct, bytes] | None:
    """Return the format of a whole buffer and the bytes before its values, or None if none fits."""
    columns, codes = [], []
    for key, value in info.items():
        kind = type(value)
        # Gymnasium treats "final_obs" specially, and a key with an underscore may be a mask's.
        if type(key) is not str or key == "final_obs" or key.startswith("_"):
            return None
        if kind in _CODES:
            name = kind.__name__ if kind in _PYTHON_TYPES.values() else "numpy"
            columns.append(Column(key, name, values.DTYPE_NAMES[np.dtype(kind)], None))
            codes.append(_CODES[kind])
        elif kind is np.ndarray and values.is_plain(value) and value.size:
            columns.append(Column(key, "numpy", values.DTYPE_NAMES[value.dtype], [*value.shape]))
            codes.append(f"{value.nbytes}s")
        else:
            return None
    layout = values.to_blob([*map(list, columns)])
    packer = struct.Struct(f"<{_HEADER.size + len(layout)}s{''.join(codes)}")
    id = int.from_bytes(hashlib.blake2b(layout, digest_size=8).digest(), "little") | 2
    start = _HEADER.pack(id, packer.size - _HEADER.size, len(layout)) + layout
    return (packer, start) if packer.size <= INFO_BUFFER_BYTES else None


class InfoReader:
    """Reads the client's copy of all envs' info buffers. Methods raise ProtocolError for garbage.

    Attributes:
        buffers: uint8 (envs, INFO_BUFFER_BYTES).
        ids: A view of each buffer's id.
    """

    def __init__(self, count: int) -> None:
        self.buffers = np.zeros((count, INFO_BUFFER_BYTES), np.uint8)
        self.ids = self.buffers.view("<u8")[:, 0]
        self._layouts: dict[int, list[tuple[Column, np.ndarray]]] = {}

    def columns(self, id: int, slot: int) -> list[tuple[Column, np.ndarray]]:
        """Return each column of the layout `id`, which env `slot` has, with a view for all envs."""
        if id not in self._layouts:
            if len(self._layouts) == _MAX_LAYOUTS:
                self._layouts.clear()
            self._layouts[id] = self._read_layout(self.buffers[slot])
        return self._layouts[id]

    def _read_layout(self, buffer: np.ndarray) -> list[tuple[Column, np.ndarray]]:
        start = _HEADER.size + _HEADER.unpack_from(buffer.data)[2]
        try:
            listed = values.from_blob(buffer[_HEADER.size : start].tobytes())
            columns = [Column(*each) for each in listed]
            record = np.dtype(
                [(c.key, values.DTYPES[c.dtype], (*(c.shape or ()),)) for c in columns]
            )
            records = self.buffers[:, start : start + record.itemsize].view(record)[:, 0]
            return [(column, records[column.key]) for column in columns]
        except (TypeError, ValueError, LookupError) as error:
            raise ProtocolError(f"An info has a bad layout ({error!r:.100}).") from None

    def info(self, slot: int) -> Info:
        """Return the info of an env whose id is not NO_INFO, as the env returned it."""
        id, size, _ = _HEADER.unpack_from(buffer := self.buffers[slot].data)
        if id != ANY_INFO:
            return {
                column.key: _value(column, view[slot, ...])
                for column, view in self.columns(id, slot)
            }
        if type(info := values.from_blob(bytes(buffer[_HEADER.size :][:size]))) is not dict:
            raise ProtocolError("An info is no map.")
        return info


def _value(column: Column, item: np.ndarray) -> Any:
    if column.shape is not None:
        return item.copy()
    return item[()] if column.kind == "numpy" else item.item()
