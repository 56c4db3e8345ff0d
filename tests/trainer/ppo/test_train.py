"""Training through the whole chain: workers, a collector process, the ring and the learner.

Where the network or the algorithm is the subject, the collector is a thread, which starts sooner.
What has to hold on every device, such as stacking and resuming, is in test_gpu.py.
"""

import contextlib
import csv
import os
from unittest import mock

import numpy as np
import pytest
import threaded_collector
import torch
from gymnasium import spaces
from helpers import SUPPORT
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import envwire
from envwire import training
from envwire.testing import server_process
from envwire.trainer.evaluation.settings import EvalSettings
from envwire.trainer.networks.agent import Agent
from envwire.trainer.ppo.rollout import SingleAgentRollout
from envwire.trainer.runs import progress
from envwire.trainer.runs.checkpoint import read_checkpoint
from envwire.trainer.runs.logs import Logs

CPU = torch.device("cpu")
QUICK = {"device": "cpu", "threads": 1}
collect_in_a_thread = threaded_collector.collect_in_a_thread


@pytest.fixture(scope="module")
def toys():
    """Options for a daemon that serves the toy tasks, with one worker for each pool."""
    with contextlib.ExitStack() as cleanup:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", str(SUPPORT), prepend=os.pathsep)
            flags = ["--import", "toy_tasks", "--allow", "*", "--allow", "mock"]
            daemon = cleanup.enter_context(server_process(*flags))
        yield {"address": daemon.address, "envs_per_worker": 64}


def score_after(env, options, folder, games=16, **settings):
    training.train(env, options, QUICK | settings, out=folder)
    return training.evaluate_checkpoint(
        folder, None, options, EvalSettings(games=games), device="cpu"
    ).mean


def rows_of(folder):
    with (folder / "progress.csv").open() as file:
        return list(csv.DictReader(file))


def test_cartpole_reaches_450(toys, tmp_path):
    settings = {"num_envs": 64, "rollout_steps": 32, "total_steps": 60_000, "epochs": 6}
    settings |= {"learning_rate": 3e-3, "entropy_weight": 0, "reward_scale": 0.1, "groups": 1}
    assert score_after("CartPole-v1", toys, tmp_path, **settings) >= 450


def test_cartpole_is_learned_one_update_behind_with_all_normalised(toys, tmp_path):
    settings = {"recipe": "fast", "rollout_steps": 32, "total_steps": 60_000, "entropy_weight": 0}
    assert score_after("CartPole-v1", toys, tmp_path, normalize_rewards=True, **settings) >= 400
    assert len({row["learning_rate"] for row in rows_of(tmp_path)}) > 2


@pytest.mark.parametrize("env", ["Spot-v0", "Masked-v0"])
def test_pqn_learns(toys, tmp_path, collect_in_a_thread, env):
    settings = {"algorithm": "pqn", "rollout_steps": 11, "total_steps": 4000, "gamma": 0.3}
    assert score_after(env, toys, tmp_path, exploration=0.5, **settings) >= 9


def test_a_pixel_task_is_learned(toys, tmp_path, collect_in_a_thread):
    settings = {"rollout_steps": 11, "total_steps": 2500, "epochs": 2, "gamma": 0.3}
    assert score_after("Spot-v0", toys, tmp_path, **settings) >= 9  # Of 10; guessing scores 3.3.


def test_a_task_that_needs_memory_is_learned(toys, tmp_path, collect_in_a_thread):
    settings = {"num_envs": 32, "rollout_steps": 8, "total_steps": 6000, "learning_rate": 5e-3}
    settings |= {"minibatches": 2, "hidden_size": 32, "games": 100, "groups": 1}
    assert score_after("Recall-v0", toys, tmp_path, lstm=True, **settings) >= 0.9  # Else 1/3.


def test_a_masked_task_is_learned_without_one_illegal_action(toys, tmp_path, collect_in_a_thread):
    settings = {"rollout_steps": 16, "total_steps": 2500, "learning_rate": 5e-3, "gamma": 0.3}
    assert score_after("Masked-v0", toys, tmp_path, **settings) >= 9  # Guessing scores 5.


def test_a_continuous_task_is_learned_within_its_bounds(toys, tmp_path, collect_in_a_thread):
    settings = {
        "num_envs": 32,
        "rollout_steps": 8,
        "total_steps": 5000,
        "learning_rate": 1e-2,
        "gamma": 0.3,
    }
    assert score_after("Aim-v0", toys, tmp_path, **settings) >= 6.5  # At first it scores 2.5.


