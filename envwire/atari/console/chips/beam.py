"""The beam, which turns the video chip's registers into collisions and pixels.

It lags behind the processor, and catches up just before something changes that it would show. In a
frame that is not drawn, it sleeps until two objects overlap.
"""

from __future__ import annotations

from envwire.atari.console.chips import collisions, masks, painter, strays
from envwire.atari.console.machine import (
    BAR,
    HIDDEN,
    HIDDEN_CLOCKS,
    LINE_CLOCKS,
    MISSILE_0,
    NEVER,
    NO_SHAPE,
    PLAYER_0,
    PLAYER_1,
    PLAYFIELD,
    WIDTH,
)
from envwire.native.codegen import jump_if, repeat, ret, subroutine, when
from envwire.native.memory import Variables, View, constant_array
from envwire.native.values import Bool, Int, Value, as_int, maximum, minimum, select

_STAR_STEPS = bytes([18, 33, 0, 17])


def resume(console: View, screen: Value, careful: Int) -> None:
    """Work out all of `Beam` from the machine."""
    beam = console.beam
    beam.screen, beam.careful, beam.bottom = screen, careful, console.board[0].bottom
    beam.idle_until, beam.busy, beam.watched = 0, 1, 0
    for each in range(PLAYFIELD + 1):
        masks.update(console, each, moved=True)
    painter.resume(console)
    watch_all(console, 0)


def see(console: View, clock: Int) -> None:
    """Call this before a change to an object that takes effect at `clock`, and `changed` after."""
    with when(clock > console.beam.idle_until):
        catch_up(console, clock)


def see_colors(console: View, clock: Int) -> None:
    """Call this before a change to the colors."""
    with when(is_drawing(console)):
        _see_colors(console, clock)


@subroutine
def _see_colors(console: View, clock: Value) -> None:
    visible_from = console.beam.line * LINE_CLOCKS + HIDDEN_CLOCKS
    with when(maximum(clock, console.machine.tia.drawn) > visible_from):
        ret(settle(console, clock))


def changed(console: View, clock: Int, *objects: int, moved: bool = False) -> None:
    for each in objects:
        masks.update(console, each, moved)
    with when(collisions.watch(console, *objects), likely=False):
        wake(console, clock)


@subroutine
def watch_all(console: View, clock: Value) -> None:
    """Call this when collisions have been cleared, or have begun to count."""
    with when(collisions.watch(console, *range(PLAYFIELD + 1))):
        wake(console, clock)


def wake(console: View, clock: Int) -> None:
    """The beam is needed from this clock on."""
    tia, beam = console.machine.tia, console.beam
    with when(beam.idle_until == NEVER):
        tia.drawn = beam.idle_until = maximum(tia.drawn, minimum(clock, beam.bottom))


def await_line_end(console: View, clock: Int) -> None:
    """Something that has changed at this clock changes again when the line ends."""
    wake(console, clock)
    console.beam.busy = 1


@subroutine
def settle(console: View, clock: Value) -> None:
    """Catch up, and leave nothing unpainted."""
    catch_up(console, clock)
    with when(is_drawing(console)):
        painter.flush(console)


@subroutine
def catch_up(console: View, clock: Value) -> None:
    beam, target = console.beam, minimum(clock, console.beam.bottom)
    with when(target <= console.machine.tia.drawn, likely=False):
        ret()
    with when(beam.busy != 0, likely=False):
        ret(_catch_up_by_lines(console, target))
    with when(beam.watched != 0, likely=False):
        ret(_sweep(console, target))
    _move_on(console, target)


def is_drawing(console: View) -> Bool:
    return console.beam.screen.address != 0


def missile_shape(size: Int) -> Int:
    return BAR | (size & 7) << 2 | size >> 4 & 3


@subroutine
def _catch_up_by_lines(console: View, target: Value) -> None:
    tia, beam = console.machine.tia, console.beam
    with when(target < console.board[0].top):  # Only a reset leaves the beam above the screen.
        ret()
    began = tia.drawn
    # A line ends only once the beam goes beyond its last clock.
    next_line = Variables(at=(maximum(began - 1, tia.top) // LINE_CLOCKS + 1) * LINE_CLOCKS)
    with repeat() as done:
        jump_if((next_line.at >= target) | (beam.busy == 0), done)
        _sweep(console, next_line.at)
        _end_line(console)
        next_line.at += LINE_CLOCKS
    _sweep(console, target)
    with when(beam.careful != 0):
        painter.flush(console)
        strays.leave(console, began, target)


def _end_line(console: View) -> None:
    tia, beam = console.machine.tia, console.beam
    with when(tia.shapes[PLAYFIELD] != tia.control & 1):
        tia.shapes[PLAYFIELD] = tia.control & 1
        changed(console, tia.drawn, PLAYFIELD)
    for player in (PLAYER_0, PLAYER_1):
        with when(tia.shapes[player] & HIDDEN != 0):
            tia.shapes[player] &= ~HIDDEN
            changed(console, tia.drawn, player, moved=True)
    with when(tia.starfield != 0):
        tia.star_phase = phase = tia.star_phase + 1 & 3
        step = constant_array("star_steps", _STAR_STEPS)[phase]
        tia.positions[MISSILE_0] = (tia.positions[MISSILE_0] + WIDTH - step) % WIDTH
        shape = missile_shape(tia.sizes[0]) | as_int(phase == 1)
        tia.shapes[MISSILE_0] = select(phase == 2, NO_SHAPE, shape)
        changed(console, tia.drawn, MISSILE_0, moved=True)
    beam.busy = tia.starfield | beam.careful


@subroutine
def _sweep(console: View, target: Value) -> None:
    """Move the beam on, while nothing changes."""
    with when(console.beam.watched != 0):
        collisions.latch(console, target)
    _move_on(console, target)


def _move_on(console: View, target: Int) -> None:
    """This ends a routine. Its usual way makes no call, and so has no registers to save."""
    tia, beam = console.machine.tia, console.beam
    with when(~is_drawing(console)):
        tia.drawn, beam.idle_until = target, select(beam.watched | beam.busy == 0, NEVER, target)
        ret()
    painter.collect(console)
    with when(target >= (beam.line + 1) * LINE_CLOCKS):
        ret(_leave_lines(console, target))
    _arrive(console, target)


@subroutine
def _leave_lines(console: View, target: Value) -> None:
    with repeat() as done:
        painter.finish_line(console)
        jump_if(target < (console.beam.line + 1) * LINE_CLOCKS, done)
    _arrive(console, target)


def _arrive(console: View, target: Int) -> None:
    beam = console.beam
    line_start = beam.line * LINE_CLOCKS  # On that very clock, the line before has yet to end.
    console.machine.tia.drawn = target
    beam.idle_until = select(
        target > line_start, maximum(line_start + HIDDEN_CLOCKS, target), target
    )
