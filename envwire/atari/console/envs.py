"""Generates the code for whole env steps: play the frames, apply the frame cap, write the row.

An env's row is the fixed-size record of its latest result: reward, flags, lives, a checksum and the
observation. The code gives the same bytes as `AtariBackend` does in Python.
"""

from __future__ import annotations

import functools
import operator
import struct
import zlib
from ctypes import c_int64, c_uint8, c_uint32

from envwire.atari.console import frames
from envwire.atari.console.machine import LIVES, OVER, RAM_BYTES, WIDTH
from envwire.atari.pixels.code import reduce
from envwire.native.codegen import loop, subroutine, when
from envwire.native.memory import Array, Variables, View, constant_array, memcpy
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
    step(env, codes, local.frames)
    console.strengths = NULL


@subroutine
def step(env: View, codes: Value, count: Value) -> None:
    """Step one env with `count` action codes, one per frame, and write its row."""
    console, episode = env.console[0], env.episode[0]
    left, observed = episode.frame_cap - episode.frame, as_int(env.observation != 0)
    count = minimum(count, maximum(left, 1))
    console.stop_below = console.machine.rule_values[LIVES] * env.stops_at_life
    frames.play(console, codes, count, observed)
    console.stop_below = 0
    played, capped = console.played, console.played >= left
    episode.frame += played
    episode.action = Array(codes, c_uint8)[select(played > 0, played, count) - 1]
    episode.over = over = console.machine.rule_values[OVER] != 0
    with when(capped & (observed != 0), likely=False):
        frames.show(console)
    publish(env, console.reward, as_int(over), as_int(capped))
    episode.running = ~(over | capped)


@subroutine
def report(env: View, reward: Value, terminated: Value, truncated: Value) -> None:
    """Write an env's row, apart from the pixels."""
    machine, episode, status = env.console[0].machine, env.episode[0], env.status[0]
    status.reward = reward.to_float(DOUBLE)
    status.terminated, status.truncated = terminated, truncated
    status.check = crc32(machine.memory.address, RAM_BYTES, episode.frame)
    status.lives, status.frame_number = machine.rule_values[LIVES], machine.episode_frames
    status.action = episode.action
    for each in range(2):
        with when(env.rams[each] != 0):
            memcpy(env.rams[each], machine.memory.address, RAM_BYTES)


@subroutine
def publish(env: View, reward: Value, terminated: Value, truncated: Value) -> None:
    """Write an env's whole row, with the reduced frame or the two raw screens."""
    canvas = env.console[0].canvas
    report(env, reward, terminated, truncated)
    with when(env.frame_bytes != 0):
        reduce(canvas)
        memcpy(env.observation, canvas.frame, env.frame_bytes)
    with when(env.screen_bytes != 0):
        memcpy(env.observation, canvas.first, env.screen_bytes)
        memcpy(env.observation.offset(env.screen_bytes), canvas.second, env.screen_bytes)
    with when(env.rgb_screen != 0):
        _write_rgb_screen(env)


@subroutine
def _write_rgb_screen(env: View) -> None:
    console, palette, rgb = env.console[0], env.rgb_palette, env.rgb_screen
    with when(env.observation == 0):
        frames.show(console)
    pixels, board = Array(console.canvas.second, c_uint8), console.board[0]
    # Eight pixels are 24 bytes, which are put together as three words.
    with loop(0, board.height * WIDTH, 8) as at:
        colors = {24 * each: palette[pixels[at + each]] for each in range(8)}
        for word, start in enumerate(range(0, 192, 64)):
            Array(rgb.offset(3 * at), c_int64)[word] = bitwise_or(
                color << bit - start if bit >= start else color >> start - bit
                for bit, color in colors.items()
                if start - 24 < bit < start + 64
            )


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
