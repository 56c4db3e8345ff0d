"""Symbolic values, whose operators emit LLVM instructions in place of computing a result.

Scalar integers are signed and 64 bits wide (a "word"). Floating-point operations are never fused,
so each one rounds as it does in numpy. Most functions here also accept plain Python numbers, and
then compute their result at compile time.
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
_LANE_INDEX = ir.IntType(32)
_FLOAT_FORMS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "icmp_signed": "fcmp_ordered"}

# The llvmlite IRBuilder of the function that is being generated. `codegen` sets it.
current_builder: ContextVar[Any] = ContextVar("writing")


def _operator(
    instruction: str, *predicate: str, reflected: bool = False, identity: int | None = None
) -> Callable[[Value, Value | float], Value]:
    """Return a Python operator method that emits the named IRBuilder instruction.

    `predicate` is a comparison's operator, such as "<". `reflected` swaps the operands, for
    `__rsub__` and the like. A constant operand that equals `identity` emits nothing, as in
    `x + 0`.
    """

    def apply(self: Value, other: Value | float) -> Value:
        if isinstance(other, int) and other == identity:
            return self
        kind = self.raw.type
        floats = isinstance(getattr(kind, "element", kind), ir.FloatType | ir.DoubleType)
        name = (floats and _FLOAT_FORMS.get(instruction)) or instruction
        emit = getattr(current_builder.get(), name)
        operands = self.raw, raw(other, kind)
        return Value(emit(*predicate, *(operands[::-1] if reflected else operands)))

    return apply


class Value:
    """A run-time value of generated code: a number, a boolean, a vector of either, or a pointer.

    Combine booleans with `&`, `|` and `~`. The attribute `raw` is the llvmlite value.
    """

    __slots__ = ("raw",)

    def __init__(self, raw: Any) -> None:
        self.raw = raw

    __add__ = __radd__ = _operator("add", identity=0)
    __mul__ = __rmul__ = _operator("mul", identity=1)
    __or__ = __ror__ = _operator("or_", identity=0)
    __xor__ = __rxor__ = _operator("xor", identity=0)
    __and__ = __rand__ = _operator("and_")
    __sub__, __rsub__ = _operator("sub", identity=0), _operator("sub", reflected=True)
    __lshift__, __rlshift__ = _operator("shl", identity=0), _operator("shl", reflected=True)
    __rshift__, __rrshift__ = _operator("ashr", identity=0), _operator("ashr", reflected=True)
    __floordiv__ = _operator("udiv")  # `//` and `%` are unsigned: neither side may be negative.
    __mod__ = _operator("urem")
    __truediv__ = _operator("fdiv")
    __lt__, __le__ = _operator("icmp_signed", "<"), _operator("icmp_signed", "<=")
    __gt__, __ge__ = _operator("icmp_signed", ">"), _operator("icmp_signed", ">=")
    __eq__ = _operator("icmp_signed", "==")  # type: ignore[assignment]
    __ne__ = _operator("icmp_signed", "!=")  # type: ignore[assignment]

    logical_shift_right = _operator("lshr")  # Shifts in zeros, where `>>` copies the sign bit.
    quotient, remainder = _operator("sdiv"), _operator("srem")  # Signed division, as in C.

    def __invert__(self) -> Value:
        return Value(current_builder.get().not_(self.raw))

    def __bool__(self) -> bool:
        raise TypeError("A Value is unknown at compile time. Use `when` or `select`, not `if`.")

    def offset(self, count: Int) -> Value:
        """Return this pointer plus `count` bytes."""
        if isinstance(count, int) and not count:
            return self
        return Value(current_builder.get().gep(self.raw, [raw(count)], source_etype=BYTE))

    def to_pointer(self) -> Value:
        """Convert a word, such as the result of `call`, to an address."""
        return Value(current_builder.get().inttoptr(self.raw, POINTER))

    def to_int(self, bits: int = 64) -> Value:
        """Convert floats to integers of `bits` bits, rounding towards zero."""
        return Value(current_builder.get().fptosi(self.raw, self._type_of(ir.IntType(bits))))

    def to_float(self, kind: Any = FLOAT) -> Value:
        """Convert signed integers to `FLOAT` or `DOUBLE`."""
        return Value(current_builder.get().sitofp(self.raw, self._type_of(kind)))

    def rounded(self) -> Value:
        """Round a vector of float32 to whole numbers, with ties going to the even one."""
        builder, kind = current_builder.get(), self.raw.type
        name = f"llvm.rint.v{kind.count}f32"
        rint = builder.module.globals.get(name) or ir.Function(
            builder.module, ir.FunctionType(kind, [kind]), name
        )
        return Value(builder.call(rint, [self.raw]))

    def truncate(self, bits: int) -> Value:
        return Value(current_builder.get().trunc(self.raw, self._type_of(ir.IntType(bits))))

    def zero_extend(self, bits: int) -> Value:
        return Value(current_builder.get().zext(self.raw, self._type_of(ir.IntType(bits))))

    def trailing_zeros(self) -> Value:
        """Count the zeros below the lowest set bit: 64 if none is set."""
        return Value(current_builder.get().cttz(self.raw, BIT(0)))

    def bitcast(self, bits: int) -> Value:
        """Reinterpret an integer vector's bytes as lanes of `bits` bits each."""
        kind = self.raw.type
        target = ir.VectorType(ir.IntType(bits), kind.count * kind.element.width // bits)
        return Value(current_builder.get().bitcast(self.raw, target))

    def lane(self, index: Int) -> Value:
        return Value(current_builder.get().extract_element(self.raw, raw(index)))

    def with_lane(self, index: Int, item: Value) -> Value:
        """Return a copy of this vector with one lane replaced."""
        return Value(current_builder.get().insert_element(self.raw, item.raw, raw(index)))

    def _type_of(self, element: Any) -> Any:
        """Return the type `element`, or a vector of it with as many lanes as this value has."""
        kind = self.raw.type
        return ir.VectorType(element, kind.count) if isinstance(kind, ir.VectorType) else element


# An `Int` or `Bool` is either a `Value` or a plain Python int or bool (a compile-time constant).
# A function's result is a constant if its arguments are, which static types cannot express.
Int: TypeAlias = Any
Bool: TypeAlias = Any
NULL = Value(POINTER(None))


def raw(value: Value | float, kind: Any = WORD) -> Any:
    """Return the llvmlite value. A Python number becomes a constant of the LLVM type `kind`."""
    if isinstance(value, Value):
        return value.raw
    if isinstance(kind, ir.PointerType):
        return NULL.raw  # The only number that is ever used as a pointer is 0.
    if isinstance(kind, ir.VectorType):
        return kind([raw(value, kind.element)] * kind.count)
    return kind(int(value) if isinstance(kind, ir.IntType) else float(value))


def select(condition: Bool, yes: Int, no: Int) -> Any:
    """Return `yes if condition else no`, without a branch. Vectors are chosen lane by lane."""
    if not isinstance(condition, Value):
        return yes if condition else no
    kind = next((each.raw.type for each in (yes, no) if isinstance(each, Value)), WORD)
    return Value(current_builder.get().select(condition.raw, raw(yes, kind), raw(no, kind)))


def minimum(one: Int, other: Int) -> Any:
    return select(one < other, one, other)


def maximum(one: Int, other: Int) -> Any:
    return select(one > other, one, other)


def in_range(value: Int, start: Int, stop: Int) -> Bool:
    """Return whether `start <= value < stop`, with a single comparison. Needs `start <= stop`."""
    if isinstance(value, int) and isinstance(start, int) and isinstance(stop, int):
        return start <= value < stop
    return Value(current_builder.get().icmp_unsigned("<", raw(value - start), raw(stop - start)))


def sign_extend(value: Int, bits: int) -> Int:
    """Interpret the lowest `bits` bits of an integer as a two's complement number."""
    if isinstance(value, int):
        return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)
    return Value(current_builder.get().sext(value.truncate(bits).raw, WORD))


