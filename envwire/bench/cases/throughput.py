"""Measures steps per second under random play: by game, pool size, policy delay and core count."""

from __future__ import annotations

import dataclasses

from envwire.bench.harness import figures, hardware
from envwire.bench.harness.contenders import LIMITS, PEERS
from envwire.bench.harness.figures import Section
from envwire.bench.harness.runner import Runner
from envwire.bench.harness.settings import Settings
from envwire.system import host

HEADLINE = "envwire-auto", "x fastest peer"  # The figure that is summarized over the games.
_BASELINES = [*LIMITS, "gymnasium", "envpool"]
_PROCESS_PER_ENV = ("gymnasium", "envwire")


def measure(runner: Runner) -> Section:
    settings = runner.settings
    section = _in_each_game(runner, settings)
    section.note(
        f"With all contenders closed, the cores were {hardware.busy_share(settings.slice_s):.0%} "
        "busy. More than a few percent makes the figures unreliable."
    )
    return section


def measure_large(runner: Runner) -> Section:
    """Measure at `large_envs`, without the contenders that need a process per env."""
    return _in_each_game(runner, _without(runner.settings.large(), *_PROCESS_PER_ENV), ", large")


def _in_each_game(runner: Runner, settings: Settings, purpose: str = "") -> Section:
    section = Section(f"Throughput of {settings.num_envs} envs")
    for each in settings.by_game():
        section.group = each.game
        _compare(runner, section, each, purpose)
    section.summarize(*HEADLINE)
    return section


def measure_with_policy(runner: Runner) -> Section:
    """Measure with a delay before each batch of actions, which imitates a policy."""
    settings = _without(runner.settings, *LIMITS)
    section = Section(
        f"Throughput of {settings.num_envs} envs, with {settings.policy_ms:g} ms of policy a batch",
        group=settings.game,
    )
    _compare(runner, section, dataclasses.replace(settings, policy_s=settings.policy_ms / 1000))
    return section


def measure_scaling(runner: Runner) -> Section:
    """Measure on 1, 2, 4, ... cores, by pinning this process. Its children inherit the cores."""
    settings = _without(runner.settings, *_PROCESS_PER_ENV)
    section = Section(f"Scaling of {settings.game}, with {settings.envs_per_core} envs a core")
    cores, most = host.allowed_cores(), host.usable_cores()
    # Using fewer cores needs CPU affinity. On a system that lacks it, `cores` is empty.
    fewer = [2**power for power in range(most.bit_length()) if cores]
    # Begin with all cores, because the peers are tuned in the first comparison.
    counts = sorted({most, *fewer}, reverse=True)
    try:
        for count in counts:
            host.pin_to(cores[:count])
            section.group = f"{count} core{'s' * (count > 1)}"
            sized = dataclasses.replace(settings, num_envs=count * settings.envs_per_core)
            _compare(runner, section, sized, ", scaling")
    finally:
        host.pin_to(cores)
    return section


def _without(settings: Settings, *names: str) -> Settings:
    kept = tuple(name for name in settings.contenders if name not in names)
    return dataclasses.replace(settings, contenders=kept)


def _compare(runner: Runner, section: Section, settings: Settings, purpose: str = "") -> None:
    """Time all contenders, and add their rates, their ratios to the baselines, and latencies."""
    runner.log(f"Starting {settings.num_envs} envs of each contender: {section.group}")
    with runner.tuned(settings.contenders, settings, section, purpose) as processes:
        timings = runner.measure(processes)
        latencies = {
            name: runner.records(process, "latencies")
            for name, process in processes.items()
            if name not in LIMITS and not name.endswith("async")
        }
    rates = {name: figures.rate(slices) for name, slices in timings.items()}
    baselines = {name: timings[name] for name in _BASELINES if name in timings}
    if peers := [name for name in PEERS if name in timings]:
        fastest = max(peers, key=lambda name: rates[name].value)
        baselines["fastest peer"] = timings[fastest]
        section.note(f"{section.group}: the fastest peer is {fastest}.")
    for name, slices in timings.items():
        section.add(name, "steps/s", rates[name])
        for baseline, others in baselines.items():
            section.add(name, f"x {baseline}", figures.ratio(slices, others))
    for name, steps in latencies.items():
        section.add(name, "median ms", figures.percentile_ms(steps, 50))
        section.add(name, "p99 ms", figures.percentile_ms(steps, 99))
