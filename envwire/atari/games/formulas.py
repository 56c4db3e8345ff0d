"""Parses the formulas of `games.toml`, such as a game's score, into `expressions` trees.

A formula is an integer expression in a subset of Python's syntax:

    21, 0x80                    Integers.
    ram[0x0D]                   A byte of RAM, 0 to 127. `cartridge[...]` is the cartridge's RAM.
    lives, old.lives            A named value after this frame, and after the previous frame.
    + - * & | ^                 As in Python.
    // % << >>                  The right side must be a constant. Division rounds toward zero.
    == != < <= > >= in, not in  Comparisons give 0 or 1, and may be chained.
    and, or, not                These give 0 or 1 too, unlike Python's.
    a if condition else b
    min(a, b), max(a, b), abs(a)
    signed(a)                   The low byte of `a`, from -128 to 127.
    decimal(a, b, ...)          The number with these decimal digits, most significant first.
    bcd(0x38, 0x39, ...)        Likewise, from the binary-coded decimal bytes at these addresses.
    sum(...), all(...), any(...)

`in` takes a series of values: a tuple, a slice such as `ram[0x10:0x20]`, two series joined by `+`,
or a generator `f(b) for b in series`. `decimal`, `bcd`, `sum`, `all` and `any` take separate
arguments, one slice or one generator. A series has a fixed length and is unrolled by the parser, so
the tree has no loops.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Mapping

from envwire.atari.games.expressions import (
    COMPARISONS,
    RAM_BYTES,
    Binary,
    Byte,
    Expression,
    Number,
    Select,
    Variable,
)

OLD = "old."  # The prefix of a variable that holds a counter's value from the previous frame.

_ZERO, _ONE = Number(0), Number(1)
_MEMORIES = {"ram": range(RAM_BYTES), "cartridge": range(RAM_BYTES, 2 * RAM_BYTES)}
_SYMBOLS: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.FloorDiv: "/",
    ast.Mod: "%",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.BitXor: "^",
    ast.LShift: "<<",
    ast.RShift: ">>",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
}
# For the operators that could fail, the constant right operands that are safe.
_RIGHT_SIDES = {"/": range(1, 2**31), "%": range(1, 2**31), "<<": range(32), ">>": range(32)}

_Scope = Mapping[str, Expression]  # The current value of each enclosing `for` variable.


class GameTableError(ValueError):
    """An entry of `games.toml` is malformed."""


def parse(formula: str) -> Expression:
    """Return the tree of a formula, or raise GameTableError."""
    try:
        return _lower(ast.parse(formula, mode="eval").body, {})
    except (SyntaxError, GameTableError) as error:
        raise GameTableError(f"Cannot read the formula {formula!r}: {error}") from None


def truth(tree: Expression) -> Expression:
    """Return a tree that is 1 where `tree` is nonzero, and 0 elsewhere."""
    return tree if _is_truth(tree) else Binary("!=", tree, _ZERO)


def _is_truth(tree: Expression) -> bool:
    """Return whether a tree is known to give only 0 or 1."""
    if isinstance(tree, Select):
        return _is_truth(tree.then) and _is_truth(tree.otherwise)
    return tree.operator in COMPARISONS if isinstance(tree, Binary) else tree in (_ZERO, _ONE)


def _lower(node: ast.expr, scope: _Scope) -> Expression:
    """Convert a node of Python's syntax tree to an expression tree."""
    match node:
        case ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant()):
            return Number(_integer(node))
        case ast.Name(name):
            return scope.get(name, Variable(name))
        case ast.Attribute(ast.Name("old"), name):
            return Variable(OLD + name)
        case ast.Subscript(ast.Name(memory), index) if memory in _MEMORIES:
            return _byte(memory, _integer(index))
        case ast.UnaryOp(ast.USub(), operand):
            return Binary("-", _ZERO, _lower(operand, scope))
        case ast.UnaryOp(ast.Not(), operand):
            return Binary("==", _lower(operand, scope), _ZERO)
        case ast.BinOp(left, operator, right) if type(operator) in _SYMBOLS:
            symbol = _SYMBOLS[type(operator)]
            if symbol in _RIGHT_SIDES and _integer(right) not in _RIGHT_SIDES[symbol]:
                raise _not_allowed(node)
            return Binary(symbol, _lower(left, scope), _lower(right, scope))
        case ast.BoolOp(operator, operands):
            join = _all if isinstance(operator, ast.And) else _any
            return join([_lower(operand, scope) for operand in operands])
        case ast.Compare(first, operators, others):
            links = zip([first, *others], operators, others, strict=False)
            return _all([_comparison(*link, scope) for link in links])
        case ast.IfExp(condition, then, otherwise):
            return Select(_lower(condition, scope), _lower(then, scope), _lower(otherwise, scope))
        case ast.Call(ast.Name(function), [ast.GeneratorExp() as series], []):
            return _call(function, _series(series, scope))
        case ast.Call(ast.Name(function), [ast.Subscript(_, ast.Slice()) as series], []):
            return _call(function, _series(series, scope))
        case ast.Call(ast.Name(function), arguments, []):
            return _call(function, [_lower(argument, scope) for argument in arguments])
    raise _not_allowed(node)


