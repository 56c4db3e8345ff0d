"""Random programs of all public calls, with kills, on every placement beside the reference."""

import os
import signal

import numpy as np
import pytest
import sample_envs
from gymnasium.vector.utils import batch_space
from helpers import assert_same, digest

import envwire

pytestmark = pytest.mark.filterwarnings("ignore::envwire.FaultWarning")
COUNT = 6
ENVS = {
    "breakout": {"preset": "sb3", "sticky_p": 0.25, "max_episode_frames": 150},
    "seaquest": {"continuous": True, "life_loss": "resume", "max_episode_frames": 100},
    "mock": {"episode_length": 9, "lives": [2, 2, 1, 1, 0], "echo": True, "life_loss": "continue"},
    "Taxi-v4": {"max_episode_steps": 11},
    "Pendulum-v1": {"max_episode_steps": 7},
}


class Program:
    """Makes random calls of a pool. What it chooses depends only on the seed and the results."""

    def __init__(self, pool, seed, folder, kills):
        self.pool, self.random, self.kills = pool, np.random.default_rng(seed), kills
        self.file, self.is_atari = folder / f"{id(self)}.pool", pool.action_sets is not None
        self.stepping, self.snapshots, self.states, self.killed = set(), [], [], set()

    def run(self, calls):
        names = [name for name in dir(self) if name.startswith("do_")] + ["do_step"] * 8
        yield self.pool.reset()
        for _ in range(calls):
            if len(self.stepping) == COUNT:
                yield self.do_recv()
            yield getattr(self, self.random.choice(names))()

    def some(self, among=None):
        """Return some envs in a random order: by default those that are not stepping."""
        among = sorted(set(range(COUNT)) - self.stepping if among is None else among)
        return self.random.permutation(among)[: self.random.integers(1, len(among) + 3)]

    def actions(self, ids):
        space = batch_space(self.pool.single_action_space, len(ids))
        space.seed(int(self.random.integers(2**31)))
        return space.sample()

    def sequence(self, ids):
        return np.stack([self.actions(ids) for _ in range(self.random.integers(1, 6))])

    def do_step(self):
        return self.pool.step(self.actions(ids := self.some()), ids)

    def do_step_into_buffers(self):
        out = self.pool.buffers(envwire.Layout(debug=True), len(ids := self.some()))
        return self.pool.step(self.actions(ids), ids, out=out)

    def do_send(self):
        self.pool.send(self.actions(ids := self.some()), ids)
        self.stepping.update(ids.tolist())

    def do_recv(self):
        if self.stepping:
            self.stepping.difference_update((ids := self.some(self.stepping)).tolist())
            return self.pool.recv(ids)

    def do_rollout(self):
        return self.pool.rollout(self.sequence(ids := self.some()), ids)

    def do_reset(self):
        self.stepping.difference_update((ids := self.some(range(COUNT))).tolist())
        mask = np.isin(range(COUNT), ids)
        return [
            lambda: self.pool.reset_indices(ids, seeds=int(ids[0])),
            lambda: self.pool.reset_done(mask),
            lambda: self.pool.reset(options={"reset_mask": mask}),
        ][self.random.integers(3)]()

    def do_clone(self):
        self.snapshots += (taken := self.pool.clone_state(self.some()))
        return [each.to_bytes() if self.is_atari else dict(each._record) for each in taken]

    def do_restore(self):
        if self.snapshots:
            self.stepping.difference_update((ids := self.some(range(COUNT))).tolist())
            picks = self.random.integers(len(self.snapshots), size=len(ids))
            seeds = int(picks[0]) if picks[0] % 2 else None
            return self.pool.restore_state([self.snapshots[i] for i in picks], ids, seeds=seeds)

    def do_save_and_load(self):
        if not self.stepping:
            self.pool.save(self.file)
            return digest(self.do_step()), self.pool.load(self.file)

    def do_branch(self):
        self.states += self.pool.keep_states(ids := self.some()).tolist()
        sources = self.random.choice(self.states, len(ids))
        *results, info = self.pool.branch(sources, self.sequence(ids), ids)
        self.states += info.pop("state").tolist()
        self.pool.drop_states([self.states.pop(0)])
        return results, info, dict(self.pool.snapshots_of(self.states[-1:])[0]._record)

    def do_query(self):
        if self.is_atari:
            return self.pool.render(self.some()), self.pool.reset_faulted()
        self.pool.set_attr("note", int(self.random.integers(9)), ids := self.some())
        return self.pool.get_attr("note", ids)

    def do_kill(self):
        pid = self.pool.worker_pids[self.random.integers(COUNT)]
        if self.kills and pid not in self.killed:
            self.killed.add(pid)
            os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize(("seed", "env"), list(enumerate(ENVS)))
def test_every_placement_gives_the_references_results_through_kills(
    make, ipc, tcp, tmp_path, seed, env
):
    placements = [
        {},
        {"envs_per_worker": "auto", "copy": False},
        {"envs_per_worker": 4, "transport": "zmq"},
        {"envs_per_worker": "auto", "address": tcp},
        {"envs_per_worker": 2, "address": [tcp, ipc]},
    ]
    mode = ["NextStep", "SameStep", "Disabled"][seed % 3]
    options = ENVS[env] | {"seed": seed, "autoreset_mode": mode}
    reference = make(env, COUNT, preprocess_at="client", envs_per_worker=3, **options)
    pools = [make(env, COUNT, **options, **each) for each in placements]
    assert [pool.config["stepper"] for pool in (reference, *pools)] == ["reference"] + 5 * [
        "compiled"
    ]
    calls = 80 if env == "Taxi-v4" else 130  # Cloning Taxi takes long.
    runs = [Program(pool, seed, tmp_path, kills=True).run(calls) for pool in pools]
    for expected, *others in zip(
        Program(reference, seed, tmp_path, kills=False).run(calls), *runs, strict=True
    ):
        for result in others:
            assert_same(result, expected)
    assert all(pool.counters()["recoveries"] >= 2 for pool in pools)


@pytest.mark.parametrize(
    ("env", "options", "stepper", "reason"),
    [
        ("mock", {}, "compiled", "default"),
        ("mock", {"preprocess_at": "client"}, "reference", "preprocess_at"),
        (sample_envs.Echo, {"address": None}, "reference", "no fixed size"),
    ],
)
def test_config_says_which_stepper_runs_and_why(make, env, options, stepper, reason):
    config = make(env, 1, **options).config
    assert config["stepper"] == stepper
    assert reason in config["stepper_reason"]
