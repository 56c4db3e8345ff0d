"""Measures the client's CPU time, which limits a pool's rate however many cores there are."""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import Any

from envwire.bench.harness import figures
from envwire.bench.harness.contenders import envwire_player
from envwire.bench.harness.figures import Measurement, Section
from envwire.bench.harness.runner import Runner
from envwire.system import host

# `make` keywords for a mock whose frames are already 84x84, so that its workers neither emulate nor
# resize.
_NO_WORK_ENV = {
    "env": "mock",
    "frames": [[[0] * 84] * 84],
    "screen_size": None,
    "episode_length": 10**9,
}


def measure(runner: Runner) -> Section:
    settings = runner.settings
    section = Section("The client's CPU time", group=settings.game)
    few, many, workers = host.usable_cores(), settings.wide_envs, settings.large_envs
    no_work_case = f"{workers} workers that emulate nothing, {16 * workers} envs"
    cases: dict[str, tuple[int, dict[str, Any]]] = {
        f"auto, {few} envs": (few, {"envs_per_worker": "auto"}),
        f"auto, {many} envs": (many, {"envs_per_worker": "auto"}),
        no_work_case: (16 * workers, {"envs_per_worker": 16, **_NO_WORK_ENV}),
    }
    starts = {
        case: partial(envwire_player, dataclasses.replace(settings, num_envs=count), **options)
        for case, (count, options) in cases.items()
    }
    with runner.started(starts) as processes:
        runner.measure(processes)
        spent = {c: runner.records(r, "cpu") for c, r in processes.items()}
    calls = {}
    for case, slices in spent.items():
        calls[case] = figures.duration(slices, 1e-6 / cases[case][0])
        section.add(case, "us per call", calls[case])
        section.add(case, "us per env step", figures.duration(slices, 1e-6))
        section.add(case, "steps per CPU second", figures.rate(slices))
    if many > few:  # Fit a line through the two sizes. Its intercept is the fixed cost of a call.
        small, large, _ = (each.value for each in calls.values())
        fixed = small - few * (large - small) / (many - few)
        section.add(f"auto, {many} envs", "fixed us per call", Measurement.exact(fixed))
    section.note("The time is that of all the client's threads, in the kernel too.")
    return section
