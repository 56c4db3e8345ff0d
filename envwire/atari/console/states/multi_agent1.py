"""Format 1 of a state with several players: the state of PettingZoo's ALE, and what it shows.

That emulator writes this format, and both read it. The console writes `format2` for these games
too. Numbers are little-endian.

    bytes  content
        2  the version, 1
        8  the start of the SHA-256 of the env's identity
        4  CRC-32 of the rest
    seats  whether each seat is still in the game
      128  the RAM
    H * W  the screen, as palette indices
           the result of PettingZoo's `clone_full_state`

The last part has the fields of ale-py's state (see `ale_fields`), with two more paddles, and the
shared twister (see `rng`) between the chips and the game's counters.
"""

from __future__ import annotations

import hashlib
import re
import struct
import zlib
from typing import NamedTuple

from envwire.atari.console.machine import OVER, RAM_BYTES, WIDTH, Machine
from envwire.atari.console.states import ale_fields, ale_machine, rng
from envwire.atari.console.states import state as stored_state
from envwire.atari.console.states.state import Screen, State
from envwire.atari.games import multi_agent
from envwire.atari.games.game import Game
from envwire.protocol.errors import SnapshotError

_VERSION = 1
_HEADER, _INT, _PAIR = struct.Struct("<H8sI"), struct.Struct("<i"), struct.Struct("<2i")
_TRUE, _FALSE = _INT.pack(ale_fields.TRUE), _INT.pack(ale_fields.FALSE)
# The groups are: two paddles; two more; the frame numbers, mode and difficulty; the length of all
# up to the last group; the ROM's MD5 and the bus's cycle count; the chips; the length of the
# twister's text; that text; the game's counters; the paddles' range.
_ALE_STATE = re.compile(
    rb"(?s)(.{8})(.{8})(.{16})(.{4})%b(.{36}\x06\0\0\0System.{4})(.*?)(..\0\0)"
    rb"((?:\d{1,10} ){624}\d{1,3})(.*)(.{8})" % re.escape(_TRUE)
)
_CHIPS_AT = 82  # In ale-py's layout.


class AleParts(NamedTuple):
    """A state of PettingZoo's ALE, taken apart."""

    common: bytes  # In the layout of `ale_fields`.
    more_paddles: bytes
    twister: bytes


def is_this_format(stored: bytes) -> bool:
    return stored.startswith(_VERSION.to_bytes(2, "little"))


def with_header(identity: str, body: bytes) -> bytes:
    digest = hashlib.sha256(identity.encode()).digest()[:8]
    return _HEADER.pack(_VERSION, digest, zlib.crc32(body)) + body


def body_of(identity: str, stored: bytes) -> bytes:
    """Return what follows the header. Raise SnapshotError for a damaged or foreign state."""
    if stored != with_header(identity, body := stored[_HEADER.size :]):
        raise refusal()
    return body


def refusal() -> SnapshotError:
    return SnapshotError("This is no state of this game. Use what CloneState returned.")


def split(saved: bytes) -> AleParts:
    """Take a state of PettingZoo's ALE apart. Raise SnapshotError if its lengths are wrong."""
    if not (parsed := _ALE_STATE.fullmatch(saved)):
        raise refusal()
    paddles, more, counts, size, bus, chips, text_size, text, counters, limits = parsed.groups()
    twister, sizes = rng.from_text(text), (parsed.start(10) - parsed.end(4), len(text))
    if twister is None or size + text_size != _PAIR.pack(*sizes):
        raise refusal()
    rest = b"".join((bus, bytes(4), chips, counters, _FALSE))
    return AleParts(b"".join((paddles, counts, _INT.pack(len(rest)), rest, limits)), more, twister)


def read(game: Game, stored: bytes) -> State:
    """Convert a stored state for the console. Raise SnapshotError if it is damaged or foreign."""
    body = body_of(multi_agent.identity(game.md5, game.default_mode, game.seats), stored)
    screen_at = game.seats + RAM_BYTES
    parts = split(body[(screen_end := screen_at + game.height * WIDTH) :])
    fields, _ = ale_fields.unpack(game, parts.common)
    fields["more_paddle0"], fields["more_paddle1"] = _PAIR.unpack(parts.more_paddles)
    machine = ale_machine.machine_of(game, fields | ale_machine.implied_fields(game, fields))
    counters = {field.counter: fields[f"rules.{field.counter}"] for field in game.rules.saved}
    stored_state.set_counters(machine, game.rules, counters)
    machine.seats_out = int.from_bytes(bytes(not alive for alive in body[: game.seats]), "little")
    machine.rule_values[OVER] = not any(body[: game.seats])
    rng_state = rng.RngState(0, parts.twister, machine.frames)
    stored_state.check_choices(game, machine, rng_state)
    return State(machine, (Screen(body[screen_at:screen_end]),) * 2, rng_state)


def for_ale(game: Game, machine: Machine, twister: bytes) -> bytes:
    """Return a console's machine and the shared twister as a state of PettingZoo's ALE."""
    counters = stored_state.counters_of(machine, game.rules)
    fields = ale_machine.fields_of(game, machine) | {f"rules.{n}": v for n, v in counters.items()}
    common, text = ale_fields.pack(game, fields, b""), rng.as_text(twister)
    counters_at = -12 - 4 * len(game.rules.saved)
    bus, chips = common[28 : _CHIPS_AT - 4], common[_CHIPS_AT:counters_at]
    rest = b"".join((_TRUE, bus, chips, _INT.pack(len(text)), text, common[counters_at:-12]))
    front = common[:8] + bytes(machine.more_paddles) + common[8:24]
    return b"".join((front, _INT.pack(len(rest)), rest, common[-8:]))
