"""`Machine`, the emulated state of an Atari 2600, as one flat ctypes structure without pointers.

A format-2 state stores these bytes as they are, so any change to the layout needs a new format (see
`states.format2`). Even a `Machine` of arbitrary bytes is safe to run, because the generated code
bounds every index that it reads from one.

Times are counted from the start of the frame's first scanline. A "cycle" is a CPU cycle, and a
"clock" is a color clock of the TIA, the video chip. There are three clocks to a cycle, and one
pixel to a clock. A stored time may lie in an earlier frame, and wraps around at 32 bits.
"""

from __future__ import annotations

from ctypes import Structure, c_double, c_int8, c_int32, c_uint8, c_uint16, c_uint32, sizeof
from typing import Any, TypeAlias

_Number: TypeAlias = Any  # A Python int or an LLVM value. `native.values.Int` would need llvmlite.

LINE_CYCLES, LINE_CLOCKS = 76, 228  # The length of a scanline.
WIDTH, HBLANK_CLOCKS = 160, 68  # A scanline is the horizontal blank, then 160 pixels.
RAM_BYTES = 128
HMOVE_BLANK_PIXELS = 8  # HMOVE blacks out this many pixels at the start of a line.
# The size of a frame buffer. ALE draws more rows than it shows when a reset interrupts a frame.
MAX_LINES = 300
SCREEN_BYTES = MAX_LINES * WIDTH
PADDLE_MIN = 27_450  # A paddle's lowest resistance.

PLAYER_0, PLAYER_1, MISSILE_0, MISSILE_1, BALL, PLAYFIELD = range(6)  # The TIA's six objects.
BACKGROUND_COLOR, PLAYFIELD_COLOR, PLAYER_COLOR = range(3)  # Indices into `Tia.colors`.
SCORE, PRIORITY = 2, 4  # Bits of CTRLPF: score mode, and playfield priority.
# A "shape" is a number that selects an object's pixel pattern in `video.masks`. A player's shape is
# the low three bits of NUSIZ, plus the two flags below. NUSIZ can repeat a player up to three times
# on a line, and a write to RESP hides the first of these copies until the line ends.
REFLECTED, SKIP_FIRST_COPY = 8, 16
# Missiles and the ball are solid bars. A bar's shape is BAR + 4 * (the low three bits of NUSIZ, or
# 0 for the ball) + log2(its width).
BAR = 32
NO_SHAPE, SHAPES = 64, 128  # The shape with no pixels, and the size of a table of shapes.
FRAME_ENDED, JAMMED = 1, 2  # Values of `Cpu.halted`. An illegal JAM opcode stops the CPU.
REWARD, LIVES, OVER, FIRST_COUNTER = range(4)  # Indices into `Machine.rule_values`.
MAX_SEATS = 4  # A seat is one player's place in a game.
SEAT_REWARDS, SEAT_LIVES, RULE_VALUE_COUNT = 16, 20, 24  # Where each seat's rule values begin.
NO_LINE = -1
NEVER = 2**31 - 1  # A time that is never reached.


def pixel_at(clock: _Number) -> tuple[_Number, _Number]:
    """Return the scanline of a clock, and the number of that line's pixels before the clock."""
    line = clock // LINE_CLOCKS
    x = clock - line * LINE_CLOCKS - HBLANK_CLOCKS
    return line, x & ~(x >> 63)  # max(x, 0), for Python ints and LLVM values alike.


def narrow(time: _Number) -> _Number:
    """Return a cycle or a clock that lies within a frame, masked so that LLVM divides it faster."""
    return time & 0xFFFFF


def pixels_before(clock: _Number) -> _Number:
    """Return the number of pixels from the start of the frame up to a clock."""
    line, x = pixel_at(clock)
    return line * WIDTH + x


def next_hmove_line(beam_clock: _Number) -> _Number:
    """Return the first scanline whose start an HMOVE can still black out at `beam_clock`."""
    return (beam_clock + LINE_CLOCKS - HBLANK_CLOCKS - HMOVE_BLANK_PIXELS) // LINE_CLOCKS


class Cpu(Structure):
    """The registers and flags of the 6507."""

    _fields_ = (
        ("pc", c_uint16),
        # The last result, which encodes two flags: Z if its low byte is 0, N if bit 7 or 8 is set.
        ("nz", c_uint16),
        *((name, c_uint8) for name in ("a", "x", "y", "sp")),
        *((name, c_uint8) for name in ("carry", "overflow", "decimal", "irq_disable")),
        ("halted", c_uint32),
    )


class Riot(Structure):
    """The RIOT chip's timer, and the direction register of its controller port."""

    _fields_ = (
        ("set_at", c_int32),  # The cycle at which the timer was last set.
        ("expiry_read_at", c_int32),  # The cycle of the first read after the timer expired.
        ("expiry_read", c_uint8),  # Whether there has been such a read.
        ("ticks", c_uint8),  # The value that the timer was set to.
        ("shift", c_uint8),  # One tick lasts 2 ** shift cycles.
        ("swacnt", c_uint8),
    )


