"""`Layout` chooses which arrays a pool returns. `Buffers` lets the caller supply those arrays."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from envwire.client.state.type_aliases import ObsBatch
from envwire.protocol import checks


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    """Chooses the dtype of observations, and the extra arrays that each step and reset returns.

    Pass one as `make(..., layout=)` for every call, or in `Buffers` for a single call. The extra
    arrays are keys of `info` and fields of `Buffers`. See docs/output.md.

    Args:
        obs: `"native"` keeps the observation space's dtype. `"int16"` narrows integer observations.
            Values that do not fit are clamped, and counted in `pool.counters()["overflows"]`.
        legal: The form of the legal actions. `"none"` returns none. `"mask"` returns `legal_mask`.
            `"ids"` returns `legal_ids` and `legal_offsets`. `"ids_meta"` returns those two and
            `legal_meta`.
        debug: Whether to return `fingerprint`, a hash of each env's state.

    Raises:
        UsageError: A field has a value that is not listed here.

    Examples:
        >>> import envwire
        >>> with envwire.make("Taxi-v4", 2, layout=envwire.Layout(legal="mask")) as pool:
        ...     obs, info = pool.reset()
        >>> info["legal_mask"].shape
        (2, 6)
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
    """Your own arrays, for a pool to write results to through the `out` argument.

    `pool.buffers()` allocates a full set. Each array must be writable and C-contiguous, and `n`
    below is the number of envs that the call returns. The pool writes the arrays only during a
    call. For a field that is None it uses an array of its own, which the next call overwrites.

    Args:
        layout: Which arrays the call writes. None means the pool's own layout.
        obs: Observations with `n` rows, nested like the observation space.
        reward: float64 or float32, shaped `(n,)`.
        terminated: bool, shaped `(n,)`.
        truncated: bool, shaped `(n,)`.
        error_code: uint8, shaped `(n,)`: 0, or the `ErrorCode` of a fault.
        legal_mask: bool, shaped `(n, actions)`: whether each action is legal.
        legal_ids: int32, shaped `(n * actions,)`: the legal actions of all rows, packed at the
            start. Row `i` may play `legal_ids[legal_offsets[i]:legal_offsets[i + 1]]`.
        legal_offsets: int32, shaped `(n + 1,)`.
        legal_meta: int32, shaped `(n * actions, metadata size)`: the env's metadata for each entry
            of `legal_ids`.
        fingerprint: uint64, shaped `(n,)`. Equal states have equal fingerprints, in any env of any
            process.

    Examples:
        >>> import envwire, numpy as np
        >>> out = envwire.Buffers(reward=np.zeros(2, np.float32))
        >>> with envwire.make("pong", num_envs=2) as pool:
        ...     obs, info = pool.reset()
        ...     obs, reward, terminated, truncated, info = pool.step([0, 0], out=out)
        >>> reward is out.reward
        True
    """

    layout: Layout | None = None
    obs: ObsBatch = None
    reward: np.ndarray | None = None
    terminated: np.ndarray | None = None
    truncated: np.ndarray | None = None
    error_code: np.ndarray | None = None
    legal_mask: np.ndarray | None = None
    legal_ids: np.ndarray | None = None
    legal_offsets: np.ndarray | None = None
    legal_meta: np.ndarray | None = None
    fingerprint: np.ndarray | None = None


Out: TypeAlias = Buffers | ObsBatch | None  # The `out` argument of a pool's methods.
