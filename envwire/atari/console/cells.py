"""A compiled twin of a back end's `clone` and `restore`, for the states that are only machines.

A cell holds a word with a state's length, and then the state: the back end's counts, and format 2.
Each function declines what has pixels or a twister in it, for Python to do.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import c_bool, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

from envwire.atari.console import envs as steps
from envwire.atari.console.board import NOTE_BYTES, Env
from envwire.atari.console.machine import LINE_CLOCKS, SCREEN_BYTES, WIDTH, Machine
from envwire.atari.console.states import format2
from envwire.atari.games.actions import NAMES, RESET
from envwire.native.codegen import loop, ret, subroutine, when
from envwire.native.memory import Array, Variables, View, memcpy, memset
from envwire.native.values import NULL, Int, Value, as_int, bitwise_or, in_range
from envwire.protocol.limits import CELL_BYTES

_MACHINE_BYTES = ctypes.sizeof(Machine)
_MOST_RESETS = 1 << 22  # Any game's are sound up to here.


class _Screen(ctypes.Structure):
    _fields_ = tuple((name, c_uint32) for name in ("reach", "action", "tail_bytes"))


class _Cell(ctypes.Structure):
    """Origins follow it, and then the checksum."""

    _pack_, _layout_ = 1, "ms"
    _fields_ = (
        *(("length", c_int64), ("frame", c_int64), ("over", c_bool), ("action", c_uint8)),
        *(("version", c_uint16), ("digest", c_int64 * 2), ("resets", c_uint64)),
        *(("twister_frames", c_int32), ("twister_bytes", c_uint16), ("tight", c_uint16)),
        ("screens", _Screen * 2),
        ("machine", c_uint8 * _MACHINE_BYTES),
    )


_ORIGINS_AT, _STATE_AT, _FORMAT_2_AT = (
    ctypes.sizeof(_Cell),
    _Cell.frame.offset,
    _Cell.version.offset,
)


def load_all(
    table: Value, envs: Value, cells: Value, places: Value, count: Value, done: Value
) -> None:
    """Restore the envs with these uint16 numbers from int64 `places`. `done` gets a bool each."""
    _for_all(_load, table, envs, cells, places, count, done)


def save_all(
    table: Value, envs: Value, cells: Value, places: Value, count: Value, done: Value
) -> None:
    _for_all(_save, table, envs, cells, places, count, done)


def _for_all(act: Callable[[View, View], Value], table: Value, *arrays: Value) -> None:
    envs, cells, places, count, done = arrays
    with loop(0, count) as position:
        env = View(Array(table, c_void_p)[Array(envs, c_uint16)[position]], Env)
        cell = View(cells.offset(Array(places, c_int64)[position] * CELL_BYTES), _Cell)
        Array(done, c_uint8)[position] = act(env, cell)


@subroutine
def _save(env: View, cell: View) -> Int:
    console, episode, end = env.console[0], env.episode[0], Variables(at=_ORIGINS_AT)
    with when(console.has_twister != 0, likely=False):
        ret(0)
    for which in range(2):
        picture, screen = console.pictures[console.current ^ which], cell.screens[which]
        with when(_any_set(picture.pixels, picture.reach, _size(console)) != 0, likely=False):
            ret(0)
        screen.reach, screen.action, screen.tail_bytes = picture.reach, 0, 0
        with when(picture.reach != 0):
            screen.action = picture.action
            memcpy(cell.address.offset(end.at), picture.origin.address, _MACHINE_BYTES)
            end.at += _MACHINE_BYTES
    cell.frame, cell.over, cell.action = episode.frame, episode.over, episode.action
    cell.version, cell.resets = format2.VERSION, console.resets
    cell.twister_frames = cell.twister_bytes = cell.tight = 0
    for half in range(2):
        cell.digest[half] = env.digest[half]
    memcpy(cell.machine.address, console.machine.address, _MACHINE_BYTES)
    _checksum_at(cell, end.at)[0] = _checksum(cell, end.at)
    cell.length = end.at + 4 - _STATE_AT
    return 1


@subroutine
def _load(env: View, cell: View) -> Int:
    """It also declines a damaged state, and stays within the console whatever the cell holds."""
    console, episode, size = env.console[0], env.episode[0], _size(env.console[0])
    machine, reaches = (
        View(cell.machine.address, Machine),
        [cell.screens[i].reach for i in range(2)],
    )
    end = _ORIGINS_AT + _MACHINE_BYTES * sum(as_int(reach != 0) for reach in reaches)
    actions = [cell.screens[which].action for which in range(2)]
    strange = [
        (cell.length != end + 4 - _STATE_AT) | (_checksum(cell, end) != _checksum_at(cell, end)[0]),
        *((action >= len(NAMES)) & (action != RESET) for action in actions),
        (cell.twister_frames != 0) | (cell.tight != 0),
        (cell.version != format2.VERSION) | (cell.twister_bytes != 0) | (console.has_twister != 0),
        ~in_range(cell.resets, 0, _MOST_RESETS) | ~in_range(cell.frame, 0, 1 << 62),
        (machine.mode != console.machine.mode) | (machine.difficulty != console.machine.difficulty),
        *(cell.digest[half] != env.digest[half] for half in range(2)),
        *((cell.screens[i].tail_bytes != 0) | (reaches[i] > size) for i in range(2)),
    ]
    with when(bitwise_or(strange), likely=False):
        ret(0)
    console.machine, console.current, console.resets = machine, 0, cell.resets
    for which, reach in enumerate(reaches):  # As `Driver.set_screens`.
        picture = console.pictures[which]
        picture.reach, picture.action, picture.stale = reach, cell.screens[which].action, reach != 0
        with when(reach != 0):
            before = which * as_int(reaches[0] != 0) * _MACHINE_BYTES
            picture.origin = View(cell.address.offset(_ORIGINS_AT + before), Machine)
        with when(reach < size):
            memset(picture.pixels.offset(reach), 0, size - reach)
            memset(picture.pixels.offset(SCREEN_BYTES), 0, SCREEN_BYTES // WIDTH * NOTE_BYTES)
            console.canvas.first = NULL
    over = cell.over != 0
    episode.frame, episode.over, episode.action, episode.running = (
        cell.frame,
        over,
        cell.action,
        ~over,
    )
    steps.report(env, 0, as_int(over), 0)
    return 1


def _checksum(cell: View, end: Int) -> Value:
    return steps.crc32(cell.address.offset(_FORMAT_2_AT), end - _FORMAT_2_AT, 0) & 0xFFFFFFFF


def _checksum_at(cell: View, end: Int) -> Array:
    return Array(cell.address.offset(end), c_uint32)


def _size(console: View) -> Value:
    board = console.board[0]
    pixels: Value = (board.bottom - board.top) // LINE_CLOCKS * WIDTH
    return pixels


@subroutine
def _any_set(data: Value, start: Value, stop: Value) -> Int:
    found, words = Variables(bits=0), (stop - start) >> 3
    with loop(0, words) as word:
        found.bits |= Array(data.offset(start), c_int64)[word]
    with loop(start + 8 * words, stop) as byte:
        found.bits |= Array(data, c_uint8)[byte]
    return found.bits
