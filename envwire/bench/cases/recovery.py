"""Measures how long a killed worker delays a step, and what having recovery on costs."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import time
import warnings
from typing import Any

import gymnasium
import numpy as np

from envwire.bench.harness import figures
from envwire.bench.harness.contenders import ENVWIRE_OPTIONS, envwire_player
from envwire.bench.harness.figures import Section
from envwire.bench.harness.players import Player
from envwire.bench.harness.runner import Runner
from envwire.bench.harness.settings import Settings
from envwire.bench.harness.slices import Slice, interleave, repeated
from envwire.protocol.errors import Error, FaultWarning

# The steps in a slice of `_time_pair`. The number is odd, so that recovery checkpoints do not
# always fall on a slice's last step, where they would finish after the timing has stopped.
_PAIRED_STEPS = 15
# As long as the longest interval between recovery checkpoints, so replays of all lengths occur.
_MOST_STEPS_BETWEEN_KILLS = 128


def measure(runner: Runner) -> Section:
    settings, section = runner.settings, Section("Recovery")
    for name, options in ENVWIRE_OPTIONS.items():
        runner.log(f"Timing recovery of {name}")
        with contextlib.ExitStack() as cleanup:
            players, paired = _time_pair(settings, options, 2.5 * settings.case_s, cleanup)
            random = np.random.default_rng(0)
            kills = [_kill(players["recover"], random) for _ in range(settings.slices)]
        delay, step_s = figures.median_seconds(kills), 1 / figures.rate(paired["recover"]).value
        section.add(name, "kill to return, median s", delay)
        section.add(name, "the same in steps", figures.Measurement(*(s / step_s for s in delay)))
        rate_ratio = figures.ratio(paired["recover"], paired["raise"])
        section.add(name, "throughput lost, %", rate_ratio.map(lambda x: 100 * (1 - x)))
        section.note(
            f"{name}: {len(kills)} kills, and {len(paired['raise'])} pairs of slices with "
            "on_fault='recover' and 'raise'."
        )
    _measure_standbys(runner, section)
    return section


def _time_pair(
    settings: Settings, options: dict[str, Any], seconds: float, cleanup: contextlib.ExitStack
) -> tuple[dict[str, Player], dict[str, list[Slice]]]:
    """Time a pool with `on_fault="recover"` against one with "raise", on the same steps."""
    players = {}
    for mode in ("recover", "raise"):
        players[mode] = envwire_player(settings, on_fault=mode, **options)
        cleanup.callback(players[mode].close)
    cases = {m: functools.partial(repeated, players[m].step, _PAIRED_STEPS) for m in players}
    return players, interleave(cases, settings.slices, seconds)


def _measure_standbys(runner: Runner, section: Section) -> None:
    """Measure the cost of recovery for Gymnasium envs, whose workers fork standbys.

    For these envs, recovery checkpoints are scheduled by wall-clock time. The clock also runs
    during the slices of the "raise" pool, so the "recover" pool takes as many checkpoints as if it
    had run for both pools' slices. The extra time that the "recover" pool needs is therefore
    divided by the total time of both pools. This gives (1 - x) / (1 + x), where x is the "recover"
    rate divided by the "raise" rate.
    """
    for name, packing in (("gymnasium envs", 1), ("gymnasium envs, auto", "auto")):
        runner.log(f"Timing the checkpoints of {name}")
        options = {"env": _normalized_cartpole, "envs_per_worker": packing}
        with contextlib.ExitStack() as cleanup:
            _, paired = _time_pair(runner.settings, options, 15 * runner.settings.case_s, cleanup)
        rate_ratio = figures.ratio(paired["recover"], paired["raise"])
        section.add(name, "throughput lost, %", rate_ratio.map(lambda x: 100 * (1 - x) / (1 + x)))
    section.note("gymnasium envs: CartPole under NormalizeReward.")


def _normalized_cartpole() -> gymnasium.Env[Any, Any]:
    return gymnasium.wrappers.NormalizeReward(gymnasium.make("CartPole-v1"))


def _kill(player: Player, random: np.random.Generator) -> Slice:
    """Play a random number of steps, kill a random env's worker, and time the recovery."""
    pool = player.env
    repeated(player.step, int(random.integers(1, _MOST_STEPS_BETWEEN_KILLS + 1)))
    victim = pool.worker_pids[random.integers(pool.num_envs)]
    if victim <= 0:  # `os.kill` would signal a whole group of processes.
        raise Error("An env has no worker after a step, so recovery cannot be timed.")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FaultWarning)
        start = time.perf_counter()
        os.kill(victim, signal.SIGKILL)
        while victim in pool.worker_pids:  # The worker may answer one more step before it dies.
            player.step()
        return Slice(1, time.perf_counter() - start)
