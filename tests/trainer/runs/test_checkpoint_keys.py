"""The names in a checkpoint are a stored format. Add to these lists, and never take from them."""

import json

import numpy as np
from gymnasium import spaces

from envwire import training
from envwire.trainer.networks.agent import Agent

SMALL = {"num_envs": 2, "rollout_steps": 2, "total_steps": 4, "hidden_size": 4, "lstm": True}
SMALL |= {"epochs": 1, "minibatches": 1, "device": "cpu", "threads": 1}


def words(text, prefix=""):
    return {prefix + word for word in text.split()}


def layers(text):
    return {f"{layer}.{part}" for layer in text.split() for part in ("weight", "bias")}


WEIGHTS = layers("encoder.layers.0 encoder.layers.2 head.logits value")
WEIGHTS |= words("weight_ih weight_hh bias_ih bias_hh", "lstm.")
IN_EVERY_RUN = {"run"} | {f"agent/{name}" for name in WEIGHTS}
IN_EVERY_RUN |= {
    f"adam/{name}/{part}" for name in WEIGHTS for part in ("step", "exp_avg", "exp_avg_sq")
}


def written(folder):
    with np.load(folder / "checkpoint.npz") as entries:
        return dict(entries)


def check_run_entry(entries):
    run = json.loads(entries["run"].tobytes())
    assert set(run) == words("format task settings counters arrays")
    assert (run["format"], run["arrays"]) == (2, len(entries) - 1)
    assert set(run["task"]) == words("env options identity interface ranks")
    assert set(run["counters"]) == words(
        "updates steps games seconds recent_returns recent_lengths"
    )
    assert set(run["settings"]) == words(
        """total_steps seed num_envs groups rollout_steps epochs minibatches learning_rate anneal
        gamma gae_lambda clip entropy_weight value_weight max_grad_norm reward_scale hidden_size
        lstm precision checkpoint_every_s algorithm overlap normalize_obs normalize_rewards
        normalize_values target_kl final_epsilon exploration"""
    )


def test_the_names_that_ppo_writes(ipc, tmp_path):
    entries = written(training.train("CartPole-v1", {"address": ipc}, SMALL, out=tmp_path))
    assert set(entries) == IN_EVERY_RUN | words("obs0 first memory env0 env1", "rank0/")
    check_run_entry(entries)


def test_the_names_that_self_play_writes(ipc, tmp_path):
    options = {"address": ipc, "seats": 2}
    entries = written(training.train("mock", options, SMALL, out=tmp_path, self_play=True))
    assert set(entries) == (
        IN_EVERY_RUN
        | words("self_play envs")
        | {f"opponent1/{name}" for name in WEIGHTS}
        | words("reward terminated truncated faulted first memory", "rollout/inputs/")
        | words("obs0 obs1 legal first memory actions log_probs values", "rollout/decisions/")
        | words("rewards terminated truncated valid counts open", "rollout/decisions/")
    )
    check_run_entry(entries)
    record = json.loads(entries["self_play"].tobytes())
    assert (set(record), record["format"]) == (words("format settings elo opponents"), 1)
    assert set(record["settings"]) == words(
        """opponents opponent_share opponent_slots opponent_sampling freeze_every swap_every
        swap_mode"""
    )
    (opponent,) = record["opponents"]
    assert set(opponent) == words("version frozen_at elo wins draws losses recent_win_rate")


def test_the_names_of_the_other_networks_weights():
    pixels = Agent(spaces.Box(0, 255, (4, 36, 36), np.uint8), spaces.MultiDiscrete([2, 3]), 4)
    assert set(pixels.state_dict()) == layers(
        """encoder.convolutions.0 encoder.convolutions.2 encoder.convolutions.4 encoder.dense
        head.logits value"""
    )
    continuous = Agent(spaces.Box(0, 1, (2,)), spaces.Box(0, 1, (2,)), 4)
    assert set(continuous.state_dict()) == {"head.log_std"} | layers(
        """encoder.layers.0 encoder.layers.2 value_encoder.layers.0 value_encoder.layers.2
        head.mean value"""
    )
