import contextlib
import copy
import signal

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

# A shell starts background jobs with SIGINT ignored, and their children inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

SERVED = ("atari", "mock", "CartPole-v1", "Pendulum-v1", "Taxi-v4")
ALLOW = [word for env in SERVED for word in ("--allow", env)] + ["--allow-attribute", "note"]

# Each file goes whole to one of two workers. These go first, so that neither ends up alone with
# a long one. `PYTEST_FLAGS=--durations=50` shows which belong here.
LONG_FILES = [
    "test_learners",
    "test_emulators",
    "test_bench",
    "test_ranks",
    "test_programs",
    "test_translating",
    "test_against_ale",
    "test_faults",
    "test_steppers",
    "test_random_programs",
    "test_balancing",
    "test_hidden_state",
    "test_recovery",
    "test_interrupts",
    "test_like_dummy_vec_env",
    "test_like_sync_vector_env",
    "test_ray",
    "test_recording",
    "test_replay_command",
    "test_replay_buffer",
    "test_train_command",
    "test_self_play_command",
    "test_snapshots",
    "test_pixels",
    "test_docs",
    "test_atari_reference",
    "test_leftovers",
    "test_compliance",
    "test_daemon",
    "test_security",
    "test_train",
    "test_gpu",
    "test_moving",
    "test_sb3_adapter",
    "test_envpool_adapter",
    "test_torchrl_adapter",
    "test_network",
    "test_planner",
    "test_same_bytes",
]


def pytest_collection_modifyitems(items):
    ranks = {name: rank for rank, name in enumerate(LONG_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


@pytest.fixture
def own_registry(monkeypatch):
    """Undo `compat.ale.register()`, after which other tests would compare envwire with itself."""
    import ale_py  # noqa: F401 (It registers its ids.)
    import gymnasium

    for id, spec in list(gymnasium.registry.items()):
        monkeypatch.setitem(gymnasium.registry, id, copy.copy(spec))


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
