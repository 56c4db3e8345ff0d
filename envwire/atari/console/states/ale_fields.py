"""Packs and unpacks the bytes of `ALEState.serialize()` in ale-py 0.12.1, as named fields.

The bytes are a sequence of little-endian int32s, booleans (stored as two magic numbers) and strings
with a length prefix. ALE's parser trusts every length and index, so each field that is a length or
an index has an allowed range here.

ALE has two Mersenne Twisters (see `rng`). The hardware's twister is always left empty in these
states. The environment's twister may follow at the end.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from envwire.atari.console.machine import LINE_CLOCKS, RAM_BYTES, WIDTH
from envwire.atari.console.states import rng
from envwire.atari.console.states.state import out_of_range
from envwire.atari.games.cartridges import CARTRIDGES, Cartridge
from envwire.atari.games.game import Game

Fields = dict[str, int]

_INT = struct.Struct("<i")
TRUE, FALSE = (_INT.unpack(struct.pack("<I", magic))[0] for magic in (0xFAB1FAB2, 0xBAD1BAD2))
# The numbers of bytes before and after the string that holds the state of the hardware.
_BEFORE_HARDWARE, _AFTER_HARDWARE = 28, 8

_CHIPS = ("System", "M6502Low", "M6532", "TIA", "TIASound")

# The fields of each part, in order. A field is an int32, or a boolean if it ends in "?". "name*3"
# stands for name0, name1 and name2. Most names match the fields in `console.machine`.
_ENVIRONMENT = "paddle*2 frames episode_frames mode difficulty console_bytes"
_CPU = "a x y sp opcode pc negative? overflow? brk? decimal? irq_disable? nonzero? carry? halted"
_RIOT = "ticks shift set_at expiry_read_at expiry_read? swacnt swbcnt"
_TIA = """
    began top bottom beam_clock line_left last_lines lines vsync_until enabled vsync vblank nusiz*2
    color2 color3 color1 color0 ctrlpf order reflected?*2 playfield grp*2 old_grp*2
    enam?*2 enabl? old_enabl? motion*5 vdel?*3 resmp?*2 collisions position*5 shown*2
    hmove_clock blanking? starfield? star_phase grounded? charging_since
"""
_RANGES = {
    "cycle": range(2**31 // 3 - 2**20),
    "shift": range(11),
    "began": range(1 - LINE_CLOCKS, 1),
    "line_left": range(LINE_CLOCKS + 1),
    "star_phase": range(4),
    "motion": range(16),
    "position": range(WIDTH),
    "slice": range(8),
    "counter": range(0x800),
}


class _Field(NamedTuple):
    """One 4-byte field. A field without a name is a constant, such as an array's length."""

    name: str
    is_bool: bool
    allowed: range | None


def pack(game: Game, fields: Mapping[str, int], twister: bytes) -> bytes:
    """Serialize `fields`, with 0 for any missing field.

    `twister` is the state of the environment's twister, or empty to leave it out.
    """
    parts = [part if isinstance(part, bytes) else _packed(part, fields) for part in _layout(game)]
    ending = _INT.pack(TRUE) + _with_size(rng.as_text(twister)) if twister else _INT.pack(FALSE)
    console = b"".join(parts)[_BEFORE_HARDWARE:] + ending
    paddle_range = struct.pack("<2i", fields["paddle_min"], fields["paddle_max"])
    return b"".join(parts)[: _BEFORE_HARDWARE - _INT.size] + _with_size(console) + paddle_range


def unpack(game: Game, saved: bytes) -> tuple[Fields, bytes]:
    """Return the fields, and the environment's twister or empty bytes.

    Raises SnapshotError for a state that ALE could not safely read.
    """
    fields, at = {}, 0
    for part in _layout(game):
        if isinstance(part, bytes):
            if not saved.startswith(part, at):
                raise out_of_range()
            at += len(part)
            continue
        number = int.from_bytes(saved[at : at + _INT.size], "little", signed=True)
        if part.allowed is not None and number not in part.allowed:
            raise out_of_range()
        fields[part.name] = int(number == TRUE) if part.is_bool else number
        at += _INT.size
    if fields["console_bytes"] != len(saved) - _BEFORE_HARDWARE - _AFTER_HARDWARE:
        raise out_of_range()
    return fields, _twister(saved[at:-_AFTER_HARDWARE])


def _twister(ending: bytes) -> bytes:
    """Parse the optional twister at the end of a state."""
    if ending == _INT.pack(FALSE):
        return b""
    text = ending[2 * _INT.size :]
    if ending != _INT.pack(TRUE) + _with_size(text) or not (twister := rng.from_text(text)):
        raise out_of_range()
    return twister


def _packed(field: _Field, fields: Mapping[str, int]) -> bytes:
    value = field.allowed[0] if field.allowed and not field.name else fields.get(field.name, 0)
    number = (TRUE if value else FALSE) if field.is_bool else value
    return (number % 2**32).to_bytes(_INT.size, "little")


def fields_after(title: str) -> tuple[_Field, ...]:
    """Return the fields that follow a chip's name, such as "TIA", in a serialized state."""
    if title.startswith("Cartridge"):
        return tuple(_cartridge(CARTRIDGES.get(title.removeprefix("Cartridge"), CARTRIDGES["4K"])))
    return {
        "System": (*_fields("cycle"), _constant(0)),  # The 0 is the length of the empty twister.
        "M6502Low": (*_fields(_CPU),),
        "M6532": (*_array("ram", RAM_BYTES), *_fields(_RIOT)),
        "TIA": (*_fields(_TIA),),
        "TIASound": (*_fields("sound*7"),),
    }.get(title, ())


@functools.cache
def _layout(game: Game) -> tuple[bytes | _Field, ...]:
    """Return the parts of a game's state in order: fields, and the fixed bytes of strings."""
    layout: list[bytes | _Field] = [*_fields(_ENVIRONMENT)]
    for title in (game.md5, *_CHIPS, f"Cartridge{game.cartridge.name}"):
        layout += [_with_size(title.encode()), *fields_after(title)]
    rules = " ".join(f"rules.{each.counter}" + "?" * each.is_bool for each in game.rules.saved)
    return (*layout, *_fields(rules))


def _cartridge(kind: Cartridge) -> Iterator[_Field]:
    if kind.banks:
        yield _Field("bank", False, range(kind.banks))
    if kind.ram_bytes:
        yield from _array("extra_ram", kind.ram_bytes)
    if kind.sliced:
        yield from _array("slice", 4)
    if kind.has_dpc:
        for name in ("tops", "bottoms", "counter", "flags"):
            yield from _array(name, 8)
        yield from _array("music_mode?", 3)
        yield from _fields("random music_cycle phase")


def _array(name: str, count: int) -> Iterator[_Field]:
    yield _constant(count)
    yield from _fields(f"{name}*{count}")


def _constant(number: int) -> _Field:
    return _Field("", False, range(number, number + 1))


def _fields(words: str) -> Iterator[_Field]:
    """Parse a list of fields such as `_CPU`."""
    for word in words.split():
        typed, _, count = word.partition("*")
        name, is_bool = typed.removesuffix("?"), typed.endswith("?")
        allowed = range(FALSE, TRUE + 1, TRUE - FALSE) if is_bool else _RANGES.get(name)
        for suffix in map(str, range(int(count))) if count else [""]:
            yield _Field(name + suffix, is_bool, allowed)


def _with_size(text: bytes) -> bytes:
    """Prefix a string with its length."""
    return _INT.pack(len(text)) + text
