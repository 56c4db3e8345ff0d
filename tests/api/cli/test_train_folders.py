"""The trainer without a temporary folder, and on a full disk. Both are real mounts."""

import json
import subprocess
import sys

import pytest
from test_train_command import ON_CPU, SMALL

# Leaves /dev/shm as the only writable place, with a small disk in it. Then runs the arguments.
SANDBOX = """
    for each in /tmp /var/tmp; do mount --rbind $each $each; mount -o remount,bind,ro $each; done
    mount -t tmpfs none /dev/shm; mkdir /dev/shm/disk; mount -t tmpfs -o size=1m none /dev/shm/disk
    cd /proc
    unset TMPDIR TEMP TMP TORCHINDUCTOR_CACHE_DIR
    export XDG_RUNTIME_DIR=/dev/shm XDG_CACHE_HOME=/dev/shm ENVWIRE_NO_COMPILE=1  # To be quick.
    "$@"
    "$1" -c "import envwire; envwire.evaluate(None, 'mock', 1, video='/dev/shm/game.gif')"
    test -s /dev/shm/game.gif
"""

# Trains four times in one process, to import torch once. Prints each run's exit status, error
# output, and the number of updates in its checkpoint.
RUNS = """
import contextlib, io, json, pathlib, sys
from envwire.cli import app
from envwire.trainer.runs.checkpoint import read_checkpoint

_, address, *flags = sys.argv
results, filler = {}, pathlib.Path("/dev/shm/disk/filler")

def train(name, *words):
    out = pathlib.Path("/dev/shm", name)
    sys.argv = ["envwire", "train", *words, *flags, f"--out={out}"]
    with contextlib.redirect_stdout(None), contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            app.main()
        except SystemExit as stop:
            saved = (out / "checkpoint.npz").exists() and read_checkpoint(out).counters.updates
            results[name] = stop.code, err.getvalue(), saved

assert "torch" not in sys.modules  # The command must find torch a temporary folder by itself.
train("run", "mock", "--total-steps=1")

from envwire.trainer.ppo.learner import BaseLearner

def fill():
    with contextlib.suppress(OSError):
        filler.write_bytes(bytes(1 << 21))

def iterate(learner, last, real=BaseLearner.iterate):
    if learner.counters.updates == 1:
        fill()
    return real(learner, last)

BaseLearner.iterate = iterate
for name, every_s in [("checkpoint", 0), ("logs", 1e6), ("start", 0)]:
    fill() if name == "start" else filler.unlink(missing_ok=True)
    train(f"disk/{name}", "CartPole-v1", f"--address={address}", f"--checkpoint-every-s={every_s}")
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def sandboxed(ipc):
    command = ["unshare", "--map-root-user", "--mount", "sh", "-ec", SANDBOX, "sh"]
    command += [sys.executable, "-c", RUNS, ipc, *SMALL, *ON_CPU]
    return subprocess.run(command, capture_output=True, text=True, timeout=250)


def test_a_runtime_folder_is_all_that_training_and_a_video_need(sandboxed):
    assert (sandboxed.returncode, "Traceback" in sandboxed.stderr) == (0, False), sandboxed.stderr
    code, err, updates = json.loads(sandboxed.stdout)["run"]
    assert (code, "Traceback" in err, updates) == (0, False, 1), err


@pytest.mark.parametrize(("full_at", "saved"), [("checkpoint", 1), ("logs", 0), ("start", 0)])
def test_a_full_disk_gets_one_line_and_spoils_no_checkpoint(sandboxed, full_at, saved):
    code, err, updates = json.loads(sandboxed.stdout)[f"disk/{full_at}"]
    (line,) = (x for x in err.splitlines() if not ("Training" in x or "steps/s" in x))
    assert "No space left on device. Make room" in line
    assert (code, updates, "--resume" in line) == (1, saved, bool(saved))
