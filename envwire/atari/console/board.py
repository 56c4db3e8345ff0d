"""The ctypes structures that the generated code works on, besides the emulated `Machine`.

A `Board` holds one game's constants, and is shared by all the envs of that game. A `Console` holds
one emulator's working state. An `Env` links a console to the worker's memory for its results.
"""

from __future__ import annotations

from ctypes import (
    POINTER,
    Structure,
    c_bool,
    c_float,
    c_int8,
    c_int32,
    c_int64,
    c_uint8,
    c_uint32,
    c_uint64,
    c_void_p,
)

from envwire.atari.console.machine import (
    LINE_CLOCKS,
    LINE_CYCLES,
    MAX_LINES,
    MAX_SEATS,
    RAM_BYTES,
    SCREEN_BYTES,
    Machine,
    stored_bytes,
)
from envwire.atari.games import actions
from envwire.atari.games.cartridges import BANK_BYTES
from envwire.atari.games.game import Game
from envwire.atari.pixels.layout import Canvas
from envwire.protocol.rows import AtariRowHeader

ROM_BYTES = 0x4000  # The size of the largest ROM.
SELECT = actions.RESET + 1  # An action code that ALE lacks: hold only the Select switch.
ACTIONS = 64  # The size of the tables that action codes index.
# The states of an analog input that is not connected to a paddle: unconnected, or grounded.
OPEN, GROUNDED = -1, -2
MAX_RULE_STEPS = 512
# No program can change more colors within one line's pixels: BRK writes fastest, 3 registers in 7
# cycles. A forged state can, and the excess is dropped.
MAX_PALETTE_CHANGES = 24

PADDLE_TURN = 23_000  # The change in a paddle's resistance per frame of LEFT or RIGHT.
_STICK_BITS = {"UP": 1, "DOWN": 2, "LEFT": 4, "RIGHT": 8}


class Controls(Structure):
    """The controllers and switches under one seat's action. A pressed input reads as 0."""

    _fields_ = (
        ("turn", c_int32),  # The change in the resistance of the player's paddle.
        ("sticks", c_uint8),  # SWCHA
        ("switches", c_uint8),  # SWCHB
        ("buttons", c_uint8 * 2),  # INPT4, INPT5
    )


class RuleStep(Structure):
    """One instruction of a game's compiled rules: see `scoring`."""

    _fields_ = tuple((name, c_int32) for name in ("operation", "first", "second", "third"))


class Board(Structure):
    """One game's constants: its ROM, cartridge type, display, controllers and rules."""

    _fields_ = (
        ("rom", c_uint8 * ROM_BYTES),
        ("translation", c_void_p),  # The ROM's translated code, or null while there is none.
        ("compiled_rules", c_void_p),  # The same for `rules`.
        # These eight fields come from the game's `Cartridge`.
        ("plain_from", c_int32),
        ("plain_to", c_int32),
        ("first_hotspot", c_int32),
        ("hotspots", c_int32),  # The number of hotspots.
        ("bank_bit", c_int32),
        ("sliced", c_uint8),
        ("has_ram", c_uint8),
        ("has_dpc", c_uint8),
        ("pal", c_uint8),
        ("hmove_blanks", c_uint8),  # Whether a write to HMOVE can black out the start of a line.
        ("top", c_int32),  # The color clocks at which the visible screen begins and ends.
        ("bottom", c_int32),
        ("height", c_int32),  # The screen's number of rows.
        ("cutoff", c_int32),  # From this cycle on, any write to the TIA ends the frame.
        ("paddle_max", c_int32),
        ("analog_inputs", c_int8 * 4),  # INPT0 to INPT3: a paddle's number, OPEN or GROUNDED.
        ("seats", c_int32),
        ("all_seats", c_uint32),  # A byte of 1 for each seat, as in `Machine.seats_out`.
        ("machine_bytes", c_int32),  # See `machine.stored_bytes`.
        ("controls", Controls * ACTIONS * MAX_SEATS),  # By seat, then action code.
        ("played_as", c_uint8 * ACTIONS),  # `Game.played_as` for each of the agent's action codes.
        ("rule_count", c_int32),
        ("rules", RuleStep * MAX_RULE_STEPS),
    )


class Scanline(Structure):
    """The record of what a scanline shows: two bit planes, as `video.scanlines` explains."""

    _fields_ = (("high", c_uint64 * 4), ("low", c_uint64 * 4))


class LineFlags(Structure):
    """Whether HMOVE blacks out a scanline's start, and how often its palette changes."""

    _fields_ = (("hmove", c_uint8), ("palette_changes", c_uint8))


class Picture(Structure):
    """A frame buffer's pixels, and each line's cache key: see `video.painter`."""

    _fields_ = (
        ("pixels", c_uint8 * SCREEN_BYTES),
        ("keys", Scanline * MAX_LINES),
        ("palette_changes", c_uint32 * MAX_LINES * MAX_PALETTE_CHANGES),  # By number, then line.
    )