def as_int(condition: Bool) -> Int:
    """Convert a boolean to 0 or 1, or a vector of booleans to a bit mask (lane i is bit i)."""
    if not isinstance(condition, Value):
        return int(condition)
    builder, bits = current_builder.get(), condition.raw
    if isinstance(bits.type, ir.VectorType):
        bits = builder.bitcast(bits, ir.IntType(bits.type.count))
    return Value(builder.zext(bits, WORD))


def as_bools(bits: Int, lanes: int) -> Value:
    """Convert a bit mask to a vector of `lanes` booleans: the inverse of `as_int`."""
    bits = Value(raw(bits))
    return Value(current_builder.get().bitcast(bits.truncate(lanes).raw, ir.VectorType(BIT, lanes)))


def bitwise_or(values: Iterable[Any]) -> Any:
    return functools.reduce(operator.or_, values)


def splat(value: Value | float, lanes: int, bits: int | None = None) -> Value:
    """Return a vector with `value` in every lane: as float32, or as an integer of `bits` bits."""
    builder, element = current_builder.get(), FLOAT if bits is None else ir.IntType(bits)
    kind = ir.VectorType(element, lanes)
    if not isinstance(value, Value):
        return Value(raw(value, kind))
    scalar = value.raw if bits is None else builder.trunc(value.raw, element)
    first = builder.insert_element(kind(ir.Undefined), scalar, _LANE_INDEX(0))
    return Value(builder.shuffle_vector(first, first, ir.VectorType(_LANE_INDEX, lanes)(None)))
