"""Values of generated code. Their operators emit LLVM instructions.

Outside vectors, integers are signed and have 64 bits. Each operation on floats is rounded by
itself, as in numpy. The functions here take Python's numbers too, and then work at once.
"""

# mypy: disable-error-code="import-untyped"

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, TypeAlias

from llvmlite import ir

WORD, BIT, POINTER = ir.IntType(64), ir.IntType(1), ir.PointerType()
BYTE, FLOAT, DOUBLE = ir.IntType(8), ir.FloatType(), ir.DoubleType()
_LANE = ir.IntType(32)
_OF_FLOATS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "icmp_signed": "fcmp_ordered"}

# Where the next instruction goes. `codegen` sets it while a function is being written.
current_builder: ContextVar[Any] = ContextVar("writing")


def _operator(
    instruction: str, *how: str, mirrored: bool = False, neutral: int | None = None
) -> Callable[[Value, Value | float], Value]:
    def apply(self: Value, other: Value | float) -> Value:
        if isinstance(other, int) and other == neutral:
            return self
        kind = self.raw.type
        floats = isinstance(getattr(kind, "element", kind), ir.FloatType | ir.DoubleType)
        emit = getattr(
            current_builder.get(), (floats and _OF_FLOATS.get(instruction)) or instruction
        )
        sides = self.raw, raw(other, kind)
        return Value(emit(*how, *(sides[::-1] if mirrored else sides)))

    return apply


class Value:
    """A number, a truth, a vector of either, or an address."""

    __slots__ = ("raw",)

    def __init__(self, raw: Any) -> None:
        self.raw = raw

    __add__ = __radd__ = _operator("add", neutral=0)
    __mul__ = __rmul__ = _operator("mul", neutral=1)
    __or__ = __ror__ = _operator("or_", neutral=0)
    __xor__ = __rxor__ = _operator("xor", neutral=0)
    __and__ = __rand__ = _operator("and_")
    __sub__, __rsub__ = _operator("sub", neutral=0), _operator("sub", mirrored=True)
    __lshift__, __rlshift__ = _operator("shl", neutral=0), _operator("shl", mirrored=True)
    __rshift__, __rrshift__ = _operator("ashr", neutral=0), _operator("ashr", mirrored=True)
    __floordiv__ = _operator("udiv")  # These two are for integers that are not negative.
    __mod__ = _operator("urem")
    __truediv__ = _operator("fdiv")
    __lt__, __le__ = _operator("icmp_signed", "<"), _operator("icmp_signed", "<=")
    __gt__, __ge__ = _operator("icmp_signed", ">"), _operator("icmp_signed", ">=")
    __eq__ = _operator("icmp_signed", "==")  # type: ignore[assignment]
    __ne__ = _operator("icmp_signed", "!=")  # type: ignore[assignment]

    logical_shift_right = _operator("lshr")  # With zeros coming in.
    quotient, remainder = _operator("sdiv"), _operator("srem")  # Cut towards zero, as in C.

    def __invert__(self) -> Value:
        return Value(current_builder.get().not_(self.raw))

    def __bool__(self) -> bool:
        raise TypeError("This is not known until the code runs. Use `when` or `select`.")

    def offset(self, count: Int) -> Value:
        """Return the address that lies so many bytes after this one."""
        if isinstance(count, int) and not count:
            return self
        return Value(current_builder.get().gep(self.raw, [raw(count)], source_etype=BYTE))

    def to_int(self, bits: int = 64) -> Value:
        """Return floats as integers, cut towards zero."""
        return Value(current_builder.get().fptosi(self.raw, self._like(ir.IntType(bits))))

    def to_float(self, kind: Any = FLOAT) -> Value:
        return Value(current_builder.get().sitofp(self.raw, self._like(kind)))

    def rounded(self) -> Value:
        """Round a vector of floats half to even."""
        builder, kind = current_builder.get(), self.raw.type
        name = f"llvm.rint.v{kind.count}f32"
        rint = builder.module.globals.get(name) or ir.Function(
            builder.module, ir.FunctionType(kind, [kind]), name
        )
        return Value(builder.call(rint, [self.raw]))

    def truncate(self, bits: int) -> Value:
        return Value(current_builder.get().trunc(self.raw, self._like(ir.IntType(bits))))

    def zero_extend(self, bits: int) -> Value:
        return Value(current_builder.get().zext(self.raw, self._like(ir.IntType(bits))))

    def trailing_zeros(self) -> Value:
        """Count the zeros below the lowest set bit: 64 if none is set."""
        return Value(current_builder.get().cttz(self.raw, BIT(0)))

    def bitcast(self, bits: int) -> Value:
        """Return a vector's bytes in lanes of another width."""
        kind = self.raw.type
        lanes = kind.count * kind.element.width // bits
        return Value(
            current_builder.get().bitcast(self.raw, ir.VectorType(ir.IntType(bits), lanes))
        )

    def lane(self, index: Int) -> Value:
        return Value(current_builder.get().extract_element(self.raw, raw(index)))

    def with_lane(self, index: Int, item: Value) -> Value:
        return Value(current_builder.get().insert_element(self.raw, item.raw, raw(index)))

    def _like(self, element: Any) -> Any:
        kind = self.raw.type
        return ir.VectorType(element, kind.count) if isinstance(kind, ir.VectorType) else element


