"""`envwire train` and `envwire eval` as people run them, and their checkpoints."""

import dataclasses
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import threaded_collector
from helpers import FIXTURES, assert_same, wait_until
from PIL import Image

import envwire
from envwire.cli import app
from envwire.trainer.runs.checkpoint import read_checkpoint

# envwire train CartPole-v1 --num-envs 4 --hidden-size 16 --rollout-steps 128 --total-steps 40000
#     --learning-rate 5e-3 --reward-scale 0.1
STORED = FIXTURES / "checkpoint-1.npz"
SMALL = ["--num-envs", "2", "--rollout-steps", "16", "--hidden-size", "8", "--epochs", "1"]
ON_CPU = ["--device", "cpu", "--threads", "1"]
collect_in_a_thread = threaded_collector.collect_in_a_thread


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs the command line in this process, and returns its status, output and error output."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["envwire", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            app.main()
        return stop.value.code, *capsys.readouterr()

    return run


def refused(result, words):
    code, out, err = result
    assert code
    assert (out, err.count("\n")) == ("", 1), err
    assert words in err
    return True


@pytest.mark.released_files
def test_the_stored_checkpoint_still_plays_well_and_resumes(command, ipc, tmp_path, recwarn):
    code, out, _ = command("eval", STORED, "--address", ipc, "--games", 4, "--greedy", "--json")
    result = json.loads(out)
    assert (code, len(result["returns"])) == (0, 4)
    assert result["mean"] > 150  # Random play scores 22.

    before = read_checkpoint(STORED).counters
    more = ["--total-steps", before.steps + 1, "--out", "a new $run"]
    code, out, _ = command("train", "--resume", STORED, "--address", ipc, *more, *ON_CPU)
    assert code == 0
    assert "envwire eval 'a new $run'" in out
    assert read_checkpoint(tmp_path / "a new $run").counters.updates == before.updates + 1
    assert not [each for each in recwarn if "new episodes" in str(each.message)]


@pytest.mark.released_files
def test_the_stored_checkpoint_of_format_2_does_too(command, ipc):
    """From --recipe fast --normalize-rewards --num-envs 4 --hidden-size 16 --total-steps 40000."""
    stored = FIXTURES / "checkpoint-2.npz"
    code, out, _ = command("eval", stored, "--address", ipc, "--games", 4, "--greedy", "--json")
    assert (code, json.loads(out)["mean"] > 150) == (0, True)
    more = ["--total-steps", read_checkpoint(stored).counters.steps + 1, "--out", "more"]
    assert command("train", "--resume", stored, "--address", ipc, *more, *ON_CPU)[0] == 0
    assert read_checkpoint("more").arrays.keys() == read_checkpoint(stored).arrays.keys()


def test_a_suite_is_played_by_one_run_or_by_a_folder_of_them(command, ipc, collect_in_a_thread):
    on_ram = ["-o", "obs_type=ram", "-o", "full_action_space=true", "--total-steps=1"]
    place = ["--address", ipc, *ON_CPU[:2]]
    suite = ["--suite=atari5", "--games=1", "--max-steps=5", "--json", *place]
    for game in envwire.SUITES["atari5"]:
        if game == "qbert":
            assert refused(command("eval", "runs", *suite), "a policy for qbert too")
        assert command("train", game, "--out", f"runs/{game}", *on_ram, *SMALL, *place)[0] == 0
    for runs in ("runs", "runs/qbert"):
        games = json.loads(command("eval", runs, *suite)[1])["games"]
        assert [each["runs"][0]["lengths"] for each in games.values()] == [[5]] * 5


def test_a_suite_at_random_prints_json_and_draws(command, ipc):
    words = ["--suite=atari5", "--games=2", "--max-steps=30", "--address", ipc, "--json"]
    code, out, _ = command("eval", *words, "--plot", "a.png")
    result = json.loads(out)
    assert (code, tuple(result["games"])) == (0, envwire.SUITES["atari5"])
    assert result["iqm"]["low"] <= result["iqm"]["value"] <= result["iqm"]["high"]
    assert Image.open("a.png").width == 700


