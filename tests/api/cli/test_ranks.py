"""Training on several ranks: shared weights, Ctrl-C under torchrun, resuming, a dead launcher."""

import json
import os
import signal
import subprocess
import sys
from unittest import mock

import pytest
import torch
from daemon_tools import children_of, is_running
from helpers import SUPPORT, assert_same, wait_until

import envwire
from envwire import training
from envwire.trainer.runs.checkpoint import read_checkpoint

SMALL = ["--num-envs=4", "--rollout-steps=4", "--hidden-size=8", "--epochs=1", "--no-anneal"]
ON_CPU = ["--device=cpu", "--threads=1"]
SELF_PLAY = ["mock", "-o", "seats=2", "-o", "episode_length=5", "--self-play", "--freeze-every=2"]
SELF_PLAY += [*SMALL, "--normalize-obs", "--target-kl=0.01", "--swap-every=1"]
CAPTURED = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def environment():
    return os.environ | {"GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def interrupted(ipc, runs):
    """The exit status and output of `envwire train --ranks=2 --out=parts`, ended by Ctrl-C."""
    command = [sys.executable, "-m", "envwire", "train", *SELF_PLAY, *ON_CPU, "--address", ipc]
    command += ["--ranks=2", "--out", runs / "parts", f"--total-steps={10**9}"]
    with subprocess.Popen(command, env=environment(), start_new_session=True, **CAPTURED) as train:
        try:
            log = runs / "parts" / "progress.csv"
            wait_until(lambda: train.poll() or log.exists(), 200)
            wait_until(lambda: train.poll() or log.read_text().count("\n") > 3)
            os.killpg(train.pid, signal.SIGINT)  # As a terminal does.
            out, err = train.communicate(timeout=100)
        finally:
            train.kill()
    return train.returncode, out, err


@pytest.fixture(scope="module")
def finished(ipc, runs, interrupted):
    """Resumes "parts", and trains "whole" and "cartpole", on two ranks. Returns the output."""
    more = f"--total-steps={read_checkpoint(runs / 'parts').counters.steps + 200}"
    commands = [
        ["--resume=parts", more],
        [*SELF_PLAY, "--out=whole", more],
        ["CartPole-v1", *SMALL, "--out=cartpole", "--total-steps=96"],
    ]
    words = json.dumps([["train", *each, *ON_CPU, "--address", ipc] for each in commands])
    script = [sys.executable, SUPPORT / "forked_ranks.py", words]
    done = subprocess.run(script, cwd=runs, env=environment(), **CAPTURED)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_ctrl_c_saves_two_ranks_and_exits_cleanly(interrupted):
    code, out, err = interrupted
    assert (code, "Traceback" in err, out.count("Saved")) == (0, False, 1), err


def test_self_play_on_two_ranks_resumes_exactly(runs, finished):
    saved = read_checkpoint(runs / "parts")
    assert_same(saved.arrays, read_checkpoint(runs / "whole").arrays)
    assert saved.arrays["envs"].tobytes() != saved.arrays["rank1/envs"].tobytes()
    assert saved.counters.games > 0


def test_two_gloo_ranks_share_weights_and_have_their_own_envs(runs, finished):
    assert finished.count("envwire eval cartpole") == 1
    saved = read_checkpoint(runs / "cartpole")
    assert (saved.counters.updates, saved.counters.steps) == (3, 96)
    for rank in range(2):
        for name, weights in torch.load(runs / f"cartpole/weights{rank}.pt").items():
            assert_same(weights.numpy(), saved.arrays[f"agent/{name}"])
    assert saved.arrays["agent/value.bias"].all()  # It began as 0.
    envs = {saved.arrays[f"rank{r}/env{env}"].tobytes() for r in range(2) for env in range(4)}
    assert len(envs) == 8


def test_a_run_resumes_only_with_as_many_ranks(ipc, runs, finished):
    arguments = None, {"address": ipc}, {"total_steps": 999, "device": "cpu"}
    with pytest.raises(envwire.UsageError, match="world size of 2"):
        training.train(*arguments, resume=runs / "cartpole")
    training.train(*arguments, resume=runs / "cartpole", launch=(launcher := mock.Mock(ranks=2)))
    launcher.run.assert_called_once()


def test_a_rank_saves_and_ends_if_its_launcher_is_killed_also_on_the_posix_back_end(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("ENVWIRE_PORTABLE", "1")
    flags = ["train", "mock", *ON_CPU, *SMALL, "--out", str(tmp_path), f"--total-steps={10**9}"]
    script = "from envwire.trainer.runs.hardware import launch\n"
    script += f"launch.RankLauncher(1, {flags}).run()"
    with subprocess.Popen([sys.executable, "-c", script]) as launcher:
        wait_until(lambda: launcher.poll() or (tmp_path / "progress.csv").exists(), 200)
        family = [launcher.pid]
        for pid in family:
            family += children_of(pid)
        launcher.kill()
    try:
        wait_until(lambda: not any(map(is_running, family)))
    finally:
        for pid in filter(is_running, family):
            os.kill(pid, signal.SIGKILL)
    assert read_checkpoint(tmp_path).counters.updates > 0
