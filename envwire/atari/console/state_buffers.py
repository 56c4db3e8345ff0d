"""Generates the code that clones and restores many envs in one call, through state buffers.

A state buffer is a fixed-size slot of memory that a worker shares with its client. It holds the
state's length as an int64, then the back end's episode counters, then a state in format 2 (see
`states.format2`).

The code gives the same bytes as the back end's `clone` and `restore` in Python, but handles only
the common case: both screens can be redrawn by replaying a frame (their `Screen.tail` is empty),
no RAM is held, and the state stores no random generator. For any other state it reports failure,
and the caller falls back to Python.

A screen's `covered` is the number of pixels that its frame drew. The `twister_*` fields describe
ALE's random generator, a Mersenne Twister, and `digest` is the ROM's MD5.
"""

from __future__ import annotations

import ctypes
from ctypes import c_bool, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64

from envwire.atari.console import envs as env_code
from envwire.atari.console import frames
from envwire.atari.console.board import Picture
from envwire.atari.console.chips.video import painter
from envwire.atari.console.machine import WIDTH, Machine
from envwire.atari.console.states import format2
from envwire.atari.games.actions import NAMES, RESET
from envwire.native.codegen import loop, ret, subroutine, when
from envwire.native.memory import Array, Variables, View, memcpy, memset
from envwire.native.values import NULL, Int, Value, as_int, bitwise_or, in_range
from envwire.protocol.limits import STATE_BUFFER_BYTES


class _ScreenHeader(ctypes.Structure):
    _fields_ = tuple((name, c_uint32) for name in ("covered", "action", "tail_bytes"))


class _StateBuffer(ctypes.Structure):
    """The fixed-size start of a state buffer.

    It is followed by the machine, each screen's `frame_start` (see `states.state.Screen`), and then
    a CRC-32.
    """

    _pack_, _layout_ = 1, "ms"
    _fields_ = (
        *(("length", c_int64), ("frame", c_int64), ("over", c_bool), ("action", c_uint8)),
        *(("version", c_uint16), ("digest", c_int64 * 2), ("resets", c_uint64)),
        *(("twister_frames", c_int32), ("twister_bytes", c_uint16)),
        ("compressed_starts", c_uint16),
        ("screens", _ScreenHeader * 2),
    )


_MACHINE_AT = ctypes.sizeof(_StateBuffer)
_STATE_AT, _FORMAT_2_AT = _StateBuffer.frame.offset, _StateBuffer.version.offset


def load_job(copies: View, number: Value, position: Value) -> None:
    """Restore env `number` from the state buffer that `copies` names at `position`."""
    copies.done[position] = _load(copies.envs[number][0], _buffer_at(copies, position))


def save_job(copies: View, number: Value, position: Value) -> None:
    """Clone env `number` to the state buffer that `copies` names at `position`."""
    copies.done[position] = _save(copies.envs[number][0], _buffer_at(copies, position))


def _buffer_at(copies: View, position: Value) -> View:
    return View(copies.buffers.offset(copies.indices[position] * STATE_BUFFER_BYTES), _StateBuffer)


@subroutine
def _save(env: View, state: View) -> Int:
    """Clone one env. Return 1, or 0 if its state is not of the common case."""
    console, episode = env.console[0], env.episode[0]
    machine_bytes = console.board[0].machine_bytes
    end = Variables(at=_MACHINE_AT + machine_bytes)
    with when(console.has_twister | console.held_count != 0, likely=False):
        ret(0)
    for which in range(2):
        frame_buffer, screen = console.frame_buffers[console.current ^ which], state.screens[which]
        has_tail = _any_nonzero(frame_buffer.pixels, frame_buffer.covered, _screen_bytes(console))
        with when(has_tail != 0, likely=False):
            ret(0)
        screen.covered, screen.action, screen.tail_bytes = frame_buffer.covered, 0, 0
        with when(frame_buffer.covered != 0):
            screen.action = frame_buffer.action
            memcpy(state.address.offset(end.at), frame_buffer.frame_start.address, machine_bytes)
            end.at += machine_bytes
    state.frame, state.over, state.action = episode.frame, episode.over, episode.action
    state.version, state.resets = format2.VERSION, console.resets
    state.twister_frames, state.twister_bytes, state.compressed_starts = console.rng_frames, 0, 0
    for half in range(2):
        state.digest[half] = env.digest[half]
    memcpy(state.address.offset(_MACHINE_AT), console.machine.address, machine_bytes)
    _checksum_at(state, end.at)[0] = _checksum(state, end.at)
    state.length = end.at + 4 - _STATE_AT
    return 1


