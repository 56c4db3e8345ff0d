"""Generates the code for the TV's beam, which turns TIA registers into collisions and pixels.

The beam is lazy, and lags behind the CPU. It has to follow a register change only while two objects
overlap and may collide, or if an object is due to change at the end of a scanline. Between two
changes all objects are constant, so the whole span is handled at once.

In a frame that is drawn, each change is also recorded in `scanlines`. The `painter` turns those
records into pixels when the frame ends.

Times are in color clocks. `Tia.beam_clock` is the beam's position, and `board.Beam` its working
state.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from envwire.atari.console.board import Scanline
from envwire.atari.console.chips.video import collisions, masks, overdraw, painter, scanlines
from envwire.atari.console.machine import (
    BAR,
    LINE_CLOCKS,
    MAX_LINES,
    MISSILE_0,
    NEVER,
    NO_SHAPE,
    PLAYER_0,
    PLAYER_1,
    PLAYFIELD,
    SKIP_FIRST_COPY,
    WIDTH,
    narrow,
)
from envwire.native.codegen import jump_if, repeat, ret, subroutine, when
from envwire.native.memory import Variables, View, constant_array, stack_array
from envwire.native.values import Bool, Int, Value, as_int, bitwise_or, maximum, minimum, select

_STAR_STEPS = bytes([18, 33, 0, 17])  # Pixels that missile 0 moves left in each starfield phase.


def resume(console: View, screen: Value, with_overdraw: Int) -> None:
    """Rebuild `Beam` from the machine, to play a frame. `screen` is where to draw, or null.

    The enclosing function must not return before the frame ends, as its stack holds the records.
    """
    tia, beam, board = console.machine.tia, console.beam, console.board[0]
    # Keep the beam inside the frame buffer, even if the state came from a forged snapshot.
    tia.top = minimum(tia.top, board.top)
    tia.beam_clock = minimum(maximum(tia.beam_clock, tia.top), board.bottom)
    beam.screen, beam.with_overdraw, beam.bottom = screen, with_overdraw, board.bottom
    # Only a reset leaves the beam above the screen. It then moves by `catch_up` alone.
    beam.last_clock = select(tia.top < board.top, 0, board.bottom)
    beam.idle_until, beam.by_lines, beam.watched = tia.beam_clock, 1, 0
    for each in range(PLAYFIELD + 1):
        masks.update(console, each)
    with when(is_drawing(console)):
        beam.scanlines = stack_array(Scanline, MAX_LINES).address
        scanlines.resume(console)
        painter.resume(console)
    watch_all(console, 0)


def position(console: View, clock: Int) -> Int:
    """Return where the beam is once it has caught up with `clock`. It never moves back."""
    return maximum(console.machine.tia.beam_clock, minimum(clock, console.beam.last_clock))


def sync(console: View, clock: Int) -> None:
    """Catch up, if necessary, before a change that takes effect at `clock`.

    Call `object_changed` or `palette_changed` after the change.
    """
    with when(clock > console.beam.idle_until):
        catch_up(console, clock)


def after_sync(change: Callable[..., None]) -> Callable[..., Value]:
    """Like `subroutine`, for `change(console, value, clock)`, but call `sync` first.

    The rare case that calls `catch_up` is a subroutine of its own. The common case then makes
    no call that returns to it, and so need not save any registers. Outside of the screen's lines,
    `change` may get an earlier clock, with the same `position`.
    """

    @subroutine
    @functools.wraps(change)
    def body(console: View, value: Value, clock: Value, *, late: bool = False, **rest: int) -> None:
        if late:
            catch_up(console, clock)
            ret(body(console, value, minimum(clock, console.beam.idle_until), **rest))
            return
        with when(clock > console.beam.idle_until, likely=False):
            ret(body(console, value, clock, late=True, **rest))
        change(console, value, clock, **rest)

    return body


@subroutine
def object_changed(console: View, clock: Value, *, which: int) -> None:
    """Update an object's mask after a change at `clock`, and wake the beam if it may collide."""
    masks.update(console, which)
    _masks_changed(console, clock, which)


def _masks_changed(console: View, clock: Int, *changed: int) -> None:
    objects = masks.current(console)
    with when(collisions.watch(console, objects, *changed), likely=False):
        _wake(console, clock)
    with when(is_drawing(console)):
        scanlines.record_objects(console, position(console, clock), objects)


def objects_moved(console: View, clock: Int, moved: Int) -> None:
    """Like `object_moved`, for each movable object whose bit is set in `moved`.

    This code may return from the enclosing subroutine, so it must come last there.
    """
    graphics = console.machine.tia.graphics
    visible = moved & bitwise_or(as_int(graphics[each] != 0) << each for each in range(PLAYFIELD))
    with when(visible == 0):
        ret()
    for each in range(PLAYFIELD):
        with when(visible == 1 << each):
            ret(object_changed(console, clock, which=each))
    for each in range(PLAYFIELD):
        masks.update(console, each)
    _masks_changed(console, clock, *range(PLAYFIELD))


