"""Writes LLVM functions in Python's own notation. Importing this module imports llvmlite.

Operators on a `Value` emit instructions. Python's `if` and `for` run while the code is written;
`when`, `either` and `loop` run in the code. Outside vectors, integers are signed and have 64 bits.
Floats have 32 bits, and each operation on them is rounded by itself, as in numpy.
"""

# mypy: disable-error-code="import-untyped"

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir

WORD, FLOAT = ir.IntType(64), ir.FloatType()
_OF_FLOATS = {"add": "fadd", "mul": "fmul", "icmp_signed": "fcmp_ordered"}


def _operator(instruction: str, *how: str) -> Callable[[Value, Value | int], Value]:
    def apply(self: Value, other: Value | int) -> Value:
        code, floats = self.code, getattr(self.raw.type, "element", self.raw.type) == FLOAT
        emit = getattr(
            code.builder, _OF_FLOATS.get(instruction, instruction) if floats else instruction
        )
        return Value(code, emit(*how, self.raw, code.value(other, self.raw.type).raw))

    return apply


class Value:
    """A number, a truth, or a vector of either."""

    def __init__(self, code: Code, raw: Any) -> None:
        self.code, self.raw = code, raw

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __and__ = __rand__ = _operator("and_")
    __or__ = __ror__ = _operator("or_")
    __xor__ = _operator("xor")
    __sub__ = _operator("sub")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    __floordiv__ = _operator("udiv")  # These two are for integers that are not negative.
    __mod__ = _operator("urem")
    __truediv__ = _operator("fdiv")
    __lt__, __le__ = _operator("icmp_signed", "<"), _operator("icmp_signed", "<=")
    __gt__, __ge__ = _operator("icmp_signed", ">"), _operator("icmp_signed", ">=")
    __eq__ = _operator("icmp_signed", "==")  # type: ignore[assignment]
    __ne__ = _operator("icmp_signed", "!=")  # type: ignore[assignment]

    below = _operator("icmp_unsigned", "<")  # At least 0, and less than the other.

    def __rsub__(self, other: int) -> Value:
        return self.code.value(other, self.raw.type) - self

    def __invert__(self) -> Value:
        return Value(self.code, self.code.builder.not_(self.raw))

    def __bool__(self) -> bool:
        raise TypeError("This is not known until the code runs. Use `when` or `pick`.")

    def pick(self, yes: Value | int, no: Value | int) -> Value:
        """Choose by this truth, without a branch."""
        kind = next((each.raw.type for each in (yes, no) if isinstance(each, Value)), WORD)
        options = (self.code.value(each, kind).raw for each in (yes, no))
        return Value(self.code, self.code.builder.select(self.raw, *options))

    def at_most(self, other: Value | int) -> Value:
        return (self < other).pick(self, other)

    def at_least(self, other: Value | int) -> Value:
        return (self > other).pick(self, other)

    def number(self) -> Value:
        """Return a truth as 0 or 1, and a vector of truths as one bit each."""
        builder, raw = self.code.builder, self.raw
        if isinstance(raw.type, ir.VectorType):
            raw = builder.bitcast(raw, ir.IntType(raw.type.count))
        return Value(self.code, builder.zext(raw, WORD))

    def whole(self) -> Value:
        """Return a float as an integer, cut towards zero."""
        return Value(self.code, self.code.builder.fptosi(self.raw, WORD))

    def real(self) -> Value:
        return Value(self.code, self.code.builder.sitofp(self.raw, FLOAT))

    def rounded(self) -> Value:
        """Round a float half to even."""
        rint = self.code.function.module.declare_intrinsic("llvm.rint", [FLOAT])
        return Value(self.code, self.code.builder.call(rint, [self.raw]))

    def trailing_zeros(self) -> Value:
        """Count the zeros below the lowest set bit: 64 if none is set."""
        return Value(self.code, self.code.builder.cttz(self.raw, ir.IntType(1)(0)))

    def spread(self, lanes: int, bits: int = 8) -> Value:
        """Return a vector that has this number's low bits in each lane."""
        builder, index = self.code.builder, ir.IntType(32)
        empty = ir.VectorType(ir.IntType(bits), lanes)(ir.Undefined)
        first = builder.insert_element(empty, builder.trunc(self.raw, ir.IntType(bits)), index(0))
        zeros = ir.VectorType(index, lanes)(None)
        return Value(self.code, builder.shuffle_vector(first, empty, zeros))


class Variable:
    def __init__(self, code: Code, first: Value | int) -> None:
        self._code = code
        self._place = code.entry.alloca(code.value(first).raw.type)
        self.set(first)

    def get(self) -> Value:
        return Value(self._code, self._code.builder.load(self._place))

    def set(self, value: Value | int) -> None:
        self._code.builder.store(self._code.value(value).raw, self._place)

    def add(self, value: Value | int) -> None:
        self.set(self.get() + value)


class Array:
    """Numbers of a ctypes type in memory. Indexing loads and stores."""

    def __init__(self, address: Value, kind: Any) -> None:
        self._address, self._size = address, ctypes.sizeof(kind)
        self._signed = kind(-1).value < 0
        self._kind = FLOAT if kind is ctypes.c_float else ir.IntType(8 * self._size)

    def __getitem__(self, index: Value | int) -> Value:
        code = self._address.code
        value = code.load(self.at(index), self._kind)
        widen = code.builder.sext if self._signed else code.builder.zext
        return value if self._kind == FLOAT else Value(code, widen(value.raw, WORD))

    def __setitem__(self, index: Value | int, value: Value | int) -> None:
        code = self._address.code
        value = code.value(value, self._kind)
        if self._kind != FLOAT:
            value = Value(code, code.builder.trunc(value.number().raw, self._kind))
        code.store(self.at(index), value)

    def at(self, index: Value | int) -> Value:
        return self._address + index * self._size

    def vector(self, index: Value | int, lanes: int) -> Value:
        return self._address.code.load(self.at(index), ir.VectorType(self._kind, lanes))


