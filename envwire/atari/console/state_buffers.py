"""A compiled twin of a back end's `clone` and `restore`, for the states that are only machines.

A cell holds a word with a state's length, and then the state: the back end's counts, and format 2.
Each function declines what has pixels or a twister in it, for Python to do.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import c_bool, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

from envwire.atari.console import envs as steps
from envwire.atari.console.board import ROW_KEY_BYTES, Env
from envwire.atari.console.machine import LINE_CLOCKS, SCREEN_BYTES, WIDTH, Machine
from envwire.atari.console.states import format2
from envwire.atari.games.actions import NAMES, RESET
from envwire.native.codegen import loop, ret, subroutine, when
from envwire.native.memory import Array, Variables, View, memcpy, memset
from envwire.native.values import NULL, Int, Value, as_int, bitwise_or, in_range
from envwire.protocol.limits import CELL_BYTES

_MACHINE_BYTES = ctypes.sizeof(Machine)
_MAX_RESETS = 1 << 22  # Any game's are sound up to here.


class _ScreenHeader(ctypes.Structure):
    _fields_ = tuple((name, c_uint32) for name in ("covered", "action", "tail_bytes"))


class _StateBuffer(ctypes.Structure):
    """Origins follow it, and then the checksum."""

    _pack_, _layout_ = 1, "ms"
    _fields_ = (
        *(("length", c_int64), ("frame", c_int64), ("over", c_bool), ("action", c_uint8)),
        *(("version", c_uint16), ("digest", c_int64 * 2), ("resets", c_uint64)),
        *(
            ("twister_frames", c_int32),
            ("twister_bytes", c_uint16),
            ("compressed_starts", c_uint16),
        ),
        ("screens", _ScreenHeader * 2),
        ("machine", c_uint8 * _MACHINE_BYTES),
    )


_FRAME_STARTS_AT, _STATE_AT, _FORMAT_2_AT = (
    ctypes.sizeof(_StateBuffer),
    _StateBuffer.frame.offset,
    _StateBuffer.version.offset,
)


def load_all(
    table: Value, envs: Value, buffers: Value, places: Value, count: Value, done: Value
) -> None:
    """Restore the envs with these uint16 numbers from int64 `places`. `done` gets a bool each."""
    _for_all(_load, table, envs, buffers, places, count, done)


def save_all(
    table: Value, envs: Value, buffers: Value, places: Value, count: Value, done: Value
) -> None:
    _for_all(_save, table, envs, buffers, places, count, done)


def _for_all(act: Callable[[View, View], Value], table: Value, *arrays: Value) -> None:
    envs, buffers, places, count, done = arrays
    with loop(0, count) as position:
        env = View(Array(table, c_void_p)[Array(envs, c_uint16)[position]], Env)
        state = View(buffers.offset(Array(places, c_int64)[position] * CELL_BYTES), _StateBuffer)
        Array(done, c_uint8)[position] = act(env, state)


@subroutine
def _save(env: View, state: View) -> Int:
    console, episode, end = env.console[0], env.episode[0], Variables(at=_FRAME_STARTS_AT)
    with when(console.has_env_rng != 0, likely=False):
        ret(0)
    for which in range(2):
        frame_buffer, screen = console.frame_buffers[console.current ^ which], state.screens[which]
        with when(
            _any_nonzero(frame_buffer.pixels, frame_buffer.covered, _screen_bytes(console)) != 0,
            likely=False,
        ):
            ret(0)
        screen.covered, screen.action, screen.tail_bytes = frame_buffer.covered, 0, 0
        with when(frame_buffer.covered != 0):
            screen.action = frame_buffer.action
            memcpy(state.address.offset(end.at), frame_buffer.frame_start.address, _MACHINE_BYTES)
            end.at += _MACHINE_BYTES
    state.frame, state.over, state.action = episode.frame, episode.over, episode.action
    state.version, state.resets = format2.VERSION, console.resets
    state.twister_frames = state.twister_bytes = state.compressed_starts = 0
    for half in range(2):
        state.digest[half] = env.digest[half]
    memcpy(state.machine.address, console.machine.address, _MACHINE_BYTES)
    _checksum_at(state, end.at)[0] = _checksum(state, end.at)
    state.length = end.at + 4 - _STATE_AT
    return 1


@subroutine
def _load(env: View, state: View) -> Int:
    """It also declines a damaged state, and stays within the console whatever the cell holds."""
    console, episode, size = env.console[0], env.episode[0], _screen_bytes(env.console[0])
    machine, coverage = (
        View(state.machine.address, Machine),
        [state.screens[i].covered for i in range(2)],
    )
    end = _FRAME_STARTS_AT + _MACHINE_BYTES * sum(as_int(covered != 0) for covered in coverage)
    actions = [state.screens[which].action for which in range(2)]
    unsupported = [
        (state.length != end + 4 - _STATE_AT)
        | (_checksum(state, end) != _checksum_at(state, end)[0]),
        *((action >= len(NAMES)) & (action != RESET) for action in actions),
        (state.twister_frames != 0) | (state.compressed_starts != 0),
        (state.version != format2.VERSION)
        | (state.twister_bytes != 0)
        | (console.has_env_rng != 0),
        ~in_range(state.resets, 0, _MAX_RESETS) | ~in_range(state.frame, 0, 1 << 62),
        (machine.mode != console.machine.mode) | (machine.difficulty != console.machine.difficulty),
        *(state.digest[half] != env.digest[half] for half in range(2)),
        *((state.screens[i].tail_bytes != 0) | (coverage[i] > size) for i in range(2)),
    ]
    with when(bitwise_or(unsupported), likely=False):
        ret(0)
    console.machine, console.current, console.resets = machine, 0, state.resets
    for which, covered in enumerate(coverage):  # As `Driver.set_screens`.
        frame_buffer = console.frame_buffers[which]
        frame_buffer.covered, frame_buffer.action, frame_buffer.stale = (
            covered,
            state.screens[which].action,
            covered != 0,
        )
        with when(covered != 0):
            before = which * as_int(coverage[0] != 0) * _MACHINE_BYTES
            frame_buffer.frame_start = View(
                state.address.offset(_FRAME_STARTS_AT + before), Machine
            )
        with when(covered < size):
            memset(frame_buffer.pixels.offset(covered), 0, size - covered)
            memset(
                frame_buffer.pixels.offset(SCREEN_BYTES), 0, SCREEN_BYTES // WIDTH * ROW_KEY_BYTES
            )
            console.canvas.first = NULL
    over = state.over != 0
    episode.frame, episode.over, episode.action, episode.running = (
        state.frame,
        over,
        state.action,
        ~over,
    )
    steps.report(env, 0, as_int(over), 0)
    return 1


def _checksum(state: View, end: Int) -> Value:
    return steps.crc32(state.address.offset(_FORMAT_2_AT), end - _FORMAT_2_AT, 0) & 0xFFFFFFFF


def _checksum_at(state: View, end: Int) -> Array:
    return Array(state.address.offset(end), c_uint32)


def _screen_bytes(console: View) -> Value:
    board = console.board[0]
    pixels: Value = (board.bottom - board.top) // LINE_CLOCKS * WIDTH
    return pixels


@subroutine
def _any_nonzero(data: Value, start: Value, stop: Value) -> Int:
    found, words = Variables(bits=0), (stop - start) >> 3
    with loop(0, words) as word:
        found.bits |= Array(data.offset(start), c_int64)[word]
    with loop(start + 8 * words, stop) as byte:
        found.bits |= Array(data, c_uint8)[byte]
    return found.bits
