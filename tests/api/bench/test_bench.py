"""The benchmark is fair and counts rightly. Nothing here asserts a speed."""

import contextlib
import dataclasses
import itertools
import json
import multiprocessing
import os
import re
import socket
import subprocess
import sys
import types

import numpy as np
import pytest

import envwire
from envwire import Error
from envwire.atari.games.suites import SUITES
from envwire.bench import plot, run
from envwire.bench.cases import footprint, other_baselines, planner
from envwire.bench.harness import contenders, figures, usage
from envwire.bench.harness.bare_emulators import BareAle, BareConsole
from envwire.bench.harness.contenders import (
    CONTENDERS,
    ENVWIRE_OPTIONS,
    LIMITS,
    PEERS,
    envwire_player,
)
from envwire.bench.harness.settings import Settings, parse_choices
from envwire.bench.harness.slices import Slice, interleave
from envwire.cli import app

IN_STEP = [name for name in (*PEERS, *ENVWIRE_OPTIONS) if "async" not in name]


@pytest.fixture(autouse=True)
def warm_daemons(monkeypatch, ipc, tcp):
    """A private server for each pool would take most of these tests' time."""

    def make(env, num_envs, **options):
        if isinstance(env, str) and not re.search("Cheetah|Lander|MiniGrid", env):  # Not served.
            # Contenders start side by side, and a daemon that is loading a game answers nobody.
            options = {"address": ipc, "connect_timeout_s": 120} | options
        return envwire.make(env, num_envs, **options)

    for module in (contenders, planner):
        monkeypatch.setattr(module, "make", make)
    daemon = types.SimpleNamespace(address=tcp, process=types.SimpleNamespace(pid=os.getpid()))
    for module in (other_baselines, footprint):
        monkeypatch.setattr(module, "server_process", lambda **_: contextlib.nullcontext(daemon))


def tiny(**changes):
    return Settings(**{"game": "pong", "num_envs": 2, "slices": 2, "slice_s": 0.01} | changes)


def start(name, settings):
    return contextlib.closing(next(iter(CONTENDERS[name](settings).values()))())


def run_in_process(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["envwire", "bench", *arguments])
    with pytest.raises(SystemExit) as stopped:
        app.main()
    return stopped.value.code


def test_the_help_lists_every_section(monkeypatch, capsys):
    assert run_in_process(monkeypatch, "--help") == 0
    listed = re.search(r"What to measure:(.*?)Default", capsys.readouterr().out, re.DOTALL)[1]
    assert re.findall(r"[a-z-]+", re.sub(r"-[\s│]+", "-", listed)) == list(run.SECTIONS)


def test_two_players_are_measured_beside_one_and_beside_pettingzoo(monkeypatch, capsys):
    flags = "--sections two-players --large-envs 1 --slices 2 --slice-seconds 0.001 --json"
    assert not run_in_process(monkeypatch, *flags.split())
    measured = {
        f["measure"]
        for f in json.loads(capsys.readouterr().out)["sections"]["two-players"]["figures"]
    }
    assert measured == {"steps/s", "x one player", "x PettingZoo, a process per core"}


