"""The game in an `ALEInterface`: the console, and what ALE does around its emulator in each frame.

Importing this module loads the console's machine code.
"""

from __future__ import annotations

import dataclasses
import functools
import time
from typing import Any

import ale_py
import numpy as np

from envwire.atari.console import core, resets
from envwire.atari.console.driver import Driver
from envwire.atari.console.machine import LIVES, OVER, PADDLE_MIN, RAM_BYTES
from envwire.atari.console.states import format2, rng
from envwire.atari.console.states.state import Screen, State, format_of, out_of_range
from envwire.atari.console.translator.background import translator_of
from envwire.atari.games.actions import NAMES, NOOP, RESET
from envwire.atari.games.game import PADDLE_MAX, Game
from envwire.compat.ale.screens import Screens, checked_buffer
from envwire.compat.ale.sticky import Draws, threshold_of
from envwire.protocol import checks
from envwire.protocol.errors import UsageError
from envwire.protocol.messages import MAX_STRENGTH

# The argument of `core.play` for each action. ALE plays an agent's RESET as NOOP.
_CODES = {code: bytes([code]) for code in range(len(NAMES))} | {RESET: bytes([NOOP])}
_NO_SCREENS = Screen(b""), Screen(b"")
_NEVER = 2**31


class LoadedGame:
    """A console after `loadROM`, with the values that `settings` have at that time."""

    def __init__(self, game: Game, image: bytes, settings: ale_py.ALEInterface) -> None:
        if game.paddle_max != PADDLE_MAX:
            settings.setInt("paddle_max", game.paddle_max)  # ALE's own setting changes too.
        if (paddle_max := settings.getInt("paddle_max")) not in (-1, game.paddle_max):
            game = _with_paddle_max(
                game, checks.integer("paddle_max", paddle_max, PADDLE_MIN, 2**30)
            )
        self.game, self._translator = game, translator_of(game, image)
        self._driver = driver = Driver(game, image)
        self.machine, self.rule_values = driver.machine, driver.machine.rule_values
        self.ram = np.ctypeslib.as_array(driver.machine.memory)[:RAM_BYTES]
        self.screens = Screens(driver, settings.getBool("color_averaging"))
        self._address, self._rewards = driver.address, driver.console.rewards

        seed = settings.getInt("random_seed")
        self._draws = Draws(rng.seeded(int(time.time()) if seed == -1 else seed))
        self._sticky_below = threshold_of(settings.getFloat("repeat_action_probability"))
        self._frames = range(max(settings.getInt("frame_skip"), 1))
        self._reward_range = settings.getInt("reward_min"), settings.getInt("reward_max")
        cap = settings.getInt("max_num_frames_per_episode")
        self._frame_cap, self._fewest_lives = cap if cap > 0 else _NEVER, -_NEVER
        self._code, self._strength = _CODES[NOOP], 1.0  # What a sticky frame repeats.

        self._hardware_seed, self._resets = settings.getInt("system_random_seed"), -1
        resets.probe(driver, self._hardware_seed)
        self.reset()
        if settings.getBool("truncate_on_loss_of_life"):
            lives = game.full_lives
            self._fewest_lives = self.rule_values[LIVES] if lives is None else lives

    def act(self, action: Any, strength: float) -> int:
        try:  # An enum member's `_value_` is far faster to read than its `value`.
            code = _CODES[getattr(action, "_value_", action)]
        except (KeyError, TypeError):
            code = _CODES[checks.integer("An action", action, 0, len(NAMES) - 1)]
        if strength != 1.0 and not 0 <= strength <= MAX_STRENGTH:
            raise UsageError(f"paddle_strength goes from 0 to {MAX_STRENGTH:g}, not {strength}.")
        if self._translator.waiting:
            self._translator.poll()
        total, draws, values = 0, self._draws.left, self.rule_values
        for _ in self._frames:
            if len(draws) < rng.DRAWS_PER_FRAME:
                self._draws.fill()
            if draws.pop() >= self._sticky_below:
                self._code, self._strength = code, strength
            draws.pop()  # The second player's.
            if values[OVER] or self.is_truncated():
                continue
            if self._strength == 1.0:
                core.play(self._address, self._code, 1, 0)
            else:
                with self._driver.turning(np.array([self._strength], np.float32)):
                    core.play(self._address, self._code, 1, 0)
            total += self._rewards[0]
        low, high = self._reward_range
        return low if total < low else high if total > high else total

    def is_truncated(self) -> bool:
        capped: bool = self.machine.episode_frames >= self._frame_cap
        return capped or self.rule_values[LIVES] < self._fewest_lives

    def reset(self) -> None:
        self._resets += 1
        self._driver.console.edited_frame = 0
        draws = rng.draws_of_reset(self.game, self._resets, self._hardware_seed)
        resets.start_game(_StickyMenu(self), draws)

    def write_ram(self, address: int, value: int) -> None:
        console = self._driver.console
        self.ram[address] = console.edited_byte = value
        console.edited_frame = self.machine.frames + 1

    def read_ram(self, out: np.ndarray | None) -> np.ndarray | None:
        if out is None:
            return self.ram.copy()
        checked_buffer(out, (RAM_BYTES,))[:] = self.ram
        return None

    def clone(self, include_rng: bool) -> bytes:
        twister = self._draws.state() if include_rng else b""
        rng_state = rng.RngState(self._resets, twister, self.machine.frames if twister else 0)
        return format2.write(self.game, State(self.machine, _NO_SCREENS, rng_state))

    def restore(self, stored: bytes) -> None:
        if format_of(self.game, stored) != format2.VERSION:
            raise out_of_range()
        machine, _, rng_state = format2.read(self.game, stored)
        self._driver.console.machine, self._resets = machine, rng_state.resets
        self._driver.console.edited_frame = 0
        if rng_state.twister:
            self._draws.restore(rng_state.twister)


class _StickyMenu(resets.Menu):
    """A reset's menu, whose actions are sticky and repeated like an agent's, as in ALE."""

    def __init__(self, game: LoadedGame) -> None:
        super().__init__(game._driver)
        self._game = game

    def start_counters(self) -> None:
        super().start_counters()
        # ALE counts all lives until a frame shows otherwise, so the menu's first act is played.
        values = self._game.rule_values
        values[LIVES] = max(values[LIVES], self._game._fewest_lives)

    def soft_reset(self) -> None:
        super().soft_reset()
        self._game._code = _CODES[NOOP]

    def act(self, action: int) -> None:
        self._game.act(action, 1.0)

    def random_word(self) -> int:
        if not (draws := self._game._draws).left:
            draws.fill()
        return draws.left.pop()


@functools.cache
def _with_paddle_max(game: Game, paddle_max: int) -> Game:
    return dataclasses.replace(game, paddle_max=paddle_max)
