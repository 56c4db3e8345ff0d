"""Plays frames, and draws only those that someone looks at.

A frame is first played quickly: by translated code where there is some, and without counting
instructions. Nearly all end in good time, having covered the screen. Any other is played again,
carefully: by the interpreter, on the right screen, with every stray pixel.
"""

from __future__ import annotations

from ctypes import c_uint8

from envwire.atari.console.board import ACTIONS
from envwire.atari.console.chips import beam, overdraw, painter
from envwire.atari.console.interpreter import interpret
from envwire.atari.console.machine import (
    FRAME_ENDED,
    JAMMED,
    LINE_CLOCKS,
    LINE_CYCLES,
    LIVES,
    NO_LINE,
    OVER,
    PADDLE_MIN,
    RAM_BYTES,
    REWARD,
    SCREEN_BYTES,
    WIDTH,
    next_hmove_line,
    pixels_before,
)
from envwire.atari.console.scoring import apply_rules
from envwire.native.codegen import call, jump_if, loop, repeat, ret, subroutine, when
from envwire.native.memory import Array, Variables, View, memcpy, memset
from envwire.native.values import DOUBLE, NULL, Bool, Value, as_int, maximum, minimum, select

MAX_INSTRUCTIONS = 25_000  # After so many, ALE leaves a frame half drawn until the next action.


@subroutine
def play(console: View, codes: Value, count: Value, observed: Value) -> None:
    """Play a frame for each code, up to game over. The last two are `observed`, or none."""
    machine, before_last = console.machine, Variables(pixels=NULL)
    console.reward = console.played = 0
    max_pools = (count > 1) & (console.unpooled == 0)
    with repeat() as done:
        left = count - console.played
        jump_if((left <= 0) | _has_ended(console), done)
        with when((observed != 0) & (left == 1) & max_pools):
            before_last.pixels = pixels = _pixels_of(console, _current_buffer(console))
            with when(
                machine.tia.half_drawn != 0, likely=False
            ):  # The last frame goes on that screen.
                memcpy(console.spare_screen, pixels, SCREEN_BYTES)
                before_last.pixels = console.spare_screen
        code = Array(codes, c_uint8)[console.played]
        action = console.board[0].played_as[code % ACTIONS]
        with when(console.turns.address != 0, likely=False):
            _turn_partly(console, action, console.turns[console.played])
        _play_frame(console, action, observed * as_int(left <= 1 + as_int(max_pools)))
        apply_rules(console)
        machine.frames += 1
        machine.episode_frames += 1
        console.reward += machine.rule_values[REWARD]
        console.played += 1
    with when(observed != 0):
        last = _pixels_of(console, _current_buffer(console))
        pooled = max_pools & ~_has_ended(console)
        _observe(console, select(pooled, before_last.pixels, last), last)


def _has_ended(console: View) -> Bool:
    rule_values = console.machine.rule_values
    ended: Bool = (rule_values[OVER] != 0) | (rule_values[LIVES] > 0) & (
        rule_values[LIVES] < console.stop_below
    )
    return ended


def _turn_partly(console: View, action: Value, amount: Value) -> None:
    """Put the paddle where the usual turn has the same result, so that a replay needs no more."""
    paddles, board = console.machine.paddles, console.board[0]
    usual = board.controls[action % ACTIONS].turn
    turned = paddles[0] + select(usual > 0, amount, select(usual < 0, 0 - amount, 0))
    paddles[0] = minimum(maximum(turned, PADDLE_MIN), board.paddle_max) - usual


@subroutine
def hold(console: View, action: Value, frames: Value, scored: Value) -> None:
    """Play frames that do not count, as a reset does."""
    with loop(0, frames):
        _play_frame(console, action, 0)
        with when(scored != 0):
            apply_rules(console)


@subroutine
def show(console: View) -> None:
    """Put the screen that is now shown on the canvas, twice."""
    _observe(console, pixels := _pixels_of(console, _current_buffer(console)), pixels)


@subroutine
def draw(console: View, which: Value) -> None:
    """Make the pixels of picture 0 or 1 right."""
    _pixels_of(console, console.frame_buffers[which & 1])


def _current_buffer(console: View) -> View:
    buffer: View = console.frame_buffers[console.current]
    return buffer


def _pixels_of(console: View, buffer: View) -> Value:
    with when(buffer.stale != 0, likely=False):
        _replay(console, buffer)
    pixels: Value = buffer.pixels
    return pixels


@subroutine
def _replay(console: View, buffer: View) -> None:
    console.saved_machine = console.machine
    console.machine = buffer.frame_start
    _play_fast(console, buffer.action, buffer.pixels)
    console.machine = console.saved_machine
    buffer.stale = 0


