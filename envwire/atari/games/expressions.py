"""Expression trees for the games' rules (reward, lives, game over), and their evaluation in Python.

`formulas` parses text into these trees, and `console/scoring.py` runs them in compiled code. All
values are signed 32-bit integers that wrap around. No node has a side effect or can fail, so
compiled code may evaluate both branches of a `Select`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

RAM_BYTES = 128


@dataclass(frozen=True, slots=True)
class Number:
    value: int


@dataclass(frozen=True, slots=True)
class Byte:
    """An unsigned byte of memory: 0 to 127 are the RAM, and 128 to 255 the cartridge's RAM."""

    address: int


@dataclass(frozen=True, slots=True)
class Variable:
    name: str


@dataclass(frozen=True, slots=True)
class Binary:
    """One of `OPERATORS`, applied to two operands.

    The right operand of `/` and `%` is a positive constant, and that of a shift a constant below
    32.
    """

    operator: str
    left: Expression
    right: Expression


@dataclass(frozen=True, slots=True)
class Select:
    """`then` where `condition` is not zero, else `otherwise`."""

    condition: Expression
    then: Expression
    otherwise: Expression


Expression = Number | Byte | Variable | Binary | Select

# Comparisons are signed, and give 0 or 1.
COMPARISONS: dict[str, Callable[[int, int], int]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
OPERATORS: dict[str, Callable[[int, int], int]] = COMPARISONS | {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda a, b: a // b if a >= 0 else -(-a // b),  # Toward zero, as in C.
    "%": lambda a, b: a % b if a >= 0 else -(-a % b),
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": operator.lshift,
    ">>": operator.rshift,  # Keeps the sign.
}


def evaluate(tree: Expression, memory: Sequence[int], variables: Mapping[str, int]) -> int:
    """Return the value of a tree. `memory` is indexed by `Byte.address`, and holds Python ints."""
    match tree:
        case Binary():
            left = evaluate(tree.left, memory, variables)
            right = evaluate(tree.right, memory, variables)
            return (OPERATORS[tree.operator](left, right) + 2**31) % 2**32 - 2**31
        case Number():
            return tree.value
        case Byte():
            return memory[tree.address]
        case Variable():
            return variables[tree.name]
        case Select():
            chosen = tree.then if evaluate(tree.condition, memory, variables) else tree.otherwise
            return evaluate(chosen, memory, variables)


def walk(tree: Expression) -> Iterator[Expression]:
    """Yield every node of a tree."""
    waiting = [tree]
    while waiting:
        node = waiting.pop()
        yield node
        if isinstance(node, Binary):
            waiting += node.right, node.left
        elif isinstance(node, Select):
            waiting += node.otherwise, node.then, node.condition


def variables_in(tree: Expression) -> list[str]:
    return [node.name for node in walk(tree) if isinstance(node, Variable)]
