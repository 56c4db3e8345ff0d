"""Memory access for generated code. ctypes types describe the layout.

The same ctypes structure thus serves Python and generated code. Loading an integer of any size
widens it to 64 bits, and storing one truncates it to the size of its field.
"""

# mypy: disable-error-code="import-untyped"

from __future__ import annotations

import ctypes
import functools
from typing import Any

from llvmlite import ir

from envwire.native.debugging import emit_bounds_check
from envwire.native.settings import is_set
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

_NON_INTEGER_TYPES = {ctypes.c_float: FLOAT, ctypes.c_double: DOUBLE, ctypes.c_void_p: POINTER}


class View:
    """A ctypes structure of the type `kind` at `address`.

    Reading an attribute emits a load of that field, and assigning to it emits a store. A field that
    is a structure reads as a `View`, and one that is an array or a typed pointer as an `Array`.
    """

    __slots__ = ("address", "kind")
    address: Value
    kind: Any

    def __init__(self, address: Value, kind: Any) -> None:
        object.__setattr__(self, "address", address)
        object.__setattr__(self, "kind", kind)

    def __getattr__(self, name: str) -> Any:
        offset, kind = _fields(self.kind)[name]
        return _load(self.address.offset(offset), kind)

    def field_address(self, name: str) -> Value:
        return self.address.offset(_fields(self.kind)[name][0])

    def __setattr__(self, name: str, value: Any) -> None:
        offset, kind = _fields(self.kind)[name]
        _store(self.address.offset(offset), kind, value)


class Array:
    """Items of the ctypes type `kind` at `address`. Indexing emits a load or a store.

    Indices are only checked under ENVWIRE_CHECK_BOUNDS, and only if `length` is known.
    """

    def __init__(self, address: Value, kind: Any, length: int | None = None) -> None:
        self.address, self.kind, self._length = address, kind, length

    def __getitem__(self, index: Int) -> Any:
        return _load(self._checked_at(index), self.kind)

    def __setitem__(self, index: Int, value: Any) -> None:
        _store(self._checked_at(index), self.kind, value)

    def at(self, index: Int) -> Value:
        """Return the address of an item. No memory is accessed, so the index is never checked."""
        return self.address.offset(index * ctypes.sizeof(self.kind))

    def load_vector(self, index: Int, lanes: int) -> Value:
        """Load `lanes` consecutive items as a vector. They need no alignment."""
        kind = ir.VectorType(_llvm_type(self.kind), lanes)
        address = self._checked_at(index, lanes)
        return Value(current_builder.get().load(address.raw, typ=kind, align=1))

    def store_vector(self, index: Int, vector: Value) -> None:
        address = self._checked_at(index, vector.raw.type.count)
        current_builder.get().store(vector.raw, address.raw, align=1)

    def _checked_at(self, index: Int, count: int = 1) -> Value:
        if self._length is not None and is_set("ENVWIRE_CHECK_BOUNDS"):
            emit_bounds_check(index, self._length - count)
        return self.at(index)


class Variables:
    """Mutable local variables: `local = Variables(total=0)`, and then `local.total += x`.

    Use these for any value that is assigned in a run-time loop or branch and read outside it. Each
    keeps the type of its initial value. LLVM moves them from the stack to registers.
    """

    def __init__(self, **initial: Int) -> None:
        allocas = {name: _allocate(raw(value).type) for name, value in initial.items()}
        vars(self).update(_allocas=allocas, _latest={})
        for name, value in initial.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        builder = current_builder.get()
        block, value = self._latest.get(name, (None, None))
        if block is not builder.block:  # Within one basic block, reuse the known value.
            alloca = self._allocas[name]
            value = Value(builder.load(alloca, typ=alloca.allocated_type))
            self._latest[name] = builder.block, value
        return value

    def __setattr__(self, name: str, value: Int) -> None:
        builder, alloca = current_builder.get(), self._allocas[name]
        builder.store(raw(value, alloca.allocated_type), alloca)
        self._latest[name] = builder.block, value


def stack_array(kind: Any, count: int) -> Array:
    """Return an uninitialized array of `count` items on the function's stack."""
    memory = _allocate(ir.ArrayType(BYTE, count * ctypes.sizeof(kind)))
    memory.align, memory.type = 32, POINTER
    return Array(Value(memory), kind, count)


