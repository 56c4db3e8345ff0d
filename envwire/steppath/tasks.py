"""A task: one env's part of a step, as a record of fixed size. It stands for a message.

Its action follows it. docs/protocol.md has the layout.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from ctypes import c_int32, c_uint8, c_uint16, c_uint32, c_uint64
from typing import Any

import numpy as np

from envwire.protocol import messages as m
from envwire.protocol import spaces

NOTHING, STEP, RESET, CLONE, RESTORE = range(5)  # The last two use the env's cell, in the mailbox.
MAX_ACTION_BYTES, MAX_FRAMES = 4096, 64
OTHERS_UNIT = 1 << 16  # Lets one number count both the steps and the other tasks of a run.
_WIDEST_FLOAT = 8


class Task(ctypes.Structure):
    _fields_ = (
        ("after", c_uint64),  # The id of the last request that was sent before it.
        ("attachment", c_uint32),  # The Attach whose memory it is to be delivered to,
        ("batch", c_int32),  # into this batch, or into none if negative,
        ("row", c_uint16),  # at this row.
        ("env", c_uint16),
        ("noops", c_uint16),  # A console's reset plays so many,
        ("presses", c_uint8),  # and then so many codes, which stand in place of the action.
        ("keep_game", c_uint8),
        ("pool_prologue", c_uint8),
        ("type", c_uint8),
        ("last", c_uint8),  # Of a run: the tasks that were posted together.
        ("oldest", c_uint8),  # The frame of its history that a step replaces.
        ("keep_history", c_uint8),  # A reset does as a step, unless its game ends.
        ("float_bytes", c_uint8),  # Floats reach an env as wide as they were given.
        ("presses_first", c_uint8),  # They come before the no-ops.
    )


HEAD_BYTES = ctypes.sizeof(Task)


def _form_of(leaf: spaces.Space) -> tuple[np.dtype[Any], tuple[int, ...]]:
    if not spaces.is_array(leaf):  # It has no fixed size, so it can only go by messages.
        return np.dtype(np.uint8), (MAX_ACTION_BYTES + 1,)
    return np.dtype(leaf.dtype), leaf.shape or ()


class TaskForm:
    """The tasks of one kind of env. A console's action is an ALE code for each of `frames`."""

    def __init__(self, action_space: spaces.Space, seats: int | None, frames: int | None) -> None:
        self.frames = frames
        space = spaces.seated(action_space, seats) if seats else action_space
        self._leaves = [_form_of(leaf) for leaf in spaces.leaves(space)]
        if frames:
            self._leaves = [(np.dtype(np.uint8), (frames,))]
        self._names = [f"action{index}" for index in range(len(self._leaves))]
        self._float_leaves = [at for at, each in enumerate(self._leaves) if each[0].kind == "f"]
        self.action_bytes = 2 * frames if frames else self._action(_WIDEST_FLOAT).itemsize
        self.size = HEAD_BYTES + self.action_bytes + -self.action_bytes % 8
        self.dtype = functools.cache(self._dtype)

    def _action(self, float_bytes: int) -> np.dtype[np.void]:
        return np.dtype(
            [
                (name, f"f{float_bytes}" if dtype.kind == "f" else dtype, shape)
                for name, (dtype, shape) in zip(self._names, self._leaves, strict=True)
            ]
        )

    def _dtype(self, float_bytes: int) -> np.dtype[np.void]:
        fields: dict[str, Any] = dict(np.dtype(Task).fields or {})
        for name, (dtype, at, *_) in (self._action(float_bytes or 8).fields or {}).items():
            fields[name] = dtype, HEAD_BYTES + at
        formats, offsets = ([field[part] for field in fields.values()] for part in (0, 1))
        layout: Any = {"names": list(fields), "formats": formats, "offsets": offsets}
        return np.dtype(layout | {"itemsize": self.size})  # type: ignore[no-any-return]

    def pack(self, leaves: list[np.ndarray]) -> tuple[np.ndarray, int] | None:
        """Return actions as one contiguous row each, and the width of their floats if it is one."""
        widths = {leaves[at].itemsize for at in self._float_leaves} or {0}
        floats = [at for at, leaf in enumerate(leaves) if leaf.dtype.kind == "f"]
        if len(widths) > 1 or floats != self._float_leaves or not leaves:
            return None
        parts = [*map(np.ascontiguousarray, leaves)]
        if len(parts) > 1:
            parts = [np.hstack([part.reshape(len(part), -1).view(np.uint8) for part in parts])]
        return parts[0], widths.pop()

    def step(self, tasks: np.ndarray) -> m.Step:
        """Return the request that these STEP tasks of one run stand for. It shares their bytes."""
        if self._float_leaves:
            tasks = tasks.view(self.dtype(int(tasks["float_bytes"][0])))
        return m.Step(envs=tasks["env"].tolist(), actions=[tasks[name] for name in self._names])

    def reset(self, tasks: np.ndarray) -> m.Reset:
        """Likewise for RESET tasks."""
        request = m.Reset(envs=tasks["env"].tolist(), seeds=[None] * len(tasks))
        if self.frames:
            request.keep_game = [*map(bool, tasks["keep_game"].tolist())]
            request.pool_prologue = [*map(bool, tasks["pool_prologue"].tolist())]
            prologues = [*map(_prologue, tasks)]
            if width := max(map(len, prologues)):
                padded = b"".join(each.ljust(width, bytes([m.NO_FRAME])) for each in prologues)
                request.prologue = np.frombuffer(padded, np.uint8).reshape(-1, width)
        return request

    def runs_in(self, raw: np.ndarray) -> int:
        return int(np.count_nonzero(raw.view(self.dtype(0))["last"]))

    def requests(self, raw: np.ndarray) -> Iterator[m.Step | m.Reset]:
        """Yield the Steps and Resets of any number of runs, given as a row of bytes per task."""
        heads = raw.view(self.dtype(0))[:, 0]
        ends = np.flatnonzero(heads["last"][:-1]) + 1
        for run, kinds in zip(np.split(raw, ends), np.split(heads["type"], ends), strict=True):
            for kind, request in ((STEP, self.step), (RESET, self.reset)):
                if len(tasks := run[kinds == kind]):
                    yield request(tasks.view(self.dtype(0))[:, 0])


def _prologue(task: np.void) -> bytes:
    noops, presses = bytes(int(task["noops"])), task.tobytes()[HEAD_BYTES:][: task["presses"]]
    return presses + noops if task["presses_first"] else noops + presses
