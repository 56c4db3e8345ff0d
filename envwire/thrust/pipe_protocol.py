"""Serves thrust-rl's pipe protocol.

Each message is a u32 length, a tag byte and a body. All numbers are little-endian.
"""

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

RESET, STEP, CLONE_STATE, RESTORE_STATE, CLOSE = 1, 2, 3, 4, 5  # The tags of requests.
OBS, STATE, ERROR = 0x81, 0x82, 0x83  # The tags of replies.
MAX_REQUEST_BYTES = 1 << 24  # A state has less than 100 KB.

_LENGTH = struct.Struct("<I")
_STATUS = struct.Struct("<??fI")  # Terminated, truncated, reward, lives.
# A pipe of this size holds a whole Obs reply. With the default of 64 KiB, the two processes would
# have to take turns seven times for each reply.
_PIPE_BYTES = 1 << 19


def main(arguments: list[str], requests: BinaryIO, descriptor: int) -> int:
    """Answer requests until Close or the end of input, and return the exit status.

    `arguments` holds the game's name. Replies are written to the file descriptor `descriptor`.
    """
    host.widen_pipe(descriptor, _PIPE_BYTES)
    with (
        contextlib.suppress(BrokenPipeError, KeyboardInterrupt),
        open(descriptor, "wb") as replies,
        contextlib.ExitStack() as cleanup,
    ):
        # If the game cannot be opened, keep running and answer each request with that error.
        # Exiting would give the client a broken pipe, and no explanation.
        env: ThrustEnv | Error
        try:
            if len(arguments) != 1:
                raise UsageError("Name one game, as in `python worker.py pong`.")
            env = open_env(arguments[0], os.environ, cleanup)
        except Error as error:
            print(f"envwire: {error}", file=sys.stderr)
            env = error
        return _serve(_RequestHandler(env), requests, replies)
    return 0


def _serve(handler: _RequestHandler, requests: BinaryIO, replies: BinaryIO) -> int:
    while len(prefix := requests.read(_LENGTH.size)) == _LENGTH.size:
        (length,) = _LENGTH.unpack(prefix)
        if length > MAX_REQUEST_BYTES:  # Exit, since the stream cannot be resynchronized.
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
    """Applies requests to the env. `env` is an error if the game could not be opened."""

    def __init__(self, env: ThrustEnv | Error) -> None:
        self._env = env
        self._pixels = np.empty((*SCREEN_SHAPE, 3), "<f4")

    def handle(self, request: bytes) -> tuple[int, bytes] | tuple[int, bytes, memoryview]:
        """Apply one request, and return the reply's tag followed by its body's parts."""
        env = self._env
        if isinstance(env, Error):
            raise env.with_traceback(None)
        tag, body = request[0] if request else None, request[1:]
        if tag == STEP and len(body) == 4:
            return self._obs_reply(env.step(int.from_bytes(body, "little", signed=True)))
        if tag == RESET and len(body) == 8:
            return self._obs_reply(env.reset(int.from_bytes(body, "little")))
        if tag == CLONE_STATE and not body:
            return STATE, env.clone()
        if tag == RESTORE_STATE:
            return self._obs_reply(env.restore(body))
        raise UsageError(
            f"There is no request with the tag {tag} and a body of {len(body)} bytes. Reset (1) "
            "takes 8, Step (2) takes 4 and CloneState (3) none."
        )

    def _obs_reply(self, frame: Frame) -> tuple[int, bytes, memoryview]:
        self._pixels[:] = frame.screen
        status = _STATUS.pack(frame.terminated, False, frame.reward, max(frame.lives, 0))
        return OBS, status, self._pixels.data.cast("B")