def _observe(console: View, first: Value, second: Value) -> None:
    """Painting has noted what changed, which is enough if the screens are the same two."""
    canvas = console.canvas
    same = (canvas.first == first) & (canvas.second == second)
    with when(~(same | (canvas.first == second) & (canvas.second == first)), likely=False):
        _mark_all_changed(console)
    canvas.first, canvas.second = first, second


def _mark_all_changed(console: View) -> None:
    memset(console.canvas.changed.address, 0xFF, 8 * SCREEN_BYTES // WIDTH)


@subroutine
def _play_frame(console: View, action: Value, drawn: Value) -> None:
    machine, tia = console.machine, console.machine.tia
    with when(tia.half_drawn == 0, likely=True):
        console.current ^= 1
        buffer = _current_buffer(console)
        console.saved_machine = machine
        _play_fast(console, action, select(drawn != 0, buffer.pixels, NULL))
        line, covered = (
            tia.beam_clock // LINE_CLOCKS,
            pixels_before(tia.beam_clock) - pixels_before(tia.top),
        )
        no_overdraw = (tia.vblank & 2 != 0) & (line != tia.hmove_line) | (
            tia.beam_clock == console.beam.bottom
        )
        with when((tia.half_drawn == 0) & no_overdraw & (covered >= buffer.covered), likely=True):
            buffer.frame_start, buffer.action = console.saved_machine, action
            buffer.covered, buffer.stale = covered, drawn == 0
            ret()
        console.machine = console.saved_machine
    _play_exact(console, action)


@subroutine
def _play_fast(console: View, action: Value, screen: Value) -> None:
    machine, board = console.machine, console.board[0]
    _apply_action(console, action)
    _begin_frame(console)
    beam.resume(console, screen, with_overdraw=0)
    with repeat() as done:
        with when(board.translation != 0):
            call(board.translation, console)
        # No instruction takes less than two cycles, so ALE has at least so many left.
        left = MAX_INSTRUCTIONS - machine.cycle // 2
        jump_if((machine.cpu.halted != 0) | (left <= 0), done)
        interpret(console, left)
    beam.catch_up_and_paint(console, machine.tia.beam_clock)
    _record_frame_end(console)


def _play_exact(console: View, action: Value) -> None:
    machine, tia, buffer = console.machine, console.machine.tia, _current_buffer(console)
    screen, buffer.covered = _pixels_of(console, buffer), 0
    _apply_action(console, action)
    with when(tia.half_drawn == 0):
        _begin_frame(console)
    tia.top = minimum(
        tia.top, console.board[0].top
    )  # Whatever a snapshot says, stay on the screen.
    tia.beam_clock = minimum(maximum(tia.beam_clock, tia.top), console.board[0].bottom)
    beam.resume(console, screen, with_overdraw=1)
    painter.clear_row_keys(console)
    count = Variables(left=MAX_INSTRUCTIONS)
    with repeat() as done:
        count.left = interpret(console, count.left)
        jump_if((machine.cpu.halted != 0) | (count.left <= 0), done)
    _record_frame_end(console)
    with when(tia.half_drawn > tia.grayed):
        overdraw.gray_out(console)
    tia.grayed = tia.half_drawn
    painter.clear_row_keys(console)
    _mark_all_changed(console)


@subroutine
def _apply_action(console: View, action: Value) -> None:
    """Set the controls, and let the processor go on."""
    machine, board = console.machine, console.board[0]
    console.controls = board.controls[action % ACTIONS]
    console.controls.switches |= machine.difficulty << 6
    turned = machine.paddles[0] + console.controls.turn
    machine.paddles[0] = minimum(maximum(turned, PADDLE_MIN), board.paddle_max)
    for each in range(4):
        paddle = board.analog_inputs[each]
        seconds = machine.paddles[paddle & 1].to_float(DOUBLE) * 1.6 * 0.01e-6
        console.charge_cycles[each] = select(paddle < 0, paddle, (seconds * 1.19e6).to_int())
    machine.cpu.halted &= JAMMED
    # ALE has just read the RAM, or after a reset where to begin. Star Gunner begins in the TIA.
    console.bus = select(machine.cycle == 0, machine.cpu.pc >> 8, machine.memory[RAM_BYTES - 1])


@subroutine
def _begin_frame(console: View) -> None:
    """Count time from the start of the line that the beam is on."""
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
    machine, tia = console.machine, console.machine.tia
    ended = machine.cpu.halted == FRAME_ENDED
    tia.half_drawn = ~ended
    tia.last_lines = select(ended, machine.cycle // LINE_CYCLES, tia.last_lines)
