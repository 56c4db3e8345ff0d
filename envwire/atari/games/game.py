"""`Game`, the parsed entry of `games.toml` for one game, and its lookup by name or by MD5."""

from __future__ import annotations

import functools
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from envwire.atari.games.actions import NAMES, NOOP, parse_actions
from envwire.atari.games.menu import MenuStep, parse_menu
from envwire.atari.games.rules import RULE_KEYS, Rules, parse_rules

Cartridge = Literal["2K", "4K", "F8", "F6", "F8SC", "F6SC", "E0", "DPC", "FE"]
Controller = Literal["joystick", "paddles"]


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Game:
    """One game's hardware, actions, modes and rules.

    The header of `games.toml` explains each field. Actions are stored as ALE's action codes.
    """

    name: str
    md5: str

    cartridge: Cartridge = "4K"
    pal: bool = False
    first_line: int = 34
    height: int = 210
    hmove_blanks: bool = True
    controllers: tuple[Controller, Controller] = ("joystick", "joystick")
    swap_ports: bool = False
    swap_paddles: bool = False
    paddle_max: int = 790_196
    first_difficulty: int = 0

    actions: tuple[int, ...] = tuple(range(len(NAMES)))
    refuses_fire: bool = False
    modes: tuple[int, ...] = (0,)
    difficulties: tuple[int, ...] = (0,)
    menu: tuple[MenuStep, ...] = ()
    opening: tuple[int, ...] = ()

    rules: Rules

    @property
    def default_mode(self) -> int:
        return self.modes[0]

    @property
    def uses_paddles(self) -> bool:
        return "paddles" in self.controllers

    def played_as(self, action: int) -> int:
        """Return the action that is really played when the agent chooses `action`, from 0 to 17."""
        return NOOP if self.refuses_fire and "FIRE" in NAMES[action] else action


def game_names() -> list[str]:
    return list(_tables())


@functools.cache
def game_named(name: str) -> Game:
    """Return the game with this name, which must be one of `game_names()`."""
    table = _tables()[name]
    fields: dict[str, Any] = {"height": 250} if table.get("pal") else {}
    for key, value in table.items():
        if key in ("actions", "opening"):
            fields[key] = parse_actions(value)
        elif key == "menu":
            fields[key] = parse_menu(value)
        elif key not in RULE_KEYS:
            fields[key] = tuple(value) if isinstance(value, list) else value
    return Game(name=name, rules=parse_rules(table), **fields)


def game_of(md5: str) -> Game | None:
    """Return the game whose ROM has this MD5, in lowercase hex, or None.

    ALE also applies a game's rules to any ROM file that is named after the game, but then detects
    the cartridge type, display and controllers afresh. A `Game` fixes those too, so it is matched
    by MD5 only.
    """
    return next((game_named(name) for name, game in _tables().items() if game["md5"] == md5), None)


@functools.cache
def _tables() -> dict[str, dict[str, Any]]:
    """Parse `games.toml`. This takes 20 ms, so a server does it once, before it forks workers."""
    return tomllib.loads(Path(__file__).with_name("games.toml").read_text(encoding="utf-8"))
