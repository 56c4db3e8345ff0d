"""Runs a multi-agent Atari game on PettingZoo's own build of ALE, the console's reference.

ale-py has no second player. PettingZoo's env chooses the ROM and the mode. This module then steps
its ALE directly, by PettingZoo's rules, which avoids PettingZoo's RGB copy of every frame.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from envwire.atari.ale.state_check import StateCheck
from envwire.atari.console.machine import Machine
from envwire.atari.console.states import format2, multi_agent1, rng
from envwire.atari.console.states.state import counters_of, format_of, set_counters
from envwire.atari.games import multi_agent, roms
from envwire.atari.games.game import Game
from envwire.atari.games.rom_file import read_rom
from envwire.protocol.rows import RAM_BYTES

_GRAY = (0.2989, 0.587, 0.114)  # The weights of red, green and blue in a gray.


def pettingzoo_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords for PettingZoo's env: the user's `options`, and those that we set."""
    # As in one-player games, the pool's seed affects sticky actions and no-ops, never the emulator.
    fixed = {"seed": rng.SHARED_SEED, "obs_type": "ram"}
    return {"auto_rom_install_path": str(roms.bundled_folder())} | fixed | options


class PettingZooAle:
    """An `emulators.MultiAgentEmulator` on the ALE of a PettingZoo env.

    It writes states in the format of `multi_agent1`. Those hold the RAM and the screen because,
    after a restore, ALE would go on returning the ones that it had before. If `game` describes the
    env, it also reads the console's states.
    """

    kind = "ale"

    def __init__(self, env: Any, game: Game | None) -> None:
        self._game, self._held = game, dict[int, int]()
        self._ale = ale = env.ale
        self._library = library = sys.modules[type(ale).__module__].ale_lib
        self.seat_names = [str(agent) for agent in env.possible_agents]
        width, height = ale.getScreenDims()
        self.screen_shape = (height, width)
        self.minimal_actions = tuple(ale.getMinimalActionSet().tolist())
        md5 = read_rom(Path(env.rom_path)).md5
        self.identity = multi_agent.identity(md5, env.mode, len(self.seat_names))

        # A PAL game's screen has 250 rows or more. In both the PAL and the NTSC palette, each odd
        # entry is the gray version of the even entry before it.
        symbol = "_ZN3ale10PALPaletteE" if height >= 250 else "_ZN3ale11NTSCPaletteE"
        colors = np.array((ctypes.c_uint32 * 256).in_dll(library, symbol))
        self.rgb_palette = (colors[::2, None] >> [16, 8, 0] & 255).astype(np.uint8).repeat(2, 0)
        self.gray_palette = np.floor(self.rgb_palette @ _GRAY + 0.5).astype(np.uint8)
        self.rgb_palette[1::2] = self.gray_palette[1::2, None]

        seats = len(self.seat_names)
        # One buffer holds the alive flags, the RAM and the screen, in the order of a stored state.
        self._visible = np.zeros(seats + RAM_BYTES + height * width, np.uint8)
        alive, self._ram, screen = np.split(self._visible, [seats, seats + RAM_BYTES])
        self.alive, self._screen = alive.view(np.bool_), screen.reshape(height, width)
        self._codes, self._rewards = np.zeros((2, seats), np.intc)
        self._lives = np.zeros(max(seats, len(ale.allLives())), np.intc)
        self._env, self._first_state = env, env.clone_full_state()
        self._check = StateCheck(multi_agent1.split(self._first_state.tobytes()).common)

    def restart(self, fresh: bool) -> None:
        if fresh:
            self._env.restore_full_state(self._first_state)
        self._ale.reset_game()
        self.alive[:] = True
        self._refresh()

    def play(self, codes: Any, screens: np.ndarray, strength: float = 1.0) -> tuple[Any, int, bool]:
        library, ale, alive = self._library, self._ale.obj, self.alive
        chosen, rewards, lives = (a.ctypes.data for a in (self._codes, self._rewards, self._lives))
        total, frames = np.zeros(len(alive)), 0
        for code in codes:
            np.multiply(code, alive, out=self._codes)  # A seat that is not alive plays NOOP.
            self.set_ram(self._held)
            library.actMulti(ale, chosen, rewards)
            total += self._rewards * alive
            frames += 1
            library.lives(ale, lives)
            alive &= (self._lives[: len(alive)] >= 0) & (not library.game_over(ale))
            if not alive.any():
                break
            if frames == len(codes) - 1:
                self._ale.getScreen(screens[0].reshape(-1))
        self._refresh()
        over = not alive.any()
        screens[0 if over or frames == 1 else 1 :] = self._screen
        return total, frames, over

    def _refresh(self) -> None:
        """Copy the screen and the RAM out of ALE."""
        self._library.getScreen(self._ale.obj, self._screen.ctypes.data)
        self._library.getRAM(self._ale.obj, self._ram.ctypes.data)

    def screen(self, out: np.ndarray) -> None:
        out[:] = self._screen

    def ram(self, out: np.ndarray) -> None:
        out[:] = self._ram

    def set_ram(self, values: Mapping[int, int]) -> None:
        for address, value in values.items():
            self._ale.setRAM(address, value)
            self._ram[address] = value

    def hold_ram(self, values: Mapping[int, int]) -> None:
        self._held = dict(values)

    def lives(self) -> int:
        return int(self._ale.lives())

    def frame_number(self) -> int:
        return int(self._ale.getEpisodeFrameNumber())

    def clone(self) -> bytes:
        body: bytes = self._visible.tobytes() + self._env.clone_full_state().tobytes()
        return multi_agent1.with_header(self.identity, body)

    def restore(self, state: bytes) -> None:
        if self._game is not None and not multi_agent1.is_this_format(state):
            return self._restore_from_console(self._game, state)
        body = multi_agent1.body_of(self.identity, state)
        self._env.restore_full_state(self._checked(body[len(self._visible) :]))
        self._visible[:] = np.frombuffer(body, np.uint8, len(self._visible))
        self.alive[:] = self._visible[: len(self.alive)] != 0
        return None

    def _checked(self, saved: bytes) -> np.ndarray:
        """Return a state of ALE as PettingZoo takes it, if it is safe and has this env's mode."""
        same_mode = saved[24:32] == self._first_state[24:32].tobytes()  # And the same difficulty.
        if not (same_mode and self._check.passes(multi_agent1.split(saved).common)):
            raise multi_agent1.refusal()
        return np.frombuffer(saved, np.uint8).copy()

    def _restore_from_console(self, game: Game, state: bytes) -> None:
        """Restore format 2, which stores each screen as the state from which to replay its frame.

        The older frame is replayed first. That also sets the object masks, which ALE cannot load.
        """
        format_of(game, state)
        machine, screens, rng_state = format2.read(game, state)
        twister = rng.packed(rng_state.shared_at(machine.frames, game.seats).shared_twister())

        def for_replay(start: Machine) -> np.ndarray:
            set_counters(start, game.rules, counters_of(start, game.rules) | {"over": 0})
            return self._checked(multi_agent1.for_ale(game, start, twister))

        replays = [(for_replay(s.frame_start), s.action) for s in screens if s.frame_start]
        saved = self._checked(multi_agent1.for_ale(game, machine, twister))
        for start, action in reversed(replays):
            self._env.restore_full_state(start)
            self._ale.act(np.array([*action.to_bytes(game.seats, "little")], np.intc))
        self._refresh()
        self._env.restore_full_state(saved)
        tail, covered = screens[0].tail, screens[0].covered
        self._screen.reshape(-1)[covered:] = bytearray(
            tail.ljust(self._screen.size - covered, b"\0")
        )
        self._ram[:] = machine.memory[:RAM_BYTES]
        self.alive[:] = [not machine.seats_out >> 8 * seat & 1 for seat in range(game.seats)]
