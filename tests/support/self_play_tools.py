"""Checks of the trainer's side of swaps, for the CPU and the GPU tests alike."""

import numpy as np
import torch

from envwire.multi_agent import make_multi_agent
from envwire.trainer.networks.agent import new_agent
from envwire.trainer.runs.settings import TrainSettings
from envwire.trainer.selfplay.inputs import input_space
from envwire.trainer.selfplay.rollout import SelfPlayRollout

ENV, GAME, STEP, SEAT, LAST_ACTION = range(5)  # What the mock shows.
NEW = 1  # The version that is swapped in.
# Env e is in group e % 2, so each group has all four kinds.
POLICIES = [own for own in ([0, 0, 0], [0, 1, 2], [0, 2, 2], [0, 1, 1]) for _ in range(2)]


def mock(ipc, policies, groups=2, **options):
    count, seats = np.shape(policies)
    options |= {"address": ipc, "envs_per_worker": count, "seed": 0, "seats": seats}
    return make_multi_agent("mock", count, policies=policies, groups=groups, **options)


class Table:
    """A rollout with recurrent networks, which notes the tensors that they are called with."""

    def __init__(self, pool, device="cpu"):
        self.pool, self.reads = pool, {}
        self.spaces = spaces = input_space(pool), pool.single_action_space
        self.networks = {
            version: new_agent(
                *spaces, TrainSettings(seed=version, lstm=True, hidden_size=4), torch.device(device)
            )
            for version in (0, NEW)
        }
        self.rollout = SelfPlayRollout(pool, self.networks, steps=12)
        for version, network in self.networks.items():
            network.register_forward_pre_hook(lambda _, read, v=version: self._note(v, *read))
        for policy in range(pool.lineup.num_policies):
            pool.swap(policy, 0)
        pool.reset(seed=0)
        self.rollout.take_initial_batches()

    def _note(self, version, obs, legal, first, memory):
        whole = self.rollout.inputs.obs[0]
        assert obs[0].untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()
        start = obs[0].storage_offset() // whole.stride(0)  # A slice, so nothing was gathered.
        for place in range(len(first)):
            tensors = {"obs": obs[0], "seat": obs[1], "first": first, "memory": memory}
            read = {name: tensor[place].tolist() for name, tensor in tensors.items()}
            self.reads[start + place] = read | {"version": version}

    def act(self, groups):
        for group in groups:
            self.rollout.act(group, None)

    def receive(self, groups):
        for group in groups:
            self.rollout.receive(group)

    def play(self, steps, in_flight, swapped):
        """Play, swap while some groups are in flight, and play on. Return what was seen."""
        groups = range(self.pool.lineup.groups)
        for _ in range(steps):
            self.act(groups)
            self.receive(groups)
        self.act(in_flight)
        swap = None if swapped is None else self.rollout.swap(swapped, NEW, "now")
        self.receive(in_flight)
        outcomes, later = np.array(self.rollout.inputs.outcomes).T, []
        for _ in range(3):
            self.reads = {}
            self.act(groups)
            self.receive(groups)
            later.append(self.reads)
        return swap, outcomes, later


def check_swap(pool, policies, swapped, steps, in_flight, device="cpu"):
    """Compare a run with a swap to one without. Return the latter's outcomes and reads."""
    _, usual_news, usual = Table(pool, device).play(steps, in_flight, None)
    swap, outcomes, reads = Table(pool, device).play(steps, in_flight, swapped)
    envs = [env for env, own in enumerate(policies) if swapped in own]
    assert swap.envs.tolist() == envs
    assert len(reads[0]) == np.size(policies)
    for row, read in reads[0].items():
        env = read["obs"][ENV]
        if env in envs:
            assert read["obs"][STEP:] == [0, read["seat"], -1]
            assert read["first"]
            assert not np.any(read["memory"])
            assert not outcomes[row].any()
            assert read["version"] == (NEW if pool.lineup.policy[row] == swapped else 0)
            assert reads[1][row]["obs"][:SEAT] == [env, read["obs"][GAME], 1]
        else:
            assert [each[row] for each in reads] == [each[row] for each in usual]
            assert outcomes[row].tolist() == usual_news[row].tolist()
    return usual_news, usual[0]