def constant_array(name: str, content: bytes, kind: Any = ctypes.c_uint8) -> Array:
    """Return a read-only array that is stored with the code. Calls with one `name` share it."""
    module, layout = current_builder.get().module, ir.ArrayType(BYTE, len(content))
    if name not in module.globals:
        variable = ir.GlobalVariable(module, layout, name)
        variable.initializer, variable.global_constant = layout(bytearray(content)), True
        variable.linkage, variable.align, variable.type = "private", 32, POINTER
    return Array(Value(module.globals[name]), kind, len(content) // ctypes.sizeof(kind))


def memcpy(target: Value, source: Value, count: Int) -> None:
    builder = current_builder.get()
    intrinsic = builder.module.declare_intrinsic("llvm.memcpy", [POINTER, POINTER, WORD])
    builder.call(intrinsic, [target.raw, source.raw, raw(count), BIT(0)])


def memset(target: Value, byte: int, count: Int) -> None:
    builder = current_builder.get()
    intrinsic = builder.module.declare_intrinsic("llvm.memset", [POINTER, WORD])
    builder.call(intrinsic, [target.raw, BYTE(byte), raw(count), BIT(0)])


def store_byte_in_word(word: Value, index: int, byte: Int) -> None:
    """Replace one byte of the little-endian 64-bit word at an address, by storing the whole word.

    A processor stalls if it loads a word soon after storing only a part of it. This adds the
    difference, because LLVM would narrow the usual masking to a store of the one byte.
    """
    difference = (byte & 0xFF) - Array(word, ctypes.c_uint8)[index]
    Array(word, ctypes.c_uint64)[0] += difference << 8 * index


def prefetch(address: Value) -> None:
    """Start loading the cache line at an address, which need not be valid."""
    builder, number = current_builder.get(), ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [POINTER, number, number, number])
    intrinsic = builder.module.declare_intrinsic("llvm.prefetch", [POINTER], kind)
    builder.call(intrinsic, [address.raw, number(0), number(3), number(1)])


def fence(reads_only: bool = False) -> None:
    """Emit a memory barrier: a full one, or with `reads_only` an acquire barrier."""
    current_builder.get().fence("acquire" if reads_only else "seq_cst")


def atomic_add(address: Value, amount: Int) -> Value:
    """Atomically add to the int64 at `address`, as a full barrier. Return the old value."""
    return _atomic("add", address, amount)


def atomic_swap(address: Value, value: Int) -> Value:
    """Atomically replace the int64 at `address`, as a full barrier. Return the old value."""
    return _atomic("xchg", address, value)


def _atomic(operation: str, address: Value, operand: Int) -> Value:
    fence()
    before = current_builder.get().atomic_rmw(operation, address.raw, raw(operand), "seq_cst")
    fence()
    return Value(before)


def _allocate(kind: Any) -> Any:
    """Reserve stack space in the entry block, from where LLVM can promote it to a register."""
    start = ir.IRBuilder()
    start.position_before(current_builder.get().function.entry_basic_block.terminator)
    return start.alloca(kind)


@functools.cache
def _fields(structure: Any) -> dict[str, tuple[int, Any]]:
    """Return the offset and the type of each field of a ctypes structure."""
    return {name: (getattr(structure, name).offset, kind) for name, kind in structure._fields_}


def _llvm_type(kind: Any) -> Any:
    if issubclass(kind, ctypes._Pointer):
        return POINTER
    return _NON_INTEGER_TYPES.get(kind) or ir.IntType(8 * ctypes.sizeof(kind))


def _load(address: Value, kind: Any) -> Any:
    if issubclass(kind, ctypes.Structure):
        return View(address, kind)
    if issubclass(kind, ctypes.Array):
        return Array(address, kind._type_, kind._length_)
    builder = current_builder.get()
    if issubclass(kind, ctypes._Pointer):
        return Array(_load(address, ctypes.c_void_p), kind._type_)
    loaded = builder.load(address.raw, typ=_llvm_type(kind), align=1)
    if kind in _NON_INTEGER_TYPES:
        return Value(loaded)
    return Value((builder.sext if kind(-1).value < 0 else builder.zext)(loaded, WORD))


def _store(address: Value, kind: Any, value: Any) -> None:
    if isinstance(value, View):
        return memcpy(address, value.address, ctypes.sizeof(kind))
    builder, scalar = current_builder.get(), _llvm_type(kind)
    stored = raw(value, scalar)
    if stored.type != scalar:
        stored = (builder.zext if stored.type == BIT else builder.trunc)(stored, scalar)
    builder.store(stored, address.raw, align=1)
    return None
