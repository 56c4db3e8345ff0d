"""Generates the code for whole env steps: play the frames, apply the frame cap, write the row.

An env's row is the fixed-size record of its latest result: reward, flags, lives, a checksum and the
observation. The code gives the same bytes as `AtariBackend` does in Python.
"""

from __future__ import annotations

import functools
import operator
import struct
import zlib
from ctypes import c_double, c_int64, c_uint8, c_uint32

from envwire.atari.console import frames
from envwire.atari.console.machine import LIVES, OVER, RAM_BYTES, WIDTH
from envwire.atari.pixels.code import reduce
from envwire.native.codegen import loop, subroutine, switch, when
from envwire.native.memory import Array, Variables, View, constant_array, memcpy, memset
from envwire.native.values import (
    DOUBLE,
    NULL,
    Int,
    Value,
    as_int,
    bitwise_or,
    maximum,
    minimum,
    select,
)
from envwire.protocol.messages import NO_FRAME


def step_job(steps: View, number: Value, position: Value) -> None:
    """Step env `number`, which must have an episode, by row `position` of `steps`."""
    env, codes = steps.envs[number][0], steps.codes.offset(position * steps.code_stride)
    console, local = env.console[0], Variables(frames=1)
    with loop(1, steps.width) as frame:
        local.frames += as_int(Array(codes, c_uint8)[frame] != NO_FRAME)
    with when(steps.strengths != 0, likely=False):
        console.strengths = steps.strengths.offset(position * steps.strength_stride)
        env.strength[0] = console.strengths[local.frames - 1]
    console.seat_stride = steps.width
    step(env, codes, local.frames)
    console.strengths = NULL


@subroutine
def step(env: View, codes: Value, count: Value) -> None:
    """Step one env with `count` action codes, one per frame, and write its row."""
    console, episode = env.console[0], env.episode[0]
    left, observed = episode.frame_cap - episode.frame, as_int(env.observation != 0)
    count = minimum(count, maximum(left, 1))
    console.stop_below = console.machine.rule_values[LIVES] * env.stops_at_life
    were_out = console.machine.seats_out
    frames.play(console, codes, count, observed)
    console.stop_below = 0
    played, capped = console.played, console.played >= left
    episode.frame += played
    last, board = select(played > 0, played, count) - 1, console.board[0]
    episode.action = select(board.seats > 1, 0, Array(codes, c_uint8)[last])
    episode.over = over = console.machine.rule_values[OVER] != 0
    episode.running = ~(over | capped)
    with when(capped & (observed != 0), likely=False):
        frames.show(console)
    out = console.machine.seats_out
    terminated = select(board.seats > 1, out & ~were_out, as_int(over))
    publish(env, terminated, select(capped, board.all_seats & ~out, 0))
    with when(board.seats > 1):
        env.status[0].action = frames.action_of_seats(console, codes, last, were_out)
    list_frames(env, codes, played)


def list_frames(env: View, codes: Value, count: Int) -> None:
    """Write the action codes of the frames that were played, if the row has a place for them."""
    with when(env.frame_actions != 0, likely=False):
        memset(env.frame_actions, NO_FRAME, env.frame_action_count)
        memcpy(env.frame_actions, codes, minimum(count, env.frame_action_count))


@subroutine
def report(env: View, terminated: Value, truncated: Value) -> None:
    """Write an env's row, apart from the pixels. The flags have a byte for each seat."""
    console, episode, status = env.console[0], env.episode[0], env.status[0]
    machine, board = console.machine, console.board[0]
    with loop(0, board.seats) as seat:
        reward = console.rewards[seat].to_float(DOUBLE)
        Array(status.address, c_double)[seat + 1 - board.seats] = reward
    with when(board.seats > 1):
        turns = Array(env.status.at(1), c_int64)
        turns[0] = turns[1] = select(episode.running != 0, board.all_seats & ~machine.seats_out, 0)
    status.terminated, status.truncated = terminated, truncated
    status.check = crc32(machine.memory.address, RAM_BYTES, episode.frame)
    status.lives, status.frame_number = machine.rule_values[LIVES], machine.episode_frames
    status.action = episode.action
    for each in range(2):
        with when(env.rams[each] != 0):
            memcpy(env.rams[each], machine.memory.address, RAM_BYTES)