def test_a_whole_run_reports_every_contender_and_benchmark_case(monkeypatch, capsys, tmp_path):
    flags = "--game Breakout --num-envs 2 --large-envs 1 --envs-per-core 1 --slices 2 --no-tune"
    files = ["--save", str(tmp_path / "run.json"), "--plot", str(tmp_path / "run.png")]
    cores = os.sched_getaffinity(0)
    monkeypatch.setattr(sys.modules["envwire.system"].host, "usable_cores", lambda: 1)
    assert not run_in_process(monkeypatch, *flags.split(), "--slice-seconds=0.001", *files)
    assert os.sched_getaffinity(0) == cores
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    results = json.loads((tmp_path / "run.json").read_text())

    assert results["settings"]["game"] == "breakout"
    assert {"envwire", "ale-py", "gymnasium", "envpool"} <= results["versions"].keys()
    sections = {name: section["figures"] for name, section in results["sections"].items()}
    table = {(f["case"], f["measure"]): f["value"] for f in sections["throughput"]}
    fastest = max(table[name, "steps/s"] for name in PEERS)
    for name in CONTENDERS:
        rate = table[name, "steps/s"]
        assert table[name, "x limit"] == pytest.approx(rate / table["limit", "steps/s"])
        assert table[name, "x fastest peer"] == pytest.approx(rate / fastest)
    assert all(0 < table[name, "median ms"] <= table[name, "p99 ms"] for name in IN_STEP)
    with_policy = {f["case"]: f["value"] for f in sections["policy"] if f["measure"] == "steps/s"}
    assert len(with_policy) == 8
    assert max(with_policy.values()) < 2 / 0.002  # Two envs, and the default delay.

    measured = {name: {f["measure"] for f in each} for name, each in sections.items()}
    assert {"x limit", "x fastest peer"} <= measured.pop("large") & measured.pop("scaling")
    assert {"x gymnasium", "x envpool"} <= measured.pop("throughput") & measured.pop("policy")
    assert measured == {
        "deep": {"steps/s", "x from the start"},
        "cleanrl": {"steps/s", "x EnvPool", "x the default's ratio"},
        "drop-in": {"steps/s", "x ale-py"},
        "two-players": set(),  # Breakout has one player.
        "recording": {"steps/s", "x live", "bytes per step"},
        "replay-buffer": {
            "us per batch",
            "x the ring's time",
            "MB per million",
            "steps/s",
            "x the pool alone",
        },
        "single": {"steps/s", "x gymnasium"},
        "tcp": {
            *("steps/s", "x shared memory", "x fastest peer"),
            *("bytes per env step", "steps per client CPU second"),
        },
        "planner": {
            *("steps/s", "x ale-py", "states", "KB per state", "KB per snapshot"),
            *("MB after drop_states", "slowest call, x the median"),
        },
        "jax": {"steps/s", "x plain"},
        "batches": {"steps/s", "x the pool", "x its halves in turn"},
        "client": {"us per call", "us per env step", "steps per CPU second", "fixed us per call"},
        "cartpole": {"steps/s", "x SyncVectorEnv", "x AsyncVectorEnv"},
        "gymnasium": {"steps/s", "x SyncVectorEnv", "x AsyncVectorEnv"},
        "remote": {
            *("us per env step", "of those, the caller's thread", "us per further worker"),
            "steps per CPU second of that thread",
        },
        "cores": {"steps/s", "x the bare console", "x its rate alone", "cores taken"},
        "startup": {"seconds", "x faster than the fastest peer"},
        "footprint": {
            *("steps/s", "client us per env step", "MB", "MB per further env"),
            *("idle, % of a core", "x the smaller's rate", "x its memory"),
        },
        "games": {"limit, steps/s", "emulator, steps/s", "x limit"},
        "reset": {"ms", "x faster than ale"},
        "snapshot": {"step, ms", "clone + restore, ms", "cost in steps"},
        "recovery": {"kill to return, median s", "the same in steps", "throughput lost, %"},
    }

    printed = capsys.readouterr().out
    assert results["format"] == 2
    for figure in itertools.chain(*sections.values()):
        assert list(figure) == ["group", "case", "measure", "value", "low", "high"]
        assert figure["case"] in printed
        assert figure["measure"] in printed
    assert not re.search(r"\b(targets?|met|missed)\b", printed, re.IGNORECASE)


def test_each_game_gets_figures_of_its_own(monkeypatch, capsys):
    flags = "--contenders limit --sections throughput --num-envs 1 --slices 2 --slice-seconds 0.01"
    games = ["--game", "Pong, ALE/Breakout-v5,", "--game", "pong"]
    assert not run_in_process(monkeypatch, *flags.split(), *games, "--json")
    listed = json.loads(capsys.readouterr().out)["sections"]["throughput"]["figures"]
    assert [f["group"] for f in listed if f["measure"] == "steps/s"] == ["pong", "breakout"]


def test_a_suite_stands_for_its_games(monkeypatch, capsys):
    flags = "--contenders limit --sections throughput --num-envs 1 --slices 2 --slice-seconds 0.01"
    monkeypatch.setattr(run, "precompile", lambda game: None)  # ALE alone is timed.
    assert not run_in_process(monkeypatch, *flags.split(), "--game", "Atari5", "--json")
    listed = json.loads(capsys.readouterr().out)["sections"]["throughput"]["figures"]
    assert tuple(f["group"] for f in listed if f["measure"] == "steps/s") == SUITES["atari5"]