@subroutine
def _load(env: View, state: View) -> Int:
    """Restore one env. Return 1, or 0 with nothing changed if the state is unsupported or damaged.

    No contents of the state buffer can make this write outside of the console's memory.
    """
    console, episode, size = env.console[0], env.episode[0], _screen_bytes(env.console[0])
    machine, board = View(state.address.offset(_MACHINE_AT), Machine), console.board[0]
    starts_at = _MACHINE_AT + board.machine_bytes
    coverage = [state.screens[which].covered for which in range(2)]
    end = starts_at + board.machine_bytes * sum(as_int(covered != 0) for covered in coverage)
    actions = [state.screens[which].action for which in range(2)]
    unsupported = [
        (state.length != end + 4 - _STATE_AT)
        | (_checksum(state, end) != _checksum_at(state, end)[0]),
        *((action & 0xFF >= len(NAMES)) & (action != RESET) for action in actions),
        *(action >> 8 * seat & 0xFF >= len(NAMES) for action in actions for seat in (1, 2, 3)),
        *(action >> 8 * board.seats != 0 for action in actions),
        (state.version != format2.VERSION) | (state.compressed_starts | state.twister_bytes != 0),
        console.has_twister | console.held_count != 0,
        ~in_range(state.resets, 0, env.max_resets) | ~in_range(state.frame, 0, 1 << 62),
        (machine.mode != console.machine.mode) | (machine.difficulty != console.machine.difficulty),
        *(state.digest[half] != env.digest[half] for half in range(2)),
        *((state.screens[i].tail_bytes != 0) | (coverage[i] > size) for i in range(2)),
    ]
    with when(bitwise_or(unsupported), likely=False):
        ret(0)
    memcpy(console.machine.address, machine.address, board.machine_bytes)
    console.current, console.resets, console.rng_frames = 0, state.resets, state.twister_frames
    for which, covered in enumerate(coverage):  # The same work as `Driver.set_screens`.
        frame_buffer = console.frame_buffers[which]
        action, stale = state.screens[which].action, covered != 0
        frame_buffer.covered, frame_buffer.action, frame_buffer.stale = covered, action, stale
        with when(covered != 0):
            before = which * as_int(coverage[0] != 0) * board.machine_bytes
            start = state.address.offset(starts_at + before)
            memcpy(frame_buffer.frame_start.address, start, board.machine_bytes)
        with when(covered < size):
            memset(frame_buffer.pixels.offset(covered), 0, size - covered)
            painter.clear_keys(View(frame_buffer.pixels, Picture))
            console.canvas.first = NULL  # Forces the next reduction to redo every pixel.
    over = state.over != 0
    frame, action, running = state.frame, state.action, ~over
    episode.frame, episode.over, episode.action, episode.running = frame, over, action, running
    frames.clear_rewards(console)
    env_code.report(env, as_int(over) * board.all_seats, 0)
    env_code.list_frames(env, state.address, 0)
    return 1


def _checksum(state: View, end: Int) -> Value:
    return env_code.crc32(state.address.offset(_FORMAT_2_AT), end - _FORMAT_2_AT, 0) & 0xFFFFFFFF


def _checksum_at(state: View, end: Int) -> Array:
    return Array(state.address.offset(end), c_uint32)


def _screen_bytes(console: View) -> Value:
    pixels: Value = console.board[0].height * WIDTH
    return pixels


@subroutine
def _any_nonzero(data: Value, start: Value, stop: Value) -> Int:
    """Return a nonzero value if any byte in `data[start:stop]` is nonzero."""
    found, words = Variables(bits=0), (stop - start) >> 3
    with loop(0, words) as word:
        found.bits |= Array(data.offset(start), c_int64)[word]
    with loop(start + 8 * words, stop) as byte:
        found.bits |= Array(data, c_uint8)[byte]
    return found.bits
