"""Generates the code that paints scanlines into a frame buffer.

While the beam crosses a line, the line is collected as two bit planes. Together they give each
pixel's 2-bit index into `Tia.colors`. The pixels are painted when the line ends, or before a color
changes.

Most lines are the same as two frames ago, when this buffer was last drawn on. So each row of a
buffer has a cache key: the planes and colors that it was painted with. A line with the same key is
skipped.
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

_CHUNK = 32  # The number of pixels that one vector operation paints.
# A mask has four 64-bit words, and its 160 pixels need only three. In a row's cache key, the fourth
# word of the high plane holds the colors and the line's flags. That word is never 0, so storing 0
# there invalidates the key.
_SPARE_LANE = 3


def resume(console: View) -> None:
    """Set the painter's line and row from the beam's position."""
    tia, beam = console.machine.tia, console.beam
    beam.line, beam.painted = pixel_at(tia.beam_clock)
    beam.row = beam.line - tia.top // LINE_CLOCKS


def clear_row_keys(console: View) -> None:
    """Invalidate all row keys, for a screen whose pixels change outside the painter."""
    memset(console.beam.screen.at(SCREEN_BYTES), 0, SCREEN_BYTES // WIDTH * ROW_KEY_BYTES)


def collect(console: View) -> None:
    """Update the planes from the beam's position to the line's end, with the objects' masks."""
    beam, old = console.beam, masks.left_of(_beam_x(console))
    for index, plane in enumerate(_planes(console)):
        passed = beam.planes.load_vector(4 * index, 4) & old
        beam.planes.store_vector(4 * index, passed | plane & ~old)
        beam.next_planes.store_vector(4 * index, plane)


def flush(console: View) -> None:
    """Paint the current line up to the beam, as is needed before a color changes."""
    with when((x := _beam_x(console)) > console.beam.painted):
        _paint(console, x)


def _beam_x(console: View) -> Int:
    clock = console.machine.tia.beam_clock
    return maximum(clock - console.beam.line * LINE_CLOCKS - HBLANK_CLOCKS, 0)


def _planes(console: View) -> tuple[Value, Value]:
    """Return the masks of the high and the low bit of each pixel's color index.

    This applies the objects' priorities. `first` and `second` are the pixels in the colors of
    players 0 and 1, and `above` those where the playfield or the ball hides the players. In score
    mode, each half of the playfield takes a player's color.
    """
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
            only_playfield = bitwise_or(tia.graphics[each] for each in range(PLAYFIELD)) == 0
            with when((control & PRIORITY == 0) | only_playfield):
                layers.first |= playfield & masks.left_of(WIDTH // 2)
                layers.second |= playfield & ~masks.left_of(WIDTH // 2)
                layers.above = splat(0, 4, 64)
    first, second, above = layers.first, layers.second, layers.above
    return (first | second) & ~above, above | ~first & (second | field)


def finish_line(console: View) -> None:
    """Paint the rest of the current line, unless its row key matches, and move to the next line."""
    tia, beam, key = console.machine.tia, console.beam, _row_key(console)
    line_flags = tia.color_loss << 8 | tia.vblank & 2 | 1 | as_int(beam.line == tia.hmove_line) << 2
    colors = Array(tia.colors.address, c_uint32)[0] << 32 | line_flags
    high = beam.planes.load_vector(0, 4).with_lane(_SPARE_LANE, colors)
    low = beam.planes.load_vector(4, 4)
    with if_else(beam.painted == 0) as (whole, in_pieces):
        with whole, when(_words_changed(key, high, low) != 0):
            _paint(console, WIDTH)
            key.store_vector(0, high)
            key.store_vector(4, low)
        with in_pieces:
            _paint(console, WIDTH)
    beam.line += 1
    beam.row += 1
    beam.painted = 0
    beam.planes.store_vector(0, beam.next_planes.load_vector(0, 8))


def _words_changed(key: Array, high: Value, low: Value) -> Int:
    """Return a bit for each 64-bit word in which the planes differ from a row's cache key."""
    return as_int(high ^ key.load_vector(0, 4) | low ^ key.load_vector(4, 4) != 0)


def _row_key(console: View) -> Array:
    return Array(console.beam.screen.at(SCREEN_BYTES + console.beam.row * ROW_KEY_BYTES), c_uint64)


@subroutine
def _paint(console: View, stop: Value) -> None:
    """Paint the current line up to pixel `stop`, and mark the changed words on the canvas.

    A word here is eight adjacent pixels. The pixel reduction (`atari.pixels`) reads the marks in
    `Canvas.changed` to skip what has not changed.
    """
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
