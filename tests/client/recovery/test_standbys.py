"""A worker's checkpoint is a fork of itself: what that shares, needs and leaves behind."""

import functools
import mmap
import multiprocessing
import os
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

import gymnasium
import hidden_state
import numpy as np
import psutil
import pytest
from daemon_tools import is_running, python
from helpers import SUPPORT, assert_same, play, wait_until
from hidden_state import Hidden

import envwire
from envwire.client.inspection import workers_of
from envwire.client.recovery import pace
from envwire.server.keygen import write_key_pair
from envwire.testing import server_process

pytestmark = pytest.mark.filterwarnings("ignore::envwire.FaultWarning")


@pytest.fixture
def checkpoints_often(monkeypatch):
    monkeypatch.setattr("envwire.client.recovery.journal.Journal.count", lambda *_: True)


def kill(pool, how=signal.SIGKILL):
    os.kill(pool.worker_pids[0], how)


def only_a_fork_restores():
    return Hidden([hidden_state.generator_function])


def test_standbys_follow_each_other_and_leak_nothing(make):
    pool = make(only_a_fork_restores, address=None, seed=0, step_timeout_s=1)
    calm = make(only_a_fork_restores, address=None, seed=0)
    assert_same(pool.reset(), calm.reset())
    held = []
    for number in range(12):
        kill(pool, signal.SIGSTOP if number == 5 else signal.SIGKILL)
        assert_same(play(pool, [[1]] * 3), play(calm, [[1]] * 3))
        worker = psutil.Process(pool.worker_pids[0])
        shared = [each for each in worker.memory_maps(grouped=False) if "memfd" in each.path]
        held.append((worker.num_fds(), len(shared)))
    assert held[-1] == held[1]
    server = psutil.Process(workers_of(pool)[0].server.welcome.pid)

    def running():
        return [each.pid for each in server.children(recursive=True) if is_running(each.pid)]

    wait_until(lambda: len(running()) == 3)  # The template, the worker and one standby.
    left = running()
    pool.close()
    assert not any(map(is_running, left))


def test_workers_that_die_together_each_find_their_standby(make, checkpoints_often):
    pool = make(only_a_fork_restores, 4, address=None, seed=[0] * 4)
    pool.reset()
    play(pool, [[1] * 4] * 70)
    for pid in pool.worker_pids[1:]:
        os.kill(pid, signal.SIGKILL)
    for obs, *_, info in play(pool, [[1] * 4] * 9):
        assert (obs == obs[0]).all()
        assert not info["error_code"].any()


class Fading(Hidden):
    render_mode = "rgb_array"

    def render(self):
        self.secret += 1
        return np.full((1, 1, 3), self.secret, np.uint8)


def test_what_rendering_has_changed_survives_a_kill(make):
    pool = make(lambda: Fading([]), address=None)
    pool.reset()
    pool.render(), pool.render()
    kill(pool)
    assert pool.render()[0].max() == 3


@pytest.mark.parametrize("with_keys", [False, True])
def test_a_daemon_has_standbys_too(monkeypatch, checkpoints_often, tmp_path, with_keys):
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT), prepend=os.pathsep)
    flags, keys = ["--import", "hidden_state", "--allow", "Opaque-v0"], {}
    if with_keys:  # The thread that checks them must not pass for one of the env's.
        server, client = (write_key_pair(tmp_path / name) for name in ("server", "client"))
        flags += ["--key", str(server[1]), "--allow-client", str(client[0])]
        keys = {"key": client[1], "server_key": server[0]}
    with (
        server_process(*flags, bind="tcp://127.0.0.1:0") as daemon,
        envwire.make("Opaque-v0", 2, address=daemon.address, seed=[0, 0], **keys) as pool,
    ):
        pool.reset()
        for _ in range(3):
            kill(pool)
            for obs, *_, info in play(pool, [[1, 1]] * 9):
                assert (obs[0].tolist(), info["error_code"].any()) == (obs[1].tolist(), False)


class Files(gymnasium.Wrapper):
    """Takes its rewards from a file, and logs its steps to another."""

    def __init__(self, folder, thread=False):
        super().__init__(Hidden([], thread=thread))
        self.source = open(folder / "rewards", "rb", buffering=0)  # noqa: SIM115
        self.log, self.steps = open(folder / "steps.log", "w", buffering=1), 0  # noqa: SIM115

    def step(self, action):
        self.steps += 1
        print(self.steps, file=self.log)
        obs, _, *rest = super().step(action)
        return obs, self.source.read(1)[0], *rest


