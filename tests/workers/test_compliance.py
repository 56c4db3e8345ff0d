"""The compliance suite against every back end, and against workers that break one rule each."""

import inspect
import struct
from typing import ClassVar

import bare_worker
import gymnasium
import numpy as np
import pytest
from bare_worker import BareWorker, serving
from gymnasium import spaces

import envwire
from envwire.protocol.errors import SnapshotError
from envwire.testing import ConsoleCompliance, WorkerCompliance, worker_process, worker_thread
from envwire.testing.probe import connect_probe
from envwire.workers.backends.atari_backend import AtariBackend

LOOPBACK = "tcp://127.0.0.1:0"
pytestmark = pytest.mark.filterwarnings("ignore:.*without specifying any render mode")


class Drift(envwire.CloneableEnv):
    """Nested spaces and a native clone."""

    observation_space = spaces.Dict(
        place=spaces.Box(-np.inf, np.inf, (2,), np.float64), coins=spaces.MultiBinary(3)
    )
    action_space = spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([2, 3])])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.normal(size=2)
        return self.observe(), {}

    def step(self, action):
        self.place = self.place + action[0] * action[1]
        return self.observe(), self.place[0], False, False, {"far": abs(self.place).max()}

    def observe(self):
        return {"place": self.place, "coins": self.np_random.integers(2, size=3, dtype=np.int8)}

    def render(self):
        return None

    def clone_state(self):
        return struct.pack("<2d", *self.place)

    def restore_state(self, state):
        self.place = np.array(struct.unpack("<2d", state))


@pytest.fixture(scope="module", autouse=True)
def registered():
    gymnasium.register("Drift-v0", Drift, max_episode_steps=10)
    yield
    del gymnasium.registry["Drift-v0"]


@pytest.fixture(scope="class")
def worker_address(request):
    """Each class below says where its worker runs, and may bind it to TCP."""
    env, place, bind = request.cls.env, request.cls.place, getattr(request.cls, "bind", None)
    if place == "thread":
        with worker_thread(env, bind=bind) as address:
            yield address
    elif place == "process":
        with worker_process(env, bind=bind) as daemon:
            yield daemon.address
    elif place == "outside":
        with serving(BareWorker()) as address:
            yield address
    else:
        yield request.getfixturevalue("tcp" if bind else "ipc")


class TestAtariOverSharedMemory(ConsoleCompliance):
    env, place = "breakout", "server"


class TestAtariOverTcp(ConsoleCompliance):
    env, place, bind = "berzerk", "server", LOOPBACK


class TestMockInAThread(ConsoleCompliance):
    env, place = "mock", "thread"


class TestMockInAProcessOverTcp(ConsoleCompliance):
    env, place, bind = "mock", "process", LOOPBACK
    options: ClassVar = {"episode_length": 30, "lives": [2, 2, 1], "echo": True}


class TestReplayWithMasksOverSharedMemory(WorkerCompliance):
    env, place = "Taxi-v4", "thread"


class TestReplayWithContinuousActionsOverTcp(WorkerCompliance):
    env, place, bind = "Pendulum-v1", "thread", LOOPBACK


class TestCloneableEnvOverSharedMemory(WorkerCompliance):
    env, place = "Drift-v0", "thread"


class TestCloneableEnvOverTcp(WorkerCompliance):
    env, place, bind = "Drift-v0", "thread", LOOPBACK


class TestWeissSim(WorkerCompliance):
    env, place = "weiss-sim", "thread"


class TestWorkerWrittenFromThePage(WorkerCompliance):
    place = "outside"

    def test_pool_plays_and_restores_on_it(self, worker_address):
        with envwire.make(address=worker_address, num_envs=2) as pool:
            assert pool.reset(seed=3)[0].tolist() == [3, 4]
            snapshots = pool.clone_state()
            assert pool.step([0, 1])[0].tolist() == [2, 5]
            assert pool.restore_state(snapshots[::-1])[0].tolist() == [4, 3]


def keeps(rule, address):
    """Run one test of the suite by hand."""
    test = getattr(ConsoleCompliance(), f"test_{rule}")
    needs = inspect.signature(test).parameters
    with connect_probe(address, None, {}, 60) as probe:
        try:
            if "worker" in needs:
                probe.open()
            test(probe, *[7] * ("turns" in needs))
        except (AssertionError, envwire.ProtocolError):
            return False
    return True


def remembers_its_past(self, env, seed):
    past = self.envs[env]
    BareWorker.reset(self, env, seed)
    self.envs[env][2] += past[1] if past else 0


def steps_the_first_env_too(self, env, move):
    for each in {0, env}:
        BareWorker.step(self, each, move)


def resets_while_it_checks_seeds(self, request):
    self.reset(request["envs"][0], 1)
    return BareWorker.on_Reset(self, request)


def rolls_out_one_step_short(self, request, dimensions):
    planned = BareWorker.moves(self, request, dimensions)
    return [(env, moves[: bare_worker.LENGTH - 1]) for env, moves in planned]


BREAKAGES = {
    "reply_echoes_the_generation_and_any_higher_id": (
        "answer",
        lambda self, header: BareWorker.answer(self, header) | {"generation": 0},
    ),
    "repeated_id_is_refused_and_not_applied": (
        "admit",
        lambda self, kind, token, gen, _: BareWorker.admit(
            self, kind, token, gen, self.last_id + 1
        ),
    ),
    "other_generation_is_refused_and_not_applied": (
        "admit",
        lambda self, kind, token, _, id: BareWorker.admit(self, kind, token, 0, id),
    ),
    "other_token_is_denied_and_not_applied": (
        "admit",
        lambda self, kind, _, generation, id: BareWorker.admit(self, kind, b"", generation, id),
    ),
    "fields_follow_from_the_spaces": (
        "on_Open",
        lambda self, request: BareWorker.on_Open(self, request) | {"row_bytes": 64},
    ),
    "seeded_reset_forgets_all_history": ("reset", remembers_its_past),
    "envs_that_are_not_listed_stay_as_they_are": ("step", steps_the_first_env_too),
    "ended_env_is_not_stepped_or_reset_unasked": ("running", lambda self, env: True),
    "bad_seeds_are_refused_before_any_env_is_reset": ("on_Reset", resets_while_it_checks_seeds),
    "restored_state_continues_alike_in_a_new_env": (
        "clone",
        lambda self, env: bare_worker.STATE.pack(b"walk", 0, *self.envs[env][1:]),
    ),
    "foreign_state_fails_for_that_env_only_and_harms_none": ("failures", lambda *_: {}),
    "rollout_equals_single_steps_up_to_the_episodes_end": ("moves", rolls_out_one_step_short),
}


@pytest.mark.parametrize("rule", BREAKAGES)
def test_suite_fails_a_worker_that_breaks(rule):
    with serving(BareWorker()) as address:
        assert keeps(rule, address)
    with serving(type("Broken", (BareWorker,), dict([BREAKAGES[rule]]))()) as address:
        assert not keeps(rule, address)


def test_suite_fails_a_console_that_is_harmed_by_a_state_it_refuses(envwire_worker, monkeypatch):
    rule, address = "foreign_state_fails_for_that_env_only_and_harms_none", envwire_worker()
    restore = AtariBackend.restore

    def restore_carelessly(self, state, seed):
        try:
            restore(self, state, seed)
        except SnapshotError:
            self._restart(fresh=False)
            raise

    assert keeps(rule, address)
    monkeypatch.setattr(AtariBackend, "restore", restore_carelessly)
    assert not keeps(rule, address)