def test_ctrl_c_saves_and_exits_cleanly_and_the_run_goes_on_exactly(command, ipc, tmp_path):
    flags = ["CartPole-v1", *SMALL, *ON_CPU, "--no-anneal"]
    with subprocess.Popen(
        [sys.executable, "-m", "envwire", "train", *flags, "--total-steps", str(10**9)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            wait_until(lambda: process.poll() or list(tmp_path.glob("runs/*/progress.csv")), 200)
            (folder,) = tmp_path.glob("runs/CartPole-v1-*")
            os.killpg(process.pid, signal.SIGSTOP)
            busy = command("train", "CartPole-v1", "--out", folder)
            os.killpg(process.pid, signal.SIGINT)  # As a terminal does.
            os.killpg(process.pid, signal.SIGCONT)
            out, err = process.communicate(timeout=100)
        finally:
            process.kill()
    assert (process.returncode, "Traceback" in err) == (0, False), err
    assert "envwire train --resume runs/CartPole-v1-" in out
    assert refused(busy, "Another trainer")

    rest = ["--address", ipc, "--total-steps", read_checkpoint(folder).counters.steps + 64]
    assert command("train", "--resume", folder, *rest, *ON_CPU)[0] == 0
    assert command("train", *flags, *rest, "--out", "whole")[0] == 0
    assert_same(read_checkpoint(folder).arrays, read_checkpoint("whole").arrays)


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["train"], "Name an env"),
        (["train", "pong", "--ranks=2", "--num-envs=0"], "--num-envs"),
        (["train", "pongg", "--ranks=2"], "Did you mean"),
        (["train", "pong", "--recipe=slow"], "cleanrl"),
        (["train", "pong", "--device", "cuda:99"], "no CUDA device 99"),
        (["eval", STORED, "--device", "CUDA:99"], "no CUDA device 99"),
        (["train", "pong", "--clip", "-1"], "--clip must be"),
        (["train", "pong", "-o", "sticky_p"], "KEY=VALUE"),
        (["train", "pong", "-o", "seed=3"], "sets seed itself"),
        (["train", "pong", "-o", "sticky-q=0"], "Did you mean 'sticky_p'"),
        (["train", "pong", "--out", STORED], "Cannot use the folder"),
        (["eval", "nowhere"], "Cannot read the checkpoint"),
        (["eval", STORED, "--video", "game.avi"], ".mp4 or .gif"),
        (["eval", STORED, "--env", "pong"], "does not match"),
        (["train", "pong", "--resume", STORED], "it has the env 'CartPole-v1', not 'pong'"),
        (["train", "--resume", STORED, "--lstm"], "it has --lstm False"),
        (["train", "--resume", STORED, "-o", "sutton_barto_reward=TRUE"], "None, not True"),
        (["train", "--resume", STORED], "higher --total-steps"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(command, tmp_path, words, told):
    assert refused(command(*words), told)
    assert not list(tmp_path.glob("runs/*"))


def test_an_env_that_does_not_fit_the_agent_gets_one_line(command, ipc):
    result = command("eval", STORED, "--env", "Pendulum-v1", "--address", ipc, "--games", 1)
    assert refused(result, "an agent for 'observations float32[4], actions int64[] of 2'")


def test_another_run_is_never_overwritten(command, tmp_path):
    shutil.copy(STORED, tmp_path / "checkpoint.npz")
    assert refused(command("train", "pong", "--out", "."), "holds another run")
    assert (tmp_path / "checkpoint.npz").read_bytes() == STORED.read_bytes()


@pytest.mark.parametrize("words", [["train", "pong"], ["eval", STORED]])
def test_a_missing_torch_gets_one_line(command, monkeypatch, words):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert refused(command(*words), "the extra 'train' with: pip install 'matplotlib>=")


def test_help_batches_and_evaluate_need_no_torch():
    script = (
        "import sys, envwire.cli.train, envwire.training; envwire.open_batches, envwire.evaluate;"
    )
    script += "sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], timeout=100).returncode == 0


def test_no_damage_to_a_checkpoint_goes_unnoticed(tmp_path):
    data, intact, path = STORED.read_bytes(), read_checkpoint(STORED), tmp_path / "bad.npz"
    noticed = 0
    for place in np.random.default_rng(0).integers(len(data), size=60).tolist():
        path.write_bytes(data[:place])
        with pytest.raises(envwire.UsageError, match="is damaged"):
            read_checkpoint(path)
        path.write_bytes(data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :])
        try:
            arrays = read_checkpoint(path).arrays
        except envwire.UsageError:
            noticed += 1
        else:  # Some bytes of a zip, such as its dates, mean nothing.
            assert_same(arrays, intact.arrays)
    assert noticed > 40
    with np.load(STORED) as entries:
        np.savez(path, **{name: entries[name] for name in entries if "/env" not in name})
    with pytest.raises(envwire.UsageError, match="entries are missing"):
        read_checkpoint(path)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_loading_a_checkpoint_runs_no_code(command, tmp_path):
    Path("pickled.pt").write_bytes(pickle.dumps(Trap()))
    with np.load(STORED) as entries:
        np.savez("objects.npz", **entries, trap=np.array([Trap()]))
    for name in ("pickled.pt", "objects.npz"):
        assert refused(command("eval", name), "is damaged, or no checkpoint")
    assert not (tmp_path / "executed").exists()

    stored = read_checkpoint(STORED)
    task = dataclasses.replace(stored.task, env="this:Env-v0")
    dataclasses.replace(stored, path=Path("imports.npz"), task=task).write()
    assert refused(command("eval", "imports.npz"), "imports a module")


def test_a_checkpoint_from_the_future_or_with_other_weights_is_refused(command, ipc):
    np.savez("future.npz", run=np.frombuffer(b'{"format": 3}', np.uint8))
    assert refused(command("eval", "future.npz"), "Upgrade envwire")
    stored = read_checkpoint(STORED)
    arrays = stored.arrays | {"agent/value.bias": np.zeros(3)}
    dataclasses.replace(stored, path=Path("other.npz"), arrays=arrays).write()
    assert refused(command("eval", "other.npz", "--address", ipc, "--games", 1), "does not fit")
