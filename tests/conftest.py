import contextlib

import pytest
from hypothesis import HealthCheck, settings

import envwire
from envwire.testing import server_process

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

SERVED = ("atari", "mock", "CartPole-v1", "Pendulum-v1", "Taxi-v4")
ALLOW = [word for env in SERVED for word in ("--allow", env)]


@pytest.fixture(scope="session")
def ipc():
    """The address of a warm daemon: a pool on it starts far sooner than a private one."""
    with server_process(*ALLOW) as daemon:
        yield daemon.address


@pytest.fixture(scope="session")
def tcp():
    with server_process(*ALLOW, bind="tcp://127.0.0.1:0") as daemon:
        yield daemon.address


@pytest.fixture
def make(ipc):
    """`envwire.make` on the warm daemon, closed after the test. address=None is private."""
    with contextlib.ExitStack() as pools:
        yield lambda *args, **kwargs: pools.enter_context(
            envwire.make(*args, **{"address": ipc} | kwargs)
        )
