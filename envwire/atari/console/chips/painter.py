"""Puts the beam's lines on the screen.

A line is first collected as two masks, which give each pixel's index in `Tia.colors`. Each row of a
screen has a note of the masks and colors that it was painted with, and most lines come again.
"""

from __future__ import annotations

from ctypes import c_uint32, c_uint64

from envwire.atari.console.board import ROW_KEY_BYTES
from envwire.atari.console.chips import masks
from envwire.atari.console.machine import (
    BALL,
    HBLANK_CLOCKS,
    HMOVE_BLANK_PIXELS,
    LINE_CLOCKS,
    MISSILE_0,
    MISSILE_1,
    PLAYER_0,
    PLAYER_1,
    PLAYFIELD,
    PRIORITY,
    SCORE,
    SCREEN_BYTES,
    WIDTH,
    pixel_at,
)
from envwire.atari.pixels.layout import WORD
from envwire.native.codegen import if_else, loop, subroutine, when
from envwire.native.memory import Array, Variables, View, constant_array, memset
from envwire.native.values import Int, Value, as_bools, as_int, bitwise_or, maximum, select, splat

_CHUNK = 32  # Pixels that are painted at once.
_SPARE_LANE = 3  # Of a mask. In a note it holds the colors, and is never 0.


def resume(console: View) -> None:
    tia, beam = console.machine.tia, console.beam
    beam.line, beam.painted = pixel_at(tia.beam_clock)
    beam.row = beam.line - tia.top // LINE_CLOCKS


def clear_row_keys(console: View) -> None:
    """Drop the notes of a screen whose pixels are changed in another way."""
    memset(console.beam.screen.at(SCREEN_BYTES), 0, SCREEN_BYTES // WIDTH * ROW_KEY_BYTES)


def collect(console: View) -> None:
    """Take the rest of the line to be what the objects now show."""
    beam, old = console.beam, masks.left_of(_beam_x(console))
    for index, plane in enumerate(_planes(console)):
        beam.planes.store_vector(
            4 * index, beam.planes.load_vector(4 * index, 4) & old | plane & ~old
        )
        beam.next_planes.store_vector(4 * index, plane)


def flush(console: View) -> None:
    """Paint what there is of this line, because a color is about to change."""
    with when((x := _beam_x(console)) > console.beam.painted):
        _paint(console, x)


def _beam_x(console: View) -> Int:
    return maximum(
        console.machine.tia.beam_clock - console.beam.line * LINE_CLOCKS - HBLANK_CLOCKS, 0
    )


def _planes(console: View) -> tuple[Value, Value]:
    """Return the high and the low bit of each pixel's index."""
    tia, objects = console.machine.tia, masks.current(console)
    playfield, control = objects[PLAYFIELD], tia.ctrlpf
    field = playfield | objects[BALL]
    layers = Variables(
        first=objects[PLAYER_0] | objects[MISSILE_0],
        second=objects[PLAYER_1] | objects[MISSILE_1],
        above=splat(0, 4, 64),
    )
    with when(control & (SCORE | PRIORITY) != 0):
        layers.above = field
        with when(control & SCORE != 0):
            alone = bitwise_or(tia.graphics[each] for each in range(PLAYFIELD)) == 0
            with when((control & PRIORITY == 0) | alone):
                layers.first |= playfield & masks.left_of(WIDTH // 2)
                layers.second |= playfield & ~masks.left_of(WIDTH // 2)
                layers.above = splat(0, 4, 64)
    first, second, above = layers.first, layers.second, layers.above
    return (first | second) & ~above, above | ~first & (second | field)


def finish_line(console: View) -> None:
    tia, beam, key = console.machine.tia, console.beam, _row_key(console)
    dimmed = tia.color_loss << 8 | tia.vblank & 2 | 1 | as_int(beam.line == tia.hmove_line) << 2
    colors = Array(tia.colors.address, c_uint32)[0] << 32 | dimmed
    high, low = (
        beam.planes.load_vector(0, 4).with_lane(_SPARE_LANE, colors),
        beam.planes.load_vector(4, 4),
    )
    with if_else(beam.painted == 0) as (whole, in_pieces):
        with (
            whole,
            when(as_int(high ^ key.load_vector(0, 4) | low ^ key.load_vector(4, 4) != 0) != 0),
        ):
            _paint(console, WIDTH)
            key.store_vector(0, high)
            key.store_vector(4, low)
        with in_pieces:
            _paint(console, WIDTH)
    beam.line += 1
    beam.row += 1
    beam.painted = 0
    beam.planes.store_vector(0, beam.next_planes.load_vector(0, 8))


def _row_key(console: View) -> Array:
    return Array(console.beam.screen.at(SCREEN_BYTES + console.beam.row * ROW_KEY_BYTES), c_uint64)


@subroutine
def _paint(console: View, stop: Value) -> None:
    """Paint the line on up to this pixel, and tell the canvas which words that changes."""
    tia, beam = console.machine.tia, console.beam
    start, bits = beam.painted, Array(beam.planes.address, c_uint32)
    lit, loss = select(tia.vblank & 2 == 0, 0xFF, 0), tia.color_loss
    colors = [splat((tia.colors[each] | loss) & lit, _CHUNK, 8) for each in range(4)]
    black_until = select(beam.line == tia.hmove_line, HMOVE_BLANK_PIXELS, 0)
    edge = constant_array("edge", bytes(WIDTH) + b"\xff" * WIDTH)
    row, changes = Array(beam.screen.at(beam.row * WIDTH), edge.kind), Variables(words=0)
    with loop(start & -_CHUNK, stop, _CHUNK) as x:
        high, low = (as_bools(bits[8 * plane + x // _CHUNK], _CHUNK) for plane in range(2))
        new = select(high, select(low, colors[3], colors[2]), select(low, colors[1], colors[0]))
        after_start, after_stop, after_black = (
            edge.load_vector(WIDTH + x - each, _CHUNK) for each in (start, stop, black_until)
        )
        old = row.load_vector(x, _CHUNK)
        difference = (new & after_black ^ old) & after_start & ~after_stop
        row.store_vector(x, old ^ difference)
        changes.words |= as_int(difference.bitcast(8 * WORD) != 0) << x // WORD
    console.canvas.changed[beam.row] |= changes.words
    beam.painted, _row_key(console)[_SPARE_LANE] = stop, 0
