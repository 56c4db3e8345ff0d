"""Selecting a game's mode as a player would, with the switches and the joystick.

A game's `menu` in `games.toml` is a list of steps. A step does what it has of these, in this order:

    select = 2              Press Select for so many frames,
    longer_by_up_to = 255   and a random number more.
    act = "DOWN NOOP"       Play these actions.
    soft_reset = true       Press Reset.

It does so once, unless it has one of these, which is tested before each round:

    until = "ram[0x16] == mode"
    until_changed = 0x30    Until this byte of RAM is not what it was before the step.

Most menus are a single step and a soft reset. They are written as that step, without a list.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from envwire.atari.games.actions import parse_actions
from envwire.atari.games.expressions import Expression, evaluate
from envwire.atari.games.formulas import parse
from envwire.protocol.errors import UsageError

MAX_ROUNDS = 10_000  # Of one step. ALE would go on for ever.


class MenuControls(Protocol):
    """What a menu needs of a console. "A frame" is followed by the rules, unless said otherwise."""

    def memory(self) -> Sequence[int]:
        """Return the RAM as it is now, followed by the cartridge's if it has any."""

    def press_select(self, frames: int) -> None:
        """Hold only Select for `frames` without the rules, then play a frame of NOOP.

        All this adds one to the frame numbers.
        """

    def soft_reset(self) -> None:
        """Hold only Reset for four frames. They add nothing to the frame numbers."""

    def act(self, action: int) -> None:
        """Play and count a frame as for the agent: not at all if the game is over."""

    def random_word(self) -> int:
        """Draw 32 bits from the generator that ALE keeps for sticky actions."""


@dataclass(frozen=True, slots=True, kw_only=True)
class MenuStep:
    select: int = 0
    longer_by_up_to: int = 0
    act: tuple[int, ...] = ()
    soft_reset: bool = False
    until: Expression | None = None
    until_changed: int | None = None


def parse_menu(menu: Mapping[str, Any] | list[Mapping[str, Any]]) -> tuple[MenuStep, ...]:
    if not isinstance(menu, list):
        return _parse_step(**menu), MenuStep(soft_reset=True)
    return tuple(_parse_step(**step) for step in menu)


def _parse_step(act: str = "", until: str = "", **others: Any) -> MenuStep:
    return MenuStep(act=parse_actions(act), until=parse(until) if until else None, **others)


def select_mode(menu: Sequence[MenuStep], mode: int, console: MenuControls) -> None:
    """Go through a menu. A reset does so right after it has set the counters to their starts."""
    for step in menu:
        if step.until is None and step.until_changed is None:
            _play_round(step, console)
            continue
        before = bytes(console.memory())
        rounds = 0
        while not _is_done(step, mode, before, console.memory()):
            if rounds == MAX_ROUNDS:
                raise UsageError(
                    f"The game's menu did not reach mode {mode} in {MAX_ROUNDS} tries. Use an "
                    "unmodified ROM, and one of the game's modes."
                )
            _play_round(step, console)
            rounds += 1


def _is_done(step: MenuStep, mode: int, before: bytes, memory: Sequence[int]) -> bool:
    if step.until_changed is not None:
        return memory[step.until_changed] != before[step.until_changed]
    return step.until is None or bool(evaluate(step.until, bytes(memory), {"mode": mode}))


def _play_round(step: MenuStep, console: MenuControls) -> None:
    if step.select:
        more = console.random_word() % (step.longer_by_up_to + 1) if step.longer_by_up_to else 0
        console.press_select(step.select + more)
    for action in step.act:
        console.act(action)
    if step.soft_reset:
        console.soft_reset()