def _series(node: ast.expr, scope: _Scope) -> list[Expression]:
    """Unroll a series into a tree for each of its items."""
    match node:
        case ast.Tuple([_, *_] as items):
            return [_lower(item, scope) for item in items]
        case ast.Subscript(ast.Name(memory), ast.Slice(ast.expr() as a, ast.expr() as b, step)):
            addresses = range(_integer(a), _integer(b), _integer(step) if step else 1)
            if memory in _MEMORIES and addresses:
                return [_byte(memory, address) for address in addresses]
        case ast.BinOp(left, ast.Add(), right):
            return _series(left, scope) + _series(right, scope)
        case ast.GeneratorExp(body, [ast.comprehension(ast.Name(name), source, [])]):
            return [_lower(body, {**scope, name: item}) for item in _series(source, scope)]
    raise _not_allowed(node)


def _comparison(left: ast.expr, operator: ast.cmpop, right: ast.expr, scope: _Scope) -> Expression:
    value = _lower(left, scope)
    if isinstance(operator, ast.In):
        return _any([Binary("==", value, item) for item in _series(right, scope)])
    if isinstance(operator, ast.NotIn):
        return _all([Binary("!=", value, item) for item in _series(right, scope)])
    if type(operator) not in _SYMBOLS:
        raise GameTableError("`is` is not allowed in a formula.")
    return Binary(_SYMBOLS[type(operator)], value, _lower(right, scope))


def _call(function: str, arguments: list[Expression]) -> Expression:
    match function, arguments:
        case "min", [a, b]:
            return Select(Binary("<", a, b), a, b)
        case "max", [a, b]:
            return Select(Binary(">", a, b), a, b)
        case "abs", [a]:
            return Select(Binary("<", a, _ZERO), Binary("-", _ZERO, a), a)
        case "signed", [a]:
            return Binary(">>", Binary("<<", a, Number(24)), Number(24))
        case "decimal", [_, *_]:
            return _decimal(arguments)
        case "bcd", [_, *_]:
            return _decimal([digit for argument in arguments for digit in _two_digits(argument)])
        case "sum", [_, *_]:
            return functools.reduce(lambda total, term: Binary("+", total, term), arguments)
        case "all", [_, *_]:
            return _all(arguments)
        case "any", [_, *_]:
            return _any(arguments)
    raise GameTableError(f"There is no function {function} of {len(arguments)} arguments.")


def _all(terms: list[Expression]) -> Expression:
    return Select(terms[0], _all(terms[1:]), _ZERO) if terms[1:] else truth(terms[0])


def _any(terms: list[Expression]) -> Expression:
    return Select(terms[0], _ONE, _any(terms[1:])) if terms[1:] else truth(terms[0])


def _decimal(digits: list[Expression]) -> Expression:
    number = digits[0]
    for digit in digits[1:]:
        number = Binary("+", Binary("*", number, Number(10)), digit)
    return number


def _two_digits(argument: Expression) -> tuple[Expression, Expression]:
    """Split a BCD byte into its digits. A constant stands for the byte at that address of RAM."""
    byte = _byte("ram", argument.value) if isinstance(argument, Number) else argument
    return Binary(">>", byte, Number(4)), Binary("&", byte, Number(15))


def _byte(memory: str, address: int) -> Byte:
    if not 0 <= address < RAM_BYTES:
        raise GameTableError(f"{memory} has no address {address}. They go from 0 to 127.")
    return Byte(_MEMORIES[memory][address])


def _integer(node: ast.expr) -> int:
    match node:
        case ast.Constant(int(value)) if not isinstance(value, bool) and value < 2**31:
            return value
        case ast.UnaryOp(ast.USub(), operand):
            return -_integer(operand)
    raise GameTableError(f"`{ast.unparse(node)}` is not a 32-bit integer constant.")


def _not_allowed(node: ast.expr) -> GameTableError:
    return GameTableError(f"`{ast.unparse(node)}` is not allowed in a formula.")
