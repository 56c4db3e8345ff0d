"""Measures a clone plus a restore against a step of the same pool, early and late in a game."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import Any

import numpy as np

from envwire.bench.harness import figures
from envwire.bench.harness.contenders import ENVWIRE_OPTIONS, envwire_player
from envwire.bench.harness.figures import Section
from envwire.bench.harness.players import random_actions
from envwire.bench.harness.runner import Runner
from envwire.bench.harness.slices import Slice, interleave, repeated
from envwire.client.pool import Pool
from envwire.client.state.snapshot import Snapshot

_CALLS = 16  # The timed calls in one slice.
_LATEST_STEP = 2000  # The search for an episode's end stops here. Some games never end.


def measure(runner: Runner) -> Section:
    settings, section = runner.settings, Section("Clone plus restore")
    pools: dict[str, Any] = {
        f"{name}, batch of {settings.num_envs}": runner.player(name).env for name in ENVWIRE_OPTIONS
    }
    runner.log("Timing snapshots")
    probe_pool = runner.player("envwire-auto").env
    actions = random_actions(int(probe_pool.single_action_space.n), settings.num_envs)
    moments = _early_and_late(probe_pool, actions)
    with contextlib.closing(envwire_player(dataclasses.replace(settings, num_envs=1))) as single:
        for name, pool in ({"envwire, one env": single.env} | pools).items():
            for age, snapshots in moments.items():
                start = pool, snapshots[: pool.num_envs], actions[age:, : pool.num_envs]
                cases = {
                    "step": functools.partial(_steps, *start),
                    "snapshot": functools.partial(_round_trips, *start),
                }
                timings = interleave(cases, settings.slices, settings.case_s / 8)
                case = f"{name}, at step {age}"
                section.add(case, "step, ms", figures.duration(timings["step"], 1e-3))
                round_trip = figures.duration(timings["snapshot"], 1e-3)
                section.add(case, "clone + restore, ms", round_trip)
                cost = figures.ratio(timings["step"], timings["snapshot"])
                section.add(case, "cost in steps", cost)
    return section


def _early_and_late(pool: Pool, actions: np.ndarray) -> dict[int, list[Snapshot]]:
    """Return snapshots from soon after a reset and from shortly before any episode ends.

    The keys are the step numbers at which the snapshots were taken. If a slice starts from either
    set of snapshots and plays the same `actions`, no episode ends during the slice.
    """
    pool.reset(seed=0)
    moments: dict[int, list[Snapshot]] = {}
    stride = 2 * _CALLS
    for age in range(0, _LATEST_STEP + 1, stride):
        snapshots = pool.clone_state()
        ended = any(np.any(pool.step(each)[2:4]) for each in actions[age : age + stride])
        if not (ended and moments):  # Keep the early snapshots (step `stride`) and the newest.
            moments = {at: moments[at] for at in moments if at == stride} | {age: snapshots}
        if ended:
            break
    return moments


def _steps(pool: Pool, snapshots: list[Snapshot], actions: np.ndarray) -> Slice:
    """Time one slice of ordinary steps, starting from `snapshots`."""
    pool.restore_state(snapshots)
    pool.step(actions[0])  # The first step after a restore may cost more than the others.
    following = iter(actions[1:])
    return repeated(lambda: pool.step(next(following)), _CALLS)


def _round_trips(pool: Pool, snapshots: list[Snapshot], actions: np.ndarray) -> Slice:
    """Time one slice of clones and restores, starting from `snapshots`."""
    pool.restore_state(snapshots)
    spent = 0.0
    for each in actions[:_CALLS]:
        pool.step(each)  # Untimed. It ensures that each clone is of a new state.
        spent += repeated(lambda: pool.restore_state(pool.clone_state()), 1).seconds
    return Slice(_CALLS, spent)
