import re
import subprocess
import sys

import pytest

import envwire
from envwire import cli


def run_in_process(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["envwire", "demo", *arguments])
    with pytest.raises(SystemExit) as stopped:
        cli.main()
    return stopped.value.code


def test_demo_plays_and_checks_snapshots_without_a_terminal():
    command = [sys.executable, "-m", "envwire", "demo", "Breakout", "--num-envs=2", "--seconds=1"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)

    assert (done.returncode, done.stderr) == (0, "")
    assert "\x1b" not in done.stdout
    assert "100%" in done.stdout
    assert re.search(r"Played [1-9][\d,]* steps in .* steps per second", done.stdout)
    assert re.search(r"Scores of the games under way: \d+, \d+\n", done.stdout)
    assert "Clone/restore check passed" in done.stdout


def test_demo_fails_when_a_restore_loses_the_random_stream(monkeypatch, capsys):
    restore = envwire.Pool.restore_state
    monkeypatch.setattr(
        envwire.Pool, "restore_state", lambda pool, snapshots: restore(pool, snapshots, seeds=99)
    )

    assert run_in_process(monkeypatch, "--num-envs=2", "--seconds=0.001") == 1
    printed = capsys.readouterr()
    assert "clone/restore check failed" in printed.err
    assert "passed" not in printed.out


@pytest.mark.parametrize(
    ("argument", "named"),
    [("pongg", "'pong'"), ("CartPole-v1", "Atari"), ("--seconds=nan", "--seconds")],
)
def test_demo_refuses_bad_input_in_one_line(monkeypatch, capsys, argument, named):
    assert run_in_process(monkeypatch, argument) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line
