"""`envwire train --self-play` and `envwire eval` as people run them, and their checkpoints."""

import csv
import dataclasses
import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import test_train_command
from helpers import FIXTURES, assert_same
from test_train_command import ON_CPU, STORED, refused

from envwire import make
from envwire.multi_agent import make_multi_agent
from envwire.testing import server_process
from envwire.trainer.networks.agent import Agent
from envwire.trainer.runs.checkpoint import read_checkpoint
from envwire.trainer.selfplay import stored
from envwire.trainer.selfplay.inputs import NetworkInputs, input_space
from envwire.trainer.selfplay.learner import SelfPlayLearner

# envwire train tictactoe --self-play --num-envs 32 --groups 1 --rollout-steps 4 --lstm
#     --total-steps 30000 --hidden-size 16 --learning-rate 1e-2 --epochs 2 --minibatches 2
#     --opponents 2 --opponent-slots 1 --opponent-share 0.5 --swap-every 1 --entropy-weight 0.01
TRAINED = FIXTURES / "self-play-1.npz"
SMALL = ["--num-envs", 4, "--rollout-steps", 4, "--hidden-size", 8, "--epochs", 1]
SMALL += ["--minibatches", 2, "--freeze-every", 1, "--swap-every", 1, "--opponents", 3]
QUICK = ["--num-envs", 64, "--groups", 1, "--rollout-steps", 4, "--total-steps", 16_000]
QUICK += ["--hidden-size", 64, "--learning-rate", 5e-3, "--epochs", 2, "--minibatches", 4]
QUICK += [
    "--opponent-slots",
    1,
    "--freeze-every",
    8,
    "--entropy-weight",
    0.01,
    "--opponent-share",
    0.5,
]
RIGHT_PADDLE_Y = 51  # In Pong's RAM.
command = test_train_command.command


@pytest.fixture(scope="module")
def served():
    """Flags for a daemon of board games, on which one worker holds all envs."""
    with server_process(
        "--allow", "tictactoe_v3", "--allow", "pong_v3", "--allow", "pong"
    ) as daemon:
        yield ["--address", daemon.address, "-o", "envs_per_worker=256"]


def table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def shares(result):
    code, out, err = result
    assert code == 0, err
    return [(seat["wins"], seat["losses"]) for seat in json.loads(out)["seats"]]


def test_self_play_learns_tic_tac_toe_from_both_seats(command, served):
    flags = [*served, *ON_CPU, *QUICK]
    assert (
        command(
            "train", "Tic-Tac-Toe", "--self-play", *flags, "--time-limit-s", 1e-9, "--out", "run"
        )[0]
        == 0
    )
    shutil.copy("run/checkpoint.npz", "early.npz")
    code, out, _ = command("train", "--resume", "run", *served, *ON_CPU)
    assert code == 0
    assert "envwire eval run" in out

    match = ["eval", "run", *served, "--games", 100, "--num-envs", 100, "--greedy", "--json"]
    for against in ("random", "early.npz"):
        first, second = shares(command(*match, "--against", against))
        assert first[0] >= 72  # Random play wins 58% as the first, and 29% as the second.
        assert second[0] >= 50

    progress, opponents = table("run/progress.csv"), table("run/opponents.csv")
    assert float(progress[-1]["elo"]) > 1100
    latest = {row["version"]: row for row in opponents}
    assert float(latest["1"]["win_rate"]) > 0.6
    counted = sum(int(row[name]) for row in latest.values() for name in ("wins", "draws", "losses"))
    assert counted == int(progress[-1]["games"])
    assert Path("run/curve.png").exists()
    assert b"opponent_win_rate/version_2" in b"".join(map(Path.read_bytes, Path("run").glob("ev*")))


