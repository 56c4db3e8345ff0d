"""Generates the code that paints the recorded `scanlines` on a screen, normally once a frame.

Most lines are the same as when this screen was last drawn on. So each line of a screen has a cache
key: the record that it was painted from. A line with the same key is skipped.
"""

from __future__ import annotations

from ctypes import c_uint8, c_uint16, c_uint32

from envwire.atari.console.board import Picture
from envwire.atari.console.chips.video.scanlines import (
    COLOR_LOSS_BYTE,
    PALETTE_WORD,
    VBLANK_BYTE,
    planes_of,
    unpack_change,
)
from envwire.atari.console.machine import (
    HMOVE_BLANK_PIXELS,
    LINE_CLOCKS,
    MAX_LINES,
    WIDTH,
    pixel_at,
)
from envwire.atari.pixels.layout import WORD
from envwire.native.codegen import loop, subroutine, when
from envwire.native.memory import (
    Array,
    Variables,
    View,
    constant_array,
    memset,
    prefetch,
    stack_array,
)
from envwire.native.values import Int, Value, as_bools, as_int, select, splat

_CHUNK = 32  # The number of pixels that one vector operation paints.
_VALID = 1 << 16  # In a cache key, the low plane's spare word is this plus the line's flags.


def resume(console: View) -> None:
    """Count everything before the beam's position as painted."""
    beam = console.beam
    beam.line, beam.painted = pixel_at(console.machine.tia.beam_clock)
    beam.top_line = console.machine.tia.top // LINE_CLOCKS


def clear_keys(screen: View) -> None:
    """Invalidate all cache keys, for a screen whose pixels change outside the painter."""
    memset(screen.keys.address, 0, Picture.keys.size)


@subroutine
def paint(console: View) -> None:
    """Paint all that the beam has passed since the last call."""
    beam, (line, x) = console.beam, pixel_at(console.machine.tia.beam_clock)
    with when((line > beam.line) & (beam.painted != 0), likely=False):
        _paint_part(console, WIDTH)
        beam.line, beam.painted = beam.line + 1, 0
    _paint_lines(console, beam.line, line)
    beam.line = line
    with when(x > beam.painted):
        _paint_part(console, x)
        beam.painted = x


def _paint_lines(console: View, first: Int, stop: Int) -> None:
    """Paint the whole lines whose keys differ. They are listed first, which needs no branch."""
    beam, screen, due = console.beam, console.beam.screen[0], stack_array(c_uint32, MAX_LINES)
    scanlines, local = beam.scanlines, Variables(count=0, source=beam.source)
    with loop(first, stop) as line:
        local.source = source = select(beam.recorded[line] != 0, line, local.source)
        high, low = _key(console, scanlines[source], line)
        old_high, old_low = planes_of(screen.keys[line])
        due[local.count] = source << 16 | line
        local.count += as_int(as_int(high ^ old_high | low ^ old_low != 0) != 0)
    beam.source = local.source
    with loop(0, local.count) as index:
        for x in (0, WIDTH // 2, WIDTH - 1):
            prefetch(screen.pixels.at(((due[index] & 0xFFFF) - beam.top_line) * WIDTH + x))
    with loop(0, local.count) as index:
        line, scanline = due[index] & 0xFFFF, scanlines[due[index] >> 16]
        _paint_line(console, scanline, line)
        high, low = _key(console, scanline, line)
        screen.keys[line].high.store_vector(0, high)
        screen.keys[line].low.store_vector(0, low)


def _key(console: View, scanline: View, line: Int) -> tuple[Value, Value]:
    high, low = planes_of(scanline)
    flags = Array(console.beam.line_flags.address, c_uint16)[line]
    return high, select(as_bools(1 << PALETTE_WORD, 4), splat(flags | _VALID, 4, 64), low)


@subroutine
def _paint_part(console: View, stop: Value) -> None:
    """Paint more of the line `Beam.line`, up to the pixel `stop`."""
    beam, line = console.beam, console.beam.line
    beam.source = select(beam.recorded[line] != 0, line, beam.source)
    _paint_line(console, beam.scanlines[beam.source], line, part=(beam.painted, stop))
    beam.screen[0].keys[line].low[PALETTE_WORD] = 0


def _paint_line(
    console: View, scanline: View, line: Int, part: tuple[Int, Int] | None = None
) -> None:
    """Paint a line, or a range of its pixels, and mark the changed words on the canvas.

    A word here is eight adjacent pixels. The pixel reduction (`atari.pixels`) reads the marks in
    `Canvas.changed` to skip what has not changed.
    """
    beam, starts = console.beam, range(0, WIDTH, _CHUNK)
    screen, flags, palette = beam.screen[0], beam.line_flags[line], scanline.high[PALETTE_WORD]
    edge = constant_array("edge", bytes(WIDTH) + b"\xff" * WIDTH)

    def from_pixel(first: Int, x: int) -> Value:
        """Return a chunk's bytes: 255 from the line's pixel `first` on, and 0 before it."""
        return edge.load_vector(WIDTH + x - first, _CHUNK)

    chunks = {f"at{x}": x for x in starts}
    pixels = Variables(
        palette=palette, **dict(zip(chunks, _colored(scanline, palette), strict=True))
    )
    with loop(0, flags.palette_changes) as index:
        first, byte, value = unpack_change(screen.palette_changes[index][line])
        pixels.palette = pixels.palette & ~(0xFF << 8 * byte) | value << 8 * byte
        for (name, x), new in zip(chunks.items(), _colored(scanline, pixels.palette), strict=True):
            old = getattr(pixels, name)
            setattr(pixels, name, old ^ (old ^ new) & from_pixel(first, x))
    pixels.at0 &= from_pixel(flags.hmove * HMOVE_BLANK_PIXELS, 0)

    row, words = line - beam.top_line, 0
    target = Array(screen.pixels.at(row * WIDTH), c_uint8)
    for name, x in chunks.items():
        difference = (old := target.load_vector(x, _CHUNK)) ^ getattr(pixels, name)
        if part is not None:
            difference &= from_pixel(part[0], x) & ~from_pixel(part[1], x)
        target.store_vector(x, old ^ difference)
        words |= as_int(difference.bitcast(8 * WORD) != 0) << x // WORD
    console.canvas.changed[row] |= words


def _colored(scanline: View, palette: Int) -> list[Value]:
    """Return the pixels of a whole line under one palette, in chunks."""
    lit = select(palette >> 8 * VBLANK_BYTE & 2 == 0, -1, 0)
    shown = (palette | (palette >> 8 * COLOR_LOSS_BYTE & 0xFF) * 0x01010101) & lit
    colors = [splat(shown >> 8 * each, _CHUNK, 8) for each in range(4)]
    planes = [Array(plane.address, c_uint32) for plane in (scanline.high, scanline.low)]
    bits = ([as_bools(plane[at], _CHUNK) for plane in planes] for at in range(WIDTH // _CHUNK))
    return [
        select(high, select(low, colors[3], colors[2]), select(low, colors[1], colors[0]))
        for high, low in bits
    ]
