"""`ConsoleEmulator`, which gives the console the same interface as ALE, for a worker's back end."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from envwire.atari.console import palettes, resets
from envwire.atari.console.driver import Driver
from envwire.atari.console.machine import LIVES, MAX_SEATS, RAM_BYTES, WIDTH
from envwire.atari.console.states import format1, format2, multi_agent1
from envwire.atari.console.states.rng import RngState
from envwire.atari.console.states.state import State, format_of
from envwire.atari.games import multi_agent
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
        console = self.driver.console
        return RngState(console.resets, self._twister, console.rng_frames)

    @_rng_state.setter
    def _rng_state(self, rng_state: RngState) -> None:
        console = self.driver.console
        console.resets, self._twister, console.rng_frames = rng_state
        console.has_twister = bool(rng_state.twister)

    def restart(self, fresh: bool) -> None:
        if fresh:
            self._load(self._fresh)
        else:
            self._rng_state = resets.next_game(self.driver, self._rng_state)

    def play(self, codes: Any, screens: np.ndarray, strength: float = 1.0) -> tuple[Any, int, bool]:
        check_codes(codes)
        with self.driver.turning(np.full(len(codes), strength, np.float32)):
            outcome = self.driver.play(codes, observed=True)
        screens[0], screens[1] = self.driver.observed()
        return outcome

    def screen(self, out: np.ndarray) -> None:
        out[:] = self.driver.show()

    def ram(self, out: np.ndarray) -> None:
        out[:] = self._ram

    def set_ram(self, values: Mapping[int, int]) -> None:
        self._ram[list(values)] = list(values.values())

    def hold_ram(self, values: Mapping[int, int]) -> None:
        self.driver.hold_ram(values)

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


class MultiAgentConsole(ConsoleEmulator):
    """An `emulators.MultiAgentEmulator` that runs on the console."""

    def __init__(self, rom: Rom) -> None:
        super().__init__(rom)
        game = self.game
        # PettingZoo's ALE gives an odd index the same gray as the even one before it.
        self.gray_palette = self.rgb_palette[1::2, 0].repeat(2)
        self.seat_names = multi_agent.seat_names(game.seats)
        self.identity = multi_agent.identity(game.md5, game.default_mode, game.seats)

    @property
    def alive(self) -> np.ndarray:
        out = self.driver.machine.seats_out.to_bytes(MAX_SEATS, "little")
        return np.equal(np.frombuffer(out, np.uint8, self.game.seats), 0)

    def play(self, codes: Any, screens: np.ndarray, strength: float = 1.0) -> tuple[Any, int, bool]:
        seats = self.game.seats
        by_seat = codes * seats if isinstance(codes, bytes) else codes.T.tobytes()
        _, played, over = super().play(by_seat, screens)
        return np.array(self.driver.console.rewards[:seats], np.float64), played, over

    def restore(self, state: bytes) -> None:
        if multi_agent1.is_this_format(state):
            return self._load(multi_agent1.read(self.game, state))
        format_of(self.game, state)
        return self._load(format2.read(self.game, state))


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
