"""The settings of a worker process."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from envwire.protocol import limits
from envwire.protocol import messages as m
from envwire.protocol.keys import Keys
from envwire.workers.backends.catalog import Catalog
from envwire.workers.standby import Standbys


@dataclass(slots=True, kw_only=True)
class WorkerConfig:
    """What a worker may do, and for whom."""

    catalog: Catalog
    max_envs: int = limits.MAX_ENVS_PER_WORKER
    keys: Keys | None = None
    session: bytes = b""  # Set by a server. Without it the worker stands alone, for any client.
    env: m.EnvSpec | None = None  # What a worker that stands alone offers.
    env_id: str | None = None  # See `Welcome.env_id`.
    standbys: Standbys | None = None  # Only a server's workers have them, and only on Linux.
    spin_s: float = 0.0
    counters: np.ndarray = field(default_factory=lambda: np.zeros(2, np.int64))  # Steps, errors.