class Tia(Structure):
    """The TIA, the video chip. Fields such as `nusiz` and `grp` hold the registers of those names.

    Arrays are indexed by object (`PLAYER_0` to `PLAYFIELD`), or by player if they have two entries.
    """

    _fields_ = (
        # What each object displays now, after vertical delay: a player's 8 bits, 0 or 1 for the
        # missiles and the ball, and then PF0, PF1 and PF2. With `shapes`, these index the tables in
        # `video.masks`.
        ("graphics", c_uint8 * 8),
        ("shapes", c_uint8 * 8),  # For the playfield, 1 if its right half is mirrored.
        ("positions", c_uint8 * 8),  # In pixels from the left edge.
        ("motions", c_int8 * 8),  # HMP0, HMP1, HMM0, HMM1, HMBL
        ("colors", c_uint8 * 4),  # COLUBK, COLUPF, COLUP0, COLUP1
        ("nusiz", c_uint8 * 2),
        ("grp", c_uint8 * 2),
        ("old_grp", c_uint8 * 2),  # The delayed copy of GRP, which VDELP selects.
        ("enam", c_uint8 * 2),
        ("resmp", c_uint8 * 2),  # Whether a missile is locked to its player, and hidden.
        ("vdel", c_uint8 * 3),  # VDELP0, VDELP1, VDELBL
        ("enabl", c_uint8),
        ("old_enabl", c_uint8),
        ("ctrlpf", c_uint8),
        ("vsync", c_uint8),
        ("vblank", c_uint8),
        ("starfield", c_uint8),  # Whether missile 0 shows the glitch behind Cosmic Ark's stars.
        ("star_phase", c_uint8),  # The glitch's place in its cycle of four scanlines.
        ("color_loss", c_uint8),  # 1 in PAL after a frame with an odd number of scanlines.
        ("half_drawn", c_uint8),  # Whether the frame hit ALE's instruction limit before it ended.
        ("grayed", c_uint8),  # Whether the undrawn rows of that frame have been darkened.
        ("collisions", c_uint16),  # The 15 collision latches, as in `video.collisions.PAIRS`.
        ("top", c_uint32),  # The clock at which the screen's first row begins.
        ("beam_clock", c_uint32),  # Between frames, pixels and collisions are up to date to here.
        ("hmove_line", c_int32),  # The scanline whose start HMOVE blacks out, or NO_LINE.
        ("last_lines", c_int32),  # The number of scanlines in the previous frame.
        ("hmove_clock", c_int32),  # The clock of the last HMOVE.
        ("vsync_until", c_int32),  # From this clock on, turning VSYNC off ends the frame.
        ("charging_since", c_int32),  # The cycle at which the paddles' capacitors began to charge.
    )


class Dpc(Structure):
    """The DPC chip in Pitfall 2's cartridge: eight data fetchers, of which three can make music."""

    _fields_ = (
        ("phase", c_double),  # The music oscillator's fractional phase at `music_cycle`.
        ("music_cycle", c_int32),  # The cycle at which the music was last updated.
        ("counters", c_uint16 * 8),
        *((name, c_uint8 * 8) for name in ("tops", "bottoms", "flags", "music_mode")),
        ("random", c_uint32),
    )


class Machine(Structure):
    """The whole emulated state, apart from the frame buffers and the random generators."""

    _fields_ = (
        ("tia", Tia),
        ("cpu", Cpu),
        ("riot", Riot),
        ("cycle", c_uint32),  # The current time.
        ("start_cycle", c_uint32),  # The cycle at which the frame began. ALE counts from there.
        ("slices", c_uint8 * 4),  # The 1 KB slice of the ROM in each KB of the cartridge's space.
        ("memory", c_uint8 * (2 * RAM_BYTES)),  # The RAM, then any RAM in the cartridge.
        ("dpc", Dpc),
        ("paddles", c_int32 * 2),  # The resistance of paddles 0 and 1.
        ("frames", c_int32),  # ALE's frame number: the frames counted since the ROM was loaded.
        ("episode_frames", c_int32),  # The frames counted since the last reset.
        ("mode", c_uint32),
        ("difficulty", c_uint32),
        # The reward, lives and game over, then the counters of the game's rules.
        # From `SEAT_REWARDS` on, this structure is used and stored only with several players.
        ("rule_values", c_int32 * RULE_VALUE_COUNT),
        ("more_paddles", c_int32 * 2),  # Paddles 2 and 3.
        ("seats_out", c_uint32),  # A byte for each seat, which is 1 once it has left the game.
    )


def stored_bytes(seats: int) -> int:
    """Return how many bytes of a `Machine` a state stores, in a game with this many seats."""
    return sizeof(Machine) if seats > 1 else Machine.rule_values.offset + 4 * SEAT_REWARDS
