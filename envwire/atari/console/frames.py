"""Generates the code that plays frames, and draws only the frames that are observed.

A frame is first played on the fast path: by translated code where there is some, and without
counting instructions. Nearly every frame then ends normally, having covered the whole screen.

Any other frame is rewound and played on the exact path. That path uses the interpreter, counts
instructions as ALE does, draws over the frame buffer's old pixels, and reproduces ALE's overdraw.

A frame that is not drawn leaves its starting state in its `FrameBuffer`, and is replayed if its
pixels are needed later.
"""

from __future__ import annotations

from ctypes import c_uint8

from envwire.atari.console.board import ACTIONS
from envwire.atari.console.chips.video import beam, overdraw, painter
from envwire.atari.console.interpreter import interpret_skipping_idle_loops
from envwire.atari.console.machine import (
    FRAME_ENDED,
    JAMMED,
    LINE_CLOCKS,
    LINE_CYCLES,
    LIVES,
    MAX_SEATS,
    NO_LINE,
    OVER,
    PADDLE_MIN,
    RAM_BYTES,
    REWARD,
    SCREEN_BYTES,
    SEAT_LIVES,
    SEAT_REWARDS,
    WIDTH,
    next_hmove_line,
    pixels_before,
)
from envwire.atari.console.scoring import apply_rules
from envwire.atari.games.actions import NAMES
from envwire.atari.pixels.code import differing_words
from envwire.native.codegen import call, if_else, jump_if, loop, repeat, ret, subroutine, when
from envwire.native.memory import Array, Variables, View, memcpy, memset
from envwire.native.values import DOUBLE, NULL, Bool, Int, Value, as_int, maximum, minimum, select
from envwire.protocol.messages import MAX_STRENGTH

MAX_INSTRUCTIONS = 25_000  # After this many, ALE leaves a frame half drawn until the next action.


@subroutine
def play(console: View, codes: Value, count: Value, observed: Value) -> None:
    """Play one frame for each of `count` action codes. Further seats have codes of their own.

    Play stops early at game over, or at a lost life if `console.stop_below` asks for that.
    If `observed` is 1, the last two frames are drawn and put on `console.canvas`, the input of the
    pixel reduction. If it is 0, no frame needs to be drawn.
    The results go to `console.rewards` and `console.played`.
    """
    machine, before_last = console.machine, Variables(pixels=NULL)
    console.played, has_seats = 0, console.board[0].seats > 1
    clear_rewards(console)
    max_pools = (count > 1) & (console.unpooled == 0)
    with repeat() as done:
        left = count - console.played
        jump_if((left <= 0) | _has_ended(console), done)
        with when((observed != 0) & (left == 1) & max_pools):
            before_last.pixels = pixels = _pixels_of(console, _current_buffer(console))
            # A half-drawn frame continues on the same buffer, so its pixels need a copy.
            with when(machine.tia.half_drawn != 0, likely=False):
                memcpy(console.spare_screen, pixels, SCREEN_BYTES)
                before_last.pixels = console.spare_screen
        code = Array(codes, c_uint8)[console.played]
        action = Variables(codes=console.board[0].played_as[code % ACTIONS])
        with when(has_seats):
            action.codes = action_of_seats(console, codes, console.played, machine.seats_out)
        with loop(0, console.held_count) as held:
            machine.memory[console.held_addresses[held] % RAM_BYTES] = console.held_values[held]
        with when(console.strengths.address != 0, likely=False):
            _turn_partly(console, action.codes, console.strengths[console.played])
        _play_frame(console, action.codes, observed * as_int(left <= 1 + as_int(max_pools)))
        apply_rules(console)
        machine.frames += 1
        machine.episode_frames += 1
        with if_else(has_seats) as (several_players, one_player):
            with several_players:
                _score_seats(console)
            with one_player:
                console.rewards[0] += machine.rule_values[REWARD]
        console.played += 1
    with when(observed != 0):
        last = _pixels_of(console, _current_buffer(console))
        pooled = max_pools & ~_has_ended(console)
        _observe(console, select(pooled, before_last.pixels, last), last)


def clear_rewards(console: View) -> None:
    for seat in range(MAX_SEATS):
        console.rewards[seat] = 0


@subroutine
def action_of_seats(console: View, codes: Value, frame: Value, seats_out: Value) -> Int:
    """Return a frame's action codes, a byte for each seat. A seat that is out plays NOOP."""
    action = Variables(codes=0)
    with loop(0, console.board[0].seats) as seat:
        code = Array(codes, c_uint8)[seat * console.seat_stride + frame]
        action.codes |= select(code < len(NAMES), code, 0) << 8 * seat
    return action.codes & ~(seats_out * 0xFF)


@subroutine
def _score_seats(console: View) -> None:
    """Add a frame's rewards, and note the seats that have left. The game is over once all have."""
    machine, board, values = console.machine, console.board[0], console.machine.rule_values
    with loop(0, board.seats) as seat:
        was_playing = ~machine.seats_out >> 8 * seat & 1
        console.rewards[seat] += values[SEAT_REWARDS + seat] * was_playing
        machine.seats_out |= (
            as_int((values[SEAT_LIVES + seat] < 0) | (values[OVER] != 0)) << 8 * seat
        )
    values[OVER] = machine.seats_out == board.all_seats


