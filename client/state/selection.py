"""Validates the env indices, masks and seeds that users pass, before a call changes anything."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from envwire.client.state.env_state import Index
from envwire.protocol import checks, limits
from envwire.protocol.errors import UsageError, UsageTypeError


class Selection:
    """The distinct envs that a call is about, in the caller's order and in ascending order.

    Workers are addressed in ascending order, and results are returned in the caller's order.

    Attributes:
        given: The slots in the caller's order.
        ascending: The slots, sorted.
        slots: `ascending`, converted to a list.
        order: The permutation that sorts: `given[order]` is `ascending`.
        batch_rows: Each env's row in a batch of results, in ascending order of envs. It is `order`,
            unless a multi-agent pool has replaced it by each env's first row.
        at: Indexes a whole-pool array in ascending order.
        rows: Indexes a whole-pool array in the caller's order.
        is_all: Whether these are all the pool's envs, in ascending order.
    """

    def __init__(self, given: np.ndarray, count: int) -> None:
        self.given, self.count = given, len(given)
        self.order = self.batch_rows = np.argsort(given)
        self.ascending = given[self.order]
        self.slots: list[int] = self.ascending.tolist()
        self.in_order = self.slots == given.tolist()
        # A slice is faster: numpy returns a view for it, and a copy for an index array.
        contiguous = len(given) > 0 and self.slots[-1] - self.slots[0] + 1 == len(given)
        self.at: Index = slice(self.slots[0], self.slots[-1] + 1) if contiguous else self.ascending
        self.rows: Index = self.at if self.in_order else given
        self.is_all = len(given) == count and self.in_order

    def __len__(self) -> int:
        return self.count

    def sort(self, items: list[Any]) -> list[Any]:
        """Reorder one item per env from the caller's order to ascending order."""
        return [items[position] for position in self.order.tolist()]


def by_indices(indices: Any, count: int) -> Selection:
    """Select the envs with these indices, from a pool of `count` envs."""
    given = as_array("Env indices", sorted(indices) if isinstance(indices, set) else indices)
    if given.size and given.dtype.kind not in "iu":
        hint = " For a mask, use reset_done or np.flatnonzero(mask)." * (given.dtype.kind == "b")
        raise UsageTypeError(f"Env indices must be integers, not {given.dtype}.{hint}")
    if given.ndim > 1:
        raise UsageError(f"Env indices must be a flat list, not shaped {given.shape}.")
    listed = given.reshape(-1).tolist()
    if listed and not 0 <= min(listed) <= max(listed) < count:
        bad = min(listed) if min(listed) < 0 else max(listed)
        raise UsageError(f"There is no env {bad}. Indices go from 0 to {count - 1}.")
    if len(set(listed)) != len(listed):
        raise UsageError(f"Env indices must not repeat: {listed!r:.200}. Name each env once.")
    return Selection(np.array(listed, np.int64), count)


def by_mask(mask: Any, count: int) -> Selection:
    """Select the envs whose flag is set, from a pool of `count` envs."""
    given = as_array("A mask", mask)
    if given.dtype != np.bool_:
        raise UsageTypeError(
            f"A mask must be bool, not {given.dtype}. Use reset_indices for indices."
        )
    if given.shape != (count,):
        raise UsageError(f"A mask must be shaped ({count},), one flag per env, not {given.shape}.")
    return Selection(np.flatnonzero(given), count)


def seeds_for(seed: Any, count: int) -> list[int | None]:
    """Return a seed or None per env, given None, a list, or one seed (env i gets seed + i)."""
    if seed is None:
        return [None] * count
    if isinstance(seed, numbers.Integral):
        first = checks.integer("seed", seed, 0, limits.MAX_SEED)
        return [(first + offset) % (limits.MAX_SEED + 1) for offset in range(count)]
    # Not `np.asarray`, which turns a list with seeds of 2**63 or more into floats.
    seeds = seed.tolist() if hasattr(seed, "tolist") else seed
    if not isinstance(seeds, list | tuple | range):
        raise UsageTypeError(f"Seeds must be an integer or a list of integers, not {seed!r:.80}.")
    if len(seeds) != count:
        raise UsageError(f"Got {len(seeds)} seeds for {count} envs. Pass one for each.")
    return [s if s is None else checks.integer("A seed", s, 0, limits.MAX_SEED) for s in seeds]


def as_array(what: str, value: Any) -> np.ndarray:
    """Convert a user's argument to an array. The error message calls the argument `what`."""
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageTypeError(f"{what} must be an array or a flat list ({error}).") from None