@pytest.mark.parametrize("mode", ["episode-end", "now"])
def test_after_ctrl_c_the_run_and_its_opponents_go_on_exactly(command, ipc, monkeypatch, mode):
    flags = ["mock", "--self-play", *SMALL, "--lstm", "--swap-mode", mode, "--total-steps", 300]
    flags += ["-o", "seats=2", "-o", "turn_based=true", "-o", "episode_length=[5,12,7]"]
    flags += ["-o", "echo=true", "--opponent-share", 0.75]
    place = ["--address", ipc, "-o", "envs_per_worker=4", *ON_CPU]
    assert command("train", *flags, *place, "--out", "whole")[0] == 0

    iterate = SelfPlayLearner.iterate

    def interrupted(learner, last):
        if learner.counters.updates == 6:
            signal.raise_signal(signal.SIGINT)
        return iterate(learner, last)

    monkeypatch.setattr(SelfPlayLearner, "iterate", interrupted)
    code, out, _ = command("train", *flags, *place, "--out", "parts")
    assert (code, read_checkpoint("parts").counters.updates) == (0, 7)
    assert "envwire train --resume parts" in out
    assert command("train", "--resume", "parts", *place)[0] == 0

    whole, parts = (
        {
            k: v
            for k, v in read_checkpoint(name).arrays.items()
            if not k.startswith(("envs", "roll"))
        }
        for name in ("whole", "parts")
    )
    assert_same(parts, whole)
    assert table("parts/opponents.csv") == table("whole/opponents.csv")
    assert len({row["version"] for row in table("whole/opponents.csv")}) > 8


@pytest.mark.released_files
def test_the_stored_checkpoint_still_plays_well_and_resumes(command, served, recwarn):
    match = ["eval", TRAINED, *served, "--games", 40, "--num-envs", 80, "--greedy", "--json"]
    wins, losses = np.sum(shares(command(*match)), axis=0)
    assert wins > 2 * losses
    before = read_checkpoint(TRAINED)
    more = ["--total-steps", before.counters.steps + 1, "--out", "more"]
    assert command("train", "--resume", TRAINED, *served, *ON_CPU, *more)[0] == 0
    assert not [each for each in recwarn if "new games" in str(each.message)]
    old, new = (stored.from_checkpoint(each)[1] for each in (before, read_checkpoint("more")))
    for version in list(old.members)[-2:]:
        assert_same(new.weights[version], old.weights[version])
        assert new.members[version].elo == old.members[version].elo
        assert new.members[version].games >= old.members[version].games


def changed(path, **entries):
    checkpoint = read_checkpoint(TRAINED)
    arrays = {k: v for k, v in (checkpoint.arrays | entries).items() if v is not None}
    dataclasses.replace(checkpoint, path=Path(path), arrays=arrays).write()
    return path


def test_without_its_envs_a_run_keeps_its_opponents_and_starts_new_games(command, served):
    more = ["--total-steps", read_checkpoint(TRAINED).counters.steps + 1, "--out", "more"]
    with pytest.warns(RuntimeWarning, match="The envs start new games"):
        result = command("train", "--resume", changed("a.npz", envs=None), *served, *ON_CPU, *more)
    assert result[0] == 0
    assert min(int(row["version"]) for row in table("more/opponents.csv")) > 1


def test_two_player_atari_trains_and_its_network_is_told_the_seat(command, served):
    flags = [*SMALL, "--num-envs", 2, "--total-steps", 16, "--lstm", "--swap-mode", "now"]
    assert command("train", "pong", "--self-play", *flags, *served, *ON_CPU, "--out", "run")[0] == 0
    assert read_checkpoint("run").task.env == "pong_v3"
    match = ["--games", 1, "--max-steps", 5, "--video", "game.gif", "--against", "run"]
    code, out, _ = command("eval", "run", *served, *match)
    assert (code, out.count("won 0, drew 0, lost 0, 1 cut off")) == (0, 2)
    assert Path("game.gif").stat().st_size
    assert table("run/opponents.csv")[0]["version"] == "1"  # Though no game has ended.
    capped = ["--games", 1, "-o", "max_episode_frames=2e1", "-o", "info_keys=ram,screen"]
    assert command("eval", "run", *served, *capped)[1].count("drew 0, lost 0, 1 cut off") == 2

    with make_multi_agent("pong", 1, address=served[1]) as pool:
        inputs = NetworkInputs(pool, Agent(input_space(pool), pool.single_action_space, 4))
        inputs.load(batch := pool.reset())
    assert np.array_equal(inputs.obs[0][:, :4], batch.obs)
    assert [plane.unique().tolist() for plane in inputs.obs[0][:, 4]] == [[0], [255]]


