"""Several ranks under torchrun, with self-play and with Ctrl-C."""

import os
import signal
import subprocess
import sys

import pytest
from daemon_tools import children_of, is_running
from helpers import assert_same, wait_until

from envwire.trainer.runs.checkpoint import read_checkpoint

SMALL = ["--num-envs=4", "--rollout-steps=4", "--hidden-size=8", "--epochs=1", "--no-anneal"]
HERE = ["--ranks=2", "--device=cpu", "--threads=1"]


@pytest.fixture
def train(ipc, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return [sys.executable, "-m", "envwire", "train", *HERE, "--address", ipc]


def test_ctrl_c_saves_self_play_on_two_ranks_cleanly_and_it_goes_on_exactly(train, tmp_path):
    parts, whole = tmp_path / "parts", tmp_path / "whole"
    game = ["mock", "-o", "seats=2", "-o", "episode_length=5", "--self-play", "--freeze-every=2"]
    flags = [*game, *SMALL, "--normalize-obs", "--target-kl=0.01", "--swap-every=1"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*train, *flags, "--out", parts, f"--total-steps={10**9}"]
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            log = parts / "progress.csv"
            wait_until(lambda: process.poll() or (log.exists() and log.read_text().count("\n") > 3))
            os.killpg(process.pid, signal.SIGINT)  # As a terminal does.
            out, err = process.communicate(timeout=100)
        finally:
            process.kill()
    assert (process.returncode, "Traceback" in err, out.count("Saved")) == (0, False, 1), err

    more = f"--total-steps={read_checkpoint(parts).counters.steps + 200}"
    subprocess.run([*train, "--resume", parts, more], check=True)
    subprocess.run([*train, *flags, "--out", whole, more], check=True)
    saved = read_checkpoint(parts)
    assert_same(saved.arrays, read_checkpoint(whole).arrays)
    assert saved.arrays["envs"].tobytes() != saved.arrays["rank1/envs"].tobytes()
    assert saved.counters.games > 0


def test_a_rank_saves_and_ends_if_its_launcher_is_killed_also_on_the_posix_back_end(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("ENVWIRE_PORTABLE", "1")
    flags = ["train", "mock", *HERE[1:], *SMALL, "--out", str(tmp_path), f"--total-steps={10**9}"]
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
