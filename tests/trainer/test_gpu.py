"""The CUDA path. A test that takes `device` also runs on the CPU, which keeps the test working."""

import functools
import gc
import subprocess
import sys
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import assert_same
from tape import Tape
from threaded_collector import THREADED_FACTORY

import envwire
from envwire import training
from envwire.trainer.batches import tensors
from envwire.trainer.batches.tensors import pinned
from envwire.trainer.evaluation.settings import EvalSettings
from envwire.trainer.ppo import learner, rollout
from envwire.trainer.ppo.start import start_ppo
from envwire.trainer.runs.checkpoint import read_checkpoint
from envwire.trainer.runs.hardware import cuda_graphs, devices
from envwire.trainer.runs.hardware.devices import Uploader, choose_device
from envwire.trainer.runs.hardware.launch import RankLauncher
from envwire.trainer.runs.plan import RunPlan
from envwire.trainer.runs.settings import TrainSettings

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device.")
SHORT_GAMES = {"max_episode_frames": 50, "screen_size": 36, "envs_per_worker": 4}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return choose_device(request.param)


@needs_cuda
def test_the_ring_is_pinned_until_it_is_closed(ipc):
    with envwire.open_batches("mock", 2, address=ipc) as batches:
        batch = batches.take()
        packed = batch.packed()
        assert not packed.is_pinned()
        assert batches.pin()
        assert batches.pin()
        assert packed.is_pinned()
        assert batch.tensors().obs.is_pinned()
    assert not packed.is_pinned()


@needs_cuda
def test_a_refused_pinning_warns_and_leaves_cuda_usable():
    memory = np.zeros(1 << 20, np.uint8)
    with pinned(memory), pytest.warns(RuntimeWarning, match="cannot pin"), pinned(memory) as twice:
        assert not twice
    assert torch.ones(3, device="cuda").sum().item() == 3


@pytest.mark.parametrize("code", [0, 2])
def test_the_ring_is_unregistered_only_if_a_scripted_driver_took_it(monkeypatch, recwarn, code):
    driver, memory = mock.Mock(), np.zeros((2, 64), np.uint8)
    driver.cudaHostRegister.return_value = code
    cuda = mock.Mock(cudart=lambda: driver, synchronize=driver.synchronize)
    monkeypatch.setattr(tensors, "torch", mock.Mock(cuda=cuda))
    with pinned(memory) as worked:
        assert (worked, len(recwarn)) == ((True, 0) if code == 0 else (False, 1))
    calls = [mock.call.cudaHostRegister(memory.ctypes.data, 128, 1)]
    calls += [mock.call.synchronize(), mock.call.cudaHostUnregister(memory.ctypes.data)] * worked
    assert driver.mock_calls == calls


def test_an_upload_is_seen_inside_its_block_and_frees_its_source_after_it(device):
    uploader, cuda = Uploader(device), device.type == "cuda"
    source = torch.zeros(1 << (26 if cuda else 10), dtype=torch.uint8, pin_memory=cuda)
    target, seen = torch.zeros_like(source, device=device), []
    for value in range(1, 9):
        source.fill_(value)
        with uploader.copying(source, target):
            seen.append(torch.stack(target.aminmax()))
        source[-1] = 0  # The last byte to travel.
    assert torch.stack(seen).tolist() == [[value, value] for value in range(1, 9)]


@pytest.mark.parametrize(
    ("env", "game"),
    [("breakout", {}), ("mock", {"preset": "sb3", "lives": [3, 3, 2], "episode_length": 7})],
)
def test_frames_stacked_on_the_device_are_those_that_the_pool_would_stack(ipc, device, env, game):
    settings = TrainSettings(
        num_envs=4, rollout_steps=8, seed=3, hidden_size=8, epochs=1, minibatches=1
    )
    options, order, ends = SHORT_GAMES | game | {"address": ipc}, [0, 2, 1, 3], 0
    with (
        start_ppo(RunPlan(THREADED_FACTORY, env, options, settings, device)) as (own, _),
        envwire.make(env, 4, seed=3, **options) as pool,
    ):
        obs, _ = pool.reset()
        for _ in range(3):
            own.iterate()
            x = own.rollout.experience()
            assert (x.obs[0].device, x.obs[0].dtype) == (device, torch.uint8)
            for seen, actions in zip(x.obs[0].cpu().numpy(), x.actions.cpu().numpy(), strict=True):
                assert_same(seen, obs[order])
                obs, _, terminated, truncated, _ = pool.step(actions[order])
                ends += (terminated | truncated).sum()
    assert ends >= 4


EVERYTHING = {"overlap": True, "target_kl": 0.01, "normalize_values": True}
EVERYTHING |= {"normalize_obs": True, "normalize_rewards": True}
PQN = {"algorithm": "pqn", "overlap": True, "exploration": 0.9}


