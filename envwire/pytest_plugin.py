"""pytest fixtures, which pytest discovers once envwire is installed. See docs/testing.md.

Every pytest session loads this module, so each fixture imports what it needs only when it is used.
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
    """The address of one daemon for the whole session. It serves Atari games and the mock."""
    from envwire.testing import server_process

    with server_process() as daemon:
        yield daemon.address


@pytest.fixture
def envwire_make(request: pytest.FixtureRequest) -> Iterator[Callable[..., Pool]]:
    """`envwire.make`, with `envwire_server` as the default `address`.

    The pools that it makes are closed after the test.
    """
    from envwire.factory import make

    with contextlib.ExitStack() as pools:

        def make_pool(*args: Any, **kwargs: Any) -> Pool:
            if "address" not in kwargs:
                kwargs["address"] = request.getfixturevalue("envwire_server")
            return pools.enter_context(make(*args, **kwargs))

        yield make_pool


@pytest.fixture
def envwire_worker() -> Iterator[Callable[..., str]]:
    """A function `(env="mock", *, process=False, bind=None)` that starts a worker.

    The function returns the worker's address. The worker runs in a thread unless `process` is set,
    and stops after the test.
    """
    from envwire.testing import worker_process, worker_thread

    with contextlib.ExitStack() as workers:

        def start(env: str = "mock", *, process: bool = False, bind: str | None = None) -> str:
            if process:
                return workers.enter_context(worker_process(env, bind=bind)).address
            return workers.enter_context(worker_thread(env, bind=bind))

        yield start
