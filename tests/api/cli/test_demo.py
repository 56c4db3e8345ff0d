import functools
import re
import subprocess
import sys

import imageio_ffmpeg
import numpy as np
import pytest

import envwire
from envwire import factory
from envwire.cli import app


def run_in_process(monkeypatch, *arguments, command="demo"):
    monkeypatch.setattr(sys, "argv", ["envwire", command, *arguments])
    with pytest.raises(SystemExit) as stopped:
        app.main()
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
    [
        ("pongg", "'pong'"),
        ("CartPole-v1", "Atari"),
        ("--seconds=nan", "--seconds"),
        ("pong boxing --num-envs=1", "--num-envs"),
        ("--video=out.avi", ".mp4 or .gif"),
        ("--video=absent/out.mp4", "Cannot write"),
        ("--video=out.gif --seconds=41", "at most 40 s"),
    ],
)
def test_demo_refuses_bad_input_in_one_line(monkeypatch, capsys, argument, named):
    assert run_in_process(monkeypatch, *argument.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line


@pytest.mark.parametrize("name", ["out.mp4", "-my film.GIF"])
def test_the_video_shows_each_screen_beside_its_stack(monkeypatch, tmp_path, make, ipc, name):
    games, path = ["pong", "air_raid"], tmp_path / name  # The second has a taller screen.
    pool = make(games, seed=0, full_action_space=True)
    pool.reset()
    pool.action_space.seed(0)
    obs = [pool.step(pool.action_space.sample())[0] for _ in range(6)][-1]
    monkeypatch.setattr(factory, "make", functools.partial(factory.make, address=ipc))

    arguments = [*games, "--num-envs=2", "--seconds=0.4", f"--video={path}"]
    assert run_in_process(monkeypatch, *arguments) == 0

    about, *frames = imageio_ffmpeg.read_frames(
        str(path), output_params=["-fps_mode", "passthrough"]
    )
    assert len(frames) == 6
    last = np.frombuffer(frames[-1], np.uint8).reshape(*about["size"][::-1], 3).astype(int)
    for env, (screen, left) in enumerate(zip(pool.render(), (12, 358), strict=True)):
        assert np.abs(last[12 : 12 + len(screen), left : left + 160] - screen).mean() < 5
        top, left = 12 + (len(screen) - 174) // 2 + 88, left + 160 + 88
        newest = last[top : top + 84, left : left + 84]
        assert np.abs(newest - obs[env, -1, ..., None]).mean() < 3


def test_games_lists_atari_for_scripts_and_tells_people_the_rest(monkeypatch, capsys):
    def listed(*kind):
        assert run_in_process(monkeypatch, *kind, command="games") == 0
        return capsys.readouterr()

    plain = listed()
    assert len(plain.out.split()) == 104
    assert "pong" in plain.out.split()
    assert "connect_four_v3" in plain.err
    assert "pong_v3" in listed("Multi_Agent").out.split()
    assert {"pong", "pong_v3", "CartPole-v1", "weiss-sim", "mock"} < {*listed("all").out.split()}
