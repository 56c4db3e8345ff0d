"""Memory as generated code sees it: ctypes structures and arrays that load and store."""

# mypy: disable-error-code="import-untyped"

from __future__ import annotations

import ctypes
import functools
from typing import Any

from llvmlite import ir

from envwire.native.values import (
    BIT,
    BYTE,
    DOUBLE,
    FLOAT,
    POINTER,
    WORD,
    Int,
    Value,
    current_builder,
    raw,
)

_NOT_INTEGERS = {ctypes.c_float: FLOAT, ctypes.c_double: DOUBLE, ctypes.c_void_p: POINTER}


class View:
    """A ctypes structure at an address. Its attributes are its fields."""

    __slots__ = ("address", "kind")
    address: Value
    kind: Any

    def __init__(self, address: Value, kind: Any) -> None:
        object.__setattr__(self, "address", address)
        object.__setattr__(self, "kind", kind)

    def __getattr__(self, name: str) -> Any:
        offset, kind = _fields(self.kind)[name]
        return _load(self.address.offset(offset), kind)

    def __setattr__(self, name: str, value: Any) -> None:
        offset, kind = _fields(self.kind)[name]
        _store(self.address.offset(offset), kind, value)


class Array:
    """Items of a ctypes type at an address. Nothing checks an index."""

    def __init__(self, address: Value, kind: Any) -> None:
        self.address, self.kind = address, kind

    def __getitem__(self, index: Int) -> Any:
        return _load(self.at(index), self.kind)

    def __setitem__(self, index: Int, value: Any) -> None:
        _store(self.at(index), self.kind, value)

    def at(self, index: Int) -> Value:
        return self.address.offset(index * ctypes.sizeof(self.kind))

    def load_vector(self, index: Int, lanes: int) -> Value:
        kind = ir.VectorType(_scalar(self.kind), lanes)
        return Value(current_builder.get().load(self.at(index).raw, typ=kind, align=1))

    def store_vector(self, index: Int, vector: Value) -> None:
        current_builder.get().store(vector.raw, self.at(index).raw, align=1)


class Variables:
    """Local variables, as attributes. LLVM keeps them in registers."""

    def __init__(self, **firsts: Int) -> None:
        places = {name: _allocate(raw(first).type) for name, first in firsts.items()}
        vars(self).update(_places=places, _latest={})
        for name, first in firsts.items():
            setattr(self, name, first)

    def __getattr__(self, name: str) -> Any:
        builder = current_builder.get()
        block, value = self._latest.get(name, (None, None))
        if block is not builder.block:  # Within a block we know the value, and emit less.
            place = self._places[name]
            value = Value(builder.load(place, typ=place.allocated_type))
            self._latest[name] = builder.block, value
        return value

    def __setattr__(self, name: str, value: Int) -> None:
        builder, place = current_builder.get(), self._places[name]
        builder.store(raw(value, place.allocated_type), place)
        self._latest[name] = builder.block, value


def stack_array(kind: Any, count: int) -> Array:
    """Return an array on the stack, which starts with any content."""
    memory = _allocate(ir.ArrayType(BYTE, count * ctypes.sizeof(kind)))
    memory.align, memory.type = 32, POINTER
    return Array(Value(memory), kind)


def constant_array(name: str, content: bytes, kind: Any = ctypes.c_uint8) -> Array:
    """Return an array that is part of the code."""
    module, layout = current_builder.get().module, ir.ArrayType(BYTE, len(content))
    if name not in module.globals:
        made = ir.GlobalVariable(module, layout, name)
        made.initializer, made.global_constant = layout(bytearray(content)), True
        made.linkage, made.align, made.type = "private", 32, POINTER
    return Array(Value(module.globals[name]), kind)


def memcpy(target: Value, source: Value, count: Int) -> None:
    builder = current_builder.get()
    intrinsic = builder.module.declare_intrinsic("llvm.memcpy", [POINTER, POINTER, WORD])
    builder.call(intrinsic, [target.raw, source.raw, raw(count), BIT(0)])


def memset(target: Value, byte: int, count: Int) -> None:
    builder = current_builder.get()
    intrinsic = builder.module.declare_intrinsic("llvm.memset", [POINTER, WORD])
    builder.call(intrinsic, [target.raw, BYTE(byte), raw(count), BIT(0)])


def fence(reads_only: bool = False) -> None:
    """Let no other process see an access after this before those ahead of it."""
    current_builder.get().fence("acquire" if reads_only else "seq_cst")


def atomic_add(address: Value, amount: Int) -> Value:
    """Add to a word, and return what it was. This is a fence too."""
    builder = current_builder.get()
    fence()
    before = Value(builder.atomic_rmw("add", address.raw, raw(amount), "seq_cst"))
    fence()
    return before


def _allocate(kind: Any) -> Any:
    start = ir.IRBuilder()
    start.position_before(current_builder.get().function.entry_basic_block.terminator)
    return start.alloca(kind)


@functools.cache
def _fields(structure: Any) -> dict[str, tuple[int, Any]]:
    return {name: (getattr(structure, name).offset, kind) for name, kind in structure._fields_}


def _scalar(kind: Any) -> Any:
    if issubclass(kind, ctypes._Pointer):
        return POINTER
    return _NOT_INTEGERS.get(kind) or ir.IntType(8 * ctypes.sizeof(kind))


def _load(address: Value, kind: Any) -> Any:
    if issubclass(kind, ctypes.Structure):
        return View(address, kind)
    if issubclass(kind, ctypes.Array):
        return Array(address, kind._type_)
    builder = current_builder.get()
    if issubclass(kind, ctypes._Pointer):
        return Array(_load(address, ctypes.c_void_p), kind._type_)
    loaded = builder.load(address.raw, typ=_scalar(kind), align=1)
    if kind in _NOT_INTEGERS:
        return Value(loaded)
    return Value((builder.sext if kind(-1).value < 0 else builder.zext)(loaded, WORD))


def _store(address: Value, kind: Any, value: Any) -> None:
    if isinstance(value, View):
        return memcpy(address, value.address, ctypes.sizeof(kind))
    builder, scalar = current_builder.get(), _scalar(kind)
    stored = raw(value, scalar)
    if stored.type != scalar:
        stored = (builder.zext if stored.type == BIT else builder.trunc)(stored, scalar)
    builder.store(stored, address.raw, align=1)
    return None