class FrameBuffer(Structure):
    """One of the two screens on which frames are drawn in turn.

    Drawing is lazy. The first `covered` pixels belong to the frame that is played from the machine
    `frame_start` with `action`. If the buffer is `stale`, that frame was played without drawing,
    and must be replayed before the pixels are read. The pixels after `covered` are left over from
    earlier frames, and are always valid.
    """

    _fields_ = (
        ("frame_start", Machine),
        ("action", c_uint32),  # A byte for each seat.
        ("covered", c_uint32),
        ("stale", c_uint32),
        ("pixels", c_void_p),  # The address of a `Picture`, which begins with its pixels.
    )


class Beam(Structure):
    """The working state of `video.beam` during a frame. It is rebuilt from the `Machine`."""

    _fields_ = (
        ("masks", c_uint64 * (6 * 4)),  # The pixels that each object covers: see `video.masks`.
        ("patterns", c_void_p),  # The table `video.masks.patterns()`.
        ("bottom", c_int64),  # A copy of `Board.bottom`.
        ("last_clock", c_int64),  # The latest clock that `video.beam.position` can return.
        ("idle_until", c_int64),  # The beam need not catch up for changes up to this clock.
        ("watched", c_uint32),  # The pairs of objects that may collide, as in `Tia.collisions`.
        # Whether to stop at each scanline's end, as an object may change there.
        ("by_lines", c_uint8),
        ("with_overdraw", c_uint8),  # Whether to reproduce ALE's overdraw: see `video.overdraw`.
        ("screen", POINTER(Picture)),  # Null if the frame is not drawn. The rest is for drawing.
        ("scanlines", POINTER(Scanline)),  # Each line's record. They are on the stack.
        ("last_record", c_int64),  # The last line that has one.
        # The painter's scanline, how many of its pixels are painted, and the last line up to it
        # that has a record.
        *((name, c_int64) for name in ("line", "painted", "source")),
        ("top_line", c_int64),  # The line of the screen's first row.
        ("recorded", c_uint8 * MAX_LINES),  # Whether each line has a record.
        ("line_flags", LineFlags * MAX_LINES),
    )


class Console(Structure):
    """One emulator: its `Machine`, its frame buffers, and the arguments and results of `play`."""

    _fields_ = (
        ("beam", Beam),
        ("machine", Machine),
        ("board", POINTER(Board)),
        # Valid during one frame.
        ("controls", Controls),
        ("charge_cycles", c_int32 * 4),  # Each analog input's time to charge, or OPEN or GROUNDED.
        # Translated code stops at this cycle. Setting it to 0 also stops the interpreter.
        ("stop_cycle", c_int64),
        ("line_end", c_int64),  # For translated code: the end of the line after the last WSYNC.
        ("bus", c_uint8),  # The last byte on the data bus.
        # ALE's `setRAM` leaves its byte on the bus. This is that byte, and the number of the frame
        # that begins with it, from 1.
        ("edited_byte", c_uint8),
        ("edited_frame", c_int32),
        # Set by `chips.bus` at every write, and at every read whose result may change with time.
        ("active", c_bool),
        ("saved_machine", Machine),  # A copy to return to, when a frame is played again.
        # The screens.
        ("current", c_uint32),  # The index of the frame buffer that is shown.
        ("frame_buffers", FrameBuffer * 2),
        # Holds a copy of a half-drawn frame, because the next frame draws on the same buffer.
        ("spare_screen", c_void_p),
        ("canvas", Canvas),  # The two observed screens, as the input of `atari.pixels`.
        # The parts of the `RngState` that compiled code needs.
        ("resets", c_uint64),
        ("rng_frames", c_int32),
        ("has_twister", c_bool),
        # Settings of `frames.play`.
        ("unpooled", c_bool),  # Observe only the last frame, with no max-pooling.
        ("stop_below", c_int64),  # Stop early if 0 < lives < this number.
        ("strengths", POINTER(c_float)),  # Each frame's share of a paddle's full turn, or null.
        ("seat_stride", c_int64),  # The distance from one seat's action codes to the next seat's.
        ("held_count", c_int64),  # The number of bytes of RAM that are set before each frame.
        *((name, c_uint8 * RAM_BYTES) for name in ("held_addresses", "held_values")),
        # Results of `frames.play`.
        ("rewards", c_int64 * MAX_SEATS),
        ("played", c_int64),  # The number of frames.
        # Null, or the profile that the interpreter records: see `interpreter.VISITS_SHAPE`.
        ("visits", POINTER(c_uint32)),
    )


class Episode(Structure):
    """An Atari env's progress in its episode, shared by its back end and the compiled code.

    `frame` counts the agent's frames towards `frame_cap`, and `action` is the last action played.
    `running` is false once the episode has terminated or been truncated.
    """

    _fields_ = (
        *((name, c_int64) for name in ("frame", "frame_cap")),
        *(("over", c_bool), ("action", c_uint8), ("running", c_bool)),
    )