# Each is a `Value`, or Python's own int or bool. The same code serves both, and what it is given
# decides what it returns, which no static type can follow.
Int: TypeAlias = Any
Bool: TypeAlias = Any
NULL = Value(POINTER(None))


def raw(value: Value | float, kind: Any = WORD) -> Any:
    """Return llvmlite's form of a value. A Python number becomes a constant of this kind."""
    if isinstance(value, Value):
        return value.raw
    if isinstance(kind, ir.PointerType):
        return NULL.raw  # The only address that is written as a number is 0.
    if isinstance(kind, ir.VectorType):
        return kind([raw(value, kind.element)] * kind.count)
    return kind(int(value) if isinstance(kind, ir.IntType) else float(value))


def select(truth: Bool, yes: Int, no: Int) -> Any:
    """Choose without a branch. A vector of truths chooses lane by lane."""
    if not isinstance(truth, Value):
        return yes if truth else no
    kind = next((each.raw.type for each in (yes, no) if isinstance(each, Value)), WORD)
    return Value(current_builder.get().select(truth.raw, raw(yes, kind), raw(no, kind)))


def minimum(one: Int, other: Int) -> Any:
    return select(one < other, one, other)


def maximum(one: Int, other: Int) -> Any:
    return select(one > other, one, other)


def in_range(value: Int, start: Int, stop: Int) -> Bool:
    if isinstance(value, int) and isinstance(start, int) and isinstance(stop, int):
        return start <= value < stop
    return Value(current_builder.get().icmp_unsigned("<", raw(value - start), raw(stop - start)))


def sign_extend(value: Int, bits: int) -> Int:
    """Read the low bits as a number in two's complement."""
    if isinstance(value, int):
        return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)
    return Value(current_builder.get().sext(value.truncate(bits).raw, WORD))


def as_int(truth: Bool) -> Int:
    """Return a truth as 0 or 1, and a vector of truths as one bit each."""
    if not isinstance(truth, Value):
        return int(truth)
    builder, bits = current_builder.get(), truth.raw
    if isinstance(bits.type, ir.VectorType):
        bits = builder.bitcast(bits, ir.IntType(bits.type.count))
    return Value(builder.zext(bits, WORD))


def as_bools(bits: Value, lanes: int) -> Value:
    """Return a number's low bits as a vector of truths."""
    return Value(current_builder.get().bitcast(bits.truncate(lanes).raw, ir.VectorType(BIT, lanes)))


def bitwise_or(values: Iterable[Any]) -> Any:
    return functools.reduce(operator.or_, values)


def splat(value: Value | float, lanes: int, bits: int | None = None) -> Value:
    """Return a vector with a float in each lane, or with so many low bits of an integer."""
    builder, element = current_builder.get(), FLOAT if bits is None else ir.IntType(bits)
    kind = ir.VectorType(element, lanes)
    if not isinstance(value, Value):
        return Value(raw(value, kind))
    one = value.raw if bits is None else builder.trunc(value.raw, element)
    first = builder.insert_element(kind(ir.Undefined), one, _LANE(0))
    return Value(builder.shuffle_vector(first, first, ir.VectorType(_LANE, lanes)(None)))
