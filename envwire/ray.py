"""One pool over the nodes of a Ray cluster.

Ray places and restarts one server on each node. Steps go straight to the workers over ZeroMQ.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from typing import Any, cast

import zmq

from envwire import factory
from envwire.client.build import ServerProvider
from envwire.client.pool import Pool
from envwire.client.state.settings import PoolSettings
from envwire.client.transport.servers import ServerConnection
from envwire.protocol import checks
from envwire.protocol import messages as m
from envwire.protocol.addresses import Address
from envwire.protocol.errors import BusyError, ConnectError, Error, UsageError, UsageTypeError
from envwire.protocol.keys import Keys
from envwire.server.private import PrivateServer
from envwire.system.extras import require

__all__ = ["make"]

_START_TIMEOUT_S = 120.0
_ANSWER_S = 1.0  # During a recovery, which asks again.
_RELEASE_S = 3.0


def make(
    env: Any, num_envs: int | None = None, *, cpus_per_node: int | None = None, **options: Any
) -> Pool:
    """Return a pool that spans the cluster that `ray.init` has joined.

    It reserves the free CPUs of each node, but at most `cpus_per_node`, and no more in all than
    there are envs. The other arguments are those of `envwire.make`, without addresses and keys.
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
    def __init__(self, cpus_per_node: int | None) -> None:
        self._cpus_per_node = cpus_per_node

    def start(
        self, factories: dict[str, bytes], settings: PoolSettings, cleanup: contextlib.ExitStack
    ) -> list[ServerConnection]:
        plan = reservations(_free_cpus(), settings.num_envs, self._cpus_per_node)
        if not plan:
            raise BusyError(
                "No node of the Ray cluster has a free CPU. Add nodes, or close the pools and "
                "actors that hold them; `ray status` shows which."
            )
        public, secret = zmq.curve_keypair()
        actors = []
        for node, cpus in plan.items():  # All start at once, before any is waited for.
            actors.append(_Actor(node, cpus, factories, Keys(public, secret, ())))
            cleanup.callback(actors[-1].stop)
        servers: list[ServerConnection] = []
        for actor in actors:
            servers.append(_ActorServer(actor, sum(plan.values()), settings.connect_timeout_s))
            cleanup.callback(servers[-1].close)
        return servers


def reservations(free: dict[str, int], envs: int, most: int | None) -> dict[str, int]:
    """Deal out one CPU for each env, a node at a time, until envs or CPUs run out."""
    room = {node: min(free[node], most or envs) for node in sorted(free, key=lambda n: -free[n])}
    plan: dict[str, int] = {}
    for taken in range(1, max(room.values(), default=0) + 1):
        nodes = [node for node in room if room[node] >= taken][:envs]
        plan.update(dict.fromkeys(nodes, taken))
        envs -= len(nodes)
    return plan


def _free_cpus() -> dict[str, int]:
    # A developer API of Ray's. Its public calls give only totals, or need the dashboard.
    from ray._private.state import available_resources_per_node

    found = available_resources_per_node()  # type: ignore[no-untyped-call]
    return {node: int(resources.get("CPU", 0)) for node, resources in found.items()}


def _session() -> tuple[str, str] | None:
    """Name the span from `ray.init` to `ray.shutdown`, outside which an actor's handle is void."""
    import ray

    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_job_id(), context.get_node_id()


class EnvwireServer:
    """The actor. Its server ends with it, and the server's secret key never leaves the node."""

    def __init__(self, factories: dict[str, bytes], client_key: bytes) -> None:
        import ray

        self._public, secret = zmq.curve_keypair()
        bind = Address(host=ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]
        self._server = PrivateServer(factories, bind, Keys(self._public, secret, (client_key,)))

    def locate(self) -> tuple[Address, bytes]:
        return self._server.address(), self._public


class _Actor:
    """The pool's handle on one `EnvwireServer`."""

    def __init__(self, node: str, cpus: int, factories: dict[str, bytes], keys: Keys) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self.cpus, self.keys = cpus, keys
        self._node, self._session = node, _session()
        self._handle = (
            cast(Any, ray.remote(EnvwireServer))
            .options(
                num_cpus=cpus,
                max_restarts=-1,
                max_task_retries=-1,
                # Soft: once its node is gone, any other with room will do.
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=True),
            )
            .remote(factories, keys.public)
        )
        self._asked = self._handle.locate.remote()
        self._timeout_s = _START_TIMEOUT_S

    def address(self) -> Address:
        """Return where the server listens, and have `keys` trust it."""
        import ray

        timeout_s, self._timeout_s = self._timeout_s, _ANSWER_S
        if _session() != self._session:
            raise Error("The pool's servers ended with ray.shutdown(). Make a new pool.")
        asked, self._asked = self._asked or self._handle.locate.remote(), None
        try:
            found: tuple[Address, bytes] = ray.get(asked, timeout=timeout_s)
        except ray.exceptions.GetTimeoutError:
            self._asked = asked
            raise ConnectError(
                f"Ray has no running server with {self.cpus} CPUs for this pool. See `ray status`, "
                "and add nodes or lower cpus_per_node."
            ) from None
        except ray.exceptions.RayError as error:
            raise ConnectError(
                f"Ray could not start a server. Is envwire installed on every node?\n{error}"
            ) from None
        self.keys = dataclasses.replace(self.keys, trusted=(found[1],))
        return found[0]

    def stop(self) -> None:
        import ray

        handle, self._handle = self._handle, None
        if handle is None or _session() != self._session:
            return
        before, deadline = _free_cpus(), time.monotonic() + _RELEASE_S
        ray.kill(handle)
        # Ray's count lags, and the next pool would go by it.
        while self._node in before and _free_cpus() == before and time.monotonic() < deadline:
            time.sleep(0.02)


class _ActorServer(ServerConnection):
    def __init__(self, actor: _Actor, cpus_of_pool: int, timeout_s: float) -> None:
        self._actor, self._cpus_of_pool = actor, cpus_of_pool
        super().__init__(actor, None, timeout_s)

    def grace_s(self) -> float:
        """Wait for as long as the cluster is large enough for Ray to restart the actor."""
        import ray

        resources = ray.cluster_resources() if ray.is_initialized() else {}
        return math.inf if resources.get("CPU", 0) >= self._cpus_of_pool else 0.0

    def _locate(self) -> tuple[Address, Keys | None]:
        return self._actor.address(), self._actor.keys

    def _greet(self) -> m.Welcome:
        return dataclasses.replace(super()._greet(), cores=self._actor.cpus)
