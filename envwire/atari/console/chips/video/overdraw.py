"""Generates two artifacts of ALE's drawing: overdraw, and the graying of a half-drawn frame.

Overdraw is the pixels that ALE sets ahead of the beam. The beam normally paints over those pixels,
so they show only in a frame that stops in the middle of the screen. The console reproduces them
only when it plays such a frame again, on the slower "exact path" that `console.frames` describes.
"""

from __future__ import annotations

from envwire.atari.console.chips.video import masks
from envwire.atari.console.machine import (
    BALL,
    HBLANK_CLOCKS,
    HMOVE_BLANK_PIXELS,
    LINE_CLOCKS,
    LINE_CYCLES,
    MISSILE_0,
    MISSILE_1,
    PLAYER_0,
    PLAYER_1,
    PLAYFIELD,
    SCORE,
    WIDTH,
)
from envwire.native.codegen import loop, when
from envwire.native.memory import View, constant_array, memset
from envwire.native.values import Int, as_int, bitwise_or, in_range, maximum, select

# When the set of enabled objects equals one of these sets, ALE paints aligned groups of four pixels
# at once, wherever no movable object is in the group. The second list does not apply in score
# mode (`machine.SCORE`), in which the playfield takes the players' colors.
_ALWAYS_IN_FOURS = [
    *({each} for each in range(PLAYFIELD + 1)),
    *({PLAYER_0, PLAYER_1}, {MISSILE_0, MISSILE_1}),
    *({BALL, each} for each in (MISSILE_0, MISSILE_1, PLAYER_1)),
]
_IN_FOURS_UNLESS_SCORE_MODE = [{PLAYFIELD, each} for each in (PLAYER_0, PLAYER_1, BALL)]


def paint_ahead(console: View, previous: Int, target: Int) -> None:
    """Add the overdraw after the beam has moved from the clock `previous` to `target`.

    ALE completes the last group of four pixels, and blacks out HMOVE's eight pixels all at once.
    """
    tia, line = console.machine.tia, target // LINE_CLOCKS
    pixels, row = console.beam.screen[0].pixels, (line - tia.top // LINE_CLOCKS) * WIDTH
    left, right = (clock - line * LINE_CLOCKS - HBLANK_CLOCKS for clock in (previous, target))
    four = right & -4
    unfinished = (right > 0) & (four != right) & (left <= four) & (tia.vblank & 2 == 0)
    with when(unfinished), when(_paints_in_fours(console, four)), loop(right, four + 4) as x:
        pixels[row + x] = pixels[row + four]
    with when((line == tia.hmove_line) & in_range(right, 1 - HBLANK_CLOCKS, HMOVE_BLANK_PIXELS)):
        memset(pixels.at(row), 0, HMOVE_BLANK_PIXELS + maximum(0 - right, 0))


def gray_out(console: View) -> None:
    """Darken the rows that a half-drawn frame has not reached, as ALE does."""
    board, pixels = console.board[0], console.beam.screen[0].pixels
    top_line = board.top // LINE_CLOCKS
    row = maximum(console.machine.cycle // LINE_CYCLES - top_line, 0)
    with loop(row * WIDTH, board.height * WIDTH) as at:
        pixels[at] = (pixels[at] & 15) >> 1


def _paints_in_fours(console: View, x: Int) -> Int:
    """Return whether ALE would paint the four pixels from `x` on as one group."""
    tia = console.machine.tia
    on = [tia.graphics[each] != 0 for each in range(PLAYFIELD)]
    on.append(bitwise_or(tia.graphics[PLAYFIELD + part] for part in range(3)) != 0)
    table = bytearray(64)
    for level, sets in ((2, _ALWAYS_IN_FOURS), (1, _IN_FOURS_UNLESS_SCORE_MODE)):
        for objects in sets:
            table[sum(1 << each for each in objects)] = level
    levels = constant_array("in_fours", bytes(table))
    level = levels[bitwise_or(as_int(o) << i for i, o in enumerate(on))]
    extents = bitwise_or(
        masks.mask_of(console, each, select(on[each], 0xFF if each <= PLAYER_1 else 1, 0))
        for each in range(PLAYFIELD)
    )
    covered = extents & masks.left_of(x + 4) & ~masks.left_of(x)
    return (level > as_int(tia.ctrlpf & SCORE != 0)) & (as_int(covered != 0) == 0)
