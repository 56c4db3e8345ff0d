"""Measures the EnvPool adapter beside EnvPool, with the settings of CleanRL's Atari scripts.

Those reset an env at each lost life, with no-ops. The default preset's ratio is the yardstick.
"""

from __future__ import annotations

import functools
import importlib

from envwire.bench.harness import figures, peers
from envwire.bench.harness.figures import Measurement, Section
from envwire.bench.harness.players import Player
from envwire.bench.harness.runner import Runner
from envwire.bench.harness.settings import Settings

_LIBRARIES = {"envpool, CleanRL": "envpool", "the adapter, CleanRL": "envwire.compat.envpool"}


def _start(library: str, settings: Settings) -> Player:
    envs = importlib.import_module(library).make(
        peers.task_of(settings),
        env_type="gymnasium",
        num_envs=settings.num_envs,
        episodic_life=True,
        reward_clip=True,
        seed=1,
    )
    envs.reset()
    return Player(envs, envs.action_space.n, settings.num_envs, settings)


def measure(runner: Runner) -> Section:
    section = Section(f"CleanRL's settings, with {runner.settings.large_envs} envs")
    for settings in runner.settings.large().by_game():
        section.group = settings.game
        if not runner.available(["envpool"], settings, section):
            continue
        starts = {n: functools.partial(_start, each, settings) for n, each in _LIBRARIES.items()}
        with (
            runner.tuned(["envpool", "envwire-auto"], settings, section, ", large") as defaults,
            runner.started(starts) as cleanrl,
        ):
            timings = runner.measure(defaults | cleanrl)
        for name, slices in timings.items():
            section.add(name, "steps/s", figures.rate(slices))
        ratios = []
        for theirs, ours in (("envpool", "envwire-auto"), tuple(_LIBRARIES)):
            ratios.append(figures.ratio(timings[ours], timings[theirs]))
            section.add(ours, "x EnvPool", ratios[-1])
        share = Measurement.exact(ratios[1].value / ratios[0].value)
        section.add("the adapter, CleanRL", "x the default's ratio", share)
    section.summarize("the adapter, CleanRL", "x the default's ratio")
    return section
