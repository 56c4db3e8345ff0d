"""Generates writes to HMOVE, the TIA's register that moves all objects by their motion registers.

A write early in a scanline also blacks out that line's first pixels.
"""

from __future__ import annotations

from ctypes import c_int16, c_uint64

import numpy as np

from envwire.atari.console.board import Board
from envwire.atari.console.chips.video import beam
from envwire.atari.console.machine import (
    LINE_CLOCKS,
    LINE_CYCLES,
    MISSILE_0,
    PLAYER_0,
    PLAYER_1,
    PLAYFIELD,
    SKIP_FIRST_COPY,
    WIDTH,
    narrow,
    next_hmove_line,
)
from envwire.native.codegen import if_else, subroutine, when
from envwire.native.memory import Array, Variables, View, constant_array
from envwire.native.values import Int, Value, as_int, maximum, minimum, select

_LAST_BLANKING_CYCLE = 20  # An HMOVE up to this cycle of a line blacks out the line's start.
_LAST_STILL_CYCLE = 12  # An HMOVE after this cycle may move an object whose motion is 0.


@subroutine
def write(console: View, cycle: Value) -> None:
    board, line_cycle, clock = console.board[0], cycle % LINE_CYCLES, cycle * 3
    _start(console, line_cycle, clock, may_be_late=True)
    early = (line_cycle <= _LAST_BLANKING_CYCLE) | (line_cycle == LINE_CYCLES - 1)
    with when(early & (board.hmove_blanks != 0)):
        drawn = select(
            clock < board.top, console.machine.tia.beam_clock, minimum(clock, board.bottom)
        )
        _black_out(console, next_hmove_line(narrow(drawn)))


def write_inline(console: View, board: Board, cycle: Int) -> None:
    """Like `write`, for translated code. The usual write, at the start of a line, is inlined."""
    line = narrow(cycle) // LINE_CYCLES
    line_cycle = cycle - line * LINE_CYCLES
    with if_else(line_cycle <= _LAST_STILL_CYCLE, likely=True) as (early, late):
        with early:
            _start(console, line_cycle, cycle * 3, may_be_late=False)
            if board.hmove_blanks:
                first, last = board.top // LINE_CLOCKS, board.bottom // LINE_CLOCKS
                _black_out(console, minimum(maximum(line, first), last))
        with late:
            write(console, cycle)


def _start(console: View, line_cycle: Int, clock: Int, may_be_late: bool) -> None:
    tia = console.machine.tia
    any_motion = Array(tia.motions.address, c_uint64)[0] | console.beam.by_lines
    with when((any_motion != 0) | (may_be_late and line_cycle > _LAST_STILL_CYCLE)):
        _move_objects(console, line_cycle, clock)
    tia.hmove_clock = clock


def _black_out(console: View, line: Int) -> None:
    console.machine.tia.hmove_line, console.beam.line_flags[line].hmove = line, 1


@beam.after_sync
def _move_objects(console: View, cycle: Value, clock: Value) -> None:
    """Move the five objects at once, as the lanes of a vector."""
    tia, lanes = console.machine.tia, 8
    motions = (tia.motions.load_vector(0, lanes).zero_extend(16) + 8 & 15) - 8
    bounds = np.array([_bounds(each) for each in range(LINE_CYCLES)], np.int16)
    bounds = bounds[..., None] * (np.arange(lanes, dtype=np.int16) < PLAYFIELD)
    table = constant_array("hmove_bounds", bounds.tobytes(), c_int16)
    lead, least, most = (table.load_vector((cycle * 3 + at) * lanes, lanes) for at in range(3))
    distances = minimum(maximum(lead - motions, least), most)
    x = tia.positions.load_vector(0, lanes).zero_extend(16) + distances
    x = select(x < 0, x + WIDTH, select(x >= WIDTH, x - WIDTH, x))
    tia.positions.store_vector(0, x.truncate(8))
    moved = Variables(objects=as_int(distances != 0))
    with when(console.beam.by_lines != 0):  # HMOVE ends the effects that last until a line's end.
        tia.shapes[MISSILE_0] = beam.missile_shape(tia.nusiz[0])
        for player in (PLAYER_0, PLAYER_1):
            tia.shapes[player] &= ~SKIP_FIRST_COPY
        tia.starfield, moved.objects = 0, -1
    beam.objects_moved(console, clock, moved.objects)


def _bounds(cycle: int) -> tuple[int, int, int]:
    """Return `(lead, least, most)` for an HMOVE at this cycle of the line.

    It moves an object `lead - motion` pixels to the right, within those bounds. HMOVE works by
    sending extra clock pulses to the objects, and a late HMOVE misses some of the pulses.
    """
    missed = (3 * cycle + 1) // 4
    if cycle <= _LAST_BLANKING_CYCLE:
        return 0, missed - 9, WIDTH
    return (0, -WIDTH, WIDTH) if cycle == LINE_CYCLES - 1 else (47 - missed, -WIDTH, 0)
