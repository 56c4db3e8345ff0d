import re
import subprocess
import sys

from helpers import ROOT

PLANNER = ROOT / "examples" / "planner.py"


def test_the_planner_beats_the_best_of_many_random_games():
    command = [sys.executable, PLANNER, "--steps", "120", "--seed", "0"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert (done.returncode, done.stderr) == (0, "")

    best_random = int(re.search(r"best of 17 games: (-?\d+)", done.stdout)[1])
    planned = int(re.search(r"planner: (-?\d+)", done.stdout)[1])
    assert planned >= best_random + 5
