"""On a private server, an env is as reachable as in AsyncVectorEnv. A daemon loads no pickle."""

import dataclasses
import logging
import multiprocessing
import os
import signal
import threading

import gymnasium
import numpy as np
import pytest
from daemon_tools import python
from gymnasium.wrappers import NormalizeObservation

import envwire
from envwire.protocol import messages as m
from envwire.system.processes import pickles
from envwire.workers.backends.catalog import Catalog
from envwire.workers.env_group import EnvGroup


@pytest.mark.filterwarnings("ignore::envwire.FaultWarning")
def test_attributes_calls_and_infos_carry_objects(make):
    @dataclasses.dataclass
    class Report:
        made = 0  # A pickle of the class must not set this back, on either side.
        value: object

    class Reporting(NormalizeObservation):
        def step(self, action):
            Report.made += 1
            return *super().step(action)[:4], {"report": Report(Report.made)}

        def wrap(self, *values, **named):
            return Report((values, named))

    pool = make(lambda: Reporting(gymnasium.make("CartPole-v1")), 2, address=None, seed=[0, 0])
    pool.reset()
    assert pool.get_attr("spec")[0].id == "CartPole-v1"
    assert pool.step([0, 0])[4]["report"].tolist() == [Report(1)] * 2
    assert pool.call("wrap", {1}, by=Report(2))[0] == Report((({1},), {"by": Report(2)}))
    statistics = pool.get_attr("obs_rms")[0]
    statistics.mean += 100
    pool.set_attr("obs_rms", statistics)
    statistics.mean += 100  # The journal keeps what was sent.
    os.kill(pool.worker_pids[0], signal.SIGKILL)
    obs, *_, info = pool.step([1, 1])
    assert np.array_equal(*obs)
    assert (obs < 0).all()
    assert (info["report"].tolist(), Report.made) == ([Report(2)] * 2, 0)
    snapshot = pool.clone_state([0])[0].to_bytes()
    assert b"cloudpickle" not in snapshot
    assert np.array_equal(pool.restore_state(envwire.Snapshot.from_bytes(snapshot))[0], obs)
    with pytest.raises(envwire.UsageError, match="pickle refuses"):
        pool.set_attr("lock", threading.Lock())


def test_a_daemon_loads_no_pickle_even_if_asked_to():
    request = m.Open(envs=[m.EnvSpec(kind="gym", name="CartPole-v1")], objects=True)
    group = EnvGroup(request, Catalog(envs=("CartPole-v1",), attributes=("gravity", "spec")), 0)
    with pytest.raises(envwire.Error, match="private server takes pickles"):
        group.handle(m.SetAttr(envs=[0], name="gravity", values=[pickles.dump(1.0)]))
    with pytest.raises(envwire.Error, match="private server takes pickles"):
        group.handle(m.Call(envs=[0], name="gravity", kwargs={"a": pickles.dump(1.0)}))
    assert type(group.handle(m.Call(envs=[0], name="spec")).values[0]) is not type(pickles.dump(1))


def test_an_env_can_use_the_trainers_manager(make):
    with multiprocessing.get_context("spawn").Manager() as manager:
        queue = manager.Queue()
        make(lambda: (queue.put("made"), gymnasium.make("CartPole-v1"))[1], address=None).close()
        assert queue.get_nowait() == "made"


def test_an_envs_log_records_reach_the_trainers_handlers(make, caplog):
    def factory():
        log = logging.getLogger("game.rules")
        log.debug("too fine")
        log.info("100%% of %s\n", object, extra={"level": 3})
        try:
            raise KeyError("wall")
        except KeyError:
            log.exception("x" * 300_000)
        return gymnasium.make("CartPole-v1")

    with caplog.at_level(logging.INFO, logger="game"):
        make(factory, address=None).close()
    first, second = [record for record in caplog.records if record.name == "game.rules"]
    assert (first.getMessage(), first.level) == ("100% of <class 'object'>\n", 3)
    assert first.process != os.getpid()
    assert "KeyError: 'wall'" in second.exc_text


def test_a_breakpoint_names_the_way_to_a_prompt(make, monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    with pytest.raises(envwire.WorkerError, match=r"no terminal.*Run `envwire worker"):
        make(lambda: breakpoint(), address=None)


PACKAGE = """
import logging, gymnasium
from gymnasium.envs.classic_control import CartPoleEnv
log = logging.getLogger("poles")
log.addHandler(logging.StreamHandler())
class Pole(CartPoleEnv):
    def __init__(self):
        super().__init__()
        log.warning("made")
gymnasium.register("Pole-v0", "poles:Pole")
"""


def test_a_package_that_registers_and_logs_prints_nothing_twice(tmp_path, monkeypatch):
    (tmp_path / "poles.py").write_text(PACKAGE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert python("-c", "import poles, envwire; envwire.make('Pole-v0').close()").stderr == "made\n"
