"""Generates the 6507's arithmetic in decimal (BCD) mode, with ALE's results for digits above 9.

Each subroutine returns the new accumulator in its low byte, with the two flags above it.
"""

from __future__ import annotations

from envwire.native.codegen import subroutine
from envwire.native.values import Bool, Int, Value, as_int, select

CARRY, OVERFLOW = 8, 9  # The flags' bit positions in a result.


@subroutine
def add(a: Value, operand: Value, carry: Value) -> Int:
    total = _from_bcd(a) + _from_bcd(operand) + carry
    return _pack_result(a, operand, _to_bcd(total & 0xFF), total > 99)


@subroutine
def subtract(a: Value, operand: Value, carry: Value) -> Int:
    borrow = 1 - carry
    difference = _from_bcd(a) - _from_bcd(operand) - borrow
    difference = select(difference < 0, difference + 100, difference)
    # With invalid digits the difference can still be negative. ALE's result is then that of the
    # opposite conversion, from BCD to binary, because its lookup runs into the neighboring table.
    result = select(difference < 0, _from_bcd(difference & 0xFF), _to_bcd(difference & 0xFF))
    return _pack_result(a, operand, result, a >= operand + borrow)


@subroutine
def adjust_rotation(masked: Value, rotated: Value) -> Int:
    """Finish the undocumented ARR, which corrects each digit by its value before the rotation."""
    low_digit, high_digit = masked & 15, masked >> 4
    low = select(low_digit >= 5, rotated + 6, rotated) & 0x0F
    high = select(high_digit >= 5, rotated + 0x60, rotated) & 0xF0
    return high | low | as_int(high_digit >= 5) << CARRY | ((masked ^ rotated) >> 6 & 1) << OVERFLOW


def _pack_result(a: Value, operand: Value, result: Value, carry: Bool) -> Int:
    return result | as_int(carry) << CARRY | ((result ^ a) & (result ^ operand)) >> 7 << OVERFLOW


def _from_bcd(digits: Value) -> Value:
    return digits - 6 * (digits >> 4)


def _to_bcd(value: Value) -> Value:
    return value // 10 % 10 << 4 | value % 10
