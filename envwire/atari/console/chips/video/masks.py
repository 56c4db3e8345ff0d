"""Bit masks of the pixels that each TIA object covers on a scanline.

A mask has one bit for each of the 160 pixels, in a vector of four 64-bit words. The bits after the
160th may repeat the start of the line. `Beam.masks` holds the masks of the six objects, and the
generated code updates them from the tables that this module builds.
"""

from __future__ import annotations

import functools
import mmap
from ctypes import c_uint32, c_uint64

import numpy as np

from envwire.atari.console.machine import (
    BAR,
    HBLANK_CLOCKS,
    LINE_CLOCKS,
    PLAYFIELD,
    REFLECTED,
    SHAPES,
    SKIP_FIRST_COPY,
    WIDTH,
)
from envwire.native.memory import Array, View, constant_array
from envwire.native.values import Int, Value, bitwise_or

# Indexed by the low three bits of NUSIZ: the pixel offsets of an object's copies, and the width of
# each bit of a player.
COPIES = ((0,), (0, 16), (0, 32), (0, 16, 32), (0, 64), (0,), (0, 32, 64), (0,))
STRETCH = (1, 1, 1, 1, 1, 2, 1, 4)
_PATTERN_BYTES, _MASK_BYTES = 64, 32


@functools.cache
def patterns() -> np.ndarray:
    """Return the table of pixel patterns, indexed by [shape, bit shift, graphics byte].

    A pattern is the mask of an object at position 0, written twice in a row so that it wraps
    around. The table holds eight copies of each pattern, shifted by 0 to 7 bits. The mask for any
    position is then a single unaligned load.
    """
    memory = mmap.mmap(-1, SHAPES * 8 * 256 * _PATTERN_BYTES, mmap.MAP_PRIVATE)  # Mostly untouched.
    table = np.frombuffer(memory, np.uint64).reshape(SHAPES, 8, 256, -1)
    for shape in range(BAR):
        mode, stretch = shape & 7, STRETCH[shape & 7]
        starts = [start + (stretch > 1) for start in COPIES[mode][bool(shape & SKIP_FIRST_COPY) :]]
        for bit in range(8):
            place = bit if shape & REFLECTED else 7 - bit
            pattern = _pattern([start + place * stretch for start in starts], stretch)
            table[shape, :, 1 << bit : 2 << bit] = table[shape, :, : 1 << bit] | pattern
    for shape in range(32):
        table[BAR + shape, :, 1:2] = _pattern(list(COPIES[shape >> 2]), 1 << (shape & 3))
    return table


def _pattern(starts: list[int], width: int) -> np.ndarray:
    """Return the eight shifted patterns of a line with `width` pixels set at each of `starts`."""
    line = sum((1 << width) - 1 << start for start in starts)
    rows = ((line << WIDTH | line) >> skipped for skipped in range(8))
    data = b"".join(row.to_bytes(_PATTERN_BYTES, "little") for row in rows)
    return np.frombuffer(data, np.uint64).reshape(8, 1, -1)


def current(console: View) -> list[Value]:
    """Return the masks of the six objects."""
    return [console.beam.masks.load_vector(4 * each, 4) for each in range(PLAYFIELD + 1)]


def update(console: View, which: int) -> None:
    """Recompute object `which`'s mask from the registers."""
    tia = console.machine.tia
    if which == PLAYFIELD:
        table = constant_array("playfields", _playfields(), c_uint64)
        first = (tia.shapes[PLAYFIELD] & 1) * 3 * 256
        rows = (first + part * 256 + tia.graphics[PLAYFIELD + part] for part in range(3))
        mask: Value = bitwise_or(table.load_vector(4 * row, 4) for row in rows)
    else:
        mask = mask_of(console, which, tia.graphics[which])
    console.beam.masks.store_vector(4 * which, mask)


def mask_of(console: View, which: int, graphics: Int) -> Value:
    """Return the mask that a movable object would have with these graphics."""
    tia, skipped = console.machine.tia, WIDTH - np.arange(256) & 0xFF
    offsets = ((skipped & 7) * 256 * _PATTERN_BYTES + (skipped >> 3)).astype(np.uint32)
    offset = constant_array("offsets", offsets.tobytes(), c_uint32)[tia.positions[which]]
    offset += (tia.shapes[which] % SHAPES * 8 * 256 + graphics) * _PATTERN_BYTES
    return Array(console.beam.patterns.offset(offset), c_uint64).load_vector(0, 4)


def left_of(x: Int) -> Value:
    """Return the mask of the pixels left of `x`, which is from 0 to 160."""
    return constant_array("before", _prefixes(), c_uint64).load_vector(4 * x, 4)


def passed_at(clock: Int) -> Value:
    """Return the mask of the pixels before a clock of a line, which is from 0 to 228.

    If there are any, the mask's fourth word is set too: see `scanlines`.
    """
    table = np.zeros((LINE_CLOCKS + 1, 4), np.int64)
    table[HBLANK_CLOCKS:] = np.frombuffer(_prefixes(), np.int64).reshape(-1, 4)
    table[HBLANK_CLOCKS + 1 :, 3] = -1
    return constant_array("passed", table.tobytes(), c_uint64).load_vector(4 * clock, 4)


@functools.cache
def _prefixes() -> bytes:
    return b"".join(((1 << end) - 1).to_bytes(_MASK_BYTES, "little") for end in range(WIDTH + 1))


@functools.cache
def _playfields() -> bytes:
    """Return the playfield's masks, indexed by [mirrored, PF0 to PF2, register value]."""
    blocks = (  # For PF0, PF1 and PF2: which block of four pixels each bit fills.
        {bit: bit - 4 for bit in range(4, 8)},
        {bit: 11 - bit for bit in range(8)},
        {bit: 12 + bit for bit in range(8)},
    )
    return b"".join(
        sum(
            15 << 4 * block | 15 << 4 * (39 - block if mirrored else 20 + block)
            for bit, block in register.items()
            if value >> bit & 1
        ).to_bytes(_MASK_BYTES, "little")
        for mirrored in (False, True)
        for register in blocks
        for value in range(256)
    )
