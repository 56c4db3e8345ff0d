"""Generates the code for the TV's beam, which turns TIA registers into collisions and pixels.

The beam is lazy. It lags behind the CPU, and catches up only just before a register change that
affects pixels or collisions. Between two changes all objects are constant, so the whole span is
handled at once. In a frame that is not drawn, only collisions matter. The beam then "sleeps": it
ignores all changes until two objects overlap.

Times are in color clocks. `Tia.beam_clock` is the beam's position, and `board.Beam` its working
state.
"""

from __future__ import annotations

from envwire.atari.console.chips import collisions, masks, overdraw, painter
from envwire.atari.console.machine import (
    BAR,
    HBLANK_CLOCKS,
    LINE_CLOCKS,
    MISSILE_0,
    NEVER,
    NO_SHAPE,
    PLAYER_0,
    PLAYER_1,
    PLAYFIELD,
    SKIP_FIRST_COPY,
    WIDTH,
)
from envwire.native.codegen import jump_if, repeat, ret, subroutine, when
from envwire.native.memory import Variables, View, constant_array
from envwire.native.values import Bool, Int, Value, as_int, maximum, minimum, select

_STAR_STEPS = bytes([18, 33, 0, 17])  # Pixels that missile 0 moves left in each starfield phase.


def resume(console: View, screen: Value, with_overdraw: Int) -> None:
    """Rebuild `Beam` from the machine, to play a frame. `screen` is where to draw, or null."""
    beam = console.beam
    beam.screen, beam.with_overdraw, beam.bottom = screen, with_overdraw, console.board[0].bottom
    beam.idle_until, beam.by_lines, beam.watched = 0, 1, 0
    for each in range(PLAYFIELD + 1):
        masks.update(console, each, moved=True)
    painter.resume(console)
    watch_all(console, 0)


def sync(console: View, clock: Int) -> None:
    """Catch up, if necessary, before a change to an object that takes effect at `clock`.

    Call `objects_changed` after the change.
    """
    with when(clock > console.beam.idle_until):
        catch_up(console, clock)


def sync_colors(console: View, clock: Int) -> None:
    """Paint up to `clock` in the old colors, before they change. Undrawn frames skip this."""
    with when(is_drawing(console)):
        _sync_colors(console, clock)


@subroutine
def _sync_colors(console: View, clock: Value) -> None:
    visible_from = console.beam.line * LINE_CLOCKS + HBLANK_CLOCKS
    with when(maximum(clock, console.machine.tia.beam_clock) > visible_from):
        ret(catch_up_and_paint(console, clock))


def objects_changed(console: View, clock: Int, *objects: int, moved: bool = False) -> None:
    """Update the masks of `objects` after a change at `clock`. Wake the beam if they may collide.

    Set `moved` if a position or a shape changed, and not just the graphics.
    """
    for each in objects:
        masks.update(console, each, moved)
    with when(collisions.watch(console, *objects), likely=False):
        wake(console, clock)


@subroutine
def watch_all(console: View, clock: Value) -> None:
    """Check all pairs for overlaps again, as is needed after CXCLR or a change of VBLANK."""
    with when(collisions.watch(console, *range(PLAYFIELD + 1))):
        wake(console, clock)


def wake(console: View, clock: Int) -> None:
    """If the beam sleeps, move it straight to `clock`, and have it follow changes from there on."""
    tia, beam = console.machine.tia, console.beam
    with when(beam.idle_until == NEVER):
        tia.beam_clock = beam.idle_until = maximum(tia.beam_clock, minimum(clock, beam.bottom))


def await_line_end(console: View, clock: Int) -> None:
    """Make the beam run `_end_line` when the scanline of `clock` ends."""
    wake(console, clock)
    console.beam.by_lines = 1


@subroutine
def catch_up_and_paint(console: View, clock: Value) -> None:
    """Move the beam to `clock`, and also paint the part of its line that it has passed."""
    catch_up(console, clock)
    with when(is_drawing(console)):
        painter.flush(console)


@subroutine
def catch_up(console: View, clock: Value) -> None:
    """Move the beam to `clock`, latching collisions and painting the lines that it completes."""
    beam, target = console.beam, minimum(clock, console.beam.bottom)
    with when(target <= console.machine.tia.beam_clock, likely=False):
        ret()
    with when(beam.by_lines != 0, likely=False):
        ret(_catch_up_by_lines(console, target))
    with when(beam.watched != 0, likely=False):
        ret(_latch_and_advance(console, target))
    _advance(console, target)


