"""What generated code works on besides the `Machine`: one `Board` a game, one `Console` an env."""

from __future__ import annotations

from ctypes import (
    POINTER,
    Structure,
    c_bool,
    c_int8,
    c_int32,
    c_int64,
    c_uint8,
    c_uint32,
    c_uint64,
    c_void_p,
)

from envwire.atari.console.machine import LINE_CLOCKS, LINE_CYCLES, Machine
from envwire.atari.games import actions
from envwire.atari.games.game import Game
from envwire.atari.pixels.layout import Canvas
from envwire.protocol.rows import AtariRowHeader

ROM_BYTES, BANK_BYTES, SLICE_BYTES = 0x4000, 0x1000, 0x400
SELECT = actions.RESET + 1  # An action of ours: only the select switch is held.
ACTIONS = 64
OPEN, GROUNDED = -1, -2  # What an analog input is wired to, if not to paddle 0 or 1.
MAX_RULE_STEPS = 512
ROW_KEY_BYTES = 64  # See `chips.painter`.

PADDLE_TURN = 23_000
_STICK_BITS = {"UP": 1, "DOWN": 2, "LEFT": 4, "RIGHT": 8}
# The addresses that switch banks, within the cartridge's 4 KB.
_HOTSPOTS = {
    **dict.fromkeys(("F8", "F8SC", "DPC"), range(0xFF8, 0xFFA)),
    **dict.fromkeys(("F6", "F6SC"), range(0xFF6, 0xFFA)),
    "E0": range(0xFE0, 0xFF8),
}


class Controls(Structure):
    """What an action does to the wires. A pressed switch reads as 0."""

    _fields_ = (
        ("turn", c_int32),  # Of the player's paddle.
        ("sticks", c_uint8),
        ("switches", c_uint8),
        ("buttons", c_uint8 * 2),
    )


class RuleStep(Structure):
    """See `scoring`."""

    _fields_ = tuple((name, c_int32) for name in ("operation", "first", "second", "third"))


class Board(Structure):
    _fields_ = (
        ("rom", c_uint8 * ROM_BYTES),
        ("translation", c_void_p),  # Null until there is one.
        ("plain_from", c_int32),  # Between these two, reading the cartridge has no side effect.
        ("plain_to", c_int32),
        ("first_hotspot", c_int32),
        ("hotspots", c_int32),
        ("bank_bit", c_int32),  # Of an address. Where it is clear, an FE cartridge shows bank 1.
        ("sliced", c_uint8),  # Whether a hotspot maps in one slice, not a whole bank.
        ("has_ram", c_uint8),
        ("has_dpc", c_uint8),
        ("pal", c_uint8),
        ("hmove_blanks", c_uint8),
        ("top", c_int32),  # The clocks between which the screen is shown.
        ("bottom", c_int32),
        ("cutoff", c_int32),  # From this cycle on, any write to the video chip ends the frame.
        ("paddle_max", c_int32),
        ("analog_inputs", c_int8 * 4),
        ("controls", Controls * ACTIONS),
        ("played_as", c_uint8 * ACTIONS),  # By what the agent asks for.
        ("rule_count", c_int32),
        ("rules", RuleStep * MAX_RULE_STEPS),
    )


class FrameBuffer(Structure):
    """One of the two screens that frames are drawn on in turn.

    Its first `reach` pixels are what one frame draws, which `origin` plays under `action`. If it is
    `stale`, that has yet to be done. The other pixels are left from earlier frames, and are right.
    """

    _fields_ = (
        ("frame_start", Machine),
        ("action", c_uint32),
        ("covered", c_uint32),
        ("stale", c_uint32),
        ("pixels", c_void_p),
    )


class Beam(Structure):
    """What `chips.beam` keeps during a frame. It all follows from the machine."""

    _fields_ = (
        ("masks", c_uint64 * (6 * 4)),  # See `chips.masks`.
        ("planes", c_uint64 * (2 * 4)),  # See `chips.painter`.
        ("next_planes", c_uint64 * (2 * 4)),
        ("patterns", c_void_p),
        ("patterns_of", c_void_p * 5),  # By object, for its present shape and position.
        ("screen", POINTER(c_uint8)),  # Null if the frame is not drawn. Its notes follow it.
        *((name, c_int64) for name in ("line", "row", "painted")),
        ("bottom", c_int64),
        ("idle_until", c_int64),  # Up to this clock, there is nothing to catch up on.
        ("watched", c_uint32),  # Pairs of objects that may collide, as in `Tia.collisions`.
        ("line_end_pending", c_uint8),  # Whether the end of a line may change something.
        ("with_overdraw", c_uint8),  # Whether to leave stray pixels ahead, as ALE does.
    )