def test_each_rollout_is_played_one_update_behind_and_during_the_next(ipc, device):
    settings = TrainSettings(num_envs=2, rollout_steps=4, minibatches=1, overlap=True, graphs=False)
    plan = RunPlan(THREADED_FACTORY, "CartPole-v1", {"address": ipc}, settings, device)
    with start_ppo(plan) as (own, _):
        collect, learn, met = own.rollout.collect, own._learn, threading.Barrier(2, timeout=60)
        played, learned = [], [own.agent.value.bias.item()]

        def collecting(generator):
            played.append(own._actor.value.bias.item())
            if len(played) > 3:
                met.wait()
            collect(generator)

        def learning(generator):
            if 2 < len(learned) < 6:
                met.wait()
            learn(generator)
            learned.append(own.agent.value.bias.item())

        own.rollout.collect, own._learn = collecting, learning
        for number in range(6):
            own.iterate(last=number == 5)
    assert len(set(learned)) == 7
    assert played == [learned[0], *learned[:5]]


@pytest.mark.parametrize("more", [{}, EVERYTHING, PQN], ids=["plain", "everything", "pqn"])
def test_a_resumed_run_equals_one_that_never_stopped(ipc, device, tmp_path, more):
    """With all there is to carry over: emulators, sticky actions, stacks, an LSTM and Adam."""
    place, here = {"address": ipc}, {"device": str(device), "threads": 1}
    settings = here | {"num_envs": 4, "rollout_steps": 9, "total_steps": 180, "lstm": True}
    settings |= {"hidden_size": 8, "epochs": 1, "minibatches": 2} | more
    train = functools.partial(training.training.train, THREADED_FACTORY)
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    train("pong", place | SHORT_GAMES, settings, out=whole)
    train("pong", place | SHORT_GAMES, settings | {"time_limit_s": 1e-9}, out=parts)
    assert read_checkpoint(parts).counters.steps == (72 if more else 36)
    train(None, place | {"envs_per_worker": 2}, here, resume=parts)

    ours, theirs = read_checkpoint(parts), read_checkpoint(whole)
    assert_same(ours.arrays, theirs.arrays)
    ours.counters.seconds = theirs.counters.seconds
    assert ours.counters == theirs.counters
    assert (parts / "progress.csv").read_text().count("\n") == 6


@pytest.fixture
def graph_type(device, monkeypatch):
    if device.type == "cuda":
        return torch.cuda.CUDAGraph
    cuda = mock.MagicMock(CUDAGraph=Tape)
    monkeypatch.setattr(cuda_graphs, "torch", mock.Mock(cuda=cuda, Generator=torch.Generator))
    monkeypatch.setattr(cuda_graphs, "_graphs_match_eager", lambda _: True)
    monkeypatch.setattr(cuda_graphs, "_TORCH_REGISTERS_GENERATORS", False)
    for user in (learner, rollout):
        monkeypatch.setattr(
            user, "CudaGraphs", lambda _, on, *__: cuda_graphs.CudaGraphs(torch.device("cuda"), on)
        )
    return Tape


@pytest.mark.parametrize(
    ("env", "options", "more"),
    [
        ("pong", SHORT_GAMES, EVERYTHING),
        ("Taxi-v4", {}, PQN | {"lstm": True}),
        ("Pendulum-v1", {}, {}),
    ],
)
def test_graphs_are_replayed_and_change_no_weight(
    ipc, monkeypatch, device, graph_type, env, options, more
):
    options, arrays, replayed = {"address": ipc, "envs_per_worker": 4} | options, [], []
    replay = graph_type.replay
    monkeypatch.setattr(graph_type, "replay", lambda graph: replayed.append(replay(graph)))
    given = {"num_envs": 4, "rollout_steps": 4, "total_steps": 80, "hidden_size": 8} | more
    for graphs in (False, True):
        settings = TrainSettings(**given, epochs=1, minibatches=2, threads=1, graphs=graphs)
        with start_ppo(RunPlan(THREADED_FACTORY, env, options, settings, device)) as (own, _):
            for _ in range(4):  # The learning rate falls meanwhile.
                replayed.clear()
                own.iterate()
            assert len(replayed) == graphs * (2 * 4 + 2 * 5 + 1)  # Arrivals, actions, the update.
            own.iterate(last=True)
            arrays.append(own.arrays())
    assert_same(*arrays)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)  # A failed recording spoils CUDA.
def test_a_call_that_cannot_be_recorded_still_runs(graph_type, device, caplog):
    calls, seen = rollout.CudaGraphs(device, True), []
    for _ in range(4):
        calls.run(lambda: seen.append(torch.ones(1).item()))
    assert (seen, gc.isenabled()) == ([1] * 4, True)
    assert ["without CUDA graphs" in line for line in caplog.messages] == [True]