def object_moved(console: View, clock: Int, which: int) -> None:
    """Call this in place of `object_changed` if only the object's position or shape has changed."""
    with when(which == PLAYFIELD or console.machine.tia.graphics[which] != 0):
        object_changed(console, clock, which=which)


def palette_changed(console: View, clock: Int, byte: int, value: Int) -> None:
    """Record a new color, or a change of VBLANK, at `clock`. Only for a frame that is drawn."""
    scanlines.record_palette(console, position(console, clock), byte, value)


@subroutine
def watch_all(console: View, clock: Value) -> None:
    """Check all pairs for overlaps again, as is needed after CXCLR or a change of VBLANK."""
    with when(collisions.watch(console, masks.current(console), *range(PLAYFIELD + 1))):
        _wake(console, clock)


def _wake(console: View, clock: Int) -> None:
    """Move the beam straight to `clock`, and have it catch up at the next change."""
    console.machine.tia.beam_clock = console.beam.idle_until = position(console, clock)


def await_line_end(console: View, clock: Int) -> None:
    """Make the beam run `_end_line` when the scanline of `clock` ends."""
    console.beam.by_lines = 1
    _arrive(console, position(console, clock))


@subroutine
def catch_up(console: View, clock: Value) -> None:
    """Move the beam to `clock`, and latch the collisions on its way."""
    beam, target = console.beam, minimum(clock, console.beam.bottom)
    with when(target <= console.machine.tia.beam_clock, likely=False):
        ret()
    with when(beam.by_lines != 0):
        ret(_catch_up_by_lines(console, target))
    _advance(console, target)


def is_drawing(console: View) -> Bool:
    return console.beam.screen.address != 0


def missile_shape(size: Int) -> Int:
    """Return a missile's shape (see `machine.BAR`) for a value of NUSIZ."""
    return BAR | (size & 7) << 2 | size >> 4 & 3


@subroutine
def _catch_up_by_lines(console: View, target: Value) -> None:
    """The slow case of `catch_up`: stop at each line's end while objects may change there."""
    beam, began = console.beam, console.machine.tia.beam_clock
    with when(target < console.board[0].top):  # Only a reset leaves the beam above the screen.
        ret()
    line = Variables(end=_line_end(console, began))
    with repeat() as done:
        jump_if((line.end >= target) | (beam.by_lines == 0), done)
        _advance(console, line.end)
        _end_line(console)
        line.end += LINE_CLOCKS
    _advance(console, target)
    with when(beam.with_overdraw != 0, likely=False):
        painter.paint(console)
        overdraw.paint_ahead(console, began, target)


def _line_end(console: View, clock: Int) -> Int:
    """Return the last clock of the beam's line. A line ends only once the beam goes beyond that."""
    line = narrow(maximum(clock - 1, console.machine.tia.top)) // LINE_CLOCKS
    return (line + 1) * LINE_CLOCKS


def _end_line(console: View) -> None:
    """Apply the changes that take effect only at the end of a scanline.

    The playfield's mirroring follows CTRLPF, a player's first copy is no longer skipped (see
    `tia._write_resp`), and the starfield glitch (see `Tia.starfield`) moves missile 0.
    """
    tia, beam = console.machine.tia, console.beam
    with when(tia.shapes[PLAYFIELD] != tia.ctrlpf & 1):
        tia.shapes[PLAYFIELD] = tia.ctrlpf & 1
        object_moved(console, tia.beam_clock, PLAYFIELD)
    for player in (PLAYER_0, PLAYER_1):
        with when(tia.shapes[player] & SKIP_FIRST_COPY != 0):
            tia.shapes[player] &= ~SKIP_FIRST_COPY
            object_moved(console, tia.beam_clock, player)
    with when(tia.starfield != 0):
        tia.star_phase = phase = tia.star_phase + 1 & 3
        step = constant_array("star_steps", _STAR_STEPS)[phase]
        tia.positions[MISSILE_0] = (tia.positions[MISSILE_0] + WIDTH - step) % WIDTH
        shape = missile_shape(tia.nusiz[0]) | as_int(phase == 1)
        tia.shapes[MISSILE_0] = select(phase == 2, NO_SHAPE, shape)
        object_moved(console, tia.beam_clock, MISSILE_0)
    beam.by_lines = tia.starfield | beam.with_overdraw


def _advance(console: View, target: Int) -> None:
    """Move the beam over a span in which no object changes, and latch the collisions in it."""
    with when(console.beam.watched != 0):
        collisions.latch(console, target)
    _arrive(console, target)


def _arrive(console: View, clock: Int) -> None:
    """Set the beam's position, and work out how long it can rest there."""
    beam = console.beam
    beam.idle_until = select(beam.watched != 0, clock, NEVER)
    with when(beam.by_lines != 0), when(beam.watched == 0):
        beam.idle_until = _line_end(console, clock)
    console.machine.tia.beam_clock = clock
