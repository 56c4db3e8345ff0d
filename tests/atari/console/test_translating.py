"""Games get their translation while they play, from one helper, whatever state the cache is in."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, play, random_actions

from envwire.atari.console.translator import translation
from envwire.atari.games.game import game_named
from envwire.atari.games.roms import bundled_roms
from envwire.native import disk_cache

GAME = "basic_math"  # The smallest.
NO_PYTHON = "sys.executable = '/bin/false'"
WORKERS = """
import os, sys
from envwire.workers.backends import atari
from envwire.atari.console.translator import background
from envwire.protocol.messages import Open

def run_helper(self, run=background.Translator._run_helper):
    os.write(1, b"helper ")
    return run(self)

background.Translator._run_helper = run_helper
exec(sys.argv[2])
atari.preload(sys.argv[1])
for _ in range(3):
    if not os.fork():
        backend = atari.build(sys.argv[1], {}, Open(envs=[]))
        while backend._translator.waiting:
            backend._translator.poll()
            background.time.sleep(0.01)
        os.write(1, b"translated " if backend._driver.board.translation else b"interpreted ")
        os._exit(0)
for _ in range(3):
    os.wait()
"""


def run(cache, *arguments):
    environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)


def children(pid):
    return {c for f in Path(f"/proc/{pid}/task").glob("*/children") for c in f.read_text().split()}


@pytest.fixture
def cache(tmp_path):
    """A cache that lacks only the games."""
    (folder := tmp_path / "envwire").mkdir(0o700)
    usual = disk_cache.cache_folder()
    for path in (*usual.glob("console-*"), *usual.glob("colors-*")):
        (folder / path.name).write_bytes(path.read_bytes())
    return tmp_path


@pytest.mark.parametrize("env", [GAME, bundled_roms()[GAME]], ids=["name", "path"])
def test_a_pool_plays_while_one_helper_replaces_a_damaged_translation(
    make, cache, monkeypatch, env
):
    stored = cache / "envwire" / translation.cache_name(game_named(GAME))
    stored.write_bytes(b"damaged")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    pool, helpers = make(env, 3, seed=0, address=None, preprocess_at="worker"), set()
    pool.reset()
    start, actions = pool.clone_state(), random_actions(pool, 50)
    interpreted, give_up = play(pool, actions), time.monotonic() + 200
    while stored.stat().st_size < 1000 or any(map(children, pool.worker_pids)):
        helpers.update(*map(children, pool.worker_pids))
        pool.step(np.zeros(3, int))
        time.sleep(0.02)
        assert time.monotonic() < give_up
    assert len(helpers) == 1
    pool.restore_state(start)
    assert_same(play(pool, actions), interpreted)


def test_workers_share_one_translation_where_the_cache_cannot_be_used(tmp_path):
    (tmp_path / "envwire").write_text("A file is in the folder's way.")
    done = run(tmp_path, "-c", WORKERS, GAME, "")
    assert (done.stdout.split(), done.stderr) == (["helper", *["translated"] * 3], "")


@pytest.mark.parametrize("mishap", [NO_PYTHON, "background.translation._VERSION += b'older'"])
def test_after_a_helper_has_failed_all_stay_on_the_interpreter(cache, mishap):
    done = run(cache, "-c", WORKERS, GAME, mishap)
    assert done.stdout.split() == ["helper", *["interpreted"] * 3]
    assert done.stderr.count(f"{GAME} stays on the slower interpreter") == 1


def test_a_limit_on_file_sizes_does_no_harm(cache):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))"
    done = run(cache, "-c", WORKERS, GAME, limit)
    assert (done.stdout.split(), done.stderr) == (["helper", *["translated"] * 3], "")


def test_compile_fills_the_cache_and_verify_reports_each_game(cache):
    done = run(cache, "-m", "envwire", "compile", "BasicMath-v5", GAME)
    assert (done.returncode, done.stdout) == (0, f"1 game in {cache / 'envwire'}\n")
    assert run(cache, "-c", WORKERS, GAME, NO_PYTHON).stdout.split() == ["translated"] * 3

    done = run(cache, "-m", "envwire", "verify", GAME, "--frames", "200", "--mode", "6")
    *_, line, total = done.stdout.splitlines()
    assert line.split()[:5] == [GAME, game_named(GAME).md5, "equal", "in", "200"]
    assert (done.returncode, total) == (0, "1 of 1 game equal")


def test_verify_fails_on_a_difference_and_traces_it():
    script = (
        "from envwire.atari.console import board; board.PADDLE_TURN += 9000;"
        "from envwire.cli.app import main; main()"
    )
    done = run(disk_cache.cache_folder().parent, "-c", script, "verify", "breakout", "--trace")
    assert "DIFFERENT. After frame" in done.stdout
    *_, ours, theirs, _ = (line.split() for line in done.stdout.splitlines())
    # The first instruction that differs reads the paddle: INPT0, at its mirror $38.
    assert (ours[0], theirs[0], ours[2:5]) == ("console", "ALE", ["B5", "38", "LDA"])
    assert ours[5] != theirs[5]
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "0 of 1 game equal")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["compile", "pnog"], "neither a game nor a file. Did you mean 'pong'?"),
        (["compile", "~nobody-here/x.bin"], "home folder of a user who has none"),
        (["compile", "x" * 300], "neither a game nor a file"),
        (["verify", "pong", "--mode", "9"], "pong has no mode 9"),
        (["verify", "--frames", "0"], "--frames"),
    ],
)
def test_the_commands_refuse_bad_input(cache, words, cause):
    done = run(cache, "-m", "envwire", *words)
    assert done.returncode == 2
    assert cause in done.stderr
