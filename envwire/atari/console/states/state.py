"""All that a stored state holds, whatever its format."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import NamedTuple

from envwire.atari.console.machine import FIRST_COUNTER, LIVES, OVER, REWARD, Machine
from envwire.atari.console.states.rng import RngState
from envwire.atari.games.expressions import evaluate
from envwire.atari.games.game import Game
from envwire.atari.games.rules import Rules
from envwire.protocol.errors import SnapshotError

PREFIX = struct.Struct("<H16s")  # Every format begins with its version, and the MD5 of the ROM.
FORMATS = (1, 2)


class Screen(NamedTuple):
    """The first `reach` pixels are what `origin` draws under `action`. The rest are `tail`.

    A tail may leave out zeros at its end.
    """

    tail: bytes
    covered: int = 0
    action: int = 0
    frame_start: Machine | None = None


class State(NamedTuple):
    machine: Machine
    screens: tuple[Screen, Screen]  # The one that is shown, and the one that is drawn on next.
    rng_state: RngState


def format_of(game: Game, stored: bytes) -> int:
    """Refuse a state of another ROM, or of a later envwire."""
    if len(stored) < PREFIX.size:
        raise damaged(f"it has only {len(stored)} bytes")
    version, digest = PREFIX.unpack_from(stored)
    if version not in FORMATS:
        raise SnapshotError(
            f"The emulator state is in format {version}; this envwire reads formats 1 to "
            f"{FORMATS[-1]}. Restore it with the envwire that saved it."
        )
    if digest.hex() != game.md5:
        raise SnapshotError(
            f"The emulator state is not of this cartridge of {game.name}. Restore it in an env of "
            "the game that it was taken in."
        )
    return int(version)


def check_choices(game: Game, machine: Machine, rng_state: RngState) -> None:
    if not (
        machine.mode in game.modes
        and machine.difficulty in (0, *game.difficulties)
        and rng_state.is_valid(game)
    ):
        raise out_of_range()


def out_of_range() -> SnapshotError:
    return damaged("it holds values out of range")


def damaged(reason: str) -> SnapshotError:
    return SnapshotError(
        f"The emulator state is damaged: {reason}. Restore an intact copy, or take a new snapshot."
    )


def counters_of(machine: Machine, rules: Rules) -> dict[str, int]:
    return dict(zip(rules.counters, machine.rule_values[FIRST_COUNTER:], strict=False))


def set_counters(machine: Machine, rules: Rules, counters: Mapping[str, int]) -> None:
    for place, name in enumerate(rules.counters, FIRST_COUNTER):
        machine.rule_values[place] = counters[name]
    for place, report in ((REWARD, rules.reward), (LIVES, rules.lives), (OVER, rules.over)):
        machine.rule_values[place] = evaluate(report, (), counters)
