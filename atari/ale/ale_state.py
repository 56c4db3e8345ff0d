"""Checks ALE's serialized state before ALE parses it, which trusts every length and index.

The state is a run of little-endian int32, booleans (two magic numbers) and counted strings. With
the random generator left out, all states of one ROM have the same layout, so one sound state shows
where everything lies. A state passes if it has that layout, and if each number that ALE uses as a
length, an index or a drawing position is one that a running console could hold.
"""

from __future__ import annotations

import re
import struct

import numpy as np

_TRUE, _FALSE = struct.unpack("<2i", struct.pack("<2I", 0xFAB1FAB2, 0xBAD1BAD2))
_ANY = (-(2**31), 2**31 - 1)
_CONSOLE_AT = 24  # After the paddles, the frame numbers, the mode and the difficulty.
_GENERATOR_WORDS = 624
_LINE_CLOCKS, _LINE_PIXELS, _BUFFER_BYTES = 228, 160, 300 * 160

_Ranges = dict[int, tuple[int, int]]


def _each(places: range, low: int, high: int) -> _Ranges:
    return dict.fromkeys(places, (low, high))


def _count(place: int, value: int) -> _Ranges:
    return {place: (value, value)}


# By section: the allowed range of the numbers after its name, counted from 0.
_SECTIONS: dict[bytes, _Ranges] = {
    b"System": {0: (0, 2**31 // 3 - 2**20)} | _count(1, 0),  # Cycles; the generator's length.
    b"M6532": _count(0, 128) | {130: (0, 10)},  # The RAM's size; the timer's shift.
    b"TIA": {4: (0, _LINE_CLOCKS), 51: (0, 3)}  # Clocks to the line's end; a starfield's phase.
    | _each(range(30, 35), 0, 15)  # The five objects' motions.
    | _each(range(41, 46), 0, _LINE_PIXELS - 1),  # Their positions.
    # The first number of most cartridges is the bank; those with RAM then give its size.
    b"CartridgeF8": {0: (0, 1)},
    b"CartridgeF6": {0: (0, 3)},
    b"CartridgeF8SC": {0: (0, 1)} | _count(1, 128),
    b"CartridgeF6SC": {0: (0, 3)} | _count(1, 128),
    b"CartridgeE0": _count(0, 4) | _each(range(1, 5), 0, 7),
    b"CartridgeDPC": {0: (0, 1)}
    | dict.fromkeys((1, 10, 19, 28), (8, 8))
    | _each(range(20, 28), 0, 0x7FF)  # Positions in the display's ROM.
    | _count(37, 3),
}


def _without_own_generator(state: bytes) -> bytes:
    """Cut out ALE's own generator, which some modes save before the last two numbers, if sound."""
    front, _, rest = state[:-8].rpartition(struct.pack("<i", _TRUE))
    words = rest[4:].split(b" ")
    if not (
        len(front) > _CONSOLE_AT + 4
        and rest[:4] == struct.pack("<i", len(rest) - 4)
        and len(words) == _GENERATOR_WORDS + 1
        and all(word.isdigit() and len(word) <= 10 and int(word) < 2**32 for word in words)
        and int(words[-1]) <= _GENERATOR_WORDS
    ):
        return state
    cut = bytearray(front + struct.pack("<i", _FALSE) + state[-8:])
    (console_bytes,) = struct.unpack_from("<I", cut, _CONSOLE_AT)
    struct.pack_into("<I", cut, _CONSOLE_AT, (console_bytes - len(rest)) % 2**32)
    return bytes(cut)


class StateCheck:
    """Made from one sound state of a ROM, without its generator."""

    def __init__(self, sample: bytes) -> None:
        sample = _without_own_generator(sample)
        self._size = len(sample)
        self._names: list[tuple[int, bytes]] = []  # With their lengths, as they are stored.
        self._starts: dict[bytes, int] = {}
        offsets: list[int] = []
        ranges: list[tuple[int, int]] = []
        at, section, first = 0, b"", 0
        while at < len(sample):
            (number,) = struct.unpack_from("<i", sample, at)
            text = sample[at + 4 : at + 4 + number] if 3 <= number <= 32 else b""
            if at > _CONSOLE_AT and re.fullmatch(rb"[A-Z]\w+|[0-9a-f]{32}", text):
                self._names.append((at, sample[at : at + 4 + number]))
                at, section, first = at + 4 + number, text, len(offsets)
                self._starts[section] = first
                continue
            allowed = _SECTIONS.get(section, {}).get(len(offsets) - first, _ANY)
            ranges.append((number, number) if at == _CONSOLE_AT else allowed)
            offsets.append(at)
            at += 4
        self._bytes = (np.array(offsets)[:, None] + np.arange(4)).reshape(-1)
        self._low, self._high = np.array(ranges, np.int32).T.copy()
        numbers = self._numbers(sample)
        self._booleans = np.flatnonzero((numbers == _TRUE) | (numbers == _FALSE))
        began, top, bottom = numbers[self._starts[b"TIA"] :][:3].tolist()
        self._display = (top - began, bottom - began)

    def _numbers(self, state: bytes) -> np.ndarray:
        return np.frombuffer(np.frombuffer(state, np.uint8).take(self._bytes), "<i4")

    def passes(self, state: bytes, half_drawn: bool, cursor: int) -> bool:
        """`half_drawn` and `cursor` say whether and where the frame goes on being drawn."""
        if len(state) != self._size:
            state = _without_own_generator(state)
        if len(state) != self._size or not all(state.startswith(n, at) for at, n in self._names):
            return False
        numbers = self._numbers(state)
        if not (
            ((self._low <= numbers) & (numbers <= self._high)).all()
            and numbers[-3] == _FALSE  # Or ALE would go on to read a generator.
            and {*numbers.take(self._booleans).tolist()} <= {_TRUE, _FALSE}
        ):
            return False
        began, top, bottom, drawn, line_left = numbers[self._starts[b"TIA"] :][:5].tolist()
        pixels_left = ((bottom - drawn) // _LINE_CLOCKS + 2) * _LINE_PIXELS
        return bool(
            -_LINE_CLOCKS < began <= 0
            and (top - began, bottom - began) == self._display
            and began <= drawn <= bottom
            and (
                not half_drawn or _LINE_PIXELS - line_left <= cursor <= _BUFFER_BYTES - pixels_left
            )
        )
