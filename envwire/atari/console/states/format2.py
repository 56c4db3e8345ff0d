"""Emulator state format 2, the console's compact format. Both emulators read it.

In place of its pixels, a screen is stored as the `Machine` at the start of the frame that draws it
(its "frame start"). Any pixels beyond those that this frame covers are stored as the screen's
"tail". See `state.Screen`. Numbers are little-endian.

    bytes  content
        2  the version, 2
       16  MD5 of the ROM
        8  resets since the ROM was loaded
        4  `RngState.frames`
        2  T, the length of `RngState.twister`
        2  1 if the frame starts are compressed, or else 0
   2 * 12  for each screen: the pixels covered, the frame's action, and the length of the tail
        M  the `Machine`, up to `machine.stored_bytes`
   0..2 M  unless compressed, the frame start of each screen that covers any pixels
        T  the twister
           one zlib stream, omitted if empty: the frame starts if compressed, then both tails
        4  CRC-32 of all the above

The checksum catches damage but not forgery. That is enough, as the console runs any `Machine`
safely.
"""

from __future__ import annotations

import ctypes
import struct
import zlib

from envwire.atari.console.machine import WIDTH, Machine, stored_bytes
from envwire.atari.console.states.rng import RngState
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
_CHECKSUM_BYTES = 4
_ACTIONS = {*range(len(NAMES)), RESET}


def write(game: Game, state: State) -> bytes:
    """Serialize a state."""
    machine, (shown, other), rng_state = state
    tails = shown.tail.rstrip(b"\0"), other.tail.rstrip(b"\0")
    # Compressing is slow, but lets a state with a 2.5 KB twister still fit in a state buffer.
    compressed_starts = bool(rng_state.twister)
    header = _HEADER.pack(
        *(VERSION, bytes.fromhex(game.md5)),
        *(rng_state.resets, rng_state.frames, len(rng_state.twister), compressed_starts),
        *(shown.covered, shown.action, len(tails[0]), other.covered, other.action, len(tails[1])),
    )
    size, starts = stored_bytes(game.seats), (shown.frame_start, other.frame_start)
    frame_starts = b"".join(bytes(start)[:size] for start in starts if start is not None)
    plain, rest = (b"", frame_starts) if compressed_starts else (frame_starts, b"")
    rest += b"".join(tails)
    body = (
        header + bytes(machine)[:size] + plain + rng_state.twister + (rest and zlib.compress(rest))
    )
    return body + zlib.crc32(body).to_bytes(_CHECKSUM_BYTES, "little")


def read(game: Game, stored: bytes) -> State:
    """Parse a stored state. Raise SnapshotError if it is damaged or holds values out of range."""
    body = _checked_body(stored)
    _, _, resets, frames, twister_bytes, compressed_starts, *numbers = _HEADER.unpack_from(body)
    shown, other = numbers[:3], numbers[3:]  # Each is (covered, action, length of the tail).
    size = stored_bytes(game.seats)
    other_at, starts_at = size * (shown[0] > 0), _HEADER.size + size
    start_bytes = other_at + size * (other[0] > 0)
    twister_at = starts_at + (0 if compressed_starts else start_bytes)
    if compressed_starts > 1 or len(body) < (compressed_at := twister_at + twister_bytes):
        raise out_of_range()
    for covered, action, tail_bytes in (shown, other):
        is_known = action < 256**game.seats and _ACTIONS.issuperset(action.to_bytes(4, "little"))
        if covered + tail_bytes > game.height * WIDTH or not is_known:
            raise out_of_range()
    parts = body[starts_at:twister_at]  # Will hold the frame starts, then the tails.
    parts += _inflate(body[compressed_at:], start_bytes + shown[2] + other[2] - len(parts))
    machine, tails = _machine(body[_HEADER.size : starts_at]), parts[start_bytes:]
    screens = (
        _screen(tails[: shown[2]], shown[0], shown[1], parts[:size]),
        _screen(tails[shown[2] :], other[0], other[1], parts[other_at:start_bytes]),
    )
    rng_state = RngState(resets, body[twister_at:compressed_at], frames)
    check_choices(game, machine, rng_state)
    return State(machine, screens, rng_state)


def machine_in(stored: bytes) -> Machine:
    """Return the machine of a one-player state, of any game. Raise SnapshotError for damage."""
    return _machine(_checked_body(stored)[_HEADER.size :][: stored_bytes(1)])


def _checked_body(stored: bytes) -> bytes:
    body, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
    if len(body) < _HEADER.size or zlib.crc32(body) != int.from_bytes(checksum, "little"):
        raise damaged("its checksum is wrong")
    return body


def _screen(tail: bytes, covered: int, action: int, frame_start: bytes) -> Screen:
    return Screen(tail, covered, action, _machine(frame_start) if covered else None)


def _machine(stored: bytes) -> Machine:
    return Machine.from_buffer_copy(stored.ljust(ctypes.sizeof(Machine), b"\0"))


def _inflate(compressed: bytes, size: int) -> bytes:
    """Decompress data that must have exactly `size` bytes, without ever producing many more."""
    try:
        data = zlib.decompressobj().decompress(compressed, size + 1) if compressed else b""
    except zlib.error:
        raise out_of_range() from None
    if len(data) != size:
        raise out_of_range()
    return data
