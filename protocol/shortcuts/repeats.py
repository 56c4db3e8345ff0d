"""A shortcut around the codec for the two messages of a step. The bytes are the codec's own.

From one step to the next, a Step differs only in its id and action bytes, and a Result whose rows
are in shared memory only in its id. With caches cold from emulating, the full codec costs ten
times as much as filling in these blanks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgpack
import numpy as np

from envwire.protocol import codec
from envwire.protocol import messages as m
from envwire.protocol.values import INLINE_BYTES


class Repeats:
    """Serves one direction of one connection."""

    def __init__(self) -> None:
        self._pack = msgpack.Packer(buf_size=16).pack
        self._key: tuple[Any, ...] | None = None
        self._parts: tuple[bytes, bytes] | None = None  # Before the id, and up to the actions.
        self._last_id = 0

    def encode(self, message: Any, id: int, token: bytes, generation: int) -> list[bytes]:
        if not self._know(message, token, generation):
            return codec.encode(message, id, token, generation)
        assert self._parts is not None
        actions = message.actions[0].tobytes() if type(message) is m.Step else b""
        return [self._pack(id).join(self._parts) + actions]

    def decode(self, frames: Sequence[Any]) -> codec.Envelope:
        if self._parts is not None and self._key is not None and len(frames) == 1:
            frame, id = frames[0], self._last_id + 1
            token, generation, envs, shape, dtype, size = self._key
            known = self._pack(id % 2**64).join(self._parts)
            if len(frame) == len(known) + size and frame.startswith(known) and id < 2**64:
                self._last_id = id
                if envs is None:
                    return codec.Envelope(m.Result(), id, token, generation)
                actions = np.ndarray(shape, dtype, frame, len(known))
                return codec.Envelope(m.Step(envs=envs, actions=[actions]), id, token, generation)
        envelope = codec.decode(frames)
        self._last_id = envelope.id
        self._know(envelope.message, envelope.token, envelope.generation)
        return envelope

    def _know(self, message: Any, token: bytes, generation: int) -> bool:
        """Say whether `_parts` fit this message. They are made when a form comes twice running."""
        key: tuple[Any, ...]
        if type(message) is m.Step and len(message.actions) == 1:
            array = message.actions[0]
            key = (token, generation, message.envs, array.shape, array.dtype, array.nbytes)
        elif type(message) is m.Result and is_bare(message):
            key = (token, generation, None, None, None, 0)
        else:
            return False
        if key != self._key:
            self._key, self._parts = key, None
        elif self._parts is None and key[-1] <= INLINE_BYTES:
            (frame,) = codec.encode(message, 0, token, generation)
            before, mark, after = frame[: len(frame) - key[-1]].partition(b"\xa2id\x00")
            self._parts = (before + mark[:-1], after)
        return self._parts is not None


def is_bare(result: m.Result) -> bool:
    return (
        result.rows is None
        and result.changes is None
        and result.infos is None
        and result.failures is None
        and result.trace is None
    )
