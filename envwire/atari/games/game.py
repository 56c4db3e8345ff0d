"""`Game`, the parsed entry of `games.toml` for one game, and its lookup by name or by MD5."""

from __future__ import annotations

import dataclasses
import functools
import tomllib
from pathlib import Path
from typing import Any, Literal

from envwire.atari.games.actions import NAMES, NOOP, parse_actions
from envwire.atari.games.cartridges import CARTRIDGES, Cartridge
from envwire.atari.games.menu import MenuStep, parse_menu
from envwire.atari.games.rules import RULE_KEYS, Rules, parse_rules

Controller = Literal["joystick", "paddles"]
# The fields that follow from the ROM itself, and not from the name of its game.
HARDWARE_KEYS = (
    *("md5", "cartridge", "pal", "first_line", "height", "hmove_blanks"),
    *("controllers", "swap_ports", "swap_paddles", "first_difficulty"),
)
PAL_HEIGHT, PADDLE_MAX = 250, 790_196


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Game:
    """One game's hardware, actions, modes and rules.

    `games.toml` explains each field. Actions are stored as ALE's action codes. With several seats,
    a game has only one mode, and each entry of `opening` has a byte for each seat.
    """

    name: str
    md5: str
    seats: int = 1

    cartridge: Cartridge = CARTRIDGES["4K"]
    pal: bool = False
    probed: bool = True
    first_line: int = 34
    height: int = 210
    hmove_blanks: bool = True
    controllers: tuple[Controller, Controller] = ("joystick", "joystick")
    swap_ports: bool = False
    swap_paddles: bool = False
    paddle_max: int = PADDLE_MAX
    first_difficulty: int = 0

    actions: tuple[int, ...] = tuple(range(len(NAMES)))
    refuses_fire: bool = False
    modes: tuple[int, ...] = (0,)
    loading_mode: int = 0
    difficulties: tuple[int, ...] = (0,)
    menu: tuple[MenuStep, ...] = ()
    opening: tuple[int, ...] = ()
    full_lives: int | None = None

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
    """Return the names of the one-player games."""
    return list(tables())


@functools.cache
def game_named(name: str) -> Game:
    """Return the game with this name, which must be one of `game_names()`."""
    return parse_game(name, tables()[name])


def game_of(md5: str) -> Game | None:
    """Return the one-player game whose ROM has this MD5, in lowercase hex, or None."""
    return next((game_named(name) for name, game in tables().items() if game["md5"] == md5), None)


@functools.cache
def patched_game(name: str, md5: str, cartridge: str, pal: bool) -> Game:
    """Return the game for a ROM that ALE does not know, under the rules of the game `name`.

    As in ALE, the rest of the hardware has its defaults. So the controllers are always joysticks.
    """
    table = {key: value for key, value in tables()[name].items() if key not in HARDWARE_KEYS}
    return parse_game(name, table | {"md5": md5, "cartridge": cartridge, "pal": pal})


def parse_game(name: str, table: dict[str, Any]) -> Game:
    fields: dict[str, Any] = {"height": PAL_HEIGHT} if table.get("pal") else {}
    fields["loading_mode"] = table.get("modes", [0])[0]
    for key, value in table.items():
        if key in ("actions", "opening"):
            fields[key] = parse_actions(value)
        elif key == "menu":
            fields[key] = parse_menu(value)
        elif key == "cartridge":
            fields[key] = CARTRIDGES[value]
        elif key not in RULE_KEYS:
            fields[key] = tuple(value) if isinstance(value, list) else value
    return Game(name=name, rules=parse_rules(table), **fields)


def tables() -> dict[str, dict[str, Any]]:
    """Return the one-player tables of `games.toml`, by name."""
    return _parsed()[0]


def multi_agent_tables() -> dict[str, dict[str, Any]]:
    return _parsed()[1]


@functools.cache
def _parsed() -> tuple[dict[str, Any], dict[str, Any]]:
    """Parse `games.toml`. This takes 20 ms, so a server does it once, before it forks workers."""
    parsed = tomllib.loads(Path(__file__).with_name("games.toml").read_text(encoding="utf-8"))
    return parsed, parsed.pop("multi_agent")
