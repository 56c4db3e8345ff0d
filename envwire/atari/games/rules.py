"""A game's rules: how its reward, lives and game over are computed from the RAM after each frame.

The rules keep counters, which are the values that last from frame to frame, such as the score.
`parse_rules` turns a game's formulas in `games.toml` into assignments that update the counters.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from envwire.atari.games.expressions import (
    Byte,
    Expression,
    Variable,
    evaluate,
    variables_in,
    walk,
)
from envwire.atari.games.formulas import OLD, GameTableError, parse, truth

RULE_KEYS = {"score", "reward", "lives", "over", "let", "start", "report", "saved", "unsaved"}


class Assignment(NamedTuple):
    name: str
    value: Expression


class SavedCounter(NamedTuple):
    """A counter in a stored state. With `is_bool`, only whether it is nonzero is stored."""

    counter: str
    is_bool: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    """One game's counters, and the expressions that update and report them."""

    # Each counter's value after a reset. These expressions may read only the variable `mode`.
    counters: Mapping[str, Expression]
    # Run in order after each frame. Names other than counters are temporaries, assigned before use.
    assignments: tuple[Assignment, ...]

    # The results reported to the agent. These expressions read only counters, and no RAM, so they
    # are also correct straight after a restore.
    reward: Expression
    lives: Expression
    over: Expression  # 0 or 1.
    # The same for each seat of a game with several players. A seat with lives below 0 is out.
    seat_rewards: tuple[Expression, ...]
    seat_lives: tuple[Expression, ...]

    # The counters in ALE's serialized state, 4 bytes each. They come just before the flag that says
    # whether a random generator follows.
    saved: tuple[SavedCounter, ...]
    # The counters that ALE saves wrongly or not at all, which format-1 states append as int32s and
    # one-byte booleans. If a counter is in both lists, the appended value is the one restored.
    unsaved: tuple[SavedCounter, ...]

    def start(self, mode: int) -> dict[str, int]:
        """Return the counters' values after a reset."""
        return {name: evaluate(tree, (), {"mode": mode}) for name, tree in self.counters.items()}

    def after_frame(self, counters: Mapping[str, int], memory: Sequence[int]) -> dict[str, int]:
        """Return the updated counters, given the RAM at the end of a frame."""
        values = dict(counters)
        for name, tree in self.assignments:
            values[name] = evaluate(tree, memory, values)
        return {name: values[name] for name in self.counters}


def parse_rules(table: Mapping[str, Any]) -> Rules:
    """Parse the rules in a game's entry of `games.toml`, or raise GameTableError."""
    texts = {"gain": "score - old.score", "reward": "gain", **table.get("let", {})}
    texts |= {name: table[name] for name in ("score", "reward", "lives", "over") if name in table}
    formulas = {name: parse(text) for name, text in texts.items()}
    formulas["over"] = truth(formulas["over"])

    has_lives = "lives" in formulas
    saved = _fields(table.get("saved", "reward score over:bool" + " lives" * has_lives))
    unsaved = _fields(table.get("unsaved", ""))
    starts = {field.counter: "0" for field in saved + unsaved}
    for name, text in table.get("start", {}).items():
        if name not in starts:
            raise GameTableError(f"{name} has a start, but is no counter. Add it to `saved`.")
        starts[name] = text
    counters = {name: parse(text) for name, text in starts.items()}

    report: dict[str, Any] = {"lives": "0 if over else lives" if has_lives else "0", "over": "over"}
    report |= table.get("report", {})
    seat_rewards = tuple(map(parse, report.get("rewards", ())))
    seat_lives = tuple(map(parse, report["lives"] if seat_rewards else ()))
    lives = seat_lives[0] if seat_lives else parse(report["lives"])
    reward, over = Variable("reward"), parse(report["over"])
    _check_reads_only(counters.values(), {"mode"})
    _check_reads_only((reward, lives, over, *seat_rewards, *seat_lives), set(counters))
    return Rules(
        counters=counters,
        assignments=_in_dependency_order(formulas, list(counters)),
        reward=reward,
        lives=lives,
        over=over,
        seat_rewards=seat_rewards,
        seat_lives=seat_lives,
        saved=saved,
        unsaved=unsaved,
    )


def _fields(text: str) -> tuple[SavedCounter, ...]:
    words = text.split()
    return tuple(SavedCounter(word.removesuffix(":bool"), word.endswith(":bool")) for word in words)


def _check_reads_only(trees: Iterable[Expression], names: set[str]) -> None:
    """Raise GameTableError if a tree reads memory, or any variable outside `names`."""
    for tree in trees:
        if set(variables_in(tree)) - names or any(isinstance(node, Byte) for node in walk(tree)):
            raise GameTableError(f"A start or a report reads more than {sorted(names)}.")


def _in_dependency_order(
    formulas: Mapping[str, Expression], counters: list[str]
) -> tuple[Assignment, ...]:
    """Sort the formulas that the counters need, so that each follows those that it reads."""
    # `old.x = x` for each old value that is read. These run first.
    copies: dict[str, Expression] = {}
    ordered: dict[str, Expression] = {}

    def add(name: str, readers: tuple[str, ...]) -> None:
        if name in readers:
            raise GameTableError(f"{name} depends on itself. Did you mean old.{name}?")
        if name in formulas:
            for needed in variables_in(formulas[name]):
                if needed not in ordered:
                    add(needed, (*readers, name))
            ordered[name] = formulas[name]
        elif name.removeprefix(OLD) not in counters:
            raise GameTableError(f"{name} is neither a formula nor a counter.")
        elif name.startswith(OLD):
            copies[name] = Variable(name.removeprefix(OLD))

    for counter in counters:
        add(counter, ())
    return tuple(Assignment(*pair) for pair in (copies | ordered).items())
