"""What SetAttr and method calls have done to an env, so that another instance can follow."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import gymnasium

from envwire.protocol import values
from envwire.workers.backends.gym.edited_attributes import EditedAttributes

MAX_EDITS, MAX_EDIT_BYTES = 4096, 1 << 19
# Methods that learners call all the time, and that are known to change nothing.
_QUERIES = (
    *("action_masks", "action_metadata", "has_wrapper_attr"),
    *("compute_reward", "compute_terminated", "compute_truncated"),
)


def assignment(name: str, value: Any) -> bytes:
    return values.to_blob([name, value])


def method_call(name: str, args: list[Any], kwargs: dict[str, Any]) -> bytes | None:
    return None if name in _QUERIES else values.to_blob([name, args, kwargs])


def name_of(edit: bytes) -> str:
    return str(values.from_blob(edit)[0])


class Edits:
    """All of an env's edits in order, but for assignments that a later one has made void."""

    def __init__(self, env: gymnasium.Env[Any, Any], may_set: Callable[[str], bool]) -> None:
        self._env = env
        self.attributes = EditedAttributes(env, may_set)
        self.listed: list[bytes] = []
        self.complete = True
        self._bytes = 0
        self._assigned: dict[str, bytes] = {}  # Since the last method call.

    def apply(self, edit: bytes) -> Any:
        name, *given = copy.deepcopy(values.from_blob(edit))  # Its arrays are read-only views.
        with self.attributes.watching(name) if self.complete else contextlib.nullcontext():
            if len(given) == 1:
                return self._env.set_wrapper_attr(name, given[0])
            return self._env.get_wrapper_attr(name)(*given[0], **given[1])

    def add(self, edit: bytes) -> None:
        name, *given = values.from_blob(edit)
        if len(given) > 1:
            self._assigned.clear()
        elif (void := self._assigned.pop(name, None)) is not None:
            self._bytes -= len(self.listed.pop(-1 - self.listed[::-1].index(void)))
        if self._bytes + len(edit) > MAX_EDIT_BYTES or len(self.listed) >= MAX_EDITS:
            self.complete = False
            return
        self._bytes += len(edit)
        self.listed.append(edit)
        if len(given) == 1:
            self._assigned[name] = edit

    def redo(self, edits: list[bytes]) -> None:
        for edit in edits:
            with contextlib.suppress(Exception):  # A method may need the episode that it had then.
                self.apply(edit)
            self.add(edit)
