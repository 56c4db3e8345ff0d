"""What the compiled pixel reduction is given: a plan, and what it remembers of one env."""

from __future__ import annotations

from ctypes import Structure, c_bool, c_float, c_size_t, c_uint8, c_uint16, c_uint32

WORD = 8  # Changes are found in words of so many pixels.
SIDE = 64 * WORD  # At one bit per word, a row's changes fit 64 bits.
LANES = 8  # Outputs summed at once. Buffers have room for the lanes that overshoot a row.


class Axis(Structure):
    _fields_ = (
        ("outputs", c_uint32),
        ("taps", c_uint32),
        ("starts", c_uint16 * (SIDE + LANES)),
        ("weights", c_float * (3 * SIDE + LANES)),  # Tap by tap; taps <= source / outputs + 2.
    )


class PackedPlan(Structure):
    _fields_ = (
        ("rows", Axis),
        ("columns", Axis),
        ("reach_start", c_uint16 * 64),  # The range of output columns that each word reaches.
        ("reach_stop", c_uint16 * 64),
        ("pooled", c_size_t),
        ("height", c_uint16),
        ("width", c_uint16),
        ("channels", c_uint8),
        ("integer", c_bool),
        ("rounds", c_bool),
        ("floats", c_bool),
        ("shift_before", c_uint8),
        ("shift_after", c_uint8),
        ("bias", c_float),
        ("gain", c_float),
    )


class Memory(Structure):
    """Addresses: of the plan, the latest screen, the words to redo by row, and the result."""

    _fields_ = tuple((name, c_size_t) for name in ("plan", "previous", "unsettled", "frame"))