def test_many_games_are_summarized_and_plotted_by_their_speedups():
    section = figures.Section("Throughput")
    for ratio in range(1, 14):
        section.group = f"game {ratio}"
        section.add("envwire-auto", "x fastest peer", figures.Measurement.exact(ratio))
        section.add("ale", "x fastest peer", figures.Measurement.exact(100))
    section.summarize("envwire-auto", "x fastest peer")
    summary = {f["case"]: f["value"] for f in section.figures if f["group"] == figures.SUMMARY}
    assert summary == {"lowest": 1, "median": 7, "highest": 13}
    results = {"sections": {"large": dataclasses.asdict(section)}}
    assert plot.draw(results | {"hardware": {"cpu": "", "usable_cores": 2}}).startswith(b"\x89PNG")


def test_the_meters_count_what_a_process_really_uses():
    code = (
        "import time; ballast = b'x' * 30_000_000; print(time.process_time(), flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-S", "-c", code], **pipes) as child:
        used = float(child.stdout.readline())
        assert child.pid in usage.process_tree(os.getpid())
        assert usage.process_tree(child.pid) == [child.pid]
        assert 30 < usage.pss_mb([child.pid]) < 60
        assert used <= usage.cpu_seconds([child.pid]) < used + 0.1
        child.communicate(b"\n")
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as reader,
    ):
        before = usage.tcp_bytes()
        with server.accept()[0] as writer:
            writer.sendall(bytes(5000))
        reader.recv(5001, socket.MSG_WAITALL)
        assert usage.tcp_bytes() - before == 5001  # TCP counts the end as a byte.


def test_all_contenders_show_the_same_frames_and_rewards():
    """Space Invaders would show any difference in clipping, lives, no-ops, fire or pooling."""
    settings = tiny(game="space_invaders", num_envs=1, sticky_p=0.0)
    actions = np.random.default_rng(0).integers(6, size=(220, 1), dtype=np.int32)

    def play(starting):
        with starting as player:  # Nothing is copied, so each step must return new arrays.
            steps = [player.env.step(each) for each in actions]
        observations, rewards, terminated, _, infos = zip(*steps, strict=True)
        assert infos[-1]["lives"][0] < infos[0]["lives"][0]
        assert np.max(rewards) > 1
        assert not np.any(terminated)
        return np.array(observations[4:]), np.array(rewards)

    played = {name: play(start(name, settings)) for name in IN_STEP}
    # EnvPool cannot do without one idle frame after a reset.
    idling = play(contextlib.closing(envwire_player(settings, noop_max=1)))
    for name, (observations, rewards) in played.items():
        expected = idling if name == "envpool" else played["envwire"]
        assert rewards.tolist() == expected[1].tolist(), name
        assert (observations.shape[2:], observations.dtype) == ((4, 84, 84), np.uint8)
        difference = np.abs(observations.astype(np.int16) - expected[0])
        assert difference.max() <= 1, name  # The peers round their area filters differently.


@pytest.mark.parametrize("name", [name for name in CONTENDERS if name not in LIMITS])
def test_a_slice_counts_the_steps_that_the_emulators_played_and_actions_stick(name):
    with start(name, tiny()) as player:
        counted = sum(player.play(0).done for _ in range(10))
        if name == "envpool-async":  # Between slices, it has no step under way.
            player.env.send(np.zeros(2, np.int32), np.arange(2, dtype=np.int32))
            infos = [player.env.recv()[-1] for _ in range(2)]
            counted += 2
        elif name == "ale-async":  # One more batch brings the other, which is under way.
            infos = [player.env.step(np.zeros(1, np.int32))[-1], player.env.recv()[-1]]
            counted += 1
        else:
            infos = [player.env.step(np.zeros(2, np.int32))[-1]]
            counted += 2
        if name in IN_STEP:
            player.env.reset(**{"seed": 0} if name == "ale" else {})  # Or its envs draw alike.
            same_for_both = [np.full(2, 2 + step % 2, np.int32) for step in range(60)]
            observations = [player.env.step(actions)[0] for actions in same_for_both]
            assert any((first != second).any() for first, second in observations)
    if "envpool" in name:
        assert sum(info["elapsed_step"].sum() for info in infos) == counted
    else:
        key = "frame_number" if "envwire" in name else "episode_frame_number"
        assert sum(info[key].sum() for info in infos) == 4 * counted