@pytest.mark.parametrize("obs_type", ["pixels", "ram"])
def test_against_the_built_in_opponent_the_agent_is_told_that_it_has_the_first_seat(
    command, served, monkeypatch, obs_type
):
    flags = [*SMALL, "--num-envs=2", "--total-steps=1", "-o", f"obs_type={obs_type}", *served]
    assert command("train", "pong", "--self-play", *flags, *ON_CPU, "--out", "run")[0] == 0
    seen, forward = [], Agent.forward
    monkeypatch.setattr(
        Agent, "forward", lambda agent, obs, *rest: seen.append(obs) or forward(agent, obs, *rest)
    )
    match = ["eval", "run", *served, "--against=built-in", "--games=1", "--max-steps=150"]
    code, out, err = command(*match, "--json")
    assert code == 0, err
    assert json.loads(out)["mean"] < 0  # The cartridge scores against an untrained agent.
    frames, seat = seen[-1] if obs_type == "ram" else seen[-1][0].split([4, 1], dim=1)
    assert (bool(frames.any()), bool(seat.any())) == (True, False)
    assert refused(command(*match, "-o", "game_version=soccer"), "only the standard game")


def test_the_first_seat_of_pong_is_the_paddle_of_a_lone_player(served):
    options = {"obs_type": "ram", "frame_stack": 1, "sticky_p": 0, "address": served[1]}
    with make("pong", 1, **options) as alone, make_multi_agent("pong", 1, **options) as both:
        ends = []
        for action in (2, 3):
            alone.reset(), both.reset()
            for _ in range(40):
                rams = alone.step([action])[0], both.step([action, 5 - action]).obs
            ends.append([ram[0].ravel()[RIGHT_PADDLE_Y] for ram in rams])
    assert ends[0][0] == ends[0][1] != ends[1][0] == ends[1][1]


def test_a_game_that_is_cut_off_is_no_win_whoever_leads(command, ipc):
    flags = ["mock", "--self-play", *SMALL, "--total-steps=1", "-o", "seats=2", "--address", ipc]
    flags += ["-o", "rewards=[2,1]", "-o", "episode_length=[3,3,9,9]", "--freeze-every=9"]
    assert command("train", *flags, *ON_CPU, "--out", "run")[0] == 0
    assert [row["version"] for row in table("run/opponents.csv")] == ["1"]
    out = command("eval", "run", "--address", ipc, "--games=2", "--max-steps=5")[1]
    assert "won 1, drew 0, lost 0, 1 cut off; 50.0% won" in out
    assert "won 0, drew 0, lost 1, 1 cut off; 0.0% won" in out


def test_mistakes_are_refused_in_one_line_and_leave_nothing_behind(command, ipc):
    newer = np.frombuffer(b'{"format": 2}', np.uint8)
    weights = next(name for name in read_checkpoint(TRAINED).arrays if name.startswith("opponent"))
    board = ["train", "tictactoe", "--self-play"]
    for words, reason in [
        (["train", "connect_four"], "--self-play"),
        (["train", "pong", "--opponents", 3], "--opponents belongs to --self-play"),
        (["train", "CartPole-v1", "--self-play", "--address", ipc], "no multi-agent env"),
        (["train", "mock", "--self-play", "-o", "seats=1", "--address", ipc], "one seat"),
        ([*board, "--opponent-share", 2], "from 0 to 1"),
        ([*board, "--rollout-steps", 1], "at least 2"),
        ([*board, "-o", "policies=[0,1]"], "sets policies itself"),
        (["train", "--resume", STORED, "--self-play"], "no run of self-play"),
        (["train", "--resume", TRAINED, "--opponent-slots", 9], "--opponent-slots"),
        (["train", "connect4", "--resume", TRAINED], "the env"),
        (["train", "--resume", changed("a.npz", self_play=newer)], "Upgrade envwire"),
        (["train", "--resume", changed("b.npz", self_play=newer[:5])], "damaged"),
        (["train", "--resume", changed("c.npz", **{weights: None})], "damaged"),
        (["eval", STORED, "--against", "random"], "Leave out --against"),
        (["eval", TRAINED, "--against", STORED], "same game"),
        (["eval", TRAINED, "--against", "built-in"], "no built-in opponent"),
        (["eval", TRAINED, "--against", "nowhere"], "Cannot read the checkpoint"),
    ]:
        assert refused(command(*words), reason)
    assert not list(Path().glob("runs/*"))
