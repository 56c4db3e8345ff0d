"""Format 2, which stores a screen as the state that draws it. Numbers are little-endian.

    bytes  content
        2  the version, 2
       16  MD5 of the ROM
        8  resets since the ROM was loaded
        4  `Chance.frames`
        4  T, the length of `Chance.twister`
    2 * 12  for each screen: its reach, its action, and the length of its tail
        M  the `Machine`
    0..2 M  the origin of each screen whose reach is not 0
        T  the twister
           both tails, compressed with zlib, unless both are empty
        4  CRC-32 of all the above

The checksum catches damage, not forgery. The console can run any `Machine` safely.
"""

from __future__ import annotations

import ctypes
import struct
import zlib

from envwire.atari.console.machine import WIDTH, Machine
from envwire.atari.console.states.chance import Chance
from envwire.atari.console.states.state import (
    PREFIX,
    Screen,
    State,
    check_choices,
    damaged,
    out_of_range,
)
from envwire.atari.games.actions import NAMES, RESET
from envwire.atari.games.game import Game

VERSION = 2

_HEADER = struct.Struct(PREFIX.format + "QiI6I")
_MACHINE_BYTES, _CHECKSUM_BYTES = ctypes.sizeof(Machine), 4
_SHOWN_AT = _HEADER.size + _MACHINE_BYTES
_ACTIONS = {*range(len(NAMES)), RESET}


def write(game: Game, state: State) -> bytes:
    machine, (shown, other), chance = state
    tails = shown.tail.rstrip(b"\0"), other.tail.rstrip(b"\0")
    header = _HEADER.pack(
        *(VERSION, bytes.fromhex(game.md5), chance.resets, chance.frames, len(chance.twister)),
        *(shown.reach, shown.action, len(tails[0]), other.reach, other.action, len(tails[1])),
    )
    origins = [screen.origin for screen in (shown, other) if screen.origin is not None]
    pixels = zlib.compress(b"".join(tails)) if any(tails) else b""
    body = b"".join((header, machine, *origins, chance.twister, pixels))
    return body + zlib.crc32(body).to_bytes(_CHECKSUM_BYTES, "little")


def read(game: Game, stored: bytes) -> State:
    body, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
    if len(body) < _HEADER.size or zlib.crc32(body) != int.from_bytes(checksum, "little"):
        raise damaged("its checksum is wrong")
    _, _, resets, frames, twister_bytes, *numbers = _HEADER.unpack_from(body)
    shown, other = numbers[:3], numbers[3:]  # Each is a reach, an action and a tail's length.
    other_at = _SHOWN_AT + _MACHINE_BYTES * (shown[0] > 0)
    twister_at = other_at + _MACHINE_BYTES * (other[0] > 0)
    if len(body) < (pixels_at := twister_at + twister_bytes):
        raise out_of_range()
    for reach, action, tail_bytes in (shown, other):
        if reach + tail_bytes > game.height * WIDTH or action not in _ACTIONS:
            raise out_of_range()
    tails = _inflate(body[pixels_at:], shown[2] + other[2])
    machine = Machine.from_buffer_copy(body, _HEADER.size)
    screens = (
        _screen(tails[: shown[2]], shown[0], shown[1], body, _SHOWN_AT),
        _screen(tails[shown[2] :], other[0], other[1], body, other_at),
    )
    chance = Chance(resets, body[twister_at:pixels_at], frames)
    check_choices(game, machine, chance)
    return State(machine, screens, chance)


def _screen(tail: bytes, reach: int, action: int, body: bytes, origin_at: int) -> Screen:
    return Screen(tail, reach, action, Machine.from_buffer_copy(body, origin_at) if reach else None)


def _inflate(compressed: bytes, size: int) -> bytes:
    try:
        pixels = zlib.decompressobj().decompress(compressed, size + 1) if compressed else b""
    except zlib.error:
        raise out_of_range() from None
    if len(pixels) != size:
        raise out_of_range()
    return pixels
