"""Divides a pool's envs among servers and workers. Each worker has a range of slots."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from envwire.client.state.settings import PoolSettings
from envwire.client.transport.servers import ServerConnection
from envwire.client.transport.worker_handle import WorkerHandle
from envwire.protocol import limits
from envwire.protocol import messages as m
from envwire.protocol.errors import UsageError


class Share(NamedTuple):
    """One worker's part of a plan. The slots follow from the sizes of the workers before it."""

    server: ServerConnection
    envs: int
    threads: int = 1


@dataclasses.dataclass(slots=True)
class Packing:
    """Plans a pool's workers, and creates their handles.

    Attributes:
        request: An Open request for all of the pool's envs.
        uses_threads: Whether "auto" packs envs into workers with several threads, which steal each
            other's work. Otherwise there is a worker for each core.
    """

    request: m.Open
    settings: PoolSettings
    uses_threads: bool

    def plan(self, servers: Sequence[ServerConnection]) -> list[Share]:
        """Divide the envs in proportion to the servers' cores."""
        if (count := len(self.request.envs)) < len(servers):
            raise UsageError(f"{count} envs cannot use {len(servers)} addresses. Raise num_envs.")
        shares = zip(servers, apportion(count, [*map(cores_of, servers)]), strict=True)
        return [each for server, envs in shares for each in self._workers_on(server, envs)]

    def _workers_on(self, server: ServerConnection, count: int) -> list[Share]:
        size, cores = self.settings.envs_per_worker, min(cores_of(server), count)
        if not server.is_server:
            return [Share(server, count)]
        if isinstance(size, int):
            return [Share(server, min(size, count - start)) for start in range(0, count, size)]
        if self.uses_threads:
            workers = math.ceil(max(cores / limits.MAX_THREADS_PER_WORKER, count / _MAX_ENVS))
            threads = apportion(max(cores, workers), [1] * workers)
            while max(sizes := apportion(count, threads)) > _MAX_ENVS:
                threads = apportion(max(cores, len(threads) + 1), [1] * (len(threads) + 1))
            return [Share(server, *each) for each in zip(sizes, threads, strict=True)]
        workers = cores * math.ceil(count / cores / _MAX_ENVS)  # As many on each core.
        return [Share(server, envs) for envs in apportion(count, [1] * workers)]

    def workers(self, plan: list[Share]) -> list[WorkerHandle]:
        """Return a handle for each part of a plan. No process is started."""
        specs, handles = iter(self.request.envs), []
        for server, envs, threads in plan:
            request = dataclasses.replace(self.request, envs=list(itertools.islice(specs, envs)))
            request.threads = threads if threads > 1 else None
            request.objects = (server.is_own and request.envs[0].kind not in m.ATARI_KINDS) or None
            handles.append(WorkerHandle(server, request, self.settings.step_timeout_s))
        return handles


_MAX_ENVS = limits.MAX_ENVS_PER_WORKER


def cores_of(server: ServerConnection) -> int:
    return max(1, server.welcome.cores) if server.is_server else 1


def apportion(count: int, weights: Sequence[float]) -> list[int]:
    """Divide `count` items in proportion to the weights, with at least one item for each.

    Each item goes where it leaves the fewest items per weight.
    """
    spare, total = count - len(weights), sum(weights)
    shares = [max(int(spare * weight / total), 1) for weight in weights]  # The bulk of them.
    for _ in range(count - sum(shares)):
        shares[min(range(len(shares)), key=lambda at: (shares[at] + 1) / weights[at])] += 1
    return shares
