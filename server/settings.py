"""A server's settings. docs/daemons.md explains the command-line flag for each."""

from __future__ import annotations

from dataclasses import dataclass, field

from envwire.protocol import checks, limits
from envwire.protocol.addresses import Address
from envwire.protocol.errors import UsageError
from envwire.protocol.keys import Keys
from envwire.workers import binding
from envwire.workers.backends.catalog import Catalog


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerSettings:
    address: Address | None = None  # None: a socket in the server's own private folder.
    catalog: Catalog = field(default_factory=Catalog)
    keys: Keys | None = None
    insecure: bool = False
    worker_ports: range | None = None
    max_envs: int = 1024
    max_sessions: int = 64
    max_worker_memory_mib: int = 2048  # 0: no limit.
    metrics: Address | None = None
    drain_timeout_s: float = 30.0
    # For a private server: the pid of the process that started it. The server ends when that
    # process dies or sends Close.
    owner: int | None = None

    def __post_init__(self) -> None:
        checks.integer("--max-envs", self.max_envs, 1, 4 * limits.MAX_ENVS_PER_POOL)
        checks.integer("--max-sessions", self.max_sessions, 1, 1024)
        checks.number("--drain-timeout", self.drain_timeout_s, 0, 7 * 86400)
        if checks.integer("--max-worker-memory", self.max_worker_memory_mib, 0, 2**30):
            checks.integer("--max-worker-memory, unless 0,", self.max_worker_memory_mib, 64, 2**30)
        if self.worker_ports is not None and not (self.address and self.address.host):
            raise UsageError("--worker-ports is for TCP. Pass --bind tcp://HOST:PORT with it.")

    @property
    def worker_memory_bytes(self) -> int | None:
        return self.max_worker_memory_mib << 20 or None

    def check_exposure(self, bound: Address) -> None:
        """Refuse to listen for other hosts without keys, unless the operator passed --insecure."""
        if not (binding.is_local(bound) or self.keys or self.insecure):
            raise UsageError(
                f"{bound} is open to other hosts. Pass --key and --allow-client (`envwire keygen` "
                "makes keys), or --insecure to serve anybody who can connect."
            )
