"""The public functions for shared-memory batches, which `envwire.trainer.batches` implements."""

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
    """Start a collector process that steps a pool, and read its results from shared memory.

    Args:
        env: The env to run, as for `envwire.make`.
        num_envs: The number of envs, as for `envwire.make`.
        groups: The number of equal parts in which the envs step, from 1 to 64. It must divide
            `num_envs`. While you compute one group's actions, the other groups are stepping.
        slots: How many batches the shared ring buffer holds, up to 65,536. By default two per
            group.
        timeout_s: The longest wait for any message from the collector.
        **options: Further keywords for `envwire.make`. `autoreset_mode` must stay `"NextStep"`.

    Returns:
        The consumer's end of the connection. Closing it stops the collector and its pool.

    Raises:
        UsageError: An argument is invalid, or cannot be pickled for the collector.
        ConnectError: The collector died, or did not start within `timeout_s`.

    Example:
        ```python
        import envwire

        with envwire.open_batches("CartPole-v1", num_envs=4) as batches:
            for _ in range(10):
                with batches.take() as batch:
                    obs = batch.arrays().obs  # Shaped (2, 4): one of the two groups.
                    batches.send(batch.group, (obs[:, 2] > 0).astype(int))
        ```
    """
    if env is not None and options.get("address") is None:
        env = _with_portable_ids(env)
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
    """Act as the collector in this process: reset `pool`, and serve it to one consumer.

    The call returns when the consumer closes. Steps may then still be in flight, so `reset()` the
    whole pool before you use it again. See `attach_batches` for an example.

    Args:
        pool: The pool to step. Its `autoreset_mode` must be `"NextStep"`, the default.
        address: The unix socket to listen at, as `"ipc://PATH"` or a path.
        groups: The number of equal parts in which the envs step, as for `open_batches`.
        slots: How many batches the shared ring buffer holds, as for `open_batches`.
        timeout_s: How long to wait for a consumer to attach.

    Raises:
        UsageError: An argument is invalid.
        ConnectError: No consumer attached in time, or the consumer died.
    """
    serving.serve(binding.claimed, pool, address, groups, slots, timeout_s)


def attach_batches(
    address: str | os.PathLike[str], *, connect_timeout_s: float = 10.0, timeout_s: float = 600.0
) -> Batches:
    """Connect to a process of the same user on this host that runs `serve_batches`.

    Args:
        address: The address that was passed to `serve_batches`.
        connect_timeout_s: How long to wait for a collector to appear at `address`.
        timeout_s: The longest wait for any later message from the collector.

    Returns:
        The consumer's end of the connection. Closing it makes `serve_batches` return.

    Raises:
        UsageError: `address` is not a unix socket, or a timeout is invalid.
        ConnectError: No collector accepted the connection in time.
        VersionMismatchError: The collector runs an incompatible version of envwire.

    Example:
        ```python
        import threading

        import envwire

        with envwire.make("CartPole-v1", 4) as pool:
            # The collector would normally be another process.
            collector = threading.Thread(target=envwire.serve_batches, args=(pool, "ipc://ring"))
            collector.start()
            with envwire.attach_batches("ipc://ring") as batches:
                print(batches.take().arrays().obs.shape)
            collector.join()
        ```
    """
    return serving.attach(address, connect_timeout_s, timeout_s)


def main() -> None:
    """Run the collector. This is the entry point of the process that `open_batches` starts."""
    from envwire.factory import make  # Imported here, since the consumer does not need it.

    process.run_collector(make)


def _with_portable_ids(env: Any) -> Any:
    """Replace Gymnasium ids that only this process has registered by callables that make them."""
    specs, factories = read_envs(env, None, private=True)
    listed = env if isinstance(env, list | tuple) else [env]
    return [
        cloudpickle.loads(factories[spec.name])
        if spec.kind == "callable" and isinstance(given, str)
        else given
        for given, spec in zip(listed, specs, strict=True)
    ]
