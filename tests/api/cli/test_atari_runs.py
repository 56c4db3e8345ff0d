"""What `envwire train` and `envwire eval` make of Atari ids, options and precision."""

import dataclasses
import json
from pathlib import Path

import pytest
import test_train_command
from helpers import FIXTURES
from test_train_command import ON_CPU, SMALL

import envwire
from envwire.trainer.networks import policy
from envwire.trainer.networks.encoders import NatureCNN
from envwire.trainer.runs.checkpoint import read_checkpoint
from envwire.trainer.runs.hardware import devices

# From version 0.1.0, which played this id with sticky actions:
# envwire train PongNoFrameskip-v4 -o obs_type=ram -o frame_stack=1 --hidden-size 4 --num-envs 2
#     --rollout-steps 16 --total-steps 64
RELEASED = FIXTURES / "checkpoint-pong-v4.npz"
command, collect_in_a_thread = test_train_command.command, test_train_command.collect_in_a_thread


@pytest.fixture
def train(command, ipc, collect_in_a_thread):
    def run(*words):
        code, _, err = command("train", *words, "--address", ipc, *ON_CPU)
        assert code == 0, err

    return run


@pytest.fixture
def trained_with(monkeypatch):
    """The config of each pool that a run has trained on."""
    configs, close = [], envwire.Batches.close
    monkeypatch.setattr(envwire.Batches, "close", lambda b: (configs.append(b.config), close(b)))
    return configs


@pytest.fixture
def evaluated_with(command, ipc, monkeypatch):
    """Runs `envwire eval`, and returns the config of its pool."""
    configs, start = [], policy.AgentPolicy.__init__

    def noting(self, checkpoint, pool, *rest):
        configs.append(pool.config)
        start(self, checkpoint, pool, *rest)

    def run(*words):
        code, _, err = command("eval", *words, "--games=1", "--max-steps=2", "--address", ipc)
        assert code == 0, err
        return configs.pop()

    monkeypatch.setattr(policy.AgentPolicy, "__init__", noting)
    return run


def rules(config):
    return config["sticky_p"], config["obs_type"]


def test_a_run_follows_its_id_and_keeps_those_rules(train, trained_with, evaluated_with, caplog):
    train("Pong-ramNoFrameskip-v4", *SMALL, "--total-steps=1", "--out=run")
    train("--resume=run", "--total-steps=33")
    assert list(map(rules, [*trained_with, evaluated_with("run")])) == [(0, "ram")] * 3
    assert not caplog.messages
    assert rules(evaluated_with("run", "--env=pong")) == (0, "ram")
    assert rules(evaluated_with("run", "--env=ALE/Pong-v5")) == (0.25, "ram")
    assert rules(evaluated_with("run", "--env=ALE/Pong-v5", "-o", "sticky_p=0.5")) == (0.5, "ram")


@pytest.mark.parametrize("named", [[], ["PongNoFrameskip-v4"]])
@pytest.mark.released_files
def test_a_released_run_of_a_v4_id_keeps_its_sticky_actions(
    train, trained_with, evaluated_with, recwarn, caplog, named
):
    train(*named, "--resume", RELEASED, "--total-steps=65", "--out=more")
    played = [*trained_with, evaluated_with(RELEASED), evaluated_with("more")]
    assert [config["sticky_p"] for config in played] == [0.25] * 3
    assert not [each for each in recwarn if "new episodes" in str(each.message)]
    assert ["keeps its sticky_p=0.25" in line for line in caplog.messages] == [True] * len(named)


def test_a_collector_follows_an_id(ipc):
    with envwire.open_batches("Pong-ram-v4", 2, address=ipc) as batches:
        assert rules(batches.config) == (0, "ram")


def test_options_may_be_lists_of_bare_words_and_counts_with_exponents(
    command, train, ipc, trained_with, evaluated_with
):
    options = ["-o", "info_keys=ram,screen", "-o", "max_episode_frames=1e5"]
    stacked = [*options, "-o", "frame_stack=2.0"]
    train("pong", *stacked, "-o", "obs_type=ram", *SMALL, "--total-steps=1", "--out=run")
    for config in (*trained_with, evaluated_with("run"), evaluated_with(RELEASED, *options)):
        assert list(config["info_keys"]) == ["ram", "screen"]
        assert repr(config["max_episode_frames"]) == "100000"
    short = ["--games=1", "-o", "max_episode_frames=1e1", *options[:2], "--address", ipc]
    games = json.loads(command("eval", "--suite=atari5", "--json", *short)[1])["games"]
    assert max(each["runs"][0]["lengths"][0] for each in games.values()) <= 3


def test_a_run_keeps_the_precision_that_auto_chose(train, monkeypatch, caplog):
    used, forward = [], NatureCNN.forward

    def noting(encoder, *inputs):
        used.append("bfloat16" if encoder._bfloat16 else "float32")
        return forward(encoder, *inputs)

    def precision_of(*words, cpu_has_it):
        monkeypatch.setattr(devices, "has_bfloat16", lambda _: cpu_has_it)
        used.clear()
        train(*words, "--out=run")
        assert set(used) == {read_checkpoint("run").settings.precision}
        return used[0]

    def resumed(*words, **machine):
        steps = read_checkpoint("run").counters.steps + 1
        return precision_of("--resume=run", "--total-steps", steps, *words, **machine)

    monkeypatch.setattr(NatureCNN, "forward", noting)
    new = ["mock", "-o", "screen_size=36", *SMALL, "--total-steps=1"]
    assert precision_of(*new, cpu_has_it=True) == "bfloat16"
    assert not caplog.messages
    assert resumed(cpu_has_it=False) == "bfloat16"
    assert ["--precision float32" in line for line in caplog.messages] == [True]
    assert resumed("--precision=auto", cpu_has_it=False) == "float32"

    saved = read_checkpoint("run")  # Version 0.1.0 stored "auto", and used float32 on any CPU.
    settings = dataclasses.replace(saved.settings, precision="auto")
    dataclasses.replace(saved, settings=settings).write()
    assert resumed(cpu_has_it=True) == "float32"


def test_torch_tells_whether_this_cpu_has_bfloat16():
    listed = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    assert devices.torch.cpu._is_avx512_bf16_supported() == listed
    assert devices.has_bfloat16(devices.choose_device("cpu")) == listed
