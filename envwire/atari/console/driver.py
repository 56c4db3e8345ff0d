"""One console's memory, and the calls of compiled code on it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
from collections.abc import Iterator

import numpy as np

from envwire.atari.console import core, scoring
from envwire.atari.console.board import PADDLE_TURN, ROW_KEY_BYTES, Board, Console, make_board
from envwire.atari.console.chips import masks
from envwire.atari.console.machine import OVER, SCREEN_BYTES, WIDTH, Machine
from envwire.atari.console.states.state import Screen
from envwire.atari.games.game import Game

_EMPTY_ROW_KEYS = bytes(SCREEN_BYTES // WIDTH * ROW_KEY_BYTES)
_STRIDE = SCREEN_BYTES + len(_EMPTY_ROW_KEYS)


def new_board(game: Game, image: bytes) -> Board:
    board = make_board(game, image)
    scoring.install(game.rules, board)
    return board


board_of = functools.cache(new_board)  # The one that this process's consoles of a game share.


class Driver:
    def __init__(self, game: Game, image: bytes) -> None:
        self.game, self.image = game, image
        # Mapped, so that it is aligned for vectors, and only the rows that are drawn take memory.
        self._memory = mmap.mmap(-1, 3 * _STRIDE + ctypes.sizeof(Console), mmap.MAP_PRIVATE)
        self.console = console = Console.from_buffer(self._memory, 3 * _STRIDE)
        self.machine, self.address = console.machine, ctypes.addressof(console)
        self.plug_in(board_of(game, image))
        console.beam.patterns = masks.patterns().ctypes.data
        screens = np.frombuffer(self._memory, np.uint8, 3 * _STRIDE).reshape(3, -1, WIDTH)[
            :, : game.height
        ]
        self._screens = {screen.ctypes.data: screen for screen in screens}
        self._frame_buffers = first, second = tuple(console.frame_buffers)
        first.pixels, second.pixels, console.spare_screen = self._screens
        self._size = game.height * WIDTH

    def plug_in(self, board: Board) -> None:
        self.board, self.console.board = board, ctypes.pointer(board)

    def play(self, codes: bytes, observed: bool) -> tuple[int, int, bool]:
        """Return the reward, the frames played, and whether the game is over."""
        core.play(self.address, bytes(codes), len(codes), observed)
        return self.console.reward, self.console.played, bool(self.machine.rule_values[OVER])

    @contextlib.contextmanager
    def turning(self, strengths: np.ndarray | None) -> Iterator[None]:
        """Meanwhile, each frame turns the paddle by its float32 share of the usual."""
        if strengths is not None:
            turns = (strengths * PADDLE_TURN).astype(np.int32)
            self.console.turns = turns.ctypes.data_as(ctypes.POINTER(ctypes.c_int32))
        try:
            yield
        finally:
            self.console.turns = None

    def hold(self, action: int, frames: int, scored: bool = True) -> None:
        core.hold(self.address, action, frames, scored)

    def show(self) -> np.ndarray:
        """Return the screen that is now shown, and make it both of the observed ones."""
        core.show(self.address)
        return self.observed()[1]

    def observed(self) -> tuple[np.ndarray, np.ndarray]:
        canvas = self.console.canvas
        return self._screens[canvas.first], self._screens[canvas.second]

    def draw(self, which: int) -> None:
        core.draw(self.address, which)

    def screens(self, in_pixels: bool = False) -> tuple[Screen, Screen]:
        """Their origins are views, which last until the next frame."""
        shown = self.console.current
        return self._screen(shown, in_pixels), self._screen(1 - shown, in_pixels)

    def load(self, machine: Machine, screens: tuple[Screen, Screen]) -> None:
        console = self.console
        console.machine, console.current = machine, 0
        self.set_screens(screens)

    def set_screens(self, screens: tuple[Screen, Screen] = (Screen(b""), Screen(b""))) -> None:
        for which, (tail, covered, action, frame_start) in enumerate(screens):
            buffer, start = self._frame_buffers[which], which * _STRIDE
            buffer.covered, buffer.action, buffer.stale = covered, action, frame_start is not None
            if frame_start is not None:
                buffer.frame_start = frame_start
            if covered < self._size:
                self._memory[start + covered : start + self._size] = tail.ljust(
                    self._size - covered, b"\0"
                )
                self._memory[start + SCREEN_BYTES : start + _STRIDE] = _EMPTY_ROW_KEYS
                self.console.canvas.first = None  # So that all of it counts as changed.

    def _screen(self, which: int, in_pixels: bool) -> Screen:
        buffer, start = self._frame_buffers[which], which * _STRIDE
        if in_pixels:
            self.draw(which)
        covered = 0 if in_pixels else buffer.covered
        tail = self._memory[start + covered : start + self._size]
        return Screen(tail, covered, buffer.action, buffer.frame_start) if covered else Screen(tail)
