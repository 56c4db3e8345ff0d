"""The notation, the order of the rules, and menus, apart from any game."""

from unittest import mock

import pytest

from envwire.atari.games.actions import parse_actions
from envwire.atari.games.expressions import evaluate
from envwire.atari.games.formulas import GameTableError, parse
from envwire.atari.games.menu import MAX_ROUNDS, parse_menu, select_mode
from envwire.atari.games.rules import parse_rules
from envwire.protocol.errors import UsageError

MEMORY = bytes(range(256))  # Each byte holds its address.


@pytest.mark.parametrize(
    ("formula", "value"),
    [
        ("ram[5] + cartridge[5]", 138),
        ("bcd(0x12, 0x34)", 1234),
        ("bcd(0x1F)", 25),
        ("decimal(ram[3:0:-1])", 321),
        ("sum(2 * b for b in ram[1:3] + (10,))", 26),
        ("-7 // 2", -3),
        ("-7 % 2", -1),
        ("-8 >> 1", -4),
        ("(1 << 31) - 1", 2**31 - 1),
        ("signed(0x1FE)", -2),
        ("5 and 6", 1),
        ("0 or 6", 1),
        ("not 6", 0),
        ("1 < 3 < 2", 0),
        ("3 in (1, 3)", 1),
        ("3 not in (1, 3)", 0),
        ("min(4, 2) + max(10, 20) + abs(-100)", 122),
        ("(6 | 1) ^ 2 if mode else 0", 5),
    ],
)
def test_formula_has_its_value(formula, value):
    assert evaluate(parse(formula), MEMORY, {"mode": 1}) == value


@pytest.mark.parametrize(
    "formula",
    [
        *("ram[128]", "ram[-1]", "ram[mode]", "bcd(0x80)", "sum(ram[100:200])", "sum(ram[5:5])"),
        *("1 // mode", "1 % 0", "1 << 32", "1 / 2", "2 ** 2", "1 is 1", "min(1)", "print(1)"),
        *("1.5", "True", "'a'", "1 +", "0x80000000", "sum(b for b in (1, 2) if b)"),
    ],
)
def test_formula_outside_the_notation_is_refused(formula):
    with pytest.raises(GameTableError, match="Cannot read the formula"):
        parse(formula)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"score": "score + 1"}, "depends on itself"),
        ({"score": "points"}, "neither a formula nor a counter"),
        ({"score": "old.points", "let": {"points": "1"}}, "neither a formula nor a counter"),
        ({"start": {"points": "1"}}, "is no counter"),
        ({"report": {"lives": "ram[0]"}}, "reads more than"),
    ],
)
def test_rules_that_do_not_fit_together_are_refused(change, message):
    with pytest.raises(GameTableError, match=message):
        parse_rules({"score": "1", "over": "0"} | change)


def test_unknown_action_is_refused():
    with pytest.raises(GameTableError, match="no action 'JUMP'"):
        parse_actions("NOOP*2 JUMP")


def test_menu_that_never_shows_the_mode_is_given_up():
    presses = []
    console = mock.Mock(memory=lambda: MEMORY, press_select=presses.append)
    with pytest.raises(UsageError, match="did not reach mode 1"):
        select_mode(parse_menu({"select": 2, "until": "ram[0] == mode"}), 1, console)
    assert len(presses) == MAX_ROUNDS
