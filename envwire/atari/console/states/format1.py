"""Emulator state format 1: ALE's serialized state, plus the parts that ALE leaves out of it.

ALE writes this format, and both emulators read it. Numbers are little-endian.

    offset  bytes  content
         0      2  the version, 1
         2     16  MD5 of the ROM
        18      4  mode
        22      4  difficulty
        26      8  resets since the ROM was loaded, which determine the hardware's random generator
        34      1  whether a frame is half drawn
        35      1  whether its undrawn rows have been grayed
        36      4  position of the next pixel in the current frame buffer
        40     24  six int32 byte offsets of the masks in their tables (ball, missiles 0 and 1,
                   players 0 and 1, playfield); -1 for the blank mask
        64      4  A, the length of ALE's part
        68      A  `ALEState.serialize()`: see `ale_fields`
                U  the game's fields that ALE does not save; none for most games
            H * W  the current frame buffer, as palette indices
            H * W  the other frame buffer XOR the current one, which compresses better
                4  CRC-32 of all bytes before the frame buffers, followed by one uint64: the sum of
                   the stored frame buffers, read as uint64 words

The checksum catches damage but not forgery, so `parse` also validates every length and index that
ALE would use unchecked.
"""

from __future__ import annotations

import struct
import zlib
from typing import NamedTuple

import numpy as np

from envwire.atari.console.machine import LINE_CLOCKS, SCREEN_BYTES, WIDTH
from envwire.atari.console.states import ale_fields, ale_machine, rng
from envwire.atari.console.states import state as stored_state
from envwire.atari.console.states.state import PREFIX, Screen, State, damaged, out_of_range
from envwire.atari.games.game import Game

VERSION = 1

_HEADER = struct.Struct(PREFIX.format + "IIQ??I6iI")
_UINT = struct.Struct("<I")


class AleParts(NamedTuple):
    """The contents of a format-1 state, in the form that ALE loads. See the table above."""

    mode: int
    difficulty: int
    resets: int
    half_drawn: bool
    grayed: bool
    cursor: int
    masks: tuple[int, ...]
    saved: bytes  # `ALEState.serialize()`
    unsaved: bytes  # The game's fields that ALE does not save.
    screens: tuple[np.ndarray, np.ndarray]


def join(game: Game, parts: AleParts) -> bytes:
    """Serialize the parts of an ALE state."""
    digest, (current, other) = bytes.fromhex(game.md5), parts.screens
    header = _HEADER.pack(VERSION, digest, *parts[:6], *parts.masks, len(parts.saved))
    front = header + parts.saved + parts.unsaved
    pixels = np.stack((current, current ^ other))
    return b"".join((front, pixels.data, _checksum(front, pixels)))


def parse(game: Game, stored: bytes) -> tuple[AleParts, State]:
    """Validate a stored state, and return it both for ALE and for the console.

    Raises SnapshotError if the state is damaged or holds values out of range.
    """
    if len(stored) < _HEADER.size:
        raise damaged(f"it has only {len(stored)} bytes")
    _, _, *header, saved_bytes = _HEADER.unpack_from(stored)
    unsaved_at, count = _HEADER.size + saved_bytes, 2 * game.height * WIDTH
    pixels_at = unsaved_at + _unsaved_layout(game).size
    if len(stored) != (size := pixels_at + count + _UINT.size):
        raise damaged(f"it has {len(stored)} bytes, not {size}")
    pixels = np.frombuffer(stored, np.uint8, count, pixels_at).reshape(2, game.height, WIDTH)
    if stored[-_UINT.size :] != _checksum(stored[:pixels_at], pixels):
        raise damaged("its checksum is wrong")
    saved, unsaved = stored[_HEADER.size : unsaved_at], stored[unsaved_at:pixels_at]
    screens = pixels[0], pixels[0] ^ pixels[1]
    parts = AleParts._make((*header[:6], tuple(header[6:]), saved, unsaved, screens))
    return parts, _state_of(game, parts)