def _has_ended(console: View) -> Bool:
    """Return whether the game is over, or the step should stop at a lost life."""
    rule_values = console.machine.rule_values
    over, lives = rule_values[OVER] != 0, rule_values[LIVES]
    return over | (lives > 0) & (lives < console.stop_below)


def _turn_partly(console: View, action: Value, strength: Value) -> None:
    """Make the next frame turn the paddle by `strength` times the full turn.

    The frame itself always applies the full turn, so this shifts the paddle by the difference
    beforehand. A replay of the frame then needs only the machine and the action.
    """
    paddles, board = console.machine.paddles, console.board[0]
    usual = board.controls[0][action % ACTIONS].turn
    valid = select((strength >= 0) & (strength <= MAX_STRENGTH), strength, 0)
    turned = paddles[0] + (valid * usual.to_float()).to_int()
    paddles[0] = minimum(maximum(turned, PADDLE_MIN), board.paddle_max) - usual


@subroutine
def hold(console: View, action: Value, frames: Value, scored: Value) -> None:
    """Play `frames` frames of one action without advancing the frame numbers, as a reset does.

    If `scored`, the game's rules (reward, lives, game over) run after each frame.
    """
    with loop(0, frames):
        _play_frame(console, action, 0)
        with when(scored != 0):
            apply_rules(console)


@subroutine
def show(console: View) -> None:
    """Put the current screen on the canvas, as both of the observed frames."""
    _observe(console, pixels := _pixels_of(console, _current_buffer(console)), pixels)


@subroutine
def draw(console: View, which: Value) -> None:
    """Bring the pixels of frame buffer 0 or 1 up to date."""
    _pixels_of(console, console.frame_buffers[which & 1])


@subroutine
def begin_stepping(console: View, action: Value) -> None:
    """Start or continue a frame without drawing, so that `interpret` can single-step it."""
    _apply_action(console, action)
    with when(console.machine.tia.half_drawn == 0):
        _begin_frame(console)
    beam.resume(console, NULL, with_overdraw=0)


def _current_buffer(console: View) -> View:
    buffer: View = console.frame_buffers[console.current]
    return buffer


def _pixels_of(console: View, buffer: View) -> Value:
    """Return the address of a frame buffer's pixels, after drawing them if they are stale."""
    with when(buffer.stale != 0, likely=False):
        _replay(console, buffer)
    pixels: Value = buffer.pixels
    return pixels


@subroutine
def _replay(console: View, buffer: View) -> None:
    """Draw a stale frame buffer by playing its frame again. The machine is left unchanged."""
    console.saved_machine = console.machine
    console.machine = buffer.frame_start
    _play_fast(console, buffer.action, buffer.pixels)
    console.machine = console.saved_machine
    buffer.stale = 0


def _observe(console: View, first: Value, second: Value) -> None:
    """Set the two screens from which the observation is reduced.

    The painter marks the pixels that it changes, so that the reduction can skip the rest. Those
    marks suffice only if the same two screens were observed last time.
    """
    canvas = console.canvas
    same = (canvas.first == first) & (canvas.second == second)
    with when(~(same | (canvas.first == second) & (canvas.second == first)), likely=False):
        _mark_switch(console, first)
    canvas.first, canvas.second = first, second


@subroutine
def _mark_switch(console: View, first: Value) -> None:
    """Mark what may change when other screens are observed, of which `first` is the earlier.

    Between choices of the two frame buffers, that is only the pixels in which those differ.
    """
    canvas, spare = console.canvas, console.spare_screen
    with when((canvas.first == 0) | (canvas.first == spare) | (first == spare)):
        _mark_all_changed(console)
        ret()
    one, other = (console.frame_buffers[each].pixels for each in range(2))
    with loop(0, console.board[0].height) as y:
        canvas.changed[y] |= differing_words(one.offset(y * WIDTH), other.offset(y * WIDTH), WIDTH)


