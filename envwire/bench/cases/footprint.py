"""Measures a pool's start-up time, memory, client CPU time, and CPU use while idle."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from functools import partial

from envwire.bench.harness import figures, usage
from envwire.bench.harness.contenders import ENVWIRE_OPTIONS, Start, envwire_player
from envwire.bench.harness.figures import Measurement, Section
from envwire.bench.harness.process import ContenderProcess
from envwire.bench.harness.runner import Runner
from envwire.bench.harness.settings import LARGEST_POOL_FACTOR
from envwire.bench.harness.slices import Slice, interleave
from envwire.testing import server_process


def measure_startup(runner: Runner) -> Section:
    settings = runner.settings.large()
    section = Section(
        f"From nothing to the first observation of {settings.num_envs} envs", group=settings.game
    )
    names = [name for name in ("ale", "envpool", *ENVWIRE_OPTIONS) if name in settings.contenders]
    cases = {
        name: partial(_time_start, next(iter(variants.values())))
        for name, variants in runner.available(names, settings, section).items()
    }
    runner.log("Timing starts")
    timings = interleave(cases, max(settings.slices // 4, 2), warm_up=False)
    peers = [timings[name] for name in timings if name not in ENVWIRE_OPTIONS]
    for name, slices in timings.items():
        section.add(name, "seconds", figures.duration(slices, 1))
        if name in ENVWIRE_OPTIONS and peers:
            ratio = figures.ratio(slices, max(peers, key=lambda each: figures.rate(each).value))
            section.add(name, "x faster than the fastest peer", ratio)
    section.note("Each starts in a new process that has imported its library.")
    return section


def _time_start(start: Start) -> Slice:
    """Start a contender in a new process, and return its start-up time as a slice."""
    with contextlib.closing(ContenderProcess(start)) as process:
        return Slice(1, process.recv())


def measure(runner: Runner) -> Section:
    settings = runner.settings
    section = Section("Memory, the client's CPU time and idling", group=settings.game)
    _compare_sizes(runner, section, "envwire", settings.num_envs, 4 * settings.num_envs)
    largest = LARGEST_POOL_FACTOR * settings.wide_envs
    _compare_sizes(runner, section, "envwire-auto", settings.wide_envs, largest)
    with server_process() as daemon:
        _add_idle_cpu(section, "a daemon", daemon.process.pid, settings.case_s)
    section.note("Memory is the PSS of the client, its private server and all workers.")
    return section


def _compare_sizes(runner: Runner, section: Section, name: str, few: int, many: int) -> None:
    """Measure the contender `name` with `few` and with `many` envs, and compare the two."""
    small, large = f"{name}, {few} envs", f"{name}, {many} envs"
    runner.log(f"Starting {small} and {many}")
    start = partial(envwire_player, **ENVWIRE_OPTIONS[name])
    starts = {
        case: partial(start, dataclasses.replace(runner.settings, num_envs=count))
        for case, count in ((small, few), (large, many))
    }
    sizes = {}
    with runner.started(starts) as processes:
        timings = runner.measure(processes)
        for case, process in processes.items():
            sizes[case] = usage.pss_mb(usage.process_tree(process.pid))
            cpu = runner.records(process, "cpu")
            section.add(case, "steps/s", figures.rate(timings[case]))
            section.add(case, "client us per env step", figures.duration(cpu, 1e-6))
            section.add(case, "MB", Measurement.exact(sizes[case]))
        _add_idle_cpu(section, large, processes[large].pid, runner.settings.case_s)
    further = (sizes[large] - sizes[small]) / (many - few)
    section.add(large, "MB per further env", Measurement.exact(further))
    if name == "envwire-auto":
        speed, memory = figures.ratio(timings[large], timings[small]), sizes[large] / sizes[small]
        section.add(large, "x the smaller's rate", speed)
        section.add(large, "x its memory", Measurement.exact(memory))


def _add_idle_cpu(section: Section, case: str, pid: int, seconds: float) -> None:
    """Sleep for `seconds`, and add the CPU use of the process and its descendants."""
    pids = usage.process_tree(pid)
    before, start = usage.cpu_seconds(pids), time.perf_counter()
    time.sleep(seconds)
    share = (usage.cpu_seconds(pids) - before) / (time.perf_counter() - start)
    section.add(case, "idle, % of a core", Measurement.exact(100 * share))