def write(game: Game, state: State) -> bytes:
    """Serialize a console's state. Both of its screens must hold all their pixels in `tail`."""
    machine, screens, rng_state = state
    counters = stored_state.counters_of(machine, game.rules)
    fields = ale_machine.fields_of(game, machine)
    fields |= {f"rules.{name}": value for name, value in counters.items()}
    twister = rng_state.twister and rng.packed(rng_state.env_rng_after(machine.frames))
    unsaved = [(bool if f.is_bool else int)(counters[f.counter]) for f in game.rules.unsaved]
    current, other = (
        np.frombuffer(screen.tail.ljust(game.height * WIDTH, b"\0"), np.uint8) for screen in screens
    )
    parts = AleParts(
        machine.mode,
        machine.difficulty,
        rng_state.resets,
        bool(fields["half_drawn"]),
        bool(fields["grayed"]),
        fields["cursor"] % 2**32,
        tuple(fields[f"mask{index}"] for index in range(6)),
        ale_fields.pack(game, fields, twister),
        _unsaved_layout(game).pack(*[machine.dpc.phase] * game.cartridge.has_dpc, *unsaved),
        (current, other),
    )
    return join(game, parts)


def _state_of(game: Game, parts: AleParts) -> State:
    """Validate ALE's parts, and convert them to a console's state."""
    fields, twister = ale_fields.unpack(game, parts.saved)
    choices = fields["mode"], fields["difficulty"]
    if not _stays_on_screen(game, fields, parts) or parts[:2] != choices:
        raise out_of_range()
    fields |= {"half_drawn": parts.half_drawn, "grayed": parts.grayed, "cursor": parts.cursor}
    fields |= {f"mask{index}": offset for index, offset in enumerate(parts.masks)}
    machine = ale_machine.machine_of(game, fields)
    unsaved = list(_unsaved_layout(game).unpack(parts.unsaved))
    if game.cartridge.has_dpc:
        machine.dpc.phase = unsaved.pop(0)
    counters = {field.counter: fields[f"rules.{field.counter}"] for field in game.rules.saved}
    counters |= zip((field.counter for field in game.rules.unsaved), unsaved, strict=True)
    stored_state.set_counters(machine, game.rules, counters)
    rng_state = rng.RngState(parts.resets, twister, machine.frames if twister else 0)
    stored_state.check_choices(game, machine, rng_state)
    current, other = (Screen(screen.tobytes()) for screen in parts.screens)
    return State(machine, (current, other), rng_state)


def _stays_on_screen(game: Game, fields: ale_fields.Fields, parts: AleParts) -> bool:
    """Return whether ALE would stay inside its frame buffer and its tables of masks."""
    began, top, bottom, drawn = (fields[name] for name in ("began", "top", "bottom", "beam_clock"))
    pixels_left = ((bottom - drawn) // LINE_CLOCKS + 2) * WIDTH
    cursors = range(SCREEN_BYTES + 1)
    if parts.half_drawn:
        cursors = range(WIDTH - fields["line_left"], SCREEN_BYTES - pixels_left + 1)
    return (
        (top - began, bottom - top) == (game.first_line * LINE_CLOCKS, game.height * LINE_CLOCKS)
        and began <= drawn <= bottom
        and parts.cursor in cursors
        and masks_are_valid(parts.masks)
    )


def masks_are_valid(offsets: tuple[int, ...]) -> bool:
    pairs = zip(offsets, ale_machine.LAST_MASKS, strict=True)
    return all(ale_machine.BLANK_MASK <= offset <= last for offset, last in pairs)


def _unsaved_layout(game: Game) -> struct.Struct:
    """Return the layout of `AleParts.unsaved`: the DPC's music phase if any, then the counters."""
    codes = "".join("B" if field.is_bool else "i" for field in game.rules.unsaved)
    return struct.Struct("<" + "d" * game.cartridge.has_dpc + codes)


def _checksum(front: bytes, pixels: np.ndarray) -> bytes:
    # A CRC of the pixels themselves would cost as much as a frame of play.
    total = np.add.reduce(pixels.reshape(-1).view("<u8"))
    return _UINT.pack(zlib.crc32(int(total).to_bytes(8, "little"), zlib.crc32(front)))
