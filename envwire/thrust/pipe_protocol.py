"""thrust-rl's format: a u32 length, a tag byte and a body, all little-endian."""

from __future__ import annotations

import contextlib
import os
import struct
import sys
from typing import BinaryIO

import numpy as np

from envwire.protocol.errors import Error, UsageError
from envwire.system import host
from envwire.thrust.atari_env import SCREEN_SHAPE, Frame, ThrustEnv, open_env

RESET, STEP, CLONE_STATE, RESTORE_STATE, CLOSE = 1, 2, 3, 4, 5
OBS, STATE, ERROR = 0x81, 0x82, 0x83
MAX_REQUEST_BYTES = 1 << 24  # A state has less than 100 KB.

_LENGTH = struct.Struct("<I")
_STATUS = struct.Struct("<??fI")  # Terminated, truncated, reward, lives.
_PIPE_BYTES = 1 << 19  # Holds a whole Obs. The usual 64 KiB cost seven turns of both processes.


def main(arguments: list[str], requests: BinaryIO, descriptor: int) -> int:
    """Answer requests until Close or the end of input. Return the exit status."""
    host.widen_pipe(descriptor, _PIPE_BYTES)
    with (
        contextlib.suppress(BrokenPipeError, KeyboardInterrupt),
        open(descriptor, "wb") as replies,
        contextlib.ExitStack() as cleanup,
    ):
        # A worker that exited now would break the client's pipe before it could read why.
        game: ThrustEnv | Error
        try:
            if len(arguments) != 1:
                raise UsageError("Name one game, as in `python worker.py pong`.")
            game = open_env(arguments[0], os.environ, cleanup)
        except Error as error:
            print(f"envwire: {error}", file=sys.stderr)
            game = error
        return _serve(_RequestHandler(game), requests, replies)
    return 0


def _serve(handler: _RequestHandler, requests: BinaryIO, replies: BinaryIO) -> int:
    while len(prefix := requests.read(_LENGTH.size)) == _LENGTH.size:
        (length,) = _LENGTH.unpack(prefix)
        if length > MAX_REQUEST_BYTES:  # Where the next request begins is anybody's guess.
            text = f"A request of {length:,} bytes is past the limit of {MAX_REQUEST_BYTES:,}."
            _write(replies, ERROR, text.encode())
            return 1
        request = requests.read(length)
        if len(request) < length or request[:1] == bytes([CLOSE]):
            break
        try:
            _write(replies, *handler.handle(request))
        except Error as error:
            _write(replies, ERROR, str(error).encode(errors="backslashreplace"))
    return 0


def _write(replies: BinaryIO, tag: int, *parts: bytes | memoryview) -> None:
    replies.writelines((_LENGTH.pack(1 + sum(map(len, parts))), bytes([tag]), *parts))
    replies.flush()


class _RequestHandler:
    def __init__(self, game: ThrustEnv | Error) -> None:
        self._game = game
        self._pixels = np.empty((*SCREEN_SHAPE, 3), "<f4")

    def handle(self, request: bytes) -> tuple[int, bytes] | tuple[int, bytes, memoryview]:
        game = self._game
        if isinstance(game, Error):
            raise game.with_traceback(None)
        tag, body = request[0] if request else None, request[1:]
        if tag == STEP and len(body) == 4:
            return self._obs(game.step(int.from_bytes(body, "little", signed=True)))
        if tag == RESET and len(body) == 8:
            return self._obs(game.reset(int.from_bytes(body, "little")))
        if tag == CLONE_STATE and not body:
            return STATE, game.clone()
        if tag == RESTORE_STATE:
            return self._obs(game.restore(body))
        raise UsageError(
            f"There is no request with the tag {tag} and a body of {len(body)} bytes. Reset (1) "
            "takes 8, Step (2) takes 4 and CloneState (3) none."
        )

    def _obs(self, seen: Frame) -> tuple[int, bytes, memoryview]:
        self._pixels[:] = seen.screen
        status = _STATUS.pack(seen.terminated, False, seen.reward, max(seen.lives, 0))
        return OBS, status, self._pixels.data.cast("B")
