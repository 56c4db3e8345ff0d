"""Self-play on a GPU. Skipped where there is none."""

import copy

import pytest
import torch
from self_play_tools import POLICIES, check_swap, mock

from envwire.trainer.runs.checkpoint import Checkpoint
from envwire.trainer.runs.settings import TrainSettings
from envwire.trainer.selfplay.learner import SelfPlayLearner
from envwire.trainer.selfplay.settings import SelfPlaySettings, policies_for


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_on_cuda_swaps_reach_the_device_and_self_play_learns_and_resumes(ipc):
    with mock(ipc, POLICIES, episode_length=100, rewards=1.0) as pool:
        for policy in range(3):
            check_swap(pool, POLICIES, policy, 3, [0], "cuda")

    own = SelfPlaySettings(freeze_every=4, swap_every=1)
    small = TrainSettings(
        num_envs=16,
        rollout_steps=8,
        lstm=True,
        hidden_size=16,
        learning_rate=0.01,
        reward_scale=0.1,
    )
    script = {"echo": True, "episode_length": [4, 6], "turn_based": True, "shuffle_seats": True}
    with mock(ipc, policies_for(own, 16, 2), **script) as pool:
        learner = SelfPlayLearner(pool, small, own, torch.device("cuda"))
        rows = [learner.iterate() for _ in range(20)]
        # The mock pays each of a seat's two moves its number: 5 in all at random, and 10 at best.
        assert rows[-1]["return"] > 8
        assert rows[-1]["elo"] > 1050
        counters, arrays = copy.deepcopy(learner.counters), learner.arrays()
        saved = Checkpoint(path=None, task=None, settings=small, counters=counters, arrays=arrays)
        expected = learner.iterate()
        resumed = SelfPlayLearner(pool, small, own, torch.device("cuda"))
        resumed.restore(saved)
        found = resumed.iterate()
    for name in ("steps", "games", "elo", "value_loss"):
        assert found[name] == pytest.approx(expected[name], rel=1e-3)
