"""Compiled code that draws what the video chip, the TIA, shows: 32 pixels at a time.

It works on ALE's own chip, and leaves it and the frame buffer exactly as ALE would. That includes
some pixels past the beam, which stay on the screen if the frame ends there.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from ctypes import c_uint16, c_uint32
from typing import Any

from envwire.atari.ale import ale_layout
from envwire.native.codegen import Array, Code, Value, Variable, members

LINE_CLOCKS, LINE_PIXELS = 228, 160
P0, M0, P1, M1, BALL, PLAYFIELD, _SCORE, _PRIORITY = (1 << bit for bit in range(8))
_MASK_OF = {BALL: 0, M0: 1, M1: 2, P0: 3, P1: 4, PLAYFIELD: 5}
_LANES = 32  # A line is five whole vectors, so nothing outside it is touched.
_BLANKED_PIXELS = 8

# With these shown, ALE fills four pixels at once where no object can be, even past the beam.
_OBJECTS = (P0, P1, M0, M1, BALL)
_IN_FOURS = (PLAYFIELD, *_OBJECTS, P0 | P1, M0 | M1, BALL | M0, BALL | M1, BALL | P1)
_IN_FOURS_UNLESS_SCORE = (PLAYFIELD | P0, PLAYFIELD | P1, PLAYFIELD | BALL)


class Chip:
    """The TIA at `address`, for the function `code`."""

    def __init__(self, code: Code, address: Value) -> None:
        self.code, self.address, self.tia = code, address, members(address, ale_layout.Tia)

    def table(self, name: str) -> Value:
        return self.code.symbol(ale_layout.mangled("TIA", name))

    def _aim(self, bit: int, table: str, forms: int, form: Value, position: Value) -> None:
        """Choose an object's mask. A table has each form at four alignments, twice in a row."""
        row = self.table(table) + ((position & 3) * forms + form) * 2 * LINE_PIXELS
        self.tia.masks[_MASK_OF[bit]] = row + LINE_PIXELS - (position & 0xFC)

    def aim_players(self) -> None:
        for n, bit in enumerate((P0, P1)):
            self._aim(bit, "ourPlayerMaskTable", 16, self.tia.copies[n] & 7, self.tia.positions[n])

    def aim_missiles_and_ball(self) -> None:
        tia = self.tia
        for n, bit in enumerate((M0, M1)):
            form = (tia.copies[n] & 7) * 4 + (tia.copies[n] >> 4 & 3)
            self._aim(bit, "ourMissleMaskTable", 32, form, tia.positions[2 + n])
        self._aim(BALL, "ourBallMaskTable", 4, tia.control >> 4 & 3, tia.positions[4])


def write_draw_to(module: Any) -> Code:
    """Write `draw_to(tia, clock)`, for a clock past the beam and within the display."""
    code = Code(module, "draw_to", 2, "noinline")
    _Beam(code, code.arguments[0], _write_draw_objects(module)).advance(code.arguments[1])
    return code


def _write_draw_objects(module: Any) -> Code:
    """Write `draw_objects(tia, line, start, stop)`. It stands apart for its many registers."""
    code = Code(module, "draw_objects", 4, "noinline")
    _Painter(code, code.arguments[0]).objects(*code.arguments[1:])
    code.give()
    return code


