"""Measures how well a pool uses its cores: against the bare console, and beside a busy program."""

from __future__ import annotations

import functools
import operator
import time
from collections import defaultdict

from envwire.bench.harness import figures
from envwire.bench.harness.bare_emulators import BareConsoles, EmulatorPerCore
from envwire.bench.harness.contenders import Start
from envwire.bench.harness.figures import Section
from envwire.bench.harness.process import ContenderProcess
from envwire.bench.harness.runner import Runner
from envwire.bench.harness.slices import Slice, interleave
from envwire.system import host

_BARE = "the bare console on as many envs"
_PERIOD_S = 0.004  # The other program works for its share of each such period.
_LOADS = {"with half of one core taken": 0.5, "beside an endless loop": 1.0}


class _OtherProgram:
    """Takes `share` of the first core's time, or as much of that as the scheduler gives it."""

    def __init__(self, share: float) -> None:
        host.pin_to(host.allowed_cores()[:1])
        self._share = share

    def play(self, seconds: float) -> Slice:
        """Return the CPU time that it got, as the work done."""
        began, before = time.perf_counter(), time.thread_time()
        while (elapsed := time.perf_counter() - began) < seconds:
            if time.thread_time() - before > self._share * (elapsed + _PERIOD_S):
                time.sleep(_PERIOD_S)
        return Slice(time.thread_time() - before, elapsed)

    def close(self) -> None:
        pass


def measure(runner: Runner) -> Section:
    section = Section(f"The use of the cores, with {runner.settings.large_envs} envs")
    names = [name for name in ("envwire-auto", "envpool") if name in runner.settings.contenders]
    for settings in runner.settings.large().by_game():
        section.group, seconds = settings.game, settings.slice_s
        others: dict[str, Start] = {
            n: functools.partial(_OtherProgram, s) for n, s in _LOADS.items()
        }
        others[_BARE] = functools.partial(EmulatorPerCore, settings, BareConsoles)
        taken: defaultdict[str, list[Slice]] = defaultdict(list)
        with (
            runner.tuned(names, settings, section, ", large") as pools,
            runner.started(others) as started,
        ):
            cases = {_BARE: functools.partial(started[_BARE].play, seconds)}
            for name, pool in pools.items():
                cases[name] = functools.partial(pool.play, seconds)
                for load in _LOADS:
                    case = f"{name}, {load}"
                    cases[case] = functools.partial(
                        _beside, started[load], pool, seconds, taken[case]
                    )
            runner.log(f"Timing {', '.join(cases)}")
            timings = interleave(cases, settings.slices)
        for case, slices in timings.items():
            section.add(case, "steps/s", figures.rate(slices))
            if case in pools:
                section.add(case, "x the bare console", figures.ratio(slices, timings[_BARE]))
            elif case in taken:
                alone = timings[case.partition(",")[0]]
                section.add(case, "x its rate alone", figures.ratio(slices, alone))
                section.add(case, "cores taken", figures.rate(taken[case]))
    return section


def _beside(
    other: ContenderProcess, pool: ContenderProcess, seconds: float, taken: list[Slice]
) -> Slice:
    """Time a slice of `pool` while `other` runs, and add the latter's CPU time to `taken`."""
    other.send(operator.methodcaller("play", seconds))
    played = pool.play(seconds)
    taken.append(other.recv())
    return played
