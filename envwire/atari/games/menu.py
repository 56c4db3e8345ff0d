"""Selects a game's mode during a reset as a player would, with the switches and the joystick.

A game's `menu` in `games.toml` is a list of steps. A step may have any of these keys, which are
carried out in this order:

    select = 2              Hold the Select switch for this many frames,
    longer_by_up_to = 255   plus a random number of frames up to this.
    act = "DOWN NOOP"       Play these actions.
    soft_reset = true       Press the Reset switch.

A step runs once, unless it has one of these conditions. Such a step repeats until its condition
holds. The condition is tested before each round, so the step may not run at all:

    until = "ram[0x16] == mode"
    until_changed = 0x30    This byte of RAM differs from its value before the step.

Most menus are one step followed by a soft reset. Such a menu is written as just that step, without
a list.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from envwire.atari.games.actions import parse_actions
from envwire.atari.games.expressions import Expression, evaluate
from envwire.atari.games.formulas import parse
from envwire.protocol.errors import UsageError

MAX_ROUNDS = 10_000  # The most repetitions of one step. ALE has no limit, and would hang.


class MenuControls(Protocol):
    """What `select_mode` needs from an emulator.

    The game's rules (reward, lives, game over) run after each frame, unless a method says
    otherwise.
    """

    def memory(self) -> Sequence[int]:
        """Return the current RAM, followed by the cartridge's RAM if it has any."""

    def press_select(self, frames: int) -> None:
        """Hold Select for `frames` frames without running the rules, then play one frame of NOOP.

        The whole call advances the frame numbers by one.
        """

    def soft_reset(self) -> None:
        """Hold the Reset switch for four frames, without advancing the frame numbers."""

    def act(self, action: int) -> None:
        """Play and count one frame, as for an agent's action. Do nothing if the game is over."""

    def random_word(self) -> int:
        """Draw 32 bits from the random generator that ALE keeps for sticky actions."""


@dataclass(frozen=True, slots=True, kw_only=True)
class MenuStep:
    """One step of a menu. The module's docstring explains the fields."""

    select: int = 0
    longer_by_up_to: int = 0
    act: tuple[int, ...] = ()
    soft_reset: bool = False
    until: Expression | None = None
    until_changed: int | None = None


def parse_menu(menu: Mapping[str, Any] | list[Mapping[str, Any]]) -> tuple[MenuStep, ...]:
    """Parse the value of a game's `menu` key."""
    if not isinstance(menu, list):
        return _parse_step(**menu), MenuStep(soft_reset=True)
    return tuple(_parse_step(**step) for step in menu)


def _parse_step(act: str = "", until: str = "", **others: Any) -> MenuStep:
    return MenuStep(act=parse_actions(act), until=parse(until) if until else None, **others)


def select_mode(menu: Sequence[MenuStep], mode: int, console: MenuControls) -> None:
    """Run a game's menu to select `mode`. A reset calls this right after it resets the counters."""
    for step in menu:
        if step.until is None and step.until_changed is None:
            _play_round(step, console)
            continue
        before = bytes(console.memory())
        rounds = 0
        while not _is_done(step, mode, before, console.memory()):
            if rounds == MAX_ROUNDS:
                raise UsageError(
                    f"The game's menu did not reach mode {mode} in {MAX_ROUNDS} tries. If the "
                    "ROM is patched, check that it is of this game, and still has this mode."
                )
            _play_round(step, console)
            rounds += 1


def _is_done(step: MenuStep, mode: int, before: bytes, memory: Sequence[int]) -> bool:
    """Test a step's condition. `before` is the memory as it was when the step began."""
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