def is_drawing(console: View) -> Bool:
    return console.beam.screen.address != 0


def missile_shape(size: Int) -> Int:
    """Return a missile's shape (see `machine.BAR`) for a value of NUSIZ."""
    return BAR | (size & 7) << 2 | size >> 4 & 3


@subroutine
def _catch_up_by_lines(console: View, target: Value) -> None:
    """The slow case of `catch_up`: stop at each line's end while objects may change there."""
    tia, beam = console.machine.tia, console.beam
    with when(target < console.board[0].top):  # Only a reset leaves the beam above the screen.
        ret()
    began = tia.beam_clock
    # A line ends only once the beam goes beyond its last clock.
    next_line = Variables(at=(maximum(began - 1, tia.top) // LINE_CLOCKS + 1) * LINE_CLOCKS)
    with repeat() as done:
        jump_if((next_line.at >= target) | (beam.by_lines == 0), done)
        _latch_and_advance(console, next_line.at)
        _end_line(console)
        next_line.at += LINE_CLOCKS
    _latch_and_advance(console, target)
    with when(beam.with_overdraw != 0):
        painter.flush(console)
        overdraw.paint_ahead(console, began, target)


def _end_line(console: View) -> None:
    """Apply the changes that take effect only at the end of a scanline.

    The playfield's mirroring follows CTRLPF, a player's first copy is no longer skipped (see
    `tia._write_resp`), and the starfield glitch (see `Tia.starfield`) moves missile 0.
    """
    tia, beam = console.machine.tia, console.beam
    with when(tia.shapes[PLAYFIELD] != tia.ctrlpf & 1):
        tia.shapes[PLAYFIELD] = tia.ctrlpf & 1
        objects_changed(console, tia.beam_clock, PLAYFIELD)
    for player in (PLAYER_0, PLAYER_1):
        with when(tia.shapes[player] & SKIP_FIRST_COPY != 0):
            tia.shapes[player] &= ~SKIP_FIRST_COPY
            objects_changed(console, tia.beam_clock, player, moved=True)
    with when(tia.starfield != 0):
        tia.star_phase = phase = tia.star_phase + 1 & 3
        step = constant_array("star_steps", _STAR_STEPS)[phase]
        tia.positions[MISSILE_0] = (tia.positions[MISSILE_0] + WIDTH - step) % WIDTH
        shape = missile_shape(tia.nusiz[0]) | as_int(phase == 1)
        tia.shapes[MISSILE_0] = select(phase == 2, NO_SHAPE, shape)
        objects_changed(console, tia.beam_clock, MISSILE_0, moved=True)
    beam.by_lines = tia.starfield | beam.with_overdraw


@subroutine
def _latch_and_advance(console: View, target: Value) -> None:
    """Move the beam over a span in which no object changes, and latch the collisions in it."""
    with when(console.beam.watched != 0):
        collisions.latch(console, target)
    _advance(console, target)


def _advance(console: View, target: Int) -> None:
    """Move the beam to `target` without latching collisions.

    This code is inlined, and may return from the enclosing subroutine, so it must come last there.
    The common case makes no call, so that subroutine need not save any registers.
    """
    tia, beam = console.machine.tia, console.beam
    with when(~is_drawing(console)):
        idle_until = select(beam.watched | beam.by_lines == 0, NEVER, target)
        tia.beam_clock, beam.idle_until = target, idle_until
        ret()
    painter.collect(console)
    with when(target >= (beam.line + 1) * LINE_CLOCKS):
        ret(_finish_lines(console, target))
    _arrive(console, target)


@subroutine
def _finish_lines(console: View, target: Value) -> None:
    """Paint every whole line before `target`."""
    with repeat() as done:
        painter.finish_line(console)
        jump_if(target < (console.beam.line + 1) * LINE_CLOCKS, done)
    _arrive(console, target)


def _arrive(console: View, target: Int) -> None:
    """Record the beam's new position. In the horizontal blank, set `idle_until` to its end."""
    beam = console.beam
    line_start = beam.line * LINE_CLOCKS
    console.machine.tia.beam_clock = target
    in_line = target > line_start  # At `line_start` itself, the previous line has yet to end.
    beam.idle_until = select(in_line, maximum(line_start + HBLANK_CLOCKS, target), target)