def test_a_feature_that_fails_its_check_is_left_out_with_one_line(device, caplog):
    def broken(_):
        raise RuntimeError("no\nkernel")

    assert devices.works("bfloat16", devices._convolve_in_bfloat16, device)
    assert [devices.works("magic", broken, device) for _ in range(2)] == [False, False]
    (line,) = caplog.text.splitlines()
    assert "Training without magic" in line


@pytest.fixture
def three_gpus(monkeypatch):
    """A scripted driver. Returns the stand-in for `set_device`, which would make a context."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", set_device := mock.Mock())
    for flag in ("benchmark", "deterministic", "allow_tf32"):  # To have them put back.
        monkeypatch.setattr(torch.backends.cudnn, flag, getattr(torch.backends.cudnn, flag))
    return set_device


def test_each_rank_gets_a_gpu_of_its_own_without_tf32(three_gpus):
    torch.backends.cudnn.allow_tf32 = True
    for name, first in {"auto": 0, "cuda": 0, "cuda:1": 1}.items():
        assert [choose_device(name, rank).index for rank in range(2)] == [first, first + 1]
    three_gpus.assert_called_with(torch.device("cuda", 2))
    assert not torch.backends.cudnn.allow_tf32


def test_the_launcher_checks_the_gpus_of_its_ranks_and_uses_none(three_gpus, ipc, tmp_path):
    launch = mock.Mock(RankLauncher, ranks=2)
    train = functools.partial(training.train, "mock", {"address": ipc}, out=tmp_path, launch=launch)
    train({"device": "cuda:1"})
    with pytest.raises(envwire.UsageError, match="no CUDA device 3 for rank 1"):
        train({"device": "cuda:2"})
    assert (launch.run.call_count, three_gpus.call_count) == (1, 0)


LAUNCHING = """
import pathlib, sys, torch, unittest.mock
from envwire import training
launch = unittest.mock.Mock(ranks=1)
training.train("mock", {}, {"device": "cuda"}, out=pathlib.Path(sys.argv[1]), launch=launch)
assert launch.run.called and not torch._C._cuda_hasPrimaryContext(0)
"""


@needs_cuda
def test_the_launcher_has_no_cuda_context(tmp_path):
    subprocess.run([sys.executable, "-c", LAUNCHING, tmp_path], check=True)


def test_float32_convolves_with_its_whole_mantissa(device):
    value = 1 + 2**-12  # TF32 rounds this to 1. Sums of 256 of it are exact in float32.
    images = torch.full((64, 64, 21, 21), value, device=device)
    weights = torch.ones(32, 64, 2, 2, device=device)
    maps = torch.conv2d(images.to(memory_format=torch.channels_last), weights)
    assert (maps - 256 * value).abs().max() < 0.01  # TF32 would be off by 0.0625.


FAILING_GRAPH = """
import torch
from envwire.trainer.runs.hardware.cuda_graphs import CudaGraphs
calls, generator, seen = CudaGraphs(torch.device("cuda", 0)), torch.Generator("cuda"), []
def draw(generator):
    seen.append(torch.rand(1, device="cuda", generator=generator).item())
for _ in range(4):
    calls.run(draw, generator)
assert len(set(seen)) == 4
"""


@needs_cuda
def test_cuda_goes_on_after_a_failed_recording():
    subprocess.run([sys.executable, "-c", FAILING_GRAPH], check=True)


@needs_cuda
def test_graphs_pass_their_check():
    assert cuda_graphs._graphs_match_eager(choose_device("cuda"))


@needs_cuda
@pytest.mark.parametrize("env", ["Pendulum-v1", "Taxi-v4"])
def test_a_checkpoint_moves_between_the_gpu_and_the_cpu(ipc, tmp_path, env):
    place = {"address": ipc, "envs_per_worker": 16}
    training.train(
        env, place, {"device": "cuda", "rollout_steps": 4, "total_steps": 64}, out=tmp_path
    )
    for steps, name in [(128, "cpu"), (192, "cuda")]:
        training.train(None, place, {"device": name, "total_steps": steps}, resume=tmp_path)
    assert read_checkpoint(tmp_path).counters.updates == 3
    played = training.evaluate_checkpoint(
        tmp_path, None, place, EvalSettings(games=2), device="cuda"
    )
    assert len(played.returns) == 2


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="There are not two CUDA devices.")
def test_two_gpus_train_together(ipc, tmp_path):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node",
        "2",
    ]
    launch += ["-m", "envwire", "train", "CartPole-v1", "--device", "cuda", "--address", ipc]
    subprocess.run([*launch, "--total-steps", "4096", "--out", tmp_path], check=True, timeout=200)
    saved = read_checkpoint(tmp_path)
    assert (saved.task.ranks, saved.counters.updates) == (2, 2)
