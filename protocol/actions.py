"""Validates a batch of actions against an action space, in the client and in the worker."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from envwire.protocol import ragged, spaces
from envwire.protocol.errors import UsageError, UsageTypeError
from envwire.protocol.values import DTYPE_NAMES

ILLEGAL_ACTION_POLICIES = ("allow", "refuse", "replace", "terminate")


class ActionFormat:
    """Validates batches of actions, and converts them to one array per leaf of the space.

    A leaf is a space inside nested Dicts and Tuples: see `spaces.leaves`.

    Discrete actions must be whole numbers and in range. The bounds of a Box are not checked: as in
    Gymnasium, that is left to the env.

    Args:
        space: The action space of one env.
        exact: If False, a Box of integers also accepts floats, which reach the env unchanged. If
            True, they must be whole numbers, and are converted to the Box's dtype.
    """

    def __init__(self, space: spaces.Space, exact: bool = False) -> None:
        def takes_floats(leaf: spaces.Space) -> bool:
            is_box = isinstance(leaf, gym_spaces.Box)
            return np.dtype(leaf.dtype).kind == "f" or (is_box and not exact)

        self.space, self._is_ragged = space, ragged.has_any(space)
        # For each leaf: shape (None if it has no fixed size), dtype, bounds, whether floats pass.
        self._leaves = [
            (leaf.shape or (), np.dtype(leaf.dtype), _range(leaf), takes_floats(leaf))
            if spaces.is_array(leaf)
            else (None, np.dtype(np.uint8), None, False)
            for leaf in spaces.leaves(space)
        ]

    def from_user(self, actions: Any, batch: tuple[int, ...]) -> list[np.ndarray]:
        """Split and validate a user's actions, whose leading axes must have the shape `batch`.

        Returns one array per leaf. The arrays may share memory with `actions`.
        """
        if self._is_valid_discrete_batch(actions, batch):
            return [actions.astype(self.space.dtype, copy=False)]
        return self.check(self._parts(actions, len(batch)), batch)

    def _is_valid_discrete_batch(self, actions: Any, batch: tuple[int, ...]) -> bool:
        """Fast check of the common case, a batch of Discrete actions.

        After a step has emptied the caches, Python's `min` and `max` are faster than numpy's. False
        only means that the full check must run.
        """
        if type(self.space) is not gym_spaces.Discrete or type(actions) is not np.ndarray:
            return False
        bounds = self._leaves[0][2]
        is_flat = actions.shape == batch[:1] == batch
        if bounds and is_flat and actions.dtype.kind == "i" and 0 < batch[0] <= 2048:
            listed = actions.tolist()
            return bool(bounds[0] <= min(listed) and max(listed) <= bounds[1])
        return False

    def sequence_from_user(self, actions: Any, count: int) -> list[np.ndarray]:
        """Like `from_user`, for several steps of `count` envs: shaped (steps, count, ...)."""
        parts = self._parts(actions, 2)
        return self.check(parts, (len(parts[0]) if parts[0].ndim else 1, count))

    def _parts(self, actions: Any, depth: int) -> list[np.ndarray]:
        """Split actions into one array per leaf. `depth` is the number of batch axes."""
        try:
            parts = spaces.split(self.space, actions)
            if not self._is_ragged:
                return [np.asarray(part) for part in parts]
            return [
                np.asarray(part) if spaces.is_array(leaf) else ragged.encode(leaf, part, depth)
                for leaf, part in zip(spaces.leaves(self.space), parts, strict=True)
            ]
        except UsageError:
            raise
        except (TypeError, ValueError, LookupError, RuntimeError) as error:
            raise UsageTypeError(
                f"These actions are no batch of {self.space} ({error!r:.200}). Pass arrays on the "
                "CPU, nested like the space."
            ) from None

    def check(self, parts: list[np.ndarray], batch: tuple[int, ...]) -> list[np.ndarray]:
        """Validate one array per leaf, and return them in the dtypes that the env will get."""
        if len(parts) != len(self._leaves):
            raise UsageError(f"Expected {len(self._leaves)} action arrays, got {len(parts)}.")
        if len(parts) == 1 and self._is_valid_discrete_batch(parts[0], batch):
            return [parts[0].astype(self.space.dtype, copy=False)]
        checked = []
        for part, (shape, dtype, bounds, takes_floats) in zip(parts, self._leaves, strict=True):
            if shape is None:  # A ragged leaf: bytes, padded to the batch's longest value.
                fits = part.shape[:-1] == batch and part.dtype == dtype
                if not fits or part.shape[-1] < ragged.MIN_BYTES:
                    raise UsageError(f"Expected a batch of {batch} actions of {self.space}.")
                checked.append(part)
                continue
            if part.shape != batch + shape:
                raise UsageError(
                    f"Expected actions shaped {batch + shape}, got {part.shape}. Pass one action "
                    f"of {self.space} per env."
                )
            if part.dtype.kind not in "fiub" and part.size:
                raise UsageTypeError(
                    f"Actions of {self.space} cannot be {part.dtype}. Convert them to {dtype}."
                )
            # Floats keep their precision, so that the env computes exactly what it would in the
            # trainer's own process.
            if part.dtype.kind == "f" and takes_floats:
                checked.append(part if part.dtype in DTYPE_NAMES else part.astype(np.float64))
                continue
            if part.dtype.kind == "f" and np.count_nonzero(bad := part != np.trunc(part)):
                raise UsageTypeError(
                    f"Actions of {self.space} must be whole numbers, not {part[bad][0]}. Round "
                    f"them, or convert them to {dtype}."
                )
            if bounds and np.count_nonzero(bad := (part < bounds[0]) | (part > bounds[1])):
                where = tuple(np.argwhere(bad)[0].tolist())
                raise UsageError(
                    f"The action {part[where]} at position {where[0]} is outside {self.space}. "
                    "Draw actions from single_action_space."
                )
            checked.append(part.astype(dtype, copy=False))
        return checked


def _range(leaf: spaces.Space) -> tuple[Any, Any] | None:
    """Return a leaf's lowest and highest valid value, or None for a Box of floats or bools."""
    if isinstance(leaf, gym_spaces.Discrete):
        return int(leaf.start), int(leaf.start) + int(leaf.n) - 1
    if isinstance(leaf, gym_spaces.MultiDiscrete):
        return leaf.start, leaf.start + leaf.nvec - 1
    if isinstance(leaf, gym_spaces.MultiBinary):
        return 0, 1
    if np.dtype(leaf.dtype).kind in "iu":  # Converting to the leaf's dtype must not overflow.
        limit = np.iinfo(str(leaf.dtype))
        return limit.min, limit.max
    return None
