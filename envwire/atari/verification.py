"""Plays envwire's console and ALE side by side, and reports the first difference between them.

This is what `envwire verify` runs. It compares the RAM, screens, rewards, lives, frame numbers and
game over. `trace` then narrows a difference down to one instruction.
"""

from __future__ import annotations

import random
from typing import Any, cast

import numpy as np

from envwire.atari.ale.plain import PlainAle
from envwire.atari.console.driver import new_board
from envwire.atari.console.emulator import ConsoleEmulator, MultiAgentConsole
from envwire.atari.console.machine import RAM_BYTES
from envwire.atari.console.translator import translation
from envwire.atari.emulators import Emulator, MultiAgentEmulator
from envwire.atari.games.actions import NAMES
from envwire.atari.games.rom_file import Rom

FRAMES_PER_STEP = 4
_RESET_FRAMES = 68  # The fewest frames that a reset plays.
_MAX_STEPS_PER_GAME = 5_000  # Random play never ends some games, and resets need testing too.


class DifferenceError(Exception):
    """The console and ALE disagree."""


class Comparison:
    """One ALE and any number of consoles, which all get the same actions.

    A console plays in one of two ways. "drawing" plays one frame per call, so every frame is drawn
    and compared. "skipping" plays a whole step per call, and draws only its last two frames, as
    workers do. `restart`, `step` and `play_randomly` raise DifferenceError at the first difference.
    """

    def __init__(
        self,
        rom: Rom,
        mode: int | None = None,
        difficulty: int | None = None,
        reference: Emulator | None = None,
    ) -> None:
        """`reference` is the ALE to compare with. A game with several players needs one."""
        assert rom.game is not None
        self.ale: Any = reference or PlainAle(rom, mode, difficulty)
        self._seats = rom.game.seats
        self.consoles: dict[str, ConsoleEmulator] = {}
        self.frames = self.resets = 0
        self._rom, self._choices = rom, (mode, difficulty)
        self._ours, self._theirs = np.zeros((2, 2, *self.ale.screen_shape), np.uint8)
        self._rams = np.zeros((2, RAM_BYTES), np.uint8)

    def add(
        self, name: str, code: bytes | None, ways: tuple[str, ...] = ("drawing", "skipping")
    ) -> None:
        """Add a console for each of `ways`. Call this before playing.

        `code` is the game's translation to machine code, or None for the interpreter.
        """
        for way in ways:
            kind, choices = (
                (MultiAgentConsole, ()) if self._seats > 1 else (ConsoleEmulator, self._choices)
            )
            self.consoles[f"{name}, {way}"] = console = kind(self._rom, *choices)
            console.driver.plug_in(board := new_board(console.game, self._rom.image))
            if code is not None:
                translation.install(board, code)

    def restart(self) -> None:
        """Reset every emulator, and compare the results."""
        self.ale.restart(fresh=False)
        self.ale.screen(self._theirs[1])
        self.resets += 1
        for name, console in self.consoles.items():
            console.restart(fresh=False)
            console.screen(self._ours[1])
            self._compare(name, console, "a reset", screen=(self._ours[1], self._theirs[1]))

    def step(self, codes: Any) -> bool:
        """Give `codes` to every emulator's `play`, and return whether the game is over."""
        total, played, over, before = 0, 0, False, np.empty_like(self._theirs[1])
        for frame in range(len(codes)):
            if over and self._seats > 1:
                break
            self.ale.screen(before)
            outcome = reward, frames, over = self.ale.play(codes[frame : frame + 1], self._theirs)
            total, played, self.frames = total + reward, played + frames, self.frames + frames
            self._play_consoles("drawing", codes[frame : frame + 1], outcome, self._theirs)
        shown = self._theirs[1]
        screens = np.stack([shown if over or len(codes) == 1 else before, shown])
        self._play_consoles("skipping", codes, (total, played, over), screens)
        return over

    def play_randomly(self, frames: int, seed: int, reset: bool = True) -> None:
        """Play `frames` frames, in whole steps, of random actions out of all 18, after any reset.

        Play stops sooner if games are so short that the resets alone take about `frames` frames.
        """
        rng, game_steps, until = random.Random(seed), 0, self.frames + frames
        codes = np.zeros((FRAMES_PER_STEP, self._seats), np.uint8)
        most_resets = self.resets + frames // _RESET_FRAMES + 2
        if reset:
            self.restart()
        # In some modes a game is over as soon as it begins, and `self.frames` never grows. The
        # bound on resets ends the loop then.
        while self.frames < until and self.resets < most_resets:
            for seat in range(self._seats):
                if rng.random() < 0.5:
                    choices = rng.choice([self.ale.minimal_actions, range(len(NAMES))])
                    codes[:, seat] = rng.choice(choices)
            game_steps += 1
            over = self.step(codes if self._seats > 1 else codes.tobytes())
            if over or game_steps == _MAX_STEPS_PER_GAME:
                self.restart()
                game_steps = 0

    def _play_consoles(
        self, way: str, codes: Any, outcome: tuple[Any, ...], screens: np.ndarray
    ) -> None:
        """Play `codes` on the consoles of one way, and compare with ALE's results."""
        for name, console in self.consoles.items():
            if name.endswith(way):
                reward, frames, over = console.play(codes, self._ours)
                self._compare(
                    name,
                    console,
                    " and ".join(NAMES[code] for code in bytes(codes[-1:])),
                    reward=(reward, outcome[0]),
                    frame_count=(frames, outcome[1]),
                    game_over=(over, outcome[2]),
                    screen=(self._ours, screens),
                )

    def _compare(self, name: str, console: Emulator, cause: str, **pairs: tuple[Any, Any]) -> None:
        """Compare the RAM, lives, frame number and each (console's, ALE's) pair of values."""
        console.ram(self._rams[0])
        self.ale.ram(self._rams[1])
        pairs = {"RAM": (self._rams[0], self._rams[1]), **pairs}
        pairs["lives"] = console.lives(), self.ale.lives()
        pairs["frame_number"] = console.frame_number(), self.ale.frame_number()
        if self._seats > 1:
            pairs["list_of_seats_alive"] = cast(MultiAgentEmulator, console).alive, self.ale.alive
        for what, (ours, theirs) in pairs.items():
            if _comparable(ours) != _comparable(theirs):
                at = tuple(np.argwhere(np.atleast_1d(ours != theirs))[0].tolist())
                ours, theirs = (np.atleast_1d(each)[at] for each in (ours, theirs))
                place = {"RAM": f" at byte {at[0]}", "screen": f" at row and column {at[-2:]}"}
                raise DifferenceError(
                    f"After frame {self.frames:,} ({cause}), the {what.replace('_', ' ')}"
                    f"{place.get(what, '')} is {ours} in the console ({name}) and {theirs} in ALE."
                )


def _comparable(value: Any) -> Any:
    return value.tobytes() if isinstance(value, np.ndarray) else value
