"""`envwire.compat.torchrl` under TorchRL's checker and collector, and beside its GymEnv."""

import contextlib
import multiprocessing

import pytest
import torch
from helpers import ROOT, blocks_of
from sample_envs import Nested

import envwire

pytestmark = pytest.mark.filterwarnings("ignore:.*WeightUpdater:DeprecationWarning")


@pytest.fixture(scope="module")
def rl():
    """TorchRL takes seconds to import and sets the start method, so only this file may see it."""
    method = multiprocessing.get_start_method(allow_none=True)
    import torchrl.collectors
    import torchrl.envs

    yield torchrl
    multiprocessing.set_start_method(method, force=True)


@pytest.fixture
def make(ipc, rl):
    from envwire.compat import torchrl

    with contextlib.ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(
            contextlib.closing(torchrl.make(*args, **{"address": ipc} | kwargs))
        )


@pytest.mark.parametrize("name", ["pong", "Pendulum-v1", "Taxi-v4", Nested])
def test_check_env_specs_passes(rl, make, name):
    env = make(name, 3, envs_per_worker=3, **{"address": None} if callable(name) else {})
    rl.envs.check_env_specs(env)


@pytest.mark.parametrize(
    ("name", "categorical"), [("CartPole-v1", False), ("Taxi-v4", True), ("Pendulum-v1", False)]
)
def test_specs_and_steps_equal_those_of_torchrls_own_envs(rl, make, name, categorical):
    env = make(name, 2, categorical_action_encoding=categorical)
    peer = rl.envs.SerialEnv(
        2, lambda: rl.envs.GymEnv(name, categorical_action_encoding=categorical)
    )
    peer.set_seed(0)  # Starts its envs.
    assert env.set_seed(3) == 5
    for index, each in enumerate(peer._envs):
        each.set_seed(3 + index)
    env.reset()  # GymEnv's set_seed is a reset.
    assert env.action_spec == peer.action_spec
    assert env.observation_spec["observation"] == peer.observation_spec["observation"]
    torch.manual_seed(0)
    ours, theirs, ended = env.reset(), peer.reset(), 0
    for _ in range(40):
        ours["action"] = theirs["action"] = env.action_spec.rand()
        step, ours = env.step_and_maybe_reset(ours)
        peer_step, theirs = peer.step_and_maybe_reset(theirs)
        assert (step == peer_step.select(*step.keys(True, True))).all()
        ended += step["next", "done"].sum()
    assert ended or name != "CartPole-v1"


def test_a_collector_plays_on_across_lost_lives(rl, make):
    env = make("breakout", 2, preset="sb3", seed=0, frame_skip=8)
    collector = rl.collectors.Collector(env, frames_per_batch=100, total_frames=100)
    (batch,) = (each.clone() for each in collector)
    collector.shutdown()
    assert batch["observation"].shape == (2, 50, 4, 84, 84)
    ended = batch["next", "done"][:, :-1, 0]
    same = batch["next", "observation"][:, :-1] == batch["observation"][:, 1:]
    assert torch.equal(same.flatten(2).all(-1), ~ended)
    assert batch["lives"][:, 1:][ended].min() < 4
    assert env.pool.closed


def test_masks_reach_torchrls_action_mask_transform(rl, make):
    env = make("Taxi-v4", 2, seed=0, layout=envwire.Layout(legal="mask"), illegal_action="refuse")
    played = rl.envs.TransformedEnv(env, rl.envs.ActionMask()).rollout(20)
    assert not played["action_mask"].all()
    assert played["action_mask"][played["action"].bool()].all()


def test_indices_in_place_of_one_hot_actions_are_refused(make):
    env = make("CartPole-v1", 2)
    with pytest.raises(envwire.UsageError, match="categorical_action_encoding"):
        env.step(env.reset().set("action", torch.tensor([0, 1])))


def test_all_examples_of_the_integrations_page_run(rl, monkeypatch, tmp_path):
    """Here, where the libraries are imported already."""
    monkeypatch.chdir(tmp_path)
    blocks = blocks_of(ROOT / "docs" / "integrations.md")
    assert blocks
    for block in blocks:
        exec(block, {})
