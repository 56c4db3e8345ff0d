"""Measures a seeded reset of all envs, against ALE's vector env."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

from envwire.bench.harness import figures
from envwire.bench.harness.contenders import ENVWIRE_OPTIONS
from envwire.bench.harness.figures import Section
from envwire.bench.harness.players import Player
from envwire.bench.harness.runner import Runner
from envwire.bench.harness.slices import Slice, interleave, repeated


def measure(runner: Runner) -> Section:
    settings, section = runner.settings, Section(f"Seeded reset of {runner.settings.num_envs} envs")
    cases = {
        name: _resets(runner.player(name), settings.num_envs, settings.slice_s / 5)
        for name in ("ale", *ENVWIRE_OPTIONS)
    }
    runner.log("Timing resets")
    timings = interleave(cases, max(settings.slices // 2, 2))  # ALE's resets are very slow.
    for name, slices in timings.items():
        section.add(name, "ms", figures.duration(slices, 1e-3))
        if name in ENVWIRE_OPTIONS:
            section.add(name, "x faster than ale", figures.ratio(slices, timings["ale"]))
    return section


def _resets(player: Player, num_envs: int, seconds: float) -> Callable[[], Slice]:
    """Return a function that times seeded resets for about `seconds`, as one slice."""
    seeds = itertools.count(num_envs, num_envs)  # No env gets a seed twice.
    env: Any = player.env

    def one_slice() -> Slice:
        calls, spent = 0, 0.0
        while spent < seconds:
            player.step()  # Untimed. It ensures that each reset interrupts a game in progress.
            spent += repeated(functools.partial(env.reset, seed=next(seeds)), 1).seconds
            calls += 1
        return Slice(calls, spent)

    return one_slice
