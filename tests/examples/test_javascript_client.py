"""examples/javascript, which follows docs/protocol.md alone, against real daemons."""

import hashlib
import shutil
import subprocess

import pytest
from helpers import ROOT

FOLDER = ROOT / "examples" / "javascript"


def play(address, game):
    assert shutil.which("node"), "Install Node.js 18 or newer."
    assert (FOLDER / "node_modules").is_dir(), f"Run `npm ci --ignore-scripts` in {FOLDER}."
    command = ["node", FOLDER / "play.mjs", address, game]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


def summary(pool):
    pixels, score = hashlib.sha256(), 0
    for step in range(100):
        obs, reward, *_, info = pool.step([step % pool.single_action_space.n])
        pixels.update(obs[0, -1].tobytes())
        score += int(reward[0])
    return f"frame {info['frame_number'][0]}, score {score}, pixels {pixels.hexdigest()[:16]}"


@pytest.mark.parametrize("transport", ["ipc", "tcp"])
def test_it_resets_steps_clones_and_restores_with_the_bytes_of_a_pool(request, make, transport):
    pool = make("pong", seed=0, sticky_p=0.0)
    pool.reset()
    first, second = summary(pool), summary(pool)

    done = play(request.getfixturevalue(transport), "pong")

    assert (done.returncode, done.stderr) == (0, "")
    assert [line.partition(":")[2].strip() for line in done.stdout.splitlines()] == [
        first,
        second,
        second,
    ]


def test_it_reports_a_refusal_and_exits(ipc):
    done = play(ipc, "pongg")
    assert done.returncode == 1
    assert "'pongg' is not served here" in done.stderr