def members(address: Value, structure: Any) -> Any:
    """Return the ctypes `structure` at `address`. Its attributes load and store."""

    def accessor(name: str, kind: Any) -> property:
        offset = getattr(structure, name).offset
        if issubclass(kind, ctypes.Structure):
            return property(lambda _: members(address + offset, kind))
        if issubclass(kind, ctypes.Array):
            return property(lambda _: Array(address + offset, kind._type_))
        return property(
            lambda _: Array(address + offset, kind)[0],
            lambda _, value: Array(address + offset, kind).__setitem__(0, value),
        )

    accessors = {name: accessor(name, kind) for name, kind in structure._fields_}
    return type("Members", (), {"__slots__": (), **accessors})()


class Code:
    """One function from words to a word, while it is being written."""

    def __init__(self, module: Any, name: str, arguments: int, *attributes: str) -> None:
        self.function = ir.Function(module, ir.FunctionType(WORD, [WORD] * arguments), name)
        if attributes:  # Only the entry point has none.
            self.function.linkage = "internal"
        for attribute in (*attributes, "nounwind"):
            self.function.attributes.add(attribute)
        self.entry, self.builder = ir.IRBuilder(self.label()), ir.IRBuilder(self.label())
        self.entry.position_before(self.entry.branch(self.builder.block))
        self.arguments = [Value(self, raw) for raw in self.function.args]

    def value(self, value: Value | int, kind: Any = WORD) -> Value:
        return value if isinstance(value, Value) else Value(self, kind(int(value)))

    def join(self, values: list[Value]) -> Value:
        """Return a vector of these."""
        vector = ir.VectorType(values[0].raw.type, len(values))(None)
        for lane, value in enumerate(values):
            vector = self.builder.insert_element(vector, value.raw, ir.IntType(32)(lane))
        return Value(self, vector)

    def scratch(self, kind: Any, count: int) -> Array:
        """Return an array on the stack, which starts with any content."""
        memory = self.entry.alloca(ir.ArrayType(ir.IntType(8), count * ctypes.sizeof(kind)))
        memory.align = 32
        return Array(Value(self, self.entry.ptrtoint(memory, WORD)), kind)

    def table(self, name: str, content: bytes) -> Value:
        """Return the address of constant bytes."""
        module, kind = self.function.module, ir.ArrayType(ir.IntType(8), len(content))
        if name not in module.globals:
            made = ir.GlobalVariable(module, kind, name)
            made.initializer, made.global_constant = kind(bytearray(content)), True
            made.linkage = "internal"
        return self.symbol(name)

    def load(self, address: Value, kind: Any) -> Value:
        pointer = self.builder.inttoptr(address.raw, kind.as_pointer())
        return Value(self, self.builder.load(pointer, align=1))

    def load_vector(self, address: Value, lanes: int, bits: int = 8) -> Value:
        return self.load(address, ir.VectorType(ir.IntType(bits), lanes))

    def store(self, address: Value, value: Value) -> None:
        pointer = self.builder.inttoptr(address.raw, value.raw.type.as_pointer())
        self.builder.store(value.raw, pointer, align=1)

    def symbol(self, name: str) -> Value:
        """Return the address that `name` is given when the code is loaded."""
        module = self.function.module
        known = module.globals.get(name) or ir.GlobalVariable(module, ir.IntType(8), name)
        return Value(self, self.builder.ptrtoint(known, WORD))

    def call(self, target: Code | Value, *arguments: Value | int) -> Value:
        """Call another `Code`, or the C function at an address. Mask what is less than a word."""
        kind = ir.FunctionType(WORD, [WORD] * len(arguments)).as_pointer()
        function = (
            target.function if isinstance(target, Code) else self.builder.inttoptr(target.raw, kind)
        )
        return Value(self, self.builder.call(function, [self.value(a).raw for a in arguments]))

    def give(self, value: Value | int = 0) -> None:
        self.builder.ret(self.value(value).raw)

    def label(self) -> Any:
        return self.function.append_basic_block()

    def place(self, label: Any) -> None:
        """Go on writing at `label`. The code before falls through to it."""
        if not self.builder.block.is_terminated:
            self.jump(label)
        self.builder.position_at_end(label)

    def jump(self, label: Any) -> None:
        self.builder.branch(label)

    def jump_if(self, truth: Value, label: Any, likely: bool | None = None) -> None:
        with self.when(truth, likely):
            self.jump(label)

    def switch(
        self, value: Value, count: int, otherwise: Any, cases: dict[int, Callable[[], None]]
    ) -> None:
        """Choose by a value that is surely below `count`. Each case must end with a jump."""
        table = self.builder.switch(value.raw, never := self.label())
        ir.IRBuilder(never).unreachable()
        for key in range(count):
            table.add_case(key, label := self.label() if key in cases else otherwise)
            if key in cases:
                self.place(label)
                cases[key]()

    def when(self, truth: Value, likely: bool | None = None) -> Any:
        return self.builder.if_then(truth.raw, likely)

    def either(self, truth: Value, likely: bool | None = None) -> Any:
        """Yield two contexts: for where it holds, and for where it does not."""
        return self.builder.if_else(truth.raw, likely)

    @contextlib.contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """Count from `start`, which must be below `stop`."""
        counter = Variable(self, start)
        self.place(top := self.label())
        yield counter.get()
        counter.add(step)
        with self.when(counter.get() < stop):
            self.jump(top)
