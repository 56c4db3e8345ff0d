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
    """Which envs a worker may host, and for which client."""

    catalog: Catalog
    max_envs: int = limits.MAX_ENVS_PER_WORKER
    keys: Keys | None = None
    # The session token from the server. Empty for a standalone worker, which serves any client.
    session: bytes = b""
    env: m.EnvSpec | None = None  # The env that a standalone worker offers.
    env_id: str | None = None  # See `Welcome.env_id`.
    standbys: Standbys | None = None  # Only a server's workers have them, and only on Linux.
    spin_s: float = 0.0  # How long to busy-poll for the next request.
    # The numbers of steps and of errors so far, for the server's status.
    counters: np.ndarray = field(default_factory=lambda: np.zeros(2, np.int64))
