"""The public ways to shared-memory batches. `envwire.trainer.batches` does the work."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import cloudpickle

from envwire.client.pool import Pool
from envwire.env_specs import EnvName, read_envs
from envwire.trainer.batches import process, serving
from envwire.trainer.batches.consumer import Batches
from envwire.workers import binding


def open_batches(
    env: EnvName | Sequence[EnvName] | None = None,
    num_envs: int | None = None,
    *,
    groups: int = 2,
    slots: int | None = None,
    timeout_s: float = 600.0,
    **options: Any,
) -> Batches:
    """Start a collector process that owns `make(env, num_envs, **options)`, and attach to it.

    The envs step in `groups` equal parts. The ring has `slots` batches, by default two a group.
    """
    if env is not None and options.get("address") is None:
        env = _portable(env)
    arguments = process.CollectorArguments(env, num_envs, options, groups, slots)
    return process.start_collector(main, arguments, timeout_s)


def serve_batches(
    pool: Pool,
    address: str | os.PathLike[str],
    *,
    groups: int = 2,
    slots: int | None = None,
    timeout_s: float = 600.0,
) -> None:
    """Be the collector: reset `pool` and serve it to the one consumer that attaches to `address`.

    Returns when the consumer closes. Raises ConnectError if it dies, or none comes in `timeout_s`.
    """
    serving.serve(binding.claimed, pool, address, groups, slots, timeout_s)


def attach_batches(
    address: str | os.PathLike[str], *, connect_timeout_s: float = 10.0, timeout_s: float = 600.0
) -> Batches:
    """Attach to a process on this host that runs `serve_batches`, waiting for it if need be."""
    return serving.attach(address, connect_timeout_s, timeout_s)


def main() -> None:
    """The process that `open_batches` starts."""
    from envwire.factory import make  # The consumer needs no server, so only this process loads it.

    process.run_collector(make)


def _portable(env: Any) -> Any:
    """Replace ids that only this process has registered by callables that make them."""
    specs, factories = read_envs(env, None, private=True)
    listed = env if isinstance(env, list | tuple) else [env]
    return [
        cloudpickle.loads(factories[spec.name])
        if spec.kind == "callable" and isinstance(given, str)
        else given
        for given, spec in zip(listed, specs, strict=True)
    ]
