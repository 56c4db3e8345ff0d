"""`Driver`, which allocates one console's memory, and calls the compiled code on it from Python."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
from collections.abc import Iterator, Mapping

import numpy as np

from envwire.atari.console import core, scoring
from envwire.atari.console.board import Board, Console, Picture, make_board
from envwire.atari.console.chips.video import masks
from envwire.atari.console.machine import OVER, SCREEN_BYTES, WIDTH, Machine
from envwire.atari.console.states.state import Screen
from envwire.atari.games.game import Game

_STRIDE = ctypes.sizeof(Picture)
_EMPTY_KEYS = bytes(Picture.keys.size)


def new_board(game: Game, image: bytes) -> Board:
    """Return a new board with the game's rules installed. The ROM is not yet translated."""
    board = make_board(game, image)
    scoring.install(game.rules, board)
    return board


# The board that all consoles of a game share in this process.
board_of = functools.cache(new_board)


class Driver:
    """Owns one `Console` structure and its three screens: two frame buffers and a spare.

    The spare holds a copy of a half-drawn frame for max-pooling, while the next frame continues
    in the same frame buffer.
    """

    def __init__(self, game: Game, image: bytes) -> None:
        self.game, self.image = game, image
        # An anonymous mapping is aligned for vector instructions, and only the touched pages take
        # memory.
        size = 2 * _STRIDE + SCREEN_BYTES
        self._memory = mmap.mmap(-1, size + ctypes.sizeof(Console), mmap.MAP_PRIVATE)
        self.console = console = Console.from_buffer(self._memory, size)
        self.machine, self.address = console.machine, ctypes.addressof(console)
        self.plug_in(board_of(game, image))
        console.beam.patterns = masks.patterns().ctypes.data
        shape = game.height, WIDTH
        screens = [np.ndarray(shape, np.uint8, self._memory, each * _STRIDE) for each in range(3)]
        self._screens = {screen.ctypes.data: screen for screen in screens}
        self._frame_buffers = first, second = tuple(console.frame_buffers)
        first.pixels, second.pixels, console.spare_screen = self._screens
        self._size = game.height * WIDTH

    def plug_in(self, board: Board) -> None:
        """Make this console run on `board`."""
        self.board, self.console.board = board, ctypes.pointer(board)

    def play(self, codes: bytes, observed: bool) -> tuple[int, int, bool]:
        """Play one frame per action code. Return the reward, the frames played, and game over.

        With several seats, `codes` has all the frames of each seat in turn, and the reward is the
        first seat's. If `observed`, the last two frames are drawn, and `observed()` returns them.
        """
        console = self.console
        console.seat_stride = frames = len(codes) // self.game.seats
        core.play(self.address, bytes(codes), frames, observed)
        return console.rewards[0], console.played, bool(self.machine.rule_values[OVER])

    def hold_ram(self, values: Mapping[int, int]) -> None:
        """From now on, set these bytes of RAM, by address, before each frame of `play`."""
        console = self.console
        console.held_count = count = len(values)
        console.held_addresses[:count], console.held_values[:count] = [*values], [*values.values()]

    @contextlib.contextmanager
    def without_held_ram(self) -> Iterator[None]:
        count, self.console.held_count = self.console.held_count, 0
        try:
            yield
        finally:
            self.console.held_count = count

    @contextlib.contextmanager
    def turning(self, strengths: np.ndarray | None) -> Iterator[None]:
        """Within this context, frame `i` of `play` turns the paddle `strengths[i]` times as far.

        `strengths` is float32, or None for full turns.
        """
        if strengths is not None:
            self.console.strengths = strengths.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        try:
            yield
        finally:
            self.console.strengths = None

    def hold(self, action: int, frames: int, scored: bool = True) -> None:
        """Play `frames` frames of one action without advancing the frame numbers, as a reset does.

        If `scored`, the game's rules (reward, lives, game over) run after each frame.
        """
        core.hold(self.address, action, frames, scored)

    def show(self) -> np.ndarray:
        """Draw and return the current screen, and make it both of the observed screens."""
        core.show(self.address)
        return self.observed()[1]

    def observed(self) -> tuple[np.ndarray, np.ndarray]:
        """Return views of the two observed screens: the second-to-last frame, and the last."""
        canvas = self.console.canvas
        return self._screens[canvas.first], self._screens[canvas.second]

    def draw(self, which: int) -> None:
        """Bring the pixels of frame buffer 0 or 1 up to date."""
        core.draw(self.address, which)

    def last_two_frames(self) -> list[np.ndarray]:
        """Draw and return views of the current frame buffer, and of the other."""
        order = self.console.current, 1 - self.console.current
        for which in order:
            self.draw(which)
        return [self._screens[self._frame_buffers[which].pixels] for which in order]

    def screens(self) -> tuple[Screen, Screen]:
        """Return the current and the other frame buffer, in the form that a state stores.

        Each `frame_start` is a view into the console, and is valid only until the next frame.
        """
        shown = self.console.current
        return self._screen(shown), self._screen(1 - shown)

    def load(self, machine: Machine, screens: tuple[Screen, Screen]) -> None:
        """Replace the console's machine and frame buffers."""
        console = self.console
        console.machine, console.current = machine, 0
        self.set_screens(screens)

    def set_screens(self, screens: tuple[Screen, Screen] = (Screen(b""), Screen(b""))) -> None:
        """Replace frame buffers 0 and 1, by default with black screens."""
        for which, (tail, covered, action, frame_start) in enumerate(screens):
            buffer, start = self._frame_buffers[which], which * _STRIDE
            buffer.covered, buffer.action, buffer.stale = covered, action, frame_start is not None
            if frame_start is not None:
                buffer.frame_start = frame_start
            if covered < self._size:
                padded = tail.ljust(self._size - covered, b"\0")
                self._memory[start + covered : start + self._size] = padded
                keys = start + Picture.keys.offset
                self._memory[keys : keys + len(_EMPTY_KEYS)] = _EMPTY_KEYS
                self.console.canvas.first = None  # Forces the next reduction to redo every pixel.

    def _screen(self, which: int) -> Screen:
        buffer, start = self._frame_buffers[which], which * _STRIDE
        covered = buffer.covered
        tail = self._memory[start + covered : start + self._size]
        return Screen(tail, covered, buffer.action, buffer.frame_start) if covered else Screen(tail)