def test_a_step_of_the_limit_is_four_frames_and_goes_on_after_a_game():
    emulator = BareAle(tiny(game="breakout"), seed=0)
    assert sum(emulator.step() for _ in range(50)) == 50
    assert emulator.ale.getEpisodeFrameNumber() == 200
    for _ in range(600):
        emulator.step()
    assert emulator.ale.getEpisodeFrameNumber() < 4 * 600
    assert not emulator.ale.game_over()

    own = BareConsole(tiny(game="breakout"), seed=0)
    assert sum(own.step() for _ in range(50)) == 50
    assert own.rows.fields["frame_number"][0] == 200
    for _ in range(600):
        own.step()
    assert own.rows.fields["frame_number"][0] < 4 * 600


def test_a_tuned_peer_is_named_with_its_threads_and_a_missing_one_with_its_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", None)
    settings = tiny(contenders=("ale", "envpool"), sections=("throughput",))
    (results,) = run.run(settings, lambda news: None)

    section = results["sections"]["throughput"]
    assert {figure["case"] for figure in section["figures"]} == {"ale"}
    assert "envpool is left out" in section["notes"][0]
    assert "the extra 'bench' with: pip install 'envpool>=" in section["notes"][0]
    assert "num_threads=" in results["peer_settings"]["ale"]


def test_a_contender_that_dies_ends_the_run_with_an_error():
    others = set(multiprocessing.active_children())

    def kill_one(news):
        if news.startswith("Timing"):
            victim = (set(multiprocessing.active_children()) - others).pop()
            victim.kill()
            victim.join()

    with pytest.raises(Error, match="ended during the run"):
        list(run.run(tiny(contenders=("limit",), sections=("throughput",)), kill_one))
    assert set(multiprocessing.active_children()) <= others


def test_interleaving_warms_up_and_gives_each_case_each_place():
    calls = []

    def case(name):
        return lambda: calls.append(name) or Slice(len(calls), 1)

    timings = interleave({name: case(name) for name in "abc"}, rounds=6)

    assert min(each.done for slices in timings.values() for each in slices) == 4
    rounds = ["".join(calls[start : start + 3]) for start in range(3, len(calls), 3)]
    assert sorted(rounds) == ["".join(order) for order in itertools.permutations("abc")]


def test_a_percentile_is_taken_over_the_steps_of_all_slices():
    steps = [[0.001] * 98, [0.5, 0.002]]
    assert [figures.percentile_ms(steps, p).value for p in (50, 99, 100)] == [1, 2, 500]


def test_a_ratio_cancels_shared_drift_but_keeps_rare_costs():
    drifting = [Slice(100, seconds) for seconds in (1, 2, 3, 4, 5)]
    assert figures.ratio([Slice(200, s) for _, s in drifting], drifting) == pytest.approx((2, 2, 2))

    even, hiccup = [Slice(1, 1)] * 10, [Slice(1, 1)] * 9 + [Slice(1, 11)]
    assert figures.ratio(hiccup, even).value == 0.5


def test_choices_are_read_as_people_type_them():
    picked = parse_choices("--contenders", ["EnvPool_async, limit", "ale,limit"], CONTENDERS)
    assert picked == ("limit", "ale", "envpool-async")


@pytest.mark.parametrize(
    ("argument", "named"),
    [
        ("--game=pongg", "Did you mean 'pong'"),
        ("--contenders=envpol", "Did you mean 'envpool'"),
        ("--sections=,", "--sections"),
        ("--num-envs=0", "--num-envs"),
        ("--large-envs=9999", "--large-envs"),
        ("--policy-ms=-1", "--policy-ms"),
        ("--save=/no/such/folder/run.json", "a folder that exists"),
        ("--slices=1", "--slices"),
        ("--slice-seconds=nan", "--slice-seconds"),
    ],
)
def test_bad_flags_are_refused_in_one_line(monkeypatch, capsys, argument, named):
    assert run_in_process(monkeypatch, argument) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line
