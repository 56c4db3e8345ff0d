"""All that a console's future depends on, as one flat structure without pointers.

A format-2 snapshot holds these bytes, so a change here is a new format. Any bytes are safe to run:
the generated code bounds every index that it takes from them.

Time is counted from the start of the frame's first line: in the processor's cycles, or in the
video chip's clocks, which are three to a cycle. A time may lie in an earlier frame, and wraps.
"""

from __future__ import annotations

from ctypes import Structure, c_double, c_int8, c_int32, c_uint8, c_uint16, c_uint32
from typing import Any, TypeAlias

_Number: TypeAlias = Any  # As `native.values.Int`, which needs llvmlite.

LINE_CYCLES, LINE_CLOCKS = 76, 228
WIDTH, HBLANK_CLOCKS = 160, 68  # A line's first clocks show nothing.
RAM_BYTES = 128
HMOVE_BLANK_PIXELS = 8  # What an HMOVE hides of a line.
SCREEN_BYTES = 300 * WIDTH  # ALE draws more rows than it shows in a frame that a reset interrupts.
PADDLE_MIN = 27_450

PLAYER_0, PLAYER_1, MISSILE_0, MISSILE_1, BALL, PLAYFIELD = range(6)
BACKGROUND_COLOR, PLAYFIELD_COLOR, PLAYER_COLOR = range(3)
SCORE, PRIORITY = 2, 4  # Bits of `Tia.ctrlpf`.
# A player's shape is the low three bits of NUSIZ, with these two. A hidden first copy lasts a line.
REFLECTED, SKIP_FIRST_COPY = 8, 16
BAR = 32  # A missile's or the ball's shape is this, plus four times those bits, plus its size.
NO_SHAPE, SHAPES = 64, 128
FRAME_ENDED, JAMMED = 1, 2  # Why a processor has halted.
REWARD, LIVES, OVER, FIRST_COUNTER = range(4)  # Places in `Machine.tally`.
RULE_VALUE_COUNT = 16
NO_LINE = -1
NEVER = 2**31 - 1


def pixel_at(clock: _Number) -> tuple[_Number, _Number]:
    """Return the line that a clock lies in, and how many of its pixels have been shown by then."""
    line = clock // LINE_CLOCKS
    x = clock - line * LINE_CLOCKS - HBLANK_CLOCKS
    return line, x & ~(x >> 63)  # Or 0, if it is negative.


def pixels_before(clock: _Number) -> _Number:
    line, x = pixel_at(clock)
    return line * WIDTH + x


def next_hmove_line(beam_clock: _Number) -> _Number:
    """Return the first line whose start an HMOVE can still hide."""
    return (beam_clock + LINE_CLOCKS - HBLANK_CLOCKS - HMOVE_BLANK_PIXELS) // LINE_CLOCKS


class Cpu(Structure):
    _fields_ = (
        ("pc", c_uint16),
        ("nz", c_uint16),  # The last result: Z if its low byte is 0, N if bit 7 or 8 is set.
        *((name, c_uint8) for name in ("a", "x", "y", "sp")),
        *((name, c_uint8) for name in ("carry", "overflow", "decimal", "irq_disable")),
        ("halted", c_uint32),
    )


class Riot(Structure):
    """The timer, and the ports that the controllers and switches are wired to."""

    _fields_ = (
        ("set_at", c_int32),
        ("expiry_read_at", c_int32),  # When it was first read after it ran out,
        ("expiry_read", c_uint8),  # if it has been.
        ("ticks", c_uint8),
        ("shift", c_uint8),  # A tick is 2 ** shift cycles.
        ("swacnt", c_uint8),
    )


class Tia(Structure):
    """The video chip. Arrays go by object or by player."""

    _fields_ = (
        # What is on the line: the players' graphics, 0 or 1 for the missiles and the ball, and
        # the three registers of the playfield. With `shapes` they index the tables of `masks`.
        ("graphics", c_uint8 * 8),
        ("shapes", c_uint8 * 8),
        ("positions", c_uint8 * 8),
        ("motions", c_int8 * 8),
        ("colors", c_uint8 * 4),
        ("nusiz", c_uint8 * 2),  # NUSIZ
        ("grp", c_uint8 * 2),
        ("old_grp", c_uint8 * 2),
        ("enam", c_uint8 * 2),
        ("resmp", c_uint8 * 2),  # Whether a missile hides in its player.
        ("vdel", c_uint8 * 3),  # Whether the players and the ball show their old value.
        ("enabl", c_uint8),
        ("old_enabl", c_uint8),
        ("ctrlpf", c_uint8),  # CTRLPF
        ("vsync", c_uint8),
        ("vblank", c_uint8),
        ("starfield", c_uint8),  # Whether missile 0 is in the fault that Cosmic Ark draws with,
        ("star_phase", c_uint8),  # and how far.
        ("color_loss", c_uint8),  # 1 on PAL after a frame with an odd number of lines.
        ("half_drawn", c_uint8),  # Whether the frame outlasted the instructions of one call,
        ("grayed", c_uint8),  # and the rest of it has been darkened for that.
        ("collisions", c_uint16),
        ("top", c_uint32),  # The clock at which the screen's first row begins.
        ("beam_clock", c_uint32),  # The clock up to which pixels and collisions are made.
        ("hmove_line", c_int32),  # The line whose first 8 pixels HMOVE hides.
        ("last_lines", c_int32),  # How many the frame before had.
        ("hmove_clock", c_int32),  # The clock of the last HMOVE.
        ("vsync_until", c_int32),  # The clock from which the end of VSYNC ends the frame.
        ("charging_since", c_int32),  # The cycle at which the paddles were last let charge.
    )


class Dpc(Structure):
    """The chip in Pitfall 2's cartridge: eight counters into a ROM, of which three make music."""

    _fields_ = (
        ("phase", c_double),  # Of the music's oscillator,
        ("music_cycle", c_int32),  # at this cycle.
        ("counters", c_uint16 * 8),
        *((name, c_uint8 * 8) for name in ("tops", "bottoms", "flags", "music_mode")),
        ("random", c_uint32),
    )


class Machine(Structure):
    _fields_ = (
        ("tia", Tia),
        ("cpu", Cpu),
        ("riot", Riot),
        ("cycle", c_uint32),
        ("start_cycle", c_uint32),  # The cycle at which the frame began, from which ALE counts.
        ("slices", c_uint8 * 4),  # Which kilobytes of the ROM are mapped in.
        ("memory", c_uint8 * (2 * RAM_BYTES)),  # The console's RAM, then the cartridge's.
        ("dpc", Dpc),
        ("paddles", c_int32 * 2),  # Their resistance.
        ("frames", c_int32),  # That count as played: in all,
        ("episode_frames", c_int32),  # and since the reset.
        ("mode", c_uint32),
        ("difficulty", c_uint32),
        (
            "rule_values",
            c_int32 * RULE_VALUE_COUNT,
        ),  # What the game's rules report, then their counters.
    )