@pytest.mark.parametrize("thread", [False, True])
def test_nothing_that_an_env_has_written_is_lost(make, tmp_path, thread):
    (tmp_path / "rewards").write_bytes(bytes(range(1, 100)))
    pool = make(functools.partial(Files, tmp_path, thread), address=None, seed=0)
    pool.reset()
    rewards = [step[1][0] for step in play(pool, [[0]] * 20)]
    written = (tmp_path / "steps.log").read_text()
    kill(pool)
    rewards += [step[1][0] for step in play(pool, [[0]] * 20)]
    kept = tmp_path / ("before-restart-1.steps.log" if thread else "steps.log")
    assert kept.read_text().startswith(written)
    rewards = [each for each in rewards if each]  # A reset has none.
    assert rewards == list(range(1, len(rewards) + 1))


OBSTACLES = {
    "a thread": lambda: threading.Thread(target=time.sleep, args=(60,), daemon=True).start(),
    "a child process": lambda: subprocess.Popen(["sleep", "60"]),
    "socket": socket.socketpair,
    "pipe": os.pipe,
    "shared memory": lambda: mmap.mmap(-1, 4096),
}


def test_an_env_that_a_fork_would_break_gets_none(make):
    def factory(name):
        env = only_a_fork_restores()
        env.thing = OBSTACLES[name]()
        return env

    pool = make([functools.partial(factory, name) for name in OBSTACLES], address=None)
    pool.reset()
    for worker, name in zip(workers_of(pool), OBSTACLES, strict=True):
        assert f"the env has {name}" in worker.no_standby


class WithChildren(gymnasium.Wrapper):
    def __init__(self, farewell=os.devnull):
        super().__init__(Hidden([]))
        forked = multiprocessing.get_context("fork").Process(target=time.sleep, args=(90,))
        forked.start()
        script = f"trap 'echo bye >{farewell}; exit' TERM; echo; sleep 90 & wait"
        tidy = subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE)
        tidy.stdout.readline()
        apart = subprocess.Popen(["sleep", "90"], start_new_session=True)
        self.pids = [forked.pid, tidy.pid, apart.pid]


def test_an_envs_children_end_with_their_worker_and_delay_no_recovery(make, tmp_path):
    pool = make(functools.partial(WithChildren, tmp_path / "farewell"), address=None)
    pool.reset()
    (first,) = pool.get_attr("pids")
    kill(pool)
    with pytest.warns(envwire.FaultWarning, match="killed by SIGKILL"):
        pool.step([0])
    assert not any(map(is_running, first[:2]))
    assert (tmp_path / "farewell").read_text() == "bye\n"
    server = psutil.Process(workers_of(pool)[0].server.welcome.pid)
    left = [each.pid for each in server.children(recursive=True)]
    assert first[2] in left
    pool.close()
    assert not any(map(is_running, left))


def test_shared_memory_that_was_made_for_a_child_goes_with_it(make):
    paths = {name: Path(f"/dev/shm/envwire-test-{os.getpid()}-{name}") for name in ("old", "new")}

    def factory():
        env = Hidden([])
        paths["new"].write_bytes(b"x")
        env.memory = [np.memmap(path, mode="r+") for path in paths.values()]
        multiprocessing.get_context("fork").Process(target=time.sleep, args=(90,)).start()
        return env

    paths["old"].write_bytes(b"the user's")
    try:
        pool = make(factory, address=None)
        pool.reset()
        kill(pool)
        wait_until(lambda: not paths["new"].exists())
        assert paths["old"].read_bytes() == b"the user's"
    finally:
        for path in paths.values():
            path.unlink(missing_ok=True)


@pytest.mark.parametrize("victim", ["owner", "server", "template"])
def test_no_standby_and_no_child_outlives_a_kill(victim):
    program = f"""
import os, subprocess, envwire, gymnasium, psutil
def with_child():
    env = gymnasium.make("CartPole-v1")
    env.child = subprocess.Popen(["sleep", "90"], stdout=subprocess.DEVNULL)
    return env
pool = envwire.make([with_child, lambda: gymnasium.make("CartPole-v1")])
pool.reset()
owner = psutil.Process()
server, = owner.children()
template, = server.children()
print(*(each.pid for each in template.children(recursive=True)), flush=True)
{victim}.kill()
os._exit(0)
"""
    pids = python("-c", program).stdout.split()
    assert len(pids) == 4  # Two workers, a child and a standby.
    wait_until(lambda: not any(map(is_running, pids)))


def test_checkpoints_are_as_far_apart_as_their_cost_asks(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(pace.time, "monotonic", lambda: now[0])

    class Server:
        welcome = type("Welcome", (), {"cores": 2})

    paced, server = pace.Pace(), Server()
    for worker in range(8):
        paced.note_cost(worker, server, 0.005)
    rounds = []
    for now[0] in (3.9, 4.1, 8.0, 8.2):  # Eight take 20 ms on two cores.
        rounds.append(paced.round())
    assert rounds == [0, 1, 1, 2]
