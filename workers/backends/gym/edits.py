"""An edit is a client's `set_attr` or `call` on an env, recorded so that it can be repeated."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import gymnasium

from envwire.protocol import values
from envwire.protocol.errors import ProtocolError
from envwire.system.processes import pickles

_MAX_BYTES = 1 << 19
# Methods that trainers call often and that change nothing. Their calls are not recorded as edits.
QUERIES = (
    *("action_masks", "action_metadata", "has_wrapper_attr"),
    *("compute_reward", "compute_terminated", "compute_truncated"),
)


@dataclass(frozen=True, slots=True)
class Edit:
    name: str
    given: list[Any]  # [value] of an assignment, or [args, kwargs] of a call.

    def apply(self, env: gymnasium.Env[Any, Any]) -> Any:
        """Assign or call, with copies of the arguments: the env may keep and change them."""
        if len(self.given) == 1:
            return env.set_wrapper_attr(self.name, _own_copy(self.given[0]))
        args, kwargs = self.given
        named = {key: _own_copy(value) for key, value in kwargs.items()}
        return env.get_wrapper_attr(self.name)(*map(_own_copy, args), **named)

    def to_blob(self) -> bytes | None:
        """Serialize the edit for a snapshot. Return None if it holds a pickle or is too large."""
        if not values.is_plain(self.given):
            return None
        blob = values.to_blob([self.name, *self.given])
        return blob if len(blob) <= _MAX_BYTES else None

    @classmethod
    def from_blob(cls, blob: bytes) -> Edit:
        name, *given = values.from_blob(blob)
        if not values.is_plain(given):
            raise ProtocolError("A stored call holds a pickle.")
        return cls(str(name), given)


def _own_copy(value: Any) -> Any:
    return pickles.load(value) if type(value) is values.Pickled else copy.deepcopy(value)
