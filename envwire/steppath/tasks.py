"""A task: one env's step, reset, clone or restore, as a record of fixed size.

A task is a `Task` structure followed by the action. The tasks that a client posts to one worker in
one call are a "task batch". A task batch means the same as one or two request messages, and
`TaskFormat` converts it to those.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from ctypes import c_int32, c_uint8, c_uint16, c_uint32, c_uint64
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from envwire.protocol import messages as m
from envwire.protocol import spaces

NOTHING, STEP, RESET, CLONE, RESTORE = range(5)  # The last two use the env's state buffer.
MAX_ACTION_BYTES, MAX_FRAMES, MAX_LEAVES = 1 << 14, 64, 32
_FLOATS = (np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64))
_FLOAT_CODES = {dtype: code for code, dtype in enumerate(_FLOATS, 1)}


class Task(ctypes.Structure):
    """The fields that every task has."""

    _fields_ = (
        ("after", c_uint64),  # The id of the last request that the client sent before this task.
        # Two bits for each leaf of the action: 0 if the leaf has its space's dtype, and 1, 2 or 3
        # for float16, float32 or float64. An env gets floats in the precision they were given in.
        ("floats", c_uint64),
        # Where the observation goes: the number of an Attach, a batch of its ring, and a row of
        # that batch. With a negative `batch`, it goes only to the history.
        *(("attachment", c_uint32), ("batch", c_int32), ("row", c_uint16)),
        ("env", c_uint16),  # The env's index in its worker.
        # An Atari reset plays `noops` frames of NOOP, and `presses` frames whose action codes stand
        # in place of the action.
        *(("noops", c_uint16), ("presses", c_uint8), ("presses_first", c_uint8)),
        *(("keep_game", c_uint8), ("pool_prologue", c_uint8)),  # As in a Reset request.
        ("type", c_uint8),
        ("last", c_uint8),  # Set in the last task of a task batch.
        ("oldest", c_uint8),  # The index of the frame in the env's history that a step replaces.
        # A reset replaces only that frame too, unless it has started a new game.
        ("keep_history", c_uint8),
    )


HEAD_BYTES = ctypes.sizeof(Task)


def strengths_offset(frames: Any) -> Any:
    """Return where an Atari action's strengths begin. A reset may press keys for two steps."""
    return 2 * frames + 3 & ~3