def test_a_rollout_holds_true_final_observations_and_marks_resets_and_faults(toys):
    agent = Agent(spaces.Box(0, 9, (1,)), spaces.Discrete(3), 8)
    with envwire.open_batches("Count-v0", 2, on_fault="truncate", **toys) as batches:
        rollout = SingleAgentRollout(batches, agent, 9, None, CPU)
        rollout.collect(torch.Generator())
    x = rollout.experience()
    assert x.obs[0][:, 1, 0].tolist() == [0, 1, 2, 0, 1, 2, 0, 1, 1]
    assert x.rewards[:, 1].tolist() == [1, 2, 0, 1, 2, 0, 1, 0, 0]
    assert x.terminated[:, 1].tolist() == [0, 1, 0, 0, 0, 0, 0, 0, 0]
    assert x.truncated[:, 1].tolist() == [0, 0, 0, 0, 1, 0, 0, 1, 0]
    assert x.valid[:, 1].tolist() == [1, 1, 0, 1, 1, 0, 1, 0, 0]
    assert x.first[:, 1].tolist() == [1, 0, 0, 1, 0, 0, 1, 0, 0]
    final = agent([torch.tensor([[2.0]])], torch.ones(1, 3, dtype=torch.bool), None, None)[1]
    assert x.values[5, 1].item() == pytest.approx(final.item())
    assert (rollout.games, rollout.faults) == ([(3, 2)] * 4, 2)


def test_reported_scores_are_unclipped_and_cover_all_lives(toys, tmp_path, capsys):
    game = {"rewards": 7, "episode_length": 6, "lives": [3, 3, 2], "life_loss": "continue"}
    settings = {"num_envs": 2, "rollout_steps": 10, "total_steps": 40, "hidden_size": 8}
    assert score_after("mock", toys | game | {"screen_size": 8}, tmp_path, **settings) == 42
    assert read_checkpoint(tmp_path).task.options["reward_clip"] is True
    rows = rows_of(tmp_path)
    assert [(row["steps"], row["return"]) for row in rows] == [("20", "42"), ("40", "42")]
    shares = [float(value) for name, value in rows[-1].items() if name.startswith("share_")]
    assert len(shares) == 4
    assert min(shares) > 0
    assert sum(shares) <= 1
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("return")
    assert [(event.step, event.value) for event in events] == [(20, 42), (40, 42)]
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    output = capsys.readouterr()
    assert all(words in output.err for words in ("steps/s", "return 42.0", "left"))
    assert all(words in output.out for words in ("waiting", "copying", "learning"))


def test_an_env_that_cannot_be_restored_resumes_with_new_episodes(
    toys, tmp_path, collect_in_a_thread
):
    settings = QUICK | {"num_envs": 2, "rollout_steps": 4, "total_steps": 8}
    training.train("Drifting-v0", toys, settings, out=tmp_path)
    with pytest.warns(RuntimeWarning, match="start new episodes.*not deterministic"):
        training.train(None, toys, QUICK | {"total_steps": 16}, resume=tmp_path)
    assert read_checkpoint(tmp_path).counters.steps == 16


def test_a_loss_that_is_not_finite_stops_the_run_and_is_not_saved(toys, tmp_path):
    with pytest.raises(envwire.Error, match="no longer finite"):
        training.train("Poisoned-v0", toys, QUICK | {"rollout_steps": 2}, out=tmp_path)
    assert not list(tmp_path.glob("*.npz"))


def test_a_terminal_gets_a_bar_with_the_rate_the_return_and_the_time_left(monkeypatch, capsys):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)
    clock = mock.Mock()
    monkeypatch.setattr(progress, "time", clock)
    clock.monotonic.return_value = 0
    with contextlib.closing(progress.ProgressBar(1000, 8000, time_limit_s=0)) as bar:
        clock.monotonic.return_value = 20
        bar.show({"steps": 2000, "return": -3.5})
    shown = capsys.readouterr().err
    assert "25%" in shown
    assert "2,000 steps, 50 steps/s, return -3.5, 0:02:00 left" in shown


@pytest.mark.parametrize(
    ("saved", "kept"),
    [
        (b"steps,return\n1,\n2,5\n3,6\n4", ["1", "2", "9"]),
        (b"\xef\xbb\xbfsteps,return\r\n1,\r\n2,5\r\n,\r\n", ["1", "2", "9"]),
        (b"steps;return\n1;0,5\n", ["9"]),
    ],
)
def test_a_resumed_log_drops_rows_past_the_checkpoint_and_loses_no_other(tmp_path, saved, kept):
    (tmp_path / "progress.csv").write_bytes(saved)
    logs = Logs(tmp_path, "$a_$", steps=2)
    logs.add({"steps": 9, "return": np.pi})
    logs.draw()
    assert [row["steps"] for row in rows_of(tmp_path)] == kept
    if len(kept) == 1:
        assert (tmp_path / "progress-before-2.csv").read_bytes() == saved


def test_tensorboard_drops_events_past_the_checkpoint_too(tmp_path):
    for start, steps in [(0, [1, 2, 3, 4]), (2, [3])]:
        logs = Logs(tmp_path, "title", start)
        for step in steps:
            logs.add({"steps": step, "return": start})
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("return")
    assert [(event.step, event.value) for event in events] == [(1, 0), (2, 0), (3, 2)]
