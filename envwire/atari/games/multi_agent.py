"""PettingZoo's Atari envs as `Game`s: reads the `multi_agent` tables of `games.toml`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any

from envwire.atari.games.actions import NOOP
from envwire.atari.games.expressions import evaluate
from envwire.atari.games.formulas import parse
from envwire.atari.games.game import HARDWARE_KEYS, Game, multi_agent_tables, parse_game, tables
from envwire.protocol import checks
from envwire.protocol.errors import UsageError

_SEAT_NAMES = ("first_0", "second_0", "third_0", "fourth_0")


@functools.cache
def envs() -> dict[str, tuple[str, dict[str, Any]]]:
    """Return the ROM's name and the table of each env, by PettingZoo's name, such as "pong_v3"."""
    games = multi_agent_tables().items()
    return dict(
        sorted((env, (rom, own)) for rom, game in games for env, own in game["envs"].items())
    )


def game_for(env: str, options: Mapping[str, Any]) -> Game:
    """Return the game of one of `envs()`, in the mode that PettingZoo's `options` choose.

    Raises:
        UsageError: An option or its value is unknown, or the values do not go together.
    """
    rom, table = envs()[env]
    choices = table.get("options", {})
    checks.keywords(env, options, list(choices))
    chosen = {name: options.get(name, values[0]) for name, values in choices.items()}
    for name, value in chosen.items():
        if value not in choices[name]:
            raise UsageError(f"{env} has no {name}={value!r:.80}. Choose one of {choices[name]}.")
        chosen[name] = choices[name][choices[name].index(value)]  # For example, True for 1.
    mode, keys = table["mode"], iter(chosen.values())
    while isinstance(mode, dict):
        if (mode := mode.get(str(next(keys)))) is None:
            raise UsageError(f"{env} has no variant with {chosen}. Change one of these options.")
    seats = chosen.get("num_players", table.get("seats", 2))
    return _game(rom, seats, evaluate(parse(str(mode)), (), chosen))


def variants(env: str) -> dict[Game, dict[str, Any]]:
    """Return each game that an env's options can choose, with such options, the default first."""
    choices, found = envs()[env][1].get("options", {}), dict[Game, dict[str, Any]]()
    for values in itertools.product(*choices.values()):
        options = dict(zip(choices, values, strict=True))
        with contextlib.suppress(UsageError):
            found.setdefault(game_for(env, options), options)
    return found


def identity(md5: str, mode: int, seats: int) -> str:
    """Return what two envs must have in common for one to restore the other's states."""
    return f"rom:{md5}:mode {mode}:{seats} seats"


def seat_names(seats: int) -> list[str]:
    return list(_SEAT_NAMES[:seats])


@functools.cache
def _game(rom: str, seats: int, mode: int) -> Game:
    hardware = {key: value for key, value in tables().get(rom, {}).items() if key in HARDWARE_KEYS}
    own = {key: value for key, value in multi_agent_tables()[rom].items() if key != "envs"}
    own["report"] = {"rewards": ["reward", "-reward"], "lives": ["0"] * seats} | own.get(
        "report", {}
    )
    game = parse_game(rom, hardware | own | {"seats": seats, "modes": [mode]})
    # A reset plays the opening for the first seat, and then for the second.
    for_second = (code << 8 for code in game.opening)
    return dataclasses.replace(game, opening=(*game.opening, NOOP, *for_second, NOOP))
