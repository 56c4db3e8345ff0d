"""Fixtures that pytest finds by itself once envwire is installed. See docs/testing.md.

Every pytest run loads this module, so all else is imported by the fixture that needs it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from envwire.client.pool import Pool


@pytest.fixture(scope="session")
def envwire_server() -> Iterator[str]:
    """The address of one daemon for the whole run. It serves the Atari games and the mock."""
    from envwire.testing import server_process

    with server_process() as daemon:
        yield daemon.address


@pytest.fixture
def envwire_make(request: pytest.FixtureRequest) -> Iterator[Callable[..., Pool]]:
    """`envwire.make` on `envwire_server` unless given an address. Pools close after the test."""
    from envwire.factory import make

    with contextlib.ExitStack() as pools:

        def make_pool(*args: Any, **kwargs: Any) -> Pool:
            if "address" not in kwargs:
                kwargs["address"] = request.getfixturevalue("envwire_server")
            return pools.enter_context(make(*args, **kwargs))

        yield make_pool


@pytest.fixture
def envwire_worker() -> Iterator[Callable[..., str]]:
    """`envwire_worker(env="mock", process=False, bind=None)`: the address of a new worker."""
    from envwire.testing import worker_process, worker_thread

    with contextlib.ExitStack() as workers:

        def start(env: str = "mock", *, process: bool = False, bind: str | None = None) -> str:
            if process:
                return workers.enter_context(worker_process(env, bind=bind)).address
            return workers.enter_context(worker_thread(env, bind=bind))

        yield start
