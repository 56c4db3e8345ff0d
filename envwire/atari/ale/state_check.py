"""Validates a serialized ALE state of a multi-agent game, before ALE parses it.

ALE trusts every length and index in a state, so a forged state could corrupt its memory.
The ROM may be one that `games.toml` lacks, so the layout is learned from a sample:
without the random generator, all states of one ROM have the same layout. A state passes if it has
that layout, and each chip's numbers are within the ranges in `ale_fields`.
"""

from __future__ import annotations

import re
import struct

import numpy as np

from envwire.atari.console.states.ale_fields import FALSE, TRUE, fields_after

_ANY = range(-(2**31), 2**31)
# The offset of the length of the hardware's state. It follows the paddles, the frame numbers, the
# mode and the difficulty.
_HARDWARE_LENGTH_AT = 24


class StateCheck:
    """Accepts the states that are laid out like `sample`, a trusted state of the same ROM."""

    def __init__(self, sample: bytes) -> None:
        self._size = len(sample)
        # The offset and the bytes of each string in the state, such as a chip's name. The bytes
        # include the string's 4-byte length prefix.
        self._names: list[tuple[int, bytes]] = []
        offsets: list[int] = []
        ranges: list[range] = []
        at, expected = 0, iter(fields_after(""))
        while at < len(sample):
            (number,) = struct.unpack_from("<i", sample, at)
            text = sample[at + 4 : at + 4 + number] if 3 <= number <= 32 else b""
            if at > _HARDWARE_LENGTH_AT and re.fullmatch(rb"[A-Z]\w+|[0-9a-f]{32}", text):
                self._names.append((at, sample[at : at + 4 + number]))
                at, expected = at + 4 + number, iter(fields_after(text.decode()))
                if text == b"TIA":
                    # The TIA's first four numbers are clocks: the frame's start, the screen's top
                    # and bottom, and the beam's position.
                    self._tia_clocks = slice(len(offsets), len(offsets) + 4)
                continue
            allowed = getattr(next(expected, None), "allowed", None) or _ANY
            ranges.append(range(number, number + 1) if at == _HARDWARE_LENGTH_AT else allowed)
            offsets.append(at)
            at += 4
        self._bytes = (np.array(offsets)[:, None] + np.arange(4)).reshape(-1)
        self._low, self._high = np.array([(r[0], r[-1]) for r in ranges], np.int32).T.copy()
        numbers = self._numbers(sample)
        self._booleans = np.flatnonzero((numbers == TRUE) | (numbers == FALSE))
        began, top, bottom, _ = numbers[self._tia_clocks].tolist()
        self._screen_clocks = (top - began, bottom - began)

    def _numbers(self, state: bytes) -> np.ndarray:
        """Return all the int32 fields of a state, without its strings."""
        return np.frombuffer(np.frombuffer(state, np.uint8).take(self._bytes), "<i4")

    def passes(self, state: bytes) -> bool:
        """Return whether ALE can safely load `state`."""
        if len(state) != self._size or not all(state.startswith(n, at) for at, n in self._names):
            return False
        numbers = self._numbers(state)
        began, top, bottom, drawn = numbers[self._tia_clocks].tolist()
        return bool(
            ((self._low <= numbers) & (numbers <= self._high)).all()
            and numbers[-3] == FALSE  # Otherwise ALE would go on to read a random generator.
            and {*numbers.take(self._booleans).tolist()} <= {TRUE, FALSE}
            and (top - began, bottom - began) == self._screen_clocks
            and began <= drawn <= bottom
        )
