"""Format 2, which stores a screen as the state that draws it. Numbers are little-endian.

    bytes  content
        2  the version, 2
       16  MD5 of the ROM
        8  resets since the ROM was loaded
        4  `Chance.frames`
        2  T, the length of `Chance.twister`
        2  1 if the state is tight, or else 0
    2 * 12  for each screen: its reach, its action, and the length of its tail
        M  the `Machine`
    0..2 M  the origin of each screen whose reach is not 0, unless it is tight
        T  the twister
           compressed with zlib, unless empty: a tight state's origins, then both tails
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

_HEADER = struct.Struct(PREFIX.format + "QiHH6I")
_MACHINE_BYTES, _CHECKSUM_BYTES = ctypes.sizeof(Machine), 4
_ORIGINS_AT = _HEADER.size + _MACHINE_BYTES
_ACTIONS = {*range(len(NAMES)), RESET}


def write(game: Game, state: State) -> bytes:
    machine, (shown, other), chance = state
    tails = shown.tail.rstrip(b"\0"), other.tail.rstrip(b"\0")
    tight = bool(chance.twister)  # That takes time, but the state then still fits a cell.
    header = _HEADER.pack(
        *(VERSION, bytes.fromhex(game.md5)),
        *(chance.resets, chance.frames, len(chance.twister), tight),
        *(shown.reach, shown.action, len(tails[0]), other.reach, other.action, len(tails[1])),
    )
    origins = b"".join(screen.origin for screen in (shown, other) if screen.origin is not None)
    plain, rest = (b"", origins) if tight else (origins, b"")
    rest += b"".join(tails)
    body = b"".join((header, machine, plain, chance.twister, rest and zlib.compress(rest)))
    return body + zlib.crc32(body).to_bytes(_CHECKSUM_BYTES, "little")


def read(game: Game, stored: bytes) -> State:
    body, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
    if len(body) < _HEADER.size or zlib.crc32(body) != int.from_bytes(checksum, "little"):
        raise damaged("its checksum is wrong")
    _, _, resets, frames, twister_bytes, tight, *numbers = _HEADER.unpack_from(body)
    shown, other = numbers[:3], numbers[3:]  # Each is a reach, an action and a tail's length.
    other_at = _MACHINE_BYTES * (shown[0] > 0)
    origin_bytes = other_at + _MACHINE_BYTES * (other[0] > 0)
    twister_at = _ORIGINS_AT + (0 if tight else origin_bytes)
    if tight > 1 or len(body) < (compressed_at := twister_at + twister_bytes):
        raise out_of_range()
    for reach, action, tail_bytes in (shown, other):
        if reach + tail_bytes > game.height * WIDTH or action not in _ACTIONS:
            raise out_of_range()
    parts = body[_ORIGINS_AT:twister_at]  # These are to be the origins, and then the tails.
    parts += _inflate(body[compressed_at:], origin_bytes + shown[2] + other[2] - len(parts))
    machine, tails = Machine.from_buffer_copy(body, _HEADER.size), parts[origin_bytes:]
    screens = (
        _screen(tails[: shown[2]], shown[0], shown[1], parts, 0),
        _screen(tails[shown[2] :], other[0], other[1], parts, other_at),
    )
    chance = Chance(resets, body[twister_at:compressed_at], frames)
    check_choices(game, machine, chance)
    return State(machine, screens, chance)


def _screen(tail: bytes, reach: int, action: int, origins: bytes, at: int) -> Screen:
    return Screen(tail, reach, action, Machine.from_buffer_copy(origins, at) if reach else None)


def _inflate(compressed: bytes, size: int) -> bytes:
    try:
        data = zlib.decompressobj().decompress(compressed, size + 1) if compressed else b""
    except zlib.error:
        raise out_of_range() from None
    if len(data) != size:
        raise out_of_range()
    return data