@subroutine
def publish(env: View, terminated: Value, truncated: Value) -> None:
    """Write an env's whole row, with the reduced frame or the two raw screens."""
    canvas = env.console[0].canvas
    report(env, terminated, truncated)
    with when(env.frame_bytes != 0):
        reduce(canvas)
        memcpy(env.observation, canvas.frame, env.frame_bytes)
    with when(env.screen_bytes != 0):
        memcpy(env.observation, canvas.first, env.screen_bytes)
        memcpy(env.observation.offset(env.screen_bytes), canvas.second, env.screen_bytes)
    with when(env.rgb_screen != 0):
        with when(env.observation == 0):
            frames.show(env.console[0])
        _write_colors(env.console[0], env.rgb_palette.address, env.rgb_screen, channels=3)


def convert_screen(console: View, palette: Value, channels: Value, target: Value) -> None:
    """Draw the current screen, and write it to `target` with 1 or 3 bytes for each pixel.

    `palette` has the bytes of each color, padded to four.
    """
    frames.show(console)
    for count in switch(channels, (1, 3)):
        _write_colors(console, palette, target, channels=count)


@subroutine
def _write_colors(console: View, palette: Value, target: Value, *, channels: int) -> None:
    """Convert the last observed screen, eight pixels at a time. Most such runs have one color."""
    colors, bits = Array(palette, c_uint32), 8 * channels

    def words_of(eight: list[Value]) -> list[Value]:
        return [
            bitwise_or(
                color << bit - start if bit >= start else color >> start - bit
                for bit, color in zip(range(0, 8 * bits, bits), eight, strict=True)
                if start - bits < bit < start + 64
            )
            for start in range(0, 8 * bits, 64)
        ]

    # The eight pixels that were converted last, and their words. At first they are all color 0.
    names = [f"word{index}" for index in range(channels)]
    last = Variables(pixels=0, **dict(zip(names, words_of([colors[0]] * 8), strict=True)))
    with loop(0, console.board[0].height * (WIDTH // 8)) as at:
        pixels = Array(console.canvas.second, c_int64)[at]
        with when(pixels != last.pixels, likely=False):
            last.pixels, words = pixels, words_of([colors[pixels >> 8 * x & 255] for x in range(8)])
            for name, word in zip(names, words, strict=True):
                setattr(last, name, word)
        for index, name in enumerate(names):
            Array(target, c_int64)[channels * at + index] = getattr(last, name)


@subroutine
def crc32(data: Value, count: Value, start: Value) -> Int:
    """Return `zlib.crc32` of `count` bytes, continuing from `start`. This uses slicing-by-8."""
    effects = [
        zlib.crc32(bytes([byte]) + bytes(after)) ^ zlib.crc32(bytes(1 + after))
        for after in reversed(range(8))
        for byte in range(256)
    ]
    table = constant_array("crc32", struct.pack("<2048I", *effects), c_uint32)
    crc = Variables(so_far=~start & 0xFFFFFFFF)
    with loop(0, count >> 3) as index:
        word = Array(data, c_int64)[index]
        # Only the low four bytes depend on the CRC so far.
        mixed = [word ^ crc.so_far] * 4 + [word] * 4
        parts = [table[256 * k + (mixed[k] >> 8 * k & 0xFF)] for k in reversed(range(8))]
        crc.so_far = functools.reduce(operator.xor, parts)
    with loop(count & ~7, count) as index:
        byte = (crc.so_far ^ Array(data, c_uint8)[index]) & 0xFF
        crc.so_far = table[7 * 256 + byte] ^ crc.so_far >> 8
    return ~crc.so_far
