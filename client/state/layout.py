"""The shape of a pool's results, and arrays of the caller's to receive them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from envwire.protocol import checks


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    """What every reset and step writes.

    obs: "native", or "int16" to narrow integer observations, clamped.
    legal: "none", "mask", "ids" (packed, with offsets) or "ids_meta" (also the env's metadata).
    debug: adds a 64-bit fingerprint of each env's state.
    """

    obs: str = "native"
    legal: str = "none"
    debug: bool = False

    def __post_init__(self) -> None:
        checks.choice("Layout's obs", self.obs, ("native", "int16"))
        checks.choice("Layout's legal", self.legal, ("none", "mask", "ids", "ids_meta"))
        checks.flag("Layout's debug", self.debug)


@dataclass(slots=True, kw_only=True)
class Buffers:
    """Arrays for `out=`, with one row per env returned. `pool.buffers()` makes a full set.

    You own them; the pool writes them only during a call. It supplies what you leave as None.
    """

    layout: Layout | None = None  # None: the pool's own.
    obs: Any = None  # Nested like the observation space.
    reward: np.ndarray | None = None  # float64 or float32
    terminated: np.ndarray | None = None
    truncated: np.ndarray | None = None
    error_code: np.ndarray | None = None
    legal_mask: np.ndarray | None = None  # bool (rows, actions)
    legal_ids: np.ndarray | None = None  # int32 (rows * actions,)
    legal_offsets: np.ndarray | None = None  # int32 (rows + 1,)
    legal_meta: np.ndarray | None = None  # int32 (rows * actions, metadata size)
    fingerprint: np.ndarray | None = None  # uint64