class TaskFormat:
    """The layout of the tasks for one kind of env.

    Args:
        request: The request that opened the envs.
        action_space: The action space of one env, or of one seat.
        seats: The number of seats of a multi-agent env, else None or 0.
        frames: The frames per step of Atari envs, whose action is an ALE code for each. Else None.

    Attributes:
        size: The bytes of one task.
        problem: Why these envs' actions do not fit a task, or None if they do.
    """

    def __init__(
        self, request: m.Open, action_space: spaces.Space, seats: int | None, frames: int | None
    ) -> None:
        self.frames = frames
        self._is_one_player = bool(frames and not seats)
        leaves = spaces.leaves(spaces.seated(action_space, seats) if seats else action_space)
        if frames:
            leaves = [Box(0, 255, (seats, frames) if seats else (frames,), np.uint8)]
            if m.STRENGTHS in (request.conventions or ()):
                leaves.append(Box(0, m.MAX_STRENGTH, (frames,), np.float32))
        self._leaves = [
            (np.dtype(leaf.dtype), leaf.shape or ()) for leaf in leaves if spaces.is_array(leaf)
        ]
        self._names = [f"action{index}" for index in range(len(self._leaves))]
        # Any Box may be given as float64.
        widest = (int(np.prod(leaf.shape or ())) * 8 for leaf in leaves if spaces.is_array(leaf))
        action_bytes = (
            strengths_offset(frames) + 4 * frames if frames and not seats else sum(widest)
        )
        self.size = HEAD_BYTES + action_bytes + -action_bytes % 8
        self.dtype = functools.lru_cache(16)(self._dtype)
        self.problem = None
        if len(self._leaves) < len(leaves):
            self.problem = "the actions have no fixed size"
        elif action_bytes > MAX_ACTION_BYTES or not 0 < len(leaves) <= MAX_LEAVES:
            most = MAX_ACTION_BYTES // 8
            self.problem = f"an action has over {most:,} numbers, or over {MAX_LEAVES} parts"

    def _dtype(self, floats: int) -> np.dtype[np.void]:
        """Return the dtype of a whole task whose `floats` field has this value."""
        fields: dict[str, Any] = dict(np.dtype(Task).fields or {})
        at = HEAD_BYTES
        for index, (name, (own, shape)) in enumerate(zip(self._names, self._leaves, strict=True)):
            code = 0 if self.frames else floats >> 2 * index & 3
            fields[name] = dtype, _ = np.dtype((_FLOATS[code - 1] if code else own, shape)), at
            at += strengths_offset(self.frames) if self._is_one_player else dtype.itemsize
        formats, offsets = ([field[part] for field in fields.values()] for part in (0, 1))
        layout: Any = {"names": list(fields), "formats": formats, "offsets": offsets}
        return np.dtype(layout | {"itemsize": self.size})  # type: ignore[no-any-return]

    def view(self, raw: np.ndarray) -> np.ndarray:
        """View uint8 (tasks, size) as records."""
        return raw.view(self.dtype(0))[:, 0]

    def actions(self, tasks: np.ndarray, floats: int) -> list[np.ndarray]:
        """Return a view of each leaf of the records' actions, given their `Task.floats`."""
        return [tasks.view(self.dtype(floats))[name] for name in self._names]

    def step(self, tasks: np.ndarray) -> m.Step:
        """Return the request for the STEP records of one task batch. It shares their memory."""
        actions = self.actions(tasks, int(tasks["floats"][0]))
        return m.Step(envs=tasks["env"].tolist(), actions=actions)

    def reset(self, tasks: np.ndarray) -> m.Reset:
        """Return the request for the RESET records of one task batch."""
        request = m.Reset(envs=tasks["env"].tolist(), seeds=[None] * len(tasks))
        if self._is_one_player:
            request.keep_game = [*map(bool, tasks["keep_game"].tolist())]
            request.pool_prologue = [*map(bool, tasks["pool_prologue"].tolist())]
            prologues = [*map(_prologue, tasks)]
            if width := max(map(len, prologues)):
                padded = b"".join(each.ljust(width, bytes([m.NO_FRAME])) for each in prologues)
                request.prologue = np.frombuffer(padded, np.uint8).reshape(-1, width)
        return request

    def requests(self, raw: np.ndarray) -> Iterator[m.Step | m.Reset]:
        """Yield the Steps and Resets of any number of task batches, uint8 (tasks, size)."""
        ends = np.flatnonzero(self.view(raw)["last"][:-1]) + 1
        for batch in np.split(raw, ends):
            for kind, request in ((STEP, self.step), (RESET, self.reset)):
                if len(tasks := batch[self.view(batch)["type"] == kind]):
                    yield request(self.view(tasks))


def pack_actions(leaves: list[np.ndarray]) -> tuple[np.ndarray, int]:
    """Return the envs' actions as contiguous rows, and the value for `Task.floats`."""
    if len(leaves) == 1:
        return np.ascontiguousarray(leaves[0]), _FLOAT_CODES.get(leaves[0].dtype, 0)
    floats = sum(_FLOAT_CODES.get(leaf.dtype, 0) << 2 * index for index, leaf in enumerate(leaves))
    flat = (np.ascontiguousarray(leaf).reshape(len(leaf), leaf[:1].size) for leaf in leaves)
    return np.hstack([part.view(np.uint8) for part in flat]), floats


def _prologue(task: np.void) -> bytes:
    noops, presses = bytes(int(task["noops"])), task.tobytes()[HEAD_BYTES:][: task["presses"]]
    return presses + noops if task["presses_first"] else noops + presses
