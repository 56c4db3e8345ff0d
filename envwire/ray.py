"""Runs one pool across the nodes of a Ray cluster.

Ray's only job is to start one server on each node, and to restart a server that dies. Steps go
directly between the pool and its workers over ZeroMQ.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, cast

import zmq

from envwire import factory
from envwire.client.build import ServerProvider
from envwire.client.pool import Pool
from envwire.client.state.settings import PoolSettings
from envwire.client.transport.servers import ServerConnection
from envwire.env_specs import EnvName
from envwire.protocol import checks
from envwire.protocol import messages as m
from envwire.protocol.addresses import Address
from envwire.protocol.errors import BusyError, ConnectError, Error, UsageError, UsageTypeError
from envwire.protocol.keys import Keys
from envwire.server.private import PrivateServer
from envwire.system.extras import require

__all__ = ["make"]
log = logging.getLogger("envwire.client")

_START_TIMEOUT_S = 120.0
_RETRY_TIMEOUT_S = 1.0  # For locating a server during a recovery, which retries by itself.
_RELEASE_TIMEOUT_S = 3.0  # For Ray to count a stopped actor's CPUs as free.


def make(
    env: EnvName | Sequence[EnvName],
    num_envs: int | None = None,
    *,
    cpus_per_node: int | None = None,
    **options: Any,
) -> Pool:
    """Make a pool whose workers run across the Ray cluster that `ray.init` has joined.

    One actor on each node runs a server for this pool alone, and reserves the node's free CPUs. In
    total the actors reserve no more CPUs than there are envs. Closing the pool frees them. [Many
    machines](clusters.md#ray) has an example.

    Args:
        env: As for `envwire.make`. A callable's module, or a ROM's path, must exist on every node.
        num_envs: The number of envs in the whole pool.
        cpus_per_node: The most CPUs to reserve on one node. By default there is no such limit.
        **options: Keywords for `envwire.make`, except `address`, `key` and `server_key`.

    Returns:
        The pool. Its envs are divided among the nodes in proportion to the reserved CPUs.

    Raises:
        UsageError: Ray is not initialized, or an argument is invalid.
        BusyError: No node has a free CPU.
        ConnectError: Ray could not start a server.
    """
    require("ray", "envwire.ray", "ray")
    import ray

    if given := sorted(options.keys() & {"address", "key", "server_key"}):
        raise UsageTypeError(f"On Ray the addresses and keys are made for you. Leave out {given}.")
    if cpus_per_node is not None:
        cpus_per_node = checks.integer("cpus_per_node", cpus_per_node, 1, 2**20)
    if not ray.is_initialized():  # Ray would quietly start a cluster of one node.
        raise UsageError("Join a Ray cluster first, as with ray.init(address='auto').")
    return factory.make(env, num_envs, address=_Cluster(cpus_per_node), **options)


class _Cluster(ServerProvider):
    """Passed to `envwire.make` as its `address`. Starts and connects to a server on each node."""

    def __init__(self, cpus_per_node: int | None) -> None:
        self._cpus_per_node, self._session = cpus_per_node, _session()
        self._reserved = 0  # The CPUs of all actors.
        self._cleanup, self._lock, self._is_closed = contextlib.ExitStack(), threading.Lock(), False
        self._seen_nodes: set[str] = set()

    def start(
        self, factories: dict[str, bytes], settings: PoolSettings, cleanup: contextlib.ExitStack
    ) -> list[ServerConnection]:
        plan = plan_cpus(_free_cpus(), settings.num_envs, self._cpus_per_node)
        if not plan:
            raise BusyError(
                "No node of the Ray cluster has a free CPU. Add nodes, or close the pools and "
                "actors that hold them; `ray status` shows which."
            )
        public, secret = zmq.curve_keypair()
        self._factories, self._keys, self._settings = factories, Keys(public, secret, ()), settings
        self._old_nodes = _node_ids()
        cleanup.callback(self._close)
        return self._start_on(plan)

    def start_more(self) -> list[ServerConnection]:
        """Start servers on the nodes that joined after the pool was made.

        A node is taken only at the second call that sees it. By then, Ray has had time to restart a
        lost actor there.
        """
        if self._is_closed or _session() != self._session:
            return []
        free = {node: cpus for node, cpus in _free_cpus().items() if node not in self._old_nodes}
        seen, self._seen_nodes = self._seen_nodes, set(free)
        room = {node: cpus for node, cpus in free.items() if node in seen}
        plan = plan_cpus(room, self._settings.num_envs - self._reserved, self._cpus_per_node)
        self._old_nodes.update(room)
        try:
            return self._start_on(plan)
        except Error as error:
            log.warning("A node that has joined the cluster stays unused. %s", error)
            return []

    def _start_on(self, plan: dict[str, int]) -> list[ServerConnection]:
        """Start a server on each node of the plan. If one fails, or the pool closes, stop them."""
        with contextlib.ExitStack() as started:
            actors, timeout_s = [], self._settings.connect_timeout_s
            for node, cpus in plan.items():  # Start all actors before waiting for any.
                actors.append(_Actor(node, cpus, self._factories, self._keys))
                started.callback(actors[-1].stop)
            servers: list[ServerConnection] = []
            for actor in actors:
                servers.append(_ActorServer(actor, lambda: self._reserved, timeout_s))
                started.callback(servers[-1].close)
            with self._lock:
                if self._is_closed:
                    return []
                self._reserved += sum(plan.values())
                self._cleanup.push(started.pop_all())
        return servers

    def _close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._cleanup.close()


def _node_ids() -> set[str]:
    import ray

    return {node["NodeID"] for node in ray.nodes()}  # type: ignore[no-untyped-call]


def plan_cpus(free: dict[str, int], envs: int, most: int | None) -> dict[str, int]:
    """Decide how many CPUs to reserve on each node, given the `free` CPUs of each.

    CPUs are taken round-robin, starting with the node that has most free, until there is one per
    env or none is left. No node gives more than `most`.
    """
    room = {node: min(free[node], most or envs) for node in sorted(free, key=lambda n: -free[n])}
    plan: dict[str, int] = {}
    for taken in range(1, max(room.values(), default=0) + 1):
        nodes = [node for node in room if room[node] >= taken][:envs]
        plan.update(dict.fromkeys(nodes, taken))
        envs -= len(nodes)
    return plan


def _free_cpus() -> dict[str, int]:
    # This is a developer API. Ray's public calls give only totals, or need the dashboard.
    from ray._private.state import available_resources_per_node

    found = available_resources_per_node()  # type: ignore[no-untyped-call]
    return {node: int(resources.get("CPU", 0)) for node, resources in found.items()}


def _session() -> tuple[str, str] | None:
    """Identify the current Ray session, which lasts from `ray.init` to `ray.shutdown`.

    An actor's handle is valid only within the session that created it.
    """
    import ray

    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_job_id(), context.get_node_id()


class EnvwireServer:
    """The Ray actor that runs one node's server. The server ends when the actor does.

    The actor generates the server's key pair, so the secret key never leaves the node.
    """

    def __init__(self, factories: dict[str, bytes], client_key: bytes) -> None:
        import ray

        self._public, secret = zmq.curve_keypair()
        bind = Address(host=ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]
        self._server = PrivateServer(factories, bind, Keys(self._public, secret, (client_key,)))

    def locate(self) -> tuple[Address, bytes, str]:
        """Return the server's address, its public key, and the id of its node."""
        import ray

        return self._server.address(), self._public, ray.get_runtime_context().get_node_id()


class _Actor:
    """The client's handle on one `EnvwireServer` actor, with the keys for connecting to it."""

    def __init__(self, node: str, cpus: int, factories: dict[str, bytes], keys: Keys) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self.cpus, self.keys = cpus, keys
        self._node, self._session = node, _session()
        # With `soft`, Ray may restart the actor elsewhere if this node is lost.
        strategy = NodeAffinitySchedulingStrategy(node, soft=True)
        actor_class = cast(Any, ray.remote(EnvwireServer)).options(
            num_cpus=cpus, max_restarts=-1, max_task_retries=-1, scheduling_strategy=strategy
        )
        self._handle = actor_class.remote(factories, keys.public)
        self._pending_locate = self._handle.locate.remote()
        self._timeout_s = _START_TIMEOUT_S

    def address(self) -> Address:
        """Return the address of the actor's server, and make `self.keys` trust that server's key.

        The address and the key both change when Ray restarts the actor.
        """
        import ray

        timeout_s, self._timeout_s = self._timeout_s, _RETRY_TIMEOUT_S
        if _session() != self._session:
            raise Error("The pool's servers ended with ray.shutdown(). Make a new pool.")
        pending, self._pending_locate = self._pending_locate or self._handle.locate.remote(), None
        try:
            found: tuple[Address, bytes, str] = ray.get(pending, timeout=timeout_s)
        except ray.exceptions.GetTimeoutError:
            self._pending_locate = pending
            raise ConnectError(
                f"Ray has no running server with {self.cpus} CPUs for this pool. See `ray status`, "
                "and add nodes or lower cpus_per_node."
            ) from None
        except ray.exceptions.RayError as error:
            raise ConnectError(
                f"Ray could not start a server. Is envwire installed on every node?\n{error}"
            ) from None
        self.keys, self._node = dataclasses.replace(self.keys, trusted=(found[1],)), found[2]
        return found[0]

    def stop(self) -> None:
        """Kill the actor, and wait briefly until Ray counts its CPUs as free."""
        import ray

        handle, self._handle = self._handle, None
        if handle is None or _session() != self._session:
            return
        before, deadline = _free_cpus(), time.monotonic() + _RELEASE_TIMEOUT_S
        ray.kill(handle)
        # Ray's count of free CPUs lags. Wait for it, or the next pool would reserve too few.
        while self._node in before and _free_cpus() == before and time.monotonic() < deadline:
            time.sleep(0.02)


class _ActorServer(ServerConnection):
    """A connection to an actor's server. It locates the server again at each reconnect."""

    def __init__(self, actor: _Actor, cpus_of_pool: Callable[[], int], timeout_s: float) -> None:
        self._actor, self._cpus_of_pool = actor, cpus_of_pool
        super().__init__(actor, None, timeout_s)

    def grace_s(self) -> float:
        """Return how long to wait for a lost server before its envs move elsewhere.

        While the cluster still has as many CPUs as the pool reserved, Ray can restart the actor, so
        only the pool's `reconnect_timeout_s` limits the wait. Otherwise waiting is pointless.
        """
        import ray

        resources = ray.cluster_resources() if ray.is_initialized() else {}
        return math.inf if resources.get("CPU", 0) >= self._cpus_of_pool() else 0.0

    def _locate(self) -> tuple[Address, Keys | None]:
        return self._actor.address(), self._actor.keys

    def _greet(self) -> m.Welcome:
        """Report the reserved CPUs as the server's cores, in place of the whole node's."""
        return dataclasses.replace(super()._greet(), cores=self._actor.cpus)
