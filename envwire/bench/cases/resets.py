"""A seeded reset of all envs, against ALE's vector env."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

from envwire.bench.harness import figures
from envwire.bench.harness.contenders import OURS
from envwire.bench.harness.figures import Section
from envwire.bench.harness.lineup import Lineup
from envwire.bench.harness.players import Player
from envwire.bench.harness.slices import Slice, interleave, repeated


def measure(lineup: Lineup) -> Section:
    settings, section = lineup.settings, Section(f"Seeded reset of {lineup.settings.num_envs} envs")
    cases = {
        name: _resets(lineup.player(name), settings.num_envs, settings.slice_s / 5)
        for name in ("ale", *OURS)
    }
    lineup.tell("Timing resets")
    taken = interleave(cases, max(settings.slices // 2, 2))  # One of ALE's resets takes seconds.
    for name, slices in taken.items():
        section.add(name, "ms", figures.milliseconds(slices))
        if name in OURS:
            section.add(name, "x faster than ale", figures.ratio(slices, taken["ale"]))
    return section


def _resets(player: Player, num_envs: int, seconds: float) -> Callable[[], Slice]:
    seeds = itertools.count(num_envs, num_envs)  # No env gets a seed twice.
    env: Any = player.env

    def one_slice() -> Slice:
        calls, spent = 0, 0.0
        while spent < seconds:
            player.step()  # Off the clock, so that each reset has a game to undo.
            spent += repeated(functools.partial(env.reset, seed=next(seeds)), 1).seconds
            calls += 1
        return Slice(calls, spent)

    return one_slice
