"""Moves envs between workers, so that no host is left idle and none holds up the others.

A move restores the envs' states in new workers, and ends the old workers only once that has been
checked. So it changes no byte, and a move that fails changes nothing.
"""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable

from envwire.client.engine.engine import Engine
from envwire.client.recovery.packing import Packing, Share, apportion, cores_of
from envwire.client.transport.mailboxes import ClientMailbox
from envwire.client.transport.servers import ServerConnection
from envwire.protocol import limits
from envwire.protocol.errors import UsageError

log = logging.getLogger("envwire.client")

REVIEW_S = 2.0  # The time between reviews, and over which the workers' speeds are measured.
_PAUSE_PER_MOVE = 30  # After a move, the next review waits this many times the move's duration.
_PAUSE_AFTER_FAILURE_S = 60.0
_LEAST_GAIN = 1.2  # Envs move for speed only if a step would become this much faster,
_LEAST_BUSY = 0.3  # and the busiest worker works at least this share of the time.


class Balancer:
    """Reviews the division of the envs every few seconds, before a step.

    Args:
        engine: The pool's engine.
        packing: How its envs were divided.
        servers: Its servers. This list grows when one is added.
        find_servers: Starts and returns servers on hosts that have joined a cluster. It may block.

    Attributes:
        next_review: When `review` is next to be called, by `time.monotonic`.
    """

    def __init__(
        self,
        engine: Engine,
        packing: Packing,
        servers: list[ServerConnection],
        find_servers: Callable[[], list[ServerConnection]] | None,
    ) -> None:
        self._engine, self._packing, self.servers = engine, packing, servers
        self._find_servers = find_servers
        # Gymnasium envs in one process may share state, so their workers can only move as a whole.
        is_auto = engine.settings.envs_per_worker == "auto" and all(s.is_server for s in servers)
        self._may_regroup = is_auto and engine.workers[0].has_atari_envs
        is_needed = find_servers or len(servers) > 1 or (self._may_regroup and engine.workers[1:])
        self.next_review = time.monotonic() + REVIEW_S if is_needed else math.inf
        self._scout: threading.Thread | None = None
        self._offered: list[ServerConnection] = []  # Servers without envs that have answered.
        # Each mailbox's busy time and number of tasks, as they were at the last review.
        self._counters: dict[ClientMailbox, tuple[int, int]] = {}
        self._reviewed = time.monotonic()
        self._was_uneven = False  # Whether the last review found that a move would pay.

    def add(self, server: ServerConnection) -> None:
        """Give a further server its share of the envs, before the next step."""
        self.servers.append(server)
        self._offered.append(server)
        self.next_review = 0.0

    def review(self) -> None:
        began, workers = time.monotonic(), self._engine.workers
        self.next_review = began + REVIEW_S
        current = [Share(worker.server, len(worker.envs), worker.threads) for worker in workers]
        offered, self._offered = self._offered, []
        self.servers += [server for server in offered if server not in self.servers]
        plan = self._with_servers(current, offered) if offered else self._by_speed(current)
        if plan == current:
            self._look_for_servers(current)
            return
        kept = {(worker.server, worker.slots[0], len(worker.envs)): worker for worker in workers}
        try:
            planned = self._packing.workers(plan)
        except UsageError as error:  # A server lacks what these envs need.
            problem: str | None = str(error)
        else:
            new = [w for w in planned if not kept.pop((w.server, w.slots[0], len(w.envs)), None)]
            problem = self._engine.move(list(kept.values()), new)
        now = time.monotonic()
        pause_s = max(REVIEW_S, _PAUSE_PER_MOVE * (now - began))
        if problem is None:
            sizes = ", ".join(f"{share.envs} on {share.server.address}" for share in plan[:16])
            log.info("Moved envs in %.3f s. The workers now have %s.", now - began, sizes)
        else:
            log.warning("The envs stay where they are, though a move would be faster: %s", problem)
            pause_s = max(pause_s, _PAUSE_AFTER_FAILURE_S)
        self.next_review, self._counters = now + pause_s, {}

    # Hosts that have come back or were added

    def _look_for_servers(self, current: list[Share]) -> None:
        """Ask the servers that have no envs whether they are back. A thread does the waiting."""
        used = {share.server for share in current}
        idle = [server for server in self.servers if server.is_server and server not in used]
        threads = sum(share.threads for share in current)
        has_use = self._may_regroup or threads > sum(map(cores_of, used))
        if not (has_use and (idle or self._find_servers)) or (
            self._scout and self._scout.is_alive()
        ):
            return

        def scout() -> None:
            found = [server for server in idle if server.answers()]
            found += self._find_servers() if self._find_servers else []
            self._offered.extend(found)

        self._scout = threading.Thread(target=scout, name="envwire scout", daemon=True)
        self._scout.start()

    def _with_servers(self, current: list[Share], offered: list[ServerConnection]) -> list[Share]:
        """Return a plan that also uses the `offered` servers."""
        usable = {share.server for share in current}.union(offered)
        servers = [server for server in self.servers if server in usable]
        if self._may_regroup:
            return self._packing.plan(servers[: self._engine.count])
        # Move whole workers, one by one, for as long as that lowers the most workers per core.
        plan, load = list(current), Counter(share.server for share in current)
        servers = [server for server in servers if server.is_server]
        while True:
            fullest = max(servers, key=lambda server: load[server] / cores_of(server))
            emptiest = min(servers, key=lambda server: (load[server] + 1) / cores_of(server))
            most = load[fullest] / cores_of(fullest)
            if most <= max((load[emptiest] + 1) / cores_of(emptiest), 1):
                return plan
            index = max(at for at, share in enumerate(plan) if share.server is fullest)
            plan[index] = plan[index]._replace(server=emptiest)
            load.update({fullest: -1, emptiest: 1})

    # Slow hosts and slow games

    def _by_speed(self, current: list[Share]) -> list[Share]:
        """Return a plan in which all workers take equally long, if two reviews in a row ask."""
        mailboxes = [worker.mailbox for worker in self._engine.workers if worker.mailbox]
        before, elapsed_s = self._counters, time.monotonic() - self._reviewed
        self._counters = {
            m: (m.channel.mailbox.header[0].busy_ns, m.channel.posted) for m in mailboxes
        }
        self._reviewed += elapsed_s
        was_uneven, self._was_uneven = self._was_uneven, False
        if not (self._may_regroup and len(mailboxes) == len(current) and [*before] == mailboxes):
            return current
        busy_ns, tasks = ([self._counters[m][i] - before[m][i] for m in mailboxes] for i in (0, 1))
        if min(*busy_ns, *tasks) <= 0 or max(busy_ns) < _LEAST_BUSY * elapsed_s * 1e9:
            return current
        speeds = [count / spent for count, spent in zip(tasks, busy_ns, strict=True)]
        sizes = apportion(self._engine.count, speeds)
        plan = [share._replace(envs=size) for share, size in zip(current, sizes, strict=True)]
        now, then = (
            max(s.envs / v for s, v in zip(p, speeds, strict=True)) for p in (current, plan)
        )
        self._was_uneven = now >= _LEAST_GAIN * then and max(sizes) <= limits.MAX_ENVS_PER_WORKER
        return plan if was_uneven and self._was_uneven else current