def _mark_all_changed(console: View) -> None:
    memset(console.canvas.changed.address, 0xFF, 8 * SCREEN_BYTES // WIDTH)


@subroutine
def _play_frame(console: View, action: Value, drawn: Value) -> None:
    """Play one frame on the fast path, which draws only if `drawn`, or else on the exact path."""
    machine, tia = console.machine, console.machine.tia
    with when(tia.half_drawn == 0, likely=True):
        console.current ^= 1
        buffer = _current_buffer(console)
        console.saved_machine = machine
        _play_fast(console, action, select(drawn != 0, buffer.pixels, NULL))
        line = tia.beam_clock // LINE_CLOCKS
        covered = pixels_before(tia.beam_clock) - pixels_before(tia.top)
        # Keep the fast path's result if the frame ended, left no overdraw visible, and covered at
        # least the pixels that the buffer's previous frame did.
        blanked = (tia.vblank & 2 != 0) & (line != tia.hmove_line)
        no_overdraw = blanked | (tia.beam_clock == console.beam.bottom)
        with when((tia.half_drawn == 0) & no_overdraw & (covered >= buffer.covered), likely=True):
            buffer.frame_start, buffer.action = console.saved_machine, action
            buffer.covered, buffer.stale = covered, drawn == 0
            ret()
        console.machine = console.saved_machine
    _play_exact(console, action)


@subroutine
def _play_fast(console: View, action: Value, screen: Value) -> None:
    """Play a frame on the fast path. `screen` is where to draw, or null."""
    machine, board = console.machine, console.board[0]
    _apply_action(console, action)
    _begin_frame(console)
    beam.resume(console, screen, with_overdraw=0)
    with repeat() as done:
        with when(board.translation != 0):
            call(board.translation, console)
        # Every instruction takes two cycles or more, so at least `left` instructions remain before
        # ALE's limit.
        left = MAX_INSTRUCTIONS - machine.cycle // 2
        jump_if((machine.cpu.halted != 0) | (left <= 0), done)
        interpret_skipping_idle_loops(console, left)
    with when(beam.is_drawing(console)):
        painter.paint(console)
    _record_frame_end(console)


def _play_exact(console: View, action: Value) -> None:
    """Play or continue a frame on the exact path, and draw it on the current frame buffer."""
    machine, tia, buffer = console.machine, console.machine.tia, _current_buffer(console)
    screen, buffer.covered = _pixels_of(console, buffer), 0
    _apply_action(console, action)
    with when(tia.half_drawn == 0):
        _begin_frame(console)
    beam.resume(console, screen, with_overdraw=1)
    painter.clear_keys(console.beam.screen[0])
    count = Variables(left=MAX_INSTRUCTIONS)
    with repeat() as done:
        count.left = interpret_skipping_idle_loops(console, count.left)
        jump_if((machine.cpu.halted != 0) | (count.left <= 0), done)
    _record_frame_end(console)
    with when(tia.half_drawn > tia.grayed):
        overdraw.gray_out(console)
    tia.grayed = tia.half_drawn
    painter.clear_keys(console.beam.screen[0])
    _mark_all_changed(console)


@subroutine
def _apply_action(console: View, action: Value) -> None:
    """Set the controllers and switches for an action, and let a halted CPU resume unless jammed."""
    machine, board = console.machine, console.board[0]
    controls = console.controls
    console.controls = board.controls[0][action % ACTIONS]
    controls.switches |= machine.difficulty << 6
    for seat in range(MAX_SEATS):
        with when(seat == 0 or seat < board.seats):
            own = board.controls[seat][(action >> 8 * seat) % ACTIONS]
            controls.sticks &= own.sticks
            for port in range(2):
                controls.buttons[port] &= own.buttons[port]
            pair = machine.more_paddles if seat >= 2 else machine.paddles
            pair[seat % 2] = minimum(
                maximum(pair[seat % 2] + own.turn, PADDLE_MIN), board.paddle_max
            )
    for each in range(4):
        paddle = board.analog_inputs[each]
        # The time that the paddle's 0.01 µF capacitor takes to charge through its resistance.
        ohms = select(paddle >= 2, machine.more_paddles[paddle & 1], machine.paddles[paddle & 1])
        seconds = ohms.to_float(DOUBLE) * 1.6 * 0.01e-6
        console.charge_cycles[each] = select(paddle < 0, paddle, (seconds * 1.19e6).to_int())
    machine.cpu.halted &= JAMMED
    # Put on the data bus the byte that ALE would have read last: the RAM's last byte, or after a
    # reset the high byte of the reset vector. This matters in Star Gunner, which starts by
    # executing the TIA's registers as code.
    edited = console.edited_frame == machine.frames + 1
    last_byte = select(edited, console.edited_byte, machine.memory[RAM_BYTES - 1])
    console.bus = select(machine.cycle == 0, machine.cpu.pc >> 8, last_byte)


@subroutine
def _begin_frame(console: View) -> None:
    """Start a new frame: shift all stored times to count from the start of the current scanline."""
    machine, tia, board = console.machine, console.machine.tia, console.board[0]
    past = machine.cycle // LINE_CYCLES * LINE_CYCLES
    machine.cycle = machine.start_cycle = machine.cycle - past
    machine.riot.set_at -= past
    machine.riot.expiry_read_at -= past
    machine.dpc.music_cycle -= past
    tia.charging_since -= past
    tia.hmove_clock -= 3 * past
    tia.vsync_until -= 3 * past
    still_due = tia.hmove_line >= next_hmove_line(tia.beam_clock)
    tia.hmove_line = select(still_due, board.top // LINE_CLOCKS, NO_LINE)
    tia.top = tia.beam_clock = board.top
    tia.color_loss, tia.grayed = tia.last_lines & board.pal, 0


def _record_frame_end(console: View) -> None:
    """Record whether the frame ended or is half drawn, and how many scanlines it had."""
    machine, tia = console.machine, console.machine.tia
    ended = machine.cpu.halted == FRAME_ENDED
    tia.half_drawn = ~ended
    tia.last_lines = select(ended, machine.cycle // LINE_CYCLES, tia.last_lines)
