"""Measures envwire's console against ALE in each game, on one core and with no pool around them.

The console's time includes reducing its screens to observations, and ALE's does not. In the results
the console is named "emulator", and ALE is named "limit".
"""

from __future__ import annotations

import dataclasses
import functools

from envwire.atari.games import roms
from envwire.bench.harness import figures
from envwire.bench.harness.bare_emulators import BareAle, BareConsole
from envwire.bench.harness.figures import Section
from envwire.bench.harness.runner import Runner
from envwire.bench.harness.slices import interleave

MEASURE = "x limit"  # The column that holds the speedup over ALE.
_SLICE_DIVISOR = 10  # Slices are this many times shorter here, since there are so many games.


def measure(runner: Runner) -> Section:
    settings, section = runner.settings, Section("The console in each game")
    named = (settings.game, *settings.more_games)
    for game in roms.bundled_roms() if settings.all_games else named:
        runner.log(f"Timing {game}")
        alone = dataclasses.replace(settings, game=game, more_games=())
        cases = {
            name: functools.partial(kind(alone, 0).play, settings.slice_s / _SLICE_DIVISOR)
            for name, kind in (("limit", BareAle), ("emulator", BareConsole))
        }
        timings = interleave(cases, settings.slices)
        for name, slices in timings.items():
            section.add(game, f"{name}, steps/s", figures.rate(slices))
        section.add(game, MEASURE, figures.ratio(timings["emulator"], timings["limit"]))
    section.summarize(None, MEASURE)
    return section