class Env(Structure):
    """One env of a worker: its console, and where `envs` writes its results."""

    _fields_ = (
        ("console", POINTER(Console)),
        ("episode", POINTER(Episode)),
        # With several seats, this begins at the last seat's reward, and each flag has a byte for
        # each seat. The row's `alive` and `acting` follow it.
        ("status", POINTER(AtariRowHeader)),
        ("rams", c_void_p * 2),  # Up to two places that get a copy of the RAM; null if unused.
        ("observation", c_void_p),  # Where the pixels go, or null.
        ("frame_bytes", c_int64),  # If not 0, the observation is a reduced frame of this size.
        # If not 0, the observation is two raw screens of this size each.
        ("screen_bytes", c_int64),
        ("rgb_screen", c_void_p),  # Where the last screen goes in RGB, or null.
        ("rgb_palette", POINTER(c_uint32)),  # The bytes of each color, padded to four.
        ("strength", POINTER(c_float)),  # Where a continuous action's strength goes, or null.
        ("frame_actions", c_void_p),  # Where the codes of the frames played go, or null.
        ("frame_action_count", c_int64),  # The room there.
        ("digest", c_int64 * 2),  # The ROM's MD5.
        ("max_resets", c_int64),  # `rng.max_resets` of the game.
        ("stops_at_life", c_bool),  # Whether a step ends early when a life is lost.
    )


class Steps(Structure):
    """The context of `envs.step_job`.

    `envs` holds the addresses of all the worker's `Env`s. `codes` is a strided array with a row of
    `width` action codes for each seat of each step, padded with NO_FRAME. `strengths` is null, or
    has a float32 for each of those codes.
    """

    _fields_ = (
        ("envs", POINTER(POINTER(Env))),
        *((name, c_void_p) for name in ("codes", "strengths")),
        *((name, c_int64) for name in ("code_stride", "strength_stride", "width")),
    )


class StateCopies(Structure):
    """The context of the jobs in `state_buffers`. `indices` and `done` have an entry for each env.

    `indices` says which of the `buffers` to use. `done` is set to false if Python must do the work.
    """

    _fields_ = (
        ("envs", POINTER(POINTER(Env))),
        ("buffers", c_void_p),
        *(("indices", POINTER(c_int64)), ("done", POINTER(c_bool))),
    )


def make_board(game: Game, image: bytes) -> Board:
    """Return the board for a game and its ROM. `scoring.install` adds the rules."""
    board, kind = Board(), game.cartridge
    image = image[: kind.sizes[0]] * max(BANK_BYTES // kind.sizes[0], 1)
    board.rom[: len(image)] = image
    board.first_hotspot, board.hotspots = kind.hotspots.start, len(kind.hotspots)
    board.sliced, board.has_ram, board.has_dpc = kind.sliced, kind.ram_bytes > 0, kind.has_dpc
    board.plain_from, board.plain_to, board.bank_bit = (
        kind.plain.start,
        kind.plain.stop,
        kind.bank_bit,
    )

    board.pal, board.hmove_blanks = game.pal, game.hmove_blanks
    board.top, board.height = game.first_line * LINE_CLOCKS, game.height
    board.bottom = board.top + game.height * LINE_CLOCKS
    board.cutoff = (343 if game.pal else 291) * LINE_CYCLES

    board.paddle_max = game.paddle_max
    pairs = [[pair + game.swap_paddles, pair + 1 - game.swap_paddles] for pair in (0, 2)]
    if game.seats == 1:  # ALE then never sets the resistance of the second pair.
        pairs[1] = [GROUNDED] * 2
    ports = [pairs[side] if game.controllers[side] == "paddles" else [OPEN] * 2 for side in (0, 1)]
    board.analog_inputs[:] = ports[game.swap_ports] + ports[not game.swap_ports]
    board.seats, board.machine_bytes = game.seats, stored_bytes(game.seats)
    board.all_seats = int.from_bytes(b"\1" * game.seats, "little")
    names = dict(enumerate(actions.NAMES)) | {actions.RESET: "RESET", SELECT: "SELECT"}
    for seat in range(game.seats):
        for code, name in names.items():
            board.controls[seat][code] = _controls(game, seat, name)
    board.played_as[: len(actions.NAMES)] = [*map(game.played_as, range(len(actions.NAMES)))]
    return board


def _controls(game: Game, seat: int, action: str) -> Controls:
    """Return the inputs for a seat's action, by its name, such as "UPFIRE"."""
    port, fires = (seat // 2 if game.uses_paddles else seat) ^ game.swap_ports, "FIRE" in action
    controls = Controls(switches=0x3F ^ {"RESET": 1, "SELECT": 2}.get(action, 0))
    controls.buttons[:] = 0x80, 0x80
    if game.uses_paddles:
        controls.turn = PADDLE_TURN * (("LEFT" in action) - ("RIGHT" in action))
        pressed = fires * (4 if seat % 2 ^ game.swap_paddles else 8)
    else:
        controls.buttons[port] = 0 if fires else 0x80
        pressed = sum(bit for way, bit in _STICK_BITS.items() if way in action)
    controls.sticks = 0xFF ^ pressed << (0 if port else 4)
    return controls
