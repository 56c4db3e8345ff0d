"""`ConsoleEmulator`, which gives the console the same interface as ALE, for a worker's back end."""

from __future__ import annotations

import functools

import numpy as np

from envwire.atari.console import palettes, resets
from envwire.atari.console.driver import Driver
from envwire.atari.console.machine import LIVES, RAM_BYTES, WIDTH
from envwire.atari.console.states import format1, format2
from envwire.atari.console.states.rng import RngState
from envwire.atari.console.states.state import State, format_of
from envwire.atari.games.actions import check_codes
from envwire.atari.games.game import Game
from envwire.atari.games.rom_file import Rom, checked_choice


class ConsoleEmulator:
    """An `emulators.Emulator` that runs on the console. It writes format 2, and reads 1 and 2."""

    kind = "console"

    def __init__(
        self,
        rom: Rom,
        mode: int | None = None,
        difficulty: int | None = None,
        driver: Driver | None = None,
    ) -> None:
        name, image, _, game = rom
        assert game is not None
        mode = game.default_mode if mode is None else checked_choice(name, "mode", mode, game.modes)
        if difficulty is not None:
            checked_choice(name, "difficulty", difficulty, game.difficulties)
        self.game, self.driver = game, driver or Driver(game, image)
        self.screen_shape, self.minimal_actions = (game.height, WIDTH), game.actions
        self.rgb_palette, self.gray_palette = palettes.of(game.pal)
        self._ram = np.ctypeslib.as_array(self.driver.machine.memory)[:RAM_BYTES]
        self._rng_state = RngState()
        loaded, self._fresh = _first_states(game, image, mode, difficulty or 0)
        self._load(loaded)

    @property
    def _rng_state(self) -> RngState:
        return RngState(self.driver.console.resets, *self._twister)

    @_rng_state.setter
    def _rng_state(self, rng_state: RngState) -> None:
        console, self._twister = self.driver.console, (rng_state.twister, rng_state.frames)
        console.resets, console.has_env_rng = rng_state.resets, any(self._twister)

    def restart(self, fresh: bool) -> None:
        if fresh:
            self._load(self._fresh)
        else:
            self._rng_state = resets.next_game(self.driver, self._rng_state)

    def play(
        self, codes: bytes, screens: np.ndarray, strength: float = 1.0
    ) -> tuple[int, int, bool]:
        check_codes(codes)
        with self.driver.turning(np.full(len(codes), strength, np.float32)):
            outcome = self.driver.play(codes, observed=True)
        screens[0], screens[1] = self.driver.observed()
        return outcome

    def screen(self, out: np.ndarray) -> None:
        out[:] = self.driver.show()

    def ram(self, out: np.ndarray) -> None:
        out[:] = self._ram

    def lives(self) -> int:
        return int(self.driver.machine.rule_values[LIVES])

    def frame_number(self) -> int:
        return int(self.driver.machine.episode_frames)

    def clone(self) -> bytes:
        state = State(self.driver.machine, self.driver.screens(), self._rng_state)
        return format2.write(self.game, state)

    def restore(self, state: bytes) -> None:
        old = format_of(self.game, state) == format1.VERSION
        self._load(format1.parse(self.game, state)[1] if old else format2.read(self.game, state))

    def _load(self, state: State) -> None:
        self.driver.load(state.machine, state.screens)
        self._rng_state = state.rng_state


@functools.lru_cache(256)
def _first_states(game: Game, image: bytes, mode: int, difficulty: int) -> tuple[State, State]:
    """Return the state after loading the ROM, and the state after the first reset.

    They are cached, so that further envs of the game, and fresh restarts, need not play those
    frames.
    """
    driver = Driver(game, image)

    def copied(rng_state: RngState) -> State:
        state = State(driver.machine, driver.screens(), rng_state)
        return format2.read(game, format2.write(game, state))

    rng_state = resets.power_on(driver, mode, difficulty)
    return copied(rng_state), copied(resets.next_game(driver, rng_state))
