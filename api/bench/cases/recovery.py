"""How long a killed worker delays a step, and what being ready for that costs."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import time
import warnings

import numpy as np

from envwire.bench.harness import figures
from envwire.bench.harness.contenders import OURS, envwire_player
from envwire.bench.harness.figures import Section
from envwire.bench.harness.lineup import Lineup
from envwire.bench.harness.players import Player
from envwire.bench.harness.slices import Slice, interleave, repeated
from envwire.protocol.errors import Error, FaultWarning

# Odd, so that checkpoints do not keep falling on a slice's last step, and finishing off the clock.
_PAIRED_STEPS = 15
# Spans the time between checkpoints, so that kills meet replays of every length.
_MOST_STEPS_BETWEEN_KILLS = 128


def measure(lineup: Lineup) -> Section:
    settings, section = lineup.settings, Section("Recovery")
    for name, options in OURS.items():
        lineup.tell(f"Timing recovery of {name}")
        with contextlib.ExitStack() as cleanup:
            twins = {}
            for mode in ("recover", "raise"):
                twins[mode] = envwire_player(settings, on_fault=mode, **options)
                cleanup.callback(twins[mode].close)
            # With the same seeds and actions, both slices of a pair play the same frames.
            cases = {m: functools.partial(repeated, twins[m].step, _PAIRED_STEPS) for m in twins}
            paired = interleave(cases, settings.slices, 2.5 * settings.case_s)
            random = np.random.default_rng(0)
            kills = [_kill(twins["recover"], random) for _ in range(settings.slices)]
        delay, step_s = figures.median_seconds(kills), 1 / figures.rate(paired["recover"]).value
        section.add(name, "kill to return, median s", delay)
        section.add(name, "the same in steps", figures.Estimate(*(s / step_s for s in delay)))
        kept = figures.ratio(paired["recover"], paired["raise"])
        section.add(name, "throughput lost, %", kept.map(lambda x: 100 * (1 - x)))
        section.notes.append(
            f"{name}: {len(kills)} kills, and {len(paired['raise'])} pairs of slices with "
            "on_fault='recover' and 'raise'."
        )
    return section


def _kill(player: Player, random: np.random.Generator) -> Slice:
    """Kill a random env's worker at a random age, and time the step that has to recover it."""
    pool = player.env
    repeated(player.step, int(random.integers(1, _MOST_STEPS_BETWEEN_KILLS + 1)))
    victim = pool.worker_pids[random.integers(pool.num_envs)]
    if victim <= 0:  # To `kill`, these mean whole groups of processes.
        raise Error("An env has no worker after a step, so recovery cannot be timed.")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FaultWarning)
        start = time.perf_counter()
        os.kill(victim, signal.SIGKILL)
        while victim in pool.worker_pids:  # It may answer one last step before the signal lands.
            player.step()
        return Slice(1, time.perf_counter() - start)
