"""The trainer on a full disk, and without a temporary folder. Both are real mounts."""

import subprocess
import sys

from test_train_command import ON_CPU, SMALL

from envwire.trainer.runs.checkpoint import read_checkpoint

UNSHARE = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]

# Fills the disk before the first update or after it, and prints the exit status of each run.
FILLING = """
import contextlib, pathlib, shutil, sys
from envwire.cli import app
from envwire.trainer.ppo.learner import BaseLearner

def fill():
    with contextlib.suppress(OSError):
        pathlib.Path("disk/filler").write_bytes(bytes(1 << 21))

def iterate(learner, last, real=BaseLearner.iterate):
    if learner.counters.updates == 1:
        fill()
    return real(learner, last)

BaseLearner.iterate, command = iterate, sys.argv[:]
for name, every_s in [("checkpoint", 0), ("logs", 1e6), ("start", 0)]:
    fill() if name == "start" else pathlib.Path("disk/filler").unlink(missing_ok=True)
    sys.argv = [*command, f"--out=disk/{name}", f"--checkpoint-every-s={every_s}"]
    try:
        app.main()
    except SystemExit as stop:
        print(stop.code)
shutil.copytree("disk/checkpoint", "kept")
"""


def test_a_full_disk_gets_one_line_and_spoils_no_checkpoint(ipc, tmp_path):
    script = 'mkdir disk; mount -t tmpfs -o size=1m none disk; exec "$@"'
    words = ["train", "CartPole-v1", *SMALL, *ON_CPU, "--address", ipc]
    command = [*UNSHARE, script, "sh", sys.executable, "-c", FILLING, *words]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    told = [x for x in done.stderr.splitlines() if not ("Training" in x or "steps/s" in x)]
    assert (done.stdout.split(), len(told)) == (["1"] * 3, 3), done.stderr
    assert all("No space left on device. Make room" in line for line in told)
    assert ["--resume" in line for line in told] == [True, False, False]
    assert read_checkpoint(tmp_path / "kept").counters.updates == 1


def test_a_runtime_folder_is_all_that_training_and_a_video_need():
    script = """
        for each in /tmp /var/tmp; do mount --rbind $each $each; mount -o remount,bind,ro $each
        done; mount -t tmpfs none /dev/shm; cd /proc
        unset TMPDIR TEMP TMP TORCHINDUCTOR_CACHE_DIR
        export XDG_RUNTIME_DIR=/dev/shm XDG_CACHE_HOME=/dev/shm ENVWIRE_NO_COMPILE=1  # To be quick.
        "$@" --out /dev/shm/run
        "$1" -c "import envwire; envwire.evaluate(None, 'mock', 1, video='/dev/shm/game.gif')"
        ls /dev/shm/run/checkpoint.npz /dev/shm/game.gif
    """
    train = [sys.executable, "-m", "envwire", "train", "mock", *SMALL, *ON_CPU, "--total-steps=1"]
    done = subprocess.run([*UNSHARE, script, "sh", *train], capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
