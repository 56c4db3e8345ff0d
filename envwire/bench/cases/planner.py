"""Measures a planner's loop: restore a state, take a step, read the RAM, and clone the new state.

A second case grows a search tree with pixel observations, to measure the memory that kept states
take.
"""

from __future__ import annotations

import dataclasses
import itertools
import os
import time
from functools import partial
from typing import Any

import numpy as np

from envwire.bench.harness import usage
from envwire.bench.harness.bare_emulators import BareAle, EmulatorPerCore
from envwire.bench.harness.contenders import Start
from envwire.bench.harness.figures import Measurement, Section
from envwire.bench.harness.players import Player
from envwire.bench.harness.runner import Runner
from envwire.bench.harness.settings import Settings
from envwire.factory import make

_TREE_CALLS = 100  # The calls of `branch` that grow the tree.


class _AlePlanner(BareAle):
    """The planner's loop on ale-py. It holds `num_envs` states, and advances each in turn."""

    def __init__(self, settings: Settings, seed: int) -> None:
        super().__init__(settings, seed)
        self._states = [self.ale.cloneState(include_rng=True)] * settings.num_envs
        self._turns, self._ram = itertools.cycle(range(settings.num_envs)), np.zeros(128, np.uint8)

    def step(self) -> int:
        self.ale.restoreState(self._states[turn := next(self._turns)])
        super().step()
        self.ale.getRAM(self._ram)
        self._states[turn] = self.ale.cloneState(include_rng=True)
        return 1


class _Planner(Player):
    """The planner's loop on an envwire pool, through `Pool.branch`.

    At each step every env continues from another env's state. An env whose game has ended starts a
    new game.
    """

    def __init__(self, settings: Settings, **options: Any) -> None:
        count, options["sticky_p"] = settings.num_envs, settings.sticky_p
        pool: Any = make(settings.game, count, seed=0, envs_per_worker="auto", **options)
        pool.reset()
        super().__init__(pool, pool.single_action_space.n, count, settings)
        self._states = pool.keep_states()

    def _advance(self, actions: Any) -> int:
        pool = self.env
        _, _, terminated, truncated, info = pool.branch(self._states[::-1], actions[None])
        pool.drop_states(self._states)
        self._states = info["state"]
        if len(ended := np.flatnonzero(terminated | truncated)):
            pool.reset_indices(ended)
            pool.drop_states(self._states[ended])
            self._states[ended] = pool.keep_states(ended)
        return int(info["steps"].sum())

    def grow_tree(self) -> dict[str, float]:
        """Grow a tree by branching from random states, drop it, and return the figures."""
        pool, random, count = self.env, np.random.default_rng(0), len(self._states)
        for _ in range(_TREE_CALLS):  # Skip the title screen, whose frames compress too well.
            pool.step(next(self._actions))
        tree, seconds, before = np.empty(0, np.int64), [], usage.pss_mb([os.getpid()])
        parents = pool.keep_states()
        for _ in range(_TREE_CALLS):
            actions, start = next(self._actions)[None], time.perf_counter()
            reached = pool.branch(parents, actions)[4]["state"]
            seconds.append(time.perf_counter() - start)
            tree = np.concatenate([tree, reached])
            parents = random.choice(tree, count)
        grown = usage.pss_mb([os.getpid()]) - before
        snapshots = [len(each.to_bytes()) for each in pool.snapshots_of(reached[:64])]
        pool.drop_states(tree)
        return {
            "states": len(tree),
            "KB per state": 1000 * grown / len(tree),
            "KB per snapshot": sum(snapshots) / len(snapshots) / 1000,
            "MB after drop_states": usage.pss_mb([os.getpid()]) - before,
            "slowest call, x the median": max(seconds) / float(np.median(seconds)),
        }


def measure(runner: Runner) -> Section:
    count = 4 * runner.settings.wide_envs
    section = Section(f"Steps with a restore and a clone each, {count} at a time, on RAM")
    for settings in dataclasses.replace(runner.settings, num_envs=count).by_game():
        section.group = settings.game
        starts: dict[str, Start] = {
            "ale-py": partial(EmulatorPerCore, settings, _AlePlanner),
            "envwire-auto": partial(_Planner, settings, obs_type="ram"),
        }
        runner.compare(starts, section)
        with runner.started({"tree": partial(_Planner, settings)}) as processes:
            for name, value in processes["tree"].call(_Planner.grow_tree).items():
                section.add("a tree of pixel states", name, Measurement.exact(value))
    section.note("ale-py runs the loop in one process for each core.")
    section.note("A tree's memory is the growth of the client's PSS, with the cache of new states.")
    return section
