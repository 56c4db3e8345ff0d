"""Computes a game's reward, lives and game over in compiled code.

`install` flattens the expression trees of the game's rules into a table of steps on its board.
`apply_rules` generates a small interpreter for such tables, so one compiled console serves every
game. A game's translation has the same steps as straight code. Step `i` computes value `i`, usually
from the values of earlier steps.
"""

from __future__ import annotations

from collections.abc import Callable
from ctypes import c_int32

from envwire.atari.console.board import MAX_RULE_STEPS, Board, RuleStep
from envwire.atari.console.machine import FIRST_COUNTER
from envwire.atari.console.states.state import reports_of
from envwire.atari.games import expressions as e
from envwire.atari.games.rules import Rules
from envwire.native.codegen import call, loop, ret, subroutine, switch, when
from envwire.native.memory import Array, View, stack_array
from envwire.native.values import Int, Value, select

_BINARY: dict[str, Callable[[Value, Value], Int]] = {
    **e.OPERATORS,  # type: ignore[dict-item]
    "/": Value.quotient,
    "%": Value.remainder,
}
_OPERATIONS = ("constant", "byte", "load", "store", "select", *_BINARY)


def install(rules: Rules, board: Board) -> None:
    """Compile a game's rules into the table `board.rules`."""
    steps: dict[tuple[int, ...], int] = {}  # Each step's index. Equal steps are shared.

    def step(operation: str, *operands: int) -> int:
        return steps.setdefault((_OPERATIONS.index(operation), *operands), len(steps))

    def value_of(tree: e.Expression) -> int:
        match tree:
            case e.Number():
                return step("constant", tree.value)
            case e.Byte():
                return step("byte", tree.address)
            case e.Variable():
                return names[tree.name] if tree.name in names else step("load", places[tree.name])
            case e.Binary():
                return step(tree.operator, value_of(tree.left), value_of(tree.right))
            case e.Select():
                return step("select", *map(value_of, (tree.condition, tree.then, tree.otherwise)))

    places = {name: place for place, name in enumerate(rules.counters, FIRST_COUNTER)}
    names: dict[str, int] = {}
    for name, tree in rules.assignments:
        names[name] = value_of(tree)
    results = reports_of(rules)
    results |= {place: e.Variable(name) for name, place in places.items() if name in names}
    # The list is built first, so that every load of a counter precedes every store.
    for place, value in [(place, value_of(tree)) for place, tree in results.items()]:
        step("store", place, value)
    board.rule_count = len(steps)
    board.rules[: len(steps)] = [RuleStep(*each) for each in steps]


@subroutine
def apply_rules(console: View) -> None:
    """Run the board's table after a frame, which updates `Machine.rule_values`."""
    board, values = console.board[0], stack_array(c_int32, MAX_RULE_STEPS)
    with when(board.compiled_rules != 0):
        ret(call(board.compiled_rules, console))
    with loop(0, board.rule_count) as place:
        step = board.rules[place]
        for code in switch(step.operation, range(len(_OPERATIONS))):
            _apply_step(console.machine, values, place, code, step)


def apply_known_rules(console: View, board: Board) -> None:
    """Like `apply_rules`, for a game's translation, where the table is known at compile time."""
    values = stack_array(c_int32, MAX_RULE_STEPS)
    for place, step in enumerate(board.rules[: board.rule_count]):
        _apply_step(console.machine, values, place, step.operation, step)


def _apply_step(machine: View, values: Array, place: Int, code: int, step: View | RuleStep) -> None:
    match name := _OPERATIONS[code]:
        case "constant":
            values[place] = step.first
        case "byte":
            values[place] = machine.memory[step.first]
        case "load":
            values[place] = machine.rule_values[step.first]
        case "store":
            machine.rule_values[step.first] = values[step.second]
        case "select":
            values[place] = select(values[step.first] != 0, values[step.second], values[step.third])
        case _:
            values[place] = _BINARY[name](values[step.first], values[step.second])
