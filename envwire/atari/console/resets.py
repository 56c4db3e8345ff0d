"""Powers a console on and starts new games, with the same sequence of frames as ALE."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from envwire.atari.console.board import GROUNDED, OPEN, SELECT, Board, make_board
from envwire.atari.console.driver import Driver
from envwire.atari.console.machine import (
    BALL,
    BAR,
    MISSILE_0,
    MISSILE_1,
    NEVER,
    NO_LINE,
    PADDLE_MIN,
    RAM_BYTES,
    Cpu,
    Riot,
    Tia,
)
from envwire.atari.console.states import rng
from envwire.atari.console.states.rng import RngState
from envwire.atari.console.states.state import set_counters
from envwire.atari.games.actions import NOOP, RESET
from envwire.atari.games.cartridges import SLICE_BYTES
from envwire.atari.games.game import PAL_HEIGHT, Game
from envwire.atari.games.menu import select_mode

_WARM_UP_FRAMES, _RESET_FRAMES = 60, 4
_RESET_VECTOR = (0xFFC, 0xFFD)


def power_on(driver: Driver, mode: int, difficulty: int) -> RngState:
    """Bring a new console to the state that ALE has after `loadROM`, and return its `RngState`.

    `mode` and `difficulty` take effect at the next reset.
    """
    game, machine = driver.game, driver.machine
    probe(driver, rng.CONSOLE_SEED if game.seats == 1 else rng.SHARED_SEED)
    # The shared twister is seeded again at this point.
    rng_state = next_game(driver, RngState(resets=-1) if game.seats == 1 else RngState())
    machine.mode, machine.difficulty = mode, difficulty
    if rng.uses_env_rng(game, mode):
        return rng_state._replace(twister=rng.seeded(rng.ENVIRONMENT_SEED), frames=machine.frames)
    return rng_state


def probe(driver: Driver, seed: int) -> None:
    """Do what `loadROM` does to a new console before its reset, with this seed for the hardware."""
    game, machine, board = driver.game, driver.machine, driver.board
    machine.memory[:RAM_BYTES] = rng.first_ram(seed)
    machine.dpc.random, machine.difficulty = 1, game.first_difficulty
    if game.probed:
        driver.plug_in(_probing_board(game, driver.image))
        # A reset's number selects its random draws. `loadROM` resets the hardware three times,
        # numbered -2, -1 and 0. This is reset -2, reset -1 is skipped, and the caller does reset 0.
        _reset_chips(driver, rng.draws_of_reset(game, -2, seed))
        driver.hold(NOOP, _WARM_UP_FRAMES, scored=False)
        driver.plug_in(board)
    machine.mode, machine.difficulty = game.loading_mode, 0
    set_counters(machine, game.rules, game.rules.start(machine.mode))


def next_game(driver: Driver, rng_state: RngState) -> RngState:
    """Start a new game as ALE's `reset_game` does, and return the new `RngState`."""
    game, machine = driver.game, driver.machine
    if game.seats > 1:
        rng_state, menu = rng_state.shared_at(machine.frames, game.seats), Menu(driver)
        start_game(menu, [int(rng_state.shared_twister().random_raw())])
        return rng_state.shared_after(1 + game.seats * menu.acts, machine.frames)
    twister = rng_state.env_rng_after(machine.frames) if rng_state.twister else None
    start_game(Menu(driver, twister), rng.draws_of_reset(game, rng_state.resets + 1))
    if twister is None:
        return RngState(rng_state.resets + 1)
    return RngState(rng_state.resets + 1, rng.packed(twister), machine.frames)


def start_game(menu: Menu, draws: Sequence[int]) -> None:
    """Reset the hardware with these random draws, select the mode, and play the game's opening.

    The RAM survives a reset, so a game may depend on the previous one. No RAM is held meanwhile.
    """
    driver, game, machine = menu.driver, menu.driver.game, menu.driver.machine
    machine.episode_frames = machine.seats_out = 0
    machine.paddles[:] = machine.more_paddles[:] = [(PADDLE_MIN + game.paddle_max) // 2] * 2
    _reset_chips(driver, draws)
    driver.hold(NOOP, _WARM_UP_FRAMES)
    menu.soft_reset()
    menu.start_counters()
    with driver.without_held_ram():
        select_mode(game.menu, machine.mode, menu)
    menu.soft_reset()
    for action in game.opening:
        driver.hold(action, 1)
    for which, buffer in enumerate(driver.console.frame_buffers):
        # A snapshot stores a frame as a starting machine and an action to replay. ALE has no action
        # code for Select, so ALE could not replay a frame in which Select was held. Draw such a
        # frame now, and set `covered = 0` so that snapshots store its pixels instead.
        if buffer.action == SELECT:
            driver.draw(which)
            buffer.covered = 0


@functools.lru_cache(128)
def _probing_board(game: Game, image: bytes) -> Board:
    """Return the board for the first frames, in which ALE detects the TV standard.

    At that time ALE assumes NTSC, and the paddles have no position yet.
    """
    height = 210 if game.pal and game.height == PAL_HEIGHT else game.height
    board = make_board(dataclasses.replace(game, pal=False, height=height), image)
    board.analog_inputs[:] = [OPEN if each == OPEN else GROUNDED for each in board.analog_inputs]
    return board


def _reset_chips(driver: Driver, draws: Sequence[int]) -> None:
    """Reset the CPU, RIOT, TIA and cartridge. `draws` comes from `rng.draws_of_reset`."""
    machine, old = driver.machine, driver.machine.tia
    machine.cycle = machine.start_cycle = machine.dpc.music_cycle = 0
    machine.dpc.phase = 0.0
    machine.riot = Riot(ticks=25 + draws[0] % 75, shift=6)
    machine.memory[RAM_BYTES : RAM_BYTES + len(draws) - 1] = [draw & 0xFF for draw in draws[1:]]
    machine.tia = Tia(
        half_drawn=old.half_drawn, grayed=old.grayed, hmove_line=NO_LINE, vsync_until=NEVER
    )
    for bar in (MISSILE_0, MISSILE_1, BALL):
        machine.tia.shapes[bar] = BAR
    first = driver.game.cartridge.first_slice
    machine.slices[:] = range(first, first + 4)
    low, high = (driver.board.rom[first * SLICE_BYTES + at] for at in _RESET_VECTOR)
    machine.cpu = Cpu(pc=low | high << 8, nz=1, sp=0xFF)
    driver.set_screens()


class Menu:
    """The console's implementation of `games.menu.MenuControls`. Only the first seat acts."""

    def __init__(self, driver: Driver, twister: np.random.MT19937 | None = None) -> None:
        self.driver, self._twister, self.acts = driver, twister, 0

    def start_counters(self) -> None:
        machine, rules = self.driver.machine, self.driver.game.rules
        set_counters(machine, rules, rules.start(machine.mode))

    def memory(self) -> Sequence[int]:
        return bytes(self.driver.machine.memory)

    def press_select(self, frames: int) -> None:
        self.driver.hold(SELECT, frames, scored=False)
        self.driver.hold(NOOP, 1)
        self.driver.machine.frames += 1
        self.driver.machine.episode_frames += 1

    def soft_reset(self) -> None:
        self.driver.hold(RESET, _RESET_FRAMES)

    def act(self, action: int) -> None:
        self.driver.play(action.to_bytes(self.driver.game.seats, "little"), observed=False)
        self.acts += 1
        for _ in range(rng.DRAWS_PER_FRAME):
            self.random_word()

    def random_word(self) -> int:
        return 0 if self._twister is None else int(self._twister.random_raw())
