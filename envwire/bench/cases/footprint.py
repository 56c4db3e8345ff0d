"""What a pool costs beside its steps: the start, memory, the client's CPU time, and idling."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
import time
from functools import partial

from envwire.bench.harness import figures, usage
from envwire.bench.harness.contenders import OURS, Start, envwire_player
from envwire.bench.harness.figures import Estimate, Section
from envwire.bench.harness.lineup import Lineup
from envwire.bench.harness.remote import Remote
from envwire.bench.harness.settings import MANY_TIMES
from envwire.bench.harness.slices import Slice, interleave
from envwire.testing import server_process


def measure_startup(lineup: Lineup) -> Section:
    settings = lineup.settings.large()
    section = Section(
        f"From nothing to the first observation of {settings.num_envs} envs", group=settings.game
    )
    names = [name for name in ("ale", "envpool", *OURS) if name in settings.contenders]
    cases = {
        name: partial(_time_start, next(iter(variants.values())))
        for name, variants in lineup.available(names, settings, section).items()
    }
    lineup.tell("Timing starts")
    taken = interleave(cases, max(settings.slices // 4, 2), warm_up=False)
    peers = [taken[name] for name in taken if name not in OURS]
    for name, slices in taken.items():
        section.add(name, "seconds", figures.rate(slices).map(lambda rate: 1 / rate))
        if name in OURS and peers:
            ratio = figures.ratio(slices, max(peers, key=lambda each: figures.rate(each).value))
            section.add(name, "x faster than the fastest peer", ratio)
    section.note("Each starts in a new process that has imported its library.")
    return section


def _time_start(start: Start) -> Slice:
    with contextlib.closing(Remote(start)) as remote:
        return Slice(1, remote.hear())


def measure(lineup: Lineup) -> Section:
    settings = lineup.settings
    section = Section("Memory, the client's CPU time and idling", group=settings.game)
    _grow(lineup, section, "envwire", settings.num_envs, 4 * settings.num_envs)
    _grow(lineup, section, "envwire-auto", settings.wide_envs, MANY_TIMES * settings.wide_envs)
    with server_process() as daemon:
        _add_idling(section, "a daemon", usage.family(daemon.process.pid), settings.case_s)
    section.note("Memory is the PSS of the client, its private server and all workers.")
    return section


def _grow(lineup: Lineup, section: Section, name: str, few: int, many: int) -> None:
    """Compare two pools that differ only in their size."""
    small, large = f"{name}, {few} envs", f"{name}, {many} envs"
    lineup.tell(f"Starting {small} and {many}")
    starts = {
        case: partial(
            envwire_player, dataclasses.replace(lineup.settings, num_envs=count), **OURS[name]
        )
        for case, count in ((small, few), (large, many))
    }
    sizes = {}
    with lineup.started(starts) as remotes:
        taken = lineup.race(remotes)
        for case, remote in remotes.items():
            sizes[case] = usage.pss_mb(usage.family(remote.pid))
            cpu = remote.ask(operator.attrgetter("cpu"))[-lineup.settings.slices :]
            section.add(case, "steps/s", figures.rate(taken[case]))
            section.add(
                case, "client us per env step", figures.rate(cpu).map(lambda rate: 1e6 / rate)
            )
            section.add(case, "MB", Estimate.exact(sizes[case]))
        _add_idling(section, large, usage.family(remotes[large].pid), lineup.settings.case_s)
    further = (sizes[large] - sizes[small]) / (many - few)
    section.add(large, "MB per further env", Estimate.exact(further))
    if name == "envwire-auto":
        kept, grown = figures.ratio(taken[large], taken[small]), sizes[large] / sizes[small]
        section.add(large, "x the smaller's rate", kept)
        section.add(large, "x its memory", Estimate.exact(grown))


def _add_idling(section: Section, case: str, pids: list[int], seconds: float) -> None:
    before, start = usage.cpu_seconds(pids), time.perf_counter()
    time.sleep(seconds)
    share = (usage.cpu_seconds(pids) - before) / (time.perf_counter() - start)
    section.add(case, "idle, % of a core", Estimate.exact(100 * share))
