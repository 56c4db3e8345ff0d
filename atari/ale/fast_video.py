"""Compiled code for the registers of the video chip, the TIA.

ALE draws up to the beam at every access. Most accesses change nothing that is seen, so here the
drawing waits for one that does, and is then done in one piece. Only the registers that games write
on most lines are handled here. ALE gets the rest, once the drawing has caught up.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_bool, c_int32, c_uint8
from typing import Any

from envwire.atari.ale import ale_layout
from envwire.atari.ale.fast_drawing import (
    BALL,
    LINE_CLOCKS,
    LINE_PIXELS,
    M0,
    M1,
    P0,
    P1,
    PLAYFIELD,
    Chip,
    write_draw_to,
)
from envwire.native.codegen import Array, Code, Value, Variable

_LINE_CYCLES = LINE_CLOCKS // 3
_NEVER = 2**31 - 1
_WSYNC, _PF0 = 0x02, 0x0D


class Video(Chip):
    """The chip as the processor's function sees it. It counts in that function's `cycles`."""

    def __init__(self, code: Code, address: Value, cycles: Variable) -> None:
        super().__init__(code, address)
        self._cycles, self._draw_to = cycles, write_draw_to(code.function.module)
        self._due = Variable(code, 0)  # The clock up to which ALE would have drawn.
        self._ours_until = Variable(code, 0)  # In cycles.
        delays = ale_layout.symbol(ale_layout.mangled("TIA", "ourPokeDelayTable"))
        self._delays = list((ctypes.c_int16 * 64).from_address(delays))

    def take_over(self) -> None:
        """Go on from ALE, which keeps the starfield and frames that have run too long."""
        tia = self.tia
        self._due.set(tia.drawn_to_clock)
        odd = (tia.starfield != 0) | (tia.drawn_to_clock < tia.first_clock)
        self._ours_until.set(odd.pick(0, (tia.frame_clock + tia.most_lines * LINE_CLOCKS) // 3))

    def catch_up(self) -> None:
        goal = self._due.get().at_most(self.tia.last_clock)
        with self.code.when(self.tia.drawn_to_clock < goal):
            self.code.call(self._draw_to, self.address, goal)

    def read(self, address: Value) -> Value:
        """The system's cycles and bus must be up to date."""
        code, tia, first_clock = self.code, self.tia, self.tia.first_clock
        ours = self._cycles.get() < self._ours_until.get()
        with code.when(ours, True):
            self._reach(self._cycles.get() * 3)
            tia.first_clock = _NEVER  # Which keeps ALE from drawing.
        with code.when(~ours | (address & 8 == 0) | (tia.blanking != 0)):  # 0 to 7 are collisions.
            self.catch_up()
        peek = code.symbol(ale_layout.mangled("TIA", "peek", "t"))
        byte = code.call(peek, self.address, address) & 0xFF
        tia.first_clock = first_clock
        return byte

    def write(self, register: Value, byte: Value, done: Any, to_ale: Any) -> None:
        """Jump to `done`, or to `to_ale` where ALE must take the write, after `catch_up`."""
        code, bind = self.code, functools.partial
        self._byte = byte
        code.jump_if(self._cycles.get() >= self._ours_until.get(), to_ale, False)
        effects: dict[int, Callable[[], None]] = {_WSYNC: self._wait_for_line, 0x1F: self._ball}
        effects |= {0x2A: self._move, 0x2B: self._clear_motions}
        effects |= {0x06 + n: bind(self._color, n) for n in range(4)}
        effects |= {_PF0 + n: bind(self._playfield, n) for n in range(3)}
        effects |= {0x1B + n: bind(self._player, n) for n in range(2)}
        effects |= {0x1D + n: bind(self._missile, n) for n in range(2)}
        # Missile 0's motion, which can start the starfield, is ALE's.
        effects |= {0x20 + n: bind(self._motion, n) for n in (0, 1, 3, 4)}

        def case(register: int) -> None:
            # A write shows some clocks later; one to the playfield, at its next group of pixels.
            delay = self._delays[register]
            lag = (self._line_cycle() + 2 & 3) + 2 if delay < 0 else delay
            self._reach(self._cycles.get() * 3 + lag)
            # What HMOVE blanks ahead of the beam depends on where each piece ends.
            with code.when(self.tia.blanking != 0):
                self.catch_up()
            effects[register]()
            code.jump(done)

        code.switch(register, 64, other := code.label(), {key: bind(case, key) for key in effects})
        code.place(other)
        # ALE's own goal is no earlier, and it draws the few pixels from here to there.
        with code.when(self.tia.blanking == 0):
            self._reach(self._cycles.get() * 3)
        code.jump(to_ale)

    def _reach(self, clock: Value) -> None:
        self._due.set(self._due.get().at_least(clock))

    def _line_cycle(self) -> Value:
        began: Value = self.tia.frame_clock
        return (self._cycles.get() * 3 - began) % LINE_CLOCKS // 3

    def _show(self, shown: Value) -> None:
        with self.code.when(shown != self.tia.shown):
            self.catch_up()
            self.tia.shown = shown

    def _wait_for_line(self) -> None:
        into_line = (self._cycles.get() + (0 - self.tia.frame_clock) // 3) % _LINE_CYCLES
        self._cycles.add((into_line == 0).pick(0, _LINE_CYCLES - into_line))

    def _color(self, n: int) -> None:
        tia, place = self.tia, (2, 3, 1, 0)[n]
        color = (self._byte & 0xFE | tia.loses_color & tia.last_frame_lines) * 0x01010101
        with self.code.when(color != tia.colors[place]):
            self.catch_up()
            tia.colors[place] = color

    def _playfield(self, n: int) -> None:
        tia, (bits, shift) = self.tia, ((0xF, 0), (0xFF, 4), (0xFF, 12))[n]
        new = (self._byte if n else self._byte >> 4) << shift
        pattern = tia.playfield & (0xFFFFF ^ bits << shift) | new
        with self.code.when(pattern != tia.playfield):
            self.catch_up()
            tia.playfield = pattern
            tia.shown = _with(tia.shown, PLAYFIELD, pattern)

    def _player(self, written: int) -> None:
        tia, mirrored = self.tia, Array(self.table("ourPlayerReflectTable"), c_uint8)
        tia.new_graphics[written] = self._byte
        tia.old_graphics[1 - written] = tia.new_graphics[1 - written]
        for n, bit in enumerate((P0, P1)):
            bits = (tia.delayed[n] != 0).pick(tia.old_graphics[n], tia.new_graphics[n])
            drawn = (tia.reflected[n] != 0).pick(mirrored[bits], bits)
            with self.code.when(drawn != tia.graphics[n]):
                self.catch_up()
                tia.graphics[n], tia.shown = drawn, _with(tia.shown, bit, drawn)
        if written:
            tia.old_ball_on = tia.new_ball_on
            self._show_ball()

    def _missile(self, n: int) -> None:
        self.tia.missile_on[n] = on = self._byte >> 1 & 1
        self._show(_with(self.tia.shown, (M0, M1)[n], on & ~self.tia.missile_locked[n]))

    def _ball(self) -> None:
        self.tia.new_ball_on = self._byte >> 1 & 1
        self._show_ball()

    def _show_ball(self) -> None:
        tia = self.tia
        on = (tia.delayed[2] != 0).pick(tia.old_ball_on, tia.new_ball_on)
        self._show(_with(tia.shown, BALL, on))

    def _motion(self, n: int) -> None:
        self.tia.motions[n] = self._byte >> 4

    def _clear_motions(self) -> None:
        for n in range(5):
            self.tia.motions[n] = 0

    def _move(self) -> None:
        tia, cycle = self.tia, self._line_cycle()
        self.catch_up()
        early = Array(self.table("ourHMOVEBlankEnableCycles"), c_bool)[cycle]
        tia.blanking |= tia.may_blank & early
        steps = Array(self.table("ourCompleteMotionTable") + cycle * 64, c_int32)
        for n in range(5):
            moved = tia.positions[n] + steps[tia.motions[n]]
            around = (moved < 0).pick(LINE_PIXELS, (moved >= LINE_PIXELS).pick(-LINE_PIXELS, 0))
            tia.positions[n] = moved + around
        self.aim_players()
        self.aim_missiles_and_ball()
        tia.moved_clock = self._cycles.get() * 3


def _with(shown: Value, bit: int, content: Value) -> Value:
    return shown & ~bit | (content != 0).pick(bit, 0)