class _Painter(Chip):
    """Pixels `start` to `stop` of the line at the address `line`."""

    def fill(self, line: Value, start: Value, stop: Value, color: Value) -> None:
        self._paint(line, start, stop, lambda *_: color.spread(_LANES))

    def playfield(self, line: Value, start: Value, stop: Value) -> None:
        back, score = self.tia.colors[0].spread(_LANES), self.tia.order & _SCORE != 0
        covers, color = self._playfield_at(), self._playfield_color_at(score)
        stop = self._overshoot(start, stop, ())
        self._paint(line, start, stop, lambda x, _: covers(x).pick(color(x), back))

    def objects(self, line: Value, start: Value, stop: Value) -> None:
        code, tia = self.code, self.tia
        stop = self._overshoot(start, stop, _OBJECTS)
        back, field, first, second = (tia.colors[n].spread(_LANES) for n in range(4))
        priority = tia.order & _PRIORITY != 0
        score = (tia.order & _SCORE != 0) & ~priority  # Priority wins, but only beside an object.
        covers, field_color = self._playfield_at(), self._playfield_color_at(score)
        masks = {bit: tia.masks[_MASK_OF[bit]] for bit in _OBJECTS}
        graphics = {P0: tia.graphics[0], P1: tia.graphics[1]}
        graphics |= {bit: (tia.shown & bit != 0).number() for bit in (M0, M1, BALL)}

        def pixels(x: Value, inside: Value) -> Value:
            lit = {
                bit: code.load_vector(masks[bit] + x, _LANES) & bits.spread(_LANES)
                for bit, bits in graphics.items()
            }
            covered = covers(x)
            color = covered.pick(field_color(x), back)
            anything = functools.reduce(operator.or_, lit.values()) != 0
            with code.when((anything & inside).number() == 0):
                self._store(line + x, inside, color)
                code.jump(self._painted)
            hit: dict[int, Value] = {bit: each != 0 for bit, each in lit.items()}
            hit[PLAYFIELD] = covered
            self._collide({bit: (each & inside).number() for bit, each in hit.items()})
            color = (hit[BALL] & ~covered).pick(field, color)
            hidden: Value = (hit[BALL] | covered) & (priority.number().spread(_LANES) != 0)
            # The left half of a score is as good as player 0.
            scored = (
                covered & ~self._from(LINE_PIXELS // 2, x) & (score.number().spread(_LANES) != 0)
            )
            color = ((hit[P1] | hit[M1]) & ~hidden & ~scored).pick(second, color)
            return ((hit[P0] | hit[M0]) & ~hidden).pick(first, color)

        self._paint(line, start, stop, pixels)

    def _from(self, column: Value | int, x: Value) -> Value:
        """Return which pixels of the vector at `x` are at `column` or later."""
        edge = self.code.table("edge", bytes(LINE_PIXELS) + b"\xff" * LINE_PIXELS) + LINE_PIXELS
        return self.code.load_vector(edge - column + x, _LANES) < 0

    def _paint(
        self, line: Value, start: Value, stop: Value, pixels: Callable[[Value, Value], Value]
    ) -> None:
        with self.code.loop(start & -_LANES, stop, _LANES) as x:
            self._painted, inside = self.code.label(), self._from(start, x) & ~self._from(stop, x)
            self._store(line + x, inside, pixels(x, inside))
            self.code.place(self._painted)

    def _store(self, address: Value, inside: Value, colors: Value) -> None:
        self.code.store(address, inside.pick(colors, self.code.load_vector(address, _LANES)))

    def _playfield_at(self) -> Callable[[Value], Value]:
        bits, pattern = self.tia.masks[_MASK_OF[PLAYFIELD]], self.tia.playfield.spread(_LANES, 32)
        return lambda x: self.code.load_vector(bits + x * 4, _LANES, 32) & pattern != 0

    def _playfield_color_at(self, score: Value) -> Callable[[Value], Value]:
        colors = self.tia.colors
        left, right = (score.pick(colors[n], colors[1]).spread(_LANES) for n in (2, 3))
        return lambda x: self._from(LINE_PIXELS // 2, x).pick(right, left)

    def _overshoot(self, start: Value, stop: Value, objects: tuple[int, ...]) -> Value:
        code, tia, end = self.code, self.tia, Variable(self.code, stop)
        anyhow = sum(1 << shown for shown in _IN_FOURS)
        unless_score = anyhow + sum(1 << shown for shown in _IN_FOURS_UNLESS_SCORE)
        group = stop & -4
        with code.when((group != stop) & (group >= start)):
            fours = (tia.order & _SCORE != 0).pick(anyhow, unless_score) >> (tia.shown & 63) & 1
            near = code.value(0)
            for bit in objects:
                mask = Array(tia.masks[_MASK_OF[bit]] + group, c_uint32)[0]
                near |= (tia.shown & bit != 0).pick(mask, 0)
            end.set(((fours != 0) & (near == 0)).pick(group + 4, stop))
        return end.get()

    def _collide(self, lanes: dict[int, Value]) -> None:
        """Latch the pairs that share a pixel. `lanes` has one bit per pixel."""
        once = twice = self.code.value(0)
        for each in lanes.values():
            once, twice = once | each, twice | once & each
        with self.code.when(twice != 0, False):
            latches = Array(self.table("ourCollisionTable"), c_uint16)
            met = (
                (lanes[one] & lanes[other] != 0).pick(latches[one | other], 0)
                for one in lanes
                for other in lanes
                if one < other
            )
            self.tia.collisions = functools.reduce(operator.or_, met, self.tia.collisions)


class _Beam(_Painter):
    def __init__(self, code: Code, address: Value, draw_objects: Code) -> None:
        super().__init__(code, address)
        self._draw_objects = draw_objects

    def advance(self, goal: Value) -> None:
        code, tia = self.code, self.tia
        fresh = Variable(code, 0)  # Whether we have begun this line, and nothing blanks it.
        code.place(again := code.label())
        wanted, left = goal - tia.drawn_to_clock, tia.line_clocks_left
        # A line that is drawn to its very end stays open until the beam moves on.
        ends_line, clocks = wanted > left, wanted.at_most(left)
        tia.drawn_to_clock += clocks
        tia.line_clocks_left = ends_line.pick(LINE_CLOCKS, left - clocks)
        begin = LINE_PIXELS - left  # Negative before the line's first pixel.
        start, stop = begin.at_least(0), begin + clocks
        line = tia.cursor - start
        with code.when(stop > start):
            tia.cursor = line + stop
            self._draw(line, start, stop)
        first = start.at_most(stop)
        with code.when((tia.blanking != 0) & (first < _BLANKED_PIXELS)):
            self.fill(line, start, start + _BLANKED_PIXELS - first, code.value(0))
            tia.blanking = stop < _BLANKED_PIXELS
        with code.when(~ends_line):
            code.give()
        with code.either(fresh.get() != 0) as (alike, other):
            with alike:
                self._repeat(line, goal)
            with other:
                halves = self.table("ourPlayfieldTable") + (tia.control & 1) * 4 * LINE_PIXELS
                tia.masks[_MASK_OF[PLAYFIELD]] = halves
                self.aim_players()
                fresh.set((tia.blanking == 0).number())
        code.jump(again)

    def _draw(self, line: Value, start: Value, stop: Value) -> None:
        code, tia, done = self.code, self.tia, self.code.label()
        dark = tia.vblank & 2 != 0
        with code.when(dark | (tia.shown == 0)):
            self.fill(line, start, stop, dark.pick(0, tia.colors[0]))
            code.jump(done)
        with code.when(tia.shown == PLAYFIELD):
            self.playfield(line, start, stop)
            code.jump(done)
        code.call(self._draw_objects, self.address, line, start, stop)
        code.place(done)

    def _repeat(self, line: Value, goal: Value) -> None:
        """Copy a whole line to those that the beam passes before `goal`."""
        code, tia = self.code, self.tia
        size = (goal - tia.drawn_to_clock - 1) // LINE_CLOCKS * LINE_PIXELS
        with code.when(size > 0):
            pixels = {x: code.load_vector(line + x, _LANES) for x in range(0, LINE_PIXELS, _LANES)}
            with code.loop(tia.cursor, tia.cursor + size, LINE_PIXELS) as copy:
                for x, vector in pixels.items():
                    code.store(copy + x, vector)
            tia.cursor += size
            tia.drawn_to_clock += size // LINE_PIXELS * LINE_CLOCKS