class Console(Structure):
    _fields_ = (
        ("beam", Beam),
        ("machine", Machine),
        ("board", POINTER(Board)),
        # These last for a frame.
        ("controls", Controls),
        ("charge_cycles", c_int32 * 4),  # By analog input. OPEN and GROUNDED stand for themselves.
        ("stop_cycle", c_int64),  # Translated code stops at this cycle. At 0, any code stops.
        ("bus", c_uint8),  # The byte last read or written.
        ("saved_machine", Machine),
        # These are about the screens.
        ("current", c_uint32),
        ("frame_buffers", FrameBuffer * 2),
        ("spare_screen", c_void_p),  # A third screen.
        ("canvas", Canvas),  # The two screens that are observed.
        # These are of its `Chance`.
        ("resets", c_uint64),
        ("has_env_rng", c_bool),
        # These bear on `play`.
        ("unpooled", c_bool),  # Only the last frame is observed.
        ("stop_below", c_int64),  # It stops once fewer lives are left, but some.
        ("turns", POINTER(c_int32)),  # Null, or by frame how far LEFT and RIGHT turn the paddle.
        # What `play` reports.
        ("reward", c_int64),
        ("played", c_int64),
        ("visits", POINTER(c_uint32)),  # Null, or where the interpreter counts what it runs.
    )


class Episode(Structure):
    """What a console's back end counts."""

    _fields_ = (
        *((name, c_int64) for name in ("frame", "frame_cap")),
        *(("over", c_bool), ("action", c_uint8), ("running", c_bool)),
    )


class Env(Structure):
    """A console in a worker, and where its results go. See `envs`."""

    _fields_ = (
        ("console", POINTER(Console)),
        ("episode", POINTER(Episode)),
        ("status", POINTER(AtariRowHeader)),
        ("rams", c_void_p * 2),  # Each may be null.
        ("observation", c_void_p),  # Null, or room for one of these two:
        ("frame_bytes", c_int64),
        ("screen_bytes", c_int64),  # Of each of two screens.
        ("digest", c_int64 * 2),  # The ROM's MD5.
        ("stops_at_life", c_bool),
    )


class Steps(Structure):
    """Where a step of many envs finds each one's uint16 number, and its row of action codes."""

    _fields_ = (
        *((name, c_void_p) for name in ("envs", "codes")),
        *((name, c_int64) for name in ("env_stride", "code_stride", "width")),
    )


def make_board(game: Game, image: bytes) -> Board:
    """Return a game's board, as yet without rules."""
    board, kind = Board(), game.cartridge
    image = image * 2 if kind == "2K" else image
    board.rom[: len(image)] = image
    hotspots = _HOTSPOTS.get(kind, range(BANK_BYTES, BANK_BYTES))
    board.first_hotspot, board.hotspots = hotspots.start, len(hotspots)
    board.sliced, board.has_ram, board.has_dpc = kind == "E0", kind.endswith("SC"), kind == "DPC"
    board.bank_bit = 0x2000 * (kind == "FE")
    board.plain_from = 0x100 if board.has_ram else 0x80 if board.has_dpc else 0
    board.plain_to = 0xFC0 if board.has_dpc else hotspots.start

    board.pal, board.hmove_blanks = game.pal, game.hmove_blanks
    board.top = game.first_line * LINE_CLOCKS
    board.bottom = board.top + game.height * LINE_CLOCKS
    board.cutoff = (343 if game.pal else 291) * LINE_CYCLES

    board.paddle_max = game.paddle_max
    ours = [1, 0] if game.swap_paddles else [0, 1]
    theirs = [GROUNDED if game.controllers[1] == "paddles" else OPEN] * 2
    ours = ours if game.controllers[0] == "paddles" else [OPEN] * 2
    board.analog_inputs[:] = theirs + ours if game.swap_ports else ours + theirs
    names = dict(enumerate(actions.NAMES)) | {actions.RESET: "RESET", SELECT: "SELECT"}
    for code, name in names.items():
        board.controls[code] = _controls(game, name)
    board.played_as[: len(actions.NAMES)] = [*map(game.played_as, range(len(actions.NAMES)))]
    return board


def _controls(game: Game, action: str) -> Controls:
    port, fires = int(game.swap_ports), "FIRE" in action
    controls = Controls(switches=0x3F ^ {"RESET": 1, "SELECT": 2}.get(action, 0))
    controls.buttons[:] = 0x80, 0x80
    if game.uses_paddles:
        controls.turn = PADDLE_TURN * (("LEFT" in action) - ("RIGHT" in action))
        pressed = fires * (4 if game.swap_paddles else 8)
    else:
        controls.buttons[port] = 0 if fires else 0x80
        pressed = sum(bit for way, bit in _STICK_BITS.items() if way in action)
    controls.sticks = 0xFF ^ pressed << (0 if port else 4)
    return controls
