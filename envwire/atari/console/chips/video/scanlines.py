"""Generates the code that records what each scanline shows, for the `painter` to paint later.

A scanline is recorded as two bit planes, which together give each pixel's 2-bit index into
`Tia.colors`. A change to an object replaces the planes from its pixel to the end of its line, and
the whole of the next line. A line without a record is like the line above. So the cost depends on
the number of changes, and not on the number of lines.

A plane is a mask (see `masks`), whose fourth word holds no pixels. In the high plane, that word
holds the "palette" at the start of the line: the four colors, then VBLANK, then `Tia.color_loss`.
Changes to the palette within a line are listed in `Picture.palette_changes`.
"""

from __future__ import annotations

import ctypes
from ctypes import c_uint16, c_uint32

from envwire.atari.console.board import MAX_PALETTE_CHANGES, Scanline
from envwire.atari.console.chips.video import masks
from envwire.atari.console.machine import (
    BALL,
    HBLANK_CLOCKS,
    LINE_CLOCKS,
    MAX_LINES,
    MISSILE_0,
    MISSILE_1,
    PLAYER_0,
    PLAYER_1,
    PLAYFIELD,
    PRIORITY,
    SCORE,
    WIDTH,
    narrow,
)
from envwire.native.codegen import when
from envwire.native.memory import Array, Variables, View, memset
from envwire.native.values import (
    Int,
    Value,
    as_bools,
    as_int,
    bitwise_or,
    in_range,
    minimum,
    select,
    splat,
)

PALETTE_WORD = 3
VBLANK_BYTE, COLOR_LOSS_BYTE = 4, 5  # Their places in a palette.


def resume(console: View) -> None:
    """Forget all records, and record the line that the beam is on."""
    tia, beam = console.machine.tia, console.beam
    for notes in (beam.recorded, beam.line_flags):
        memset(notes.address, 0, MAX_LINES * ctypes.sizeof(notes.kind))
    with when(in_range(tia.hmove_line, 0, MAX_LINES)):
        beam.line_flags[tia.hmove_line].hmove = 1
    palette = Array(tia.colors.address, c_uint32)[0] | (tia.vblank & 2) << 8 * VBLANK_BYTE
    palette |= tia.color_loss << 8 * COLOR_LOSS_BYTE
    high, low = _planes(console, masks.current(console))
    beam.last_record = line = tia.beam_clock // LINE_CLOCKS
    _store(beam.scanlines[line], high.with_lane(PALETTE_WORD, palette), low)
    beam.recorded[line] = 1


def record_objects(console: View, clock: Int, objects: list[Value]) -> None:
    """Record that the six objects have these masks from `clock` on."""
    beam, (high, low) = console.beam, _planes(console, objects)
    is_palette = as_bools(1 << PALETTE_WORD, 4)
    high = select(is_palette, planes_of(beam.scanlines[beam.last_record])[0], high)
    _record(console, clock, high, select(is_palette, 0, low))


def record_palette(console: View, clock: Int, byte: int, value: Int) -> None:
    """Record that one byte of the palette has this value from `clock` on."""
    beam = console.beam
    high, low = planes_of(beam.scanlines[beam.last_record])
    is_changed = as_bools(1 << 8 * PALETTE_WORD + byte, 32)
    high = select(is_changed, splat(value, 32, 8), high.bitcast(8)).bitcast(64)
    line, within = _record(console, clock, high, low)
    with when(within > HBLANK_CLOCKS):
        screen, flags = beam.screen[0], beam.line_flags[line]
        count = minimum(flags.palette_changes, MAX_PALETTE_CHANGES - 1)
        changes, change = screen.palette_changes[count], within - HBLANK_CLOCKS << 16
        change |= byte << 8 | value
        # The list belongs to the line's cache key, which is no longer valid if an entry differs.
        screen.keys[line].low[PALETTE_WORD] *= as_int(changes[line] == change)
        changes[line], flags.palette_changes = change, count + 1


def unpack_change(change: Value) -> tuple[Int, Int, Int]:
    """Return the pixel, the palette's byte and the new value of an entry in `palette_changes`."""
    return change >> 16, change >> 8 & 0xFF, change & 0xFF


def planes_of(scanline: View) -> tuple[Value, Value]:
    return scanline.high.load_vector(0, 4), scanline.low.load_vector(0, 4)


def _store(scanline: View, high: Value, low: Value) -> None:
    scanline.high.store_vector(0, high)
    scanline.low.store_vector(0, low)


def _record(console: View, clock: Int, high: Value, low: Value) -> tuple[Int, Int]:
    """Replace the planes from `clock` on. Return the clock's line, and its place in that line."""
    beam, clock = console.beam, narrow(clock)
    line = clock // LINE_CLOCKS
    passed = masks.passed_at(within := clock - line * LINE_CLOCKS)
    old = planes_of(beam.scanlines[minimum(line, beam.last_record)])
    merged = (was & passed | now & ~passed for was, now in zip(old, (high, low), strict=True))
    _store(beam.scanlines[line], *merged)
    _store(View(beam.scanlines.at(line).offset(ctypes.sizeof(Scanline)), Scanline), high, low)
    Array(beam.recorded.at(line), c_uint16)[0], beam.last_record = 0x0101, line + 1
    return line, within


def _planes(console: View, objects: list[Value]) -> tuple[Value, Value]:
    """Return the masks of the high and the low bit of each pixel's color index.

    This applies the objects' priorities. `first` and `second` are the pixels in the colors of
    players 0 and 1, and `above` those where the playfield or the ball hides the players. In score
    mode, each half of the playfield takes a player's color.
    """
    tia = console.machine.tia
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
