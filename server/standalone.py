"""`envwire worker`: one worker that clients connect to directly, without a server."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Iterator

from envwire.protocol import limits
from envwire.protocol.addresses import Address
from envwire.protocol.errors import UsageError
from envwire.protocol.messages import Open
from envwire.server.settings import ServerSettings
from envwire.system.folders import socket_folder
from envwire.workers import binding
from envwire.workers.backends import names
from envwire.workers.config import WorkerConfig
from envwire.workers.loop import Worker

log = logging.getLogger("envwire.worker")


@contextlib.contextmanager
def standalone_worker(env: str, settings: ServerSettings) -> Iterator[tuple[Worker, Address]]:
    """Yield a listening worker for `env`, and its address. The caller must `run` it."""
    spec = names.resolve(env)
    if spec.name == "atari":
        raise UsageError("A worker hosts one game. Name it, or use `envwire serve` for all.")
    catalog = dataclasses.replace(settings.catalog, envs=(env,))
    catalog.build(spec, Open(envs=[spec]), 0).close()  # Fail now, not at the first client.
    config = WorkerConfig(
        catalog=catalog,
        max_envs=min(settings.max_envs, limits.MAX_ENVS_PER_WORKER),
        keys=settings.keys,
        env=spec,
        env_id=env if names.settings_of_id(env) else None,
    )
    with contextlib.ExitStack() as cleanup:
        wanted = settings.address or Address(
            path=f"{cleanup.enter_context(socket_folder())}/worker"
        )
        server, address = cleanup.enter_context(binding.claimed(wanted))
        settings.check_exposure(address)
        worker = Worker(server, address, config)
        log.info("Hosting %s at %s", spec.name, address)
        yield worker, address
