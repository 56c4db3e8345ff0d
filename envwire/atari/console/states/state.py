"""The contents of an emulator state, whatever its stored format, and the checks on them."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import NamedTuple

from envwire.atari.console.machine import (
    FIRST_COUNTER,
    LIVES,
    OVER,
    REWARD,
    SEAT_LIVES,
    SEAT_REWARDS,
    Machine,
)
from envwire.atari.console.states.rng import RngState
from envwire.atari.games.expressions import Expression, evaluate
from envwire.atari.games.game import Game
from envwire.atari.games.rules import Rules
from envwire.protocol.errors import SnapshotError

PREFIX = struct.Struct("<H16s")  # Every format begins with its version, and the MD5 of the ROM.
FORMATS = (1, 2)


class Screen(NamedTuple):
    """A stored frame buffer, described by the frame that drew it instead of by its pixels.

    To get the first `covered` pixels, play one frame from the machine `frame_start` with `action`.
    The remaining pixels are left over from earlier frames, and are stored in `tail`, which may omit
    trailing zeros. If `covered` is 0, `tail` is the whole screen and there is no `frame_start`.
    """

    tail: bytes
    covered: int = 0
    action: int = 0
    frame_start: Machine | None = None


class State(NamedTuple):
    """Everything that decides an emulator's future."""

    machine: Machine
    screens: tuple[Screen, Screen]  # The current frame buffer, then the one that is drawn on next.
    rng_state: RngState


def format_of(game: Game, stored: bytes) -> int:
    """Return a stored state's format. Raise SnapshotError for another ROM or an unknown format."""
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
    """Raise SnapshotError unless the mode, difficulty and `RngState` are valid for the game."""
    is_offered = machine.mode in game.modes and machine.difficulty in (0, *game.difficulties)
    if not (is_offered and rng_state.is_valid(game)):
        raise out_of_range()


def out_of_range() -> SnapshotError:
    return damaged("it holds values out of range")


def damaged(reason: str) -> SnapshotError:
    return SnapshotError(
        f"The emulator state is damaged: {reason}. Restore an intact copy, or take a new snapshot."
    )


def counters_of(machine: Machine, rules: Rules) -> dict[str, int]:
    """Return the counters of the game's rules, by name."""
    return dict(zip(rules.counters, machine.rule_values[FIRST_COUNTER:], strict=False))


def set_counters(machine: Machine, rules: Rules, counters: Mapping[str, int]) -> None:
    """Store the counters in the machine, with the reward, lives and game over that they imply."""
    for place, name in enumerate(rules.counters, FIRST_COUNTER):
        machine.rule_values[place] = counters[name]
    for place, report in reports_of(rules).items():
        machine.rule_values[place] = evaluate(report, (), counters)


def reports_of(rules: Rules) -> dict[int, Expression]:
    """Return the results that the rules report, by their index in `Machine.rule_values`."""
    seats = (*enumerate(rules.seat_rewards, SEAT_REWARDS), *enumerate(rules.seat_lives, SEAT_LIVES))
    return {REWARD: rules.reward, LIVES: rules.lives, OVER: rules.over, **dict(seats)}
