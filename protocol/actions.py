"""Checks batches of actions against a space."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from envwire.protocol import spaces
from envwire.protocol.errors import UsageError, UsageTypeError
from envwire.protocol.values import DTYPE_NAMES

ILLEGAL_ACTION_POLICIES = ("allow", "refuse", "replace", "terminate")


class ActionFormat:
    """Discrete values must be in range. A Box's bounds are left to the env, as in Gymnasium."""

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self._leaves = [
            (leaf.shape or (), np.dtype(leaf.dtype), _range(leaf)) for leaf in spaces.leaves(space)
        ]

    def from_user(self, actions: Any, batch: tuple[int, ...]) -> list[np.ndarray]:
        """Return a user's batch as checked leaves, which may share its memory."""
        return self.check(self._parts(actions), batch)

    def _plainly_fit(self, actions: Any, batch: tuple[int, ...]) -> bool:
        """Pass the usual batch, a few discrete actions, without numpy's cost for each call."""
        if type(self.space) is not gym_spaces.Discrete or type(actions) is not np.ndarray:
            return False
        bounds = self._leaves[0][2]
        if (
            bounds
            and actions.shape == batch[:1] == batch
            and actions.dtype.kind == "i"
            and 0 < batch[0] < 100
        ):
            listed = actions.tolist()
            return bool(bounds[0] <= min(listed) and max(listed) <= bounds[1])
        return False

    def sequence_from_user(self, actions: Any, count: int) -> list[np.ndarray]:
        """Likewise for any number of steps, shaped (steps, count, ...)."""
        parts = self._parts(actions)
        return self.check(parts, (len(parts[0]) if parts[0].ndim else 1, count))

    def _parts(self, actions: Any) -> list[np.ndarray]:
        try:
            return [np.asarray(part) for part in spaces.split(self.space, actions)]
        except (TypeError, ValueError, LookupError, RuntimeError) as error:
            raise UsageTypeError(
                f"These actions are no batch of {self.space} ({error!r:.200}). Pass arrays on the "
                "CPU, nested like the space."
            ) from None

    def check(self, parts: list[np.ndarray], batch: tuple[int, ...]) -> list[np.ndarray]:
        if len(parts) != len(self._leaves):
            raise UsageError(f"Expected {len(self._leaves)} action arrays, got {len(parts)}.")
        if len(parts) == 1 and self._plainly_fit(parts[0], batch):
            return [parts[0].astype(self.space.dtype, copy=False)]
        checked = []
        for part, (shape, dtype, bounds) in zip(parts, self._leaves, strict=True):
            if part.shape != batch + shape:
                raise UsageError(
                    f"Expected actions shaped {batch + shape}, got {part.shape}. Pass one action "
                    f"of {self.space} per env."
                )
            kinds = "fiu" if dtype.kind == "f" else "iub"
            if part.dtype.kind not in kinds and part.size:
                raise UsageTypeError(
                    f"Actions of {self.space} cannot be {part.dtype}. Convert them to {dtype}."
                )
            if bounds is not None and np.count_nonzero(
                bad := (part < bounds[0]) | (part > bounds[1])
            ):
                where = tuple(np.argwhere(bad)[0].tolist())
                raise UsageError(
                    f"The action {part[where]} at position {where[0]} is outside {self.space}. "
                    "Draw actions from single_action_space."
                )
            # Floats keep their width, so that the env computes what it would in process.
            keep = part.dtype == dtype or (part.dtype.kind == "f" and part.dtype in DTYPE_NAMES)
            checked.append(part if keep else part.astype(dtype))
        return checked


def _range(leaf: spaces.Space) -> tuple[Any, Any] | None:
    if isinstance(leaf, gym_spaces.Discrete):
        return int(leaf.start), int(leaf.start) + int(leaf.n) - 1
    if isinstance(leaf, gym_spaces.MultiDiscrete):
        return leaf.start, leaf.start + leaf.nvec - 1
    if isinstance(leaf, gym_spaces.MultiBinary):
        return 0, 1
    if np.dtype(leaf.dtype).kind in "iu":  # Narrowing must not wrap around.
        limit = np.iinfo(str(leaf.dtype))
        return limit.min, limit.max
    return None
