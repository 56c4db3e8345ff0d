"""Measures whether a pool keeps its speed in states that random play would not reach.

The translator's profile comes from random play, and a trained agent goes further.
"""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from envwire.atari.games import roms
from envwire.atari.games.rom_file import read_rom
from envwire.bench.harness.contenders import envwire_player
from envwire.bench.harness.figures import Section
from envwire.bench.harness.runner import Runner
from envwire.bench.harness.settings import Settings
from envwire.bench.harness.slices import Slice, timed
from envwire.workers.backends.atari_backend import STATE_HEADER

_START, _DEEP = "from the start", "from states found by search"
_ROUNDS_PER_S = 2000  # The search's length grows with the time for which a case is measured.
_STEPS = 100  # After this many, the states are restored, as random play soon loses a game.


class _Restoring:
    """A pool that plays a few steps at a time from deep states. Restores are not timed."""

    def __init__(self, settings: Settings) -> None:
        from envwire.atari.search import search

        self._player = envwire_player(settings, envs_per_worker="auto")
        starts, rom = self._player.env.clone_state(), read_rom(roms.bundled_roms()[settings.game])
        found, _ = search(rom, int(_ROUNDS_PER_S * settings.case_s))
        later_half = np.linspace(len(found) // 2, len(found) - 1, len(starts), dtype=int)
        states = (STATE_HEADER.pack(0, False, 0) + found[index] for index in later_half)
        self._snapshots = [
            dataclasses.replace(start, _state=np.frombuffer(state, np.uint8))
            for start, state in zip(starts, states, strict=True)
        ]

    def play(self, seconds: float) -> Slice:
        done, spent = 0.0, 0.0
        while spent < seconds:
            self._player.env.restore_state(self._snapshots)
            for _ in range(_STEPS):
                step = timed(self._player.step, 0)
                done, spent = done + step.done, spent + step.seconds
        return Slice(done, spent)

    def close(self) -> None:
        self._player.close()


def measure(runner: Runner) -> Section:
    section = Section(f"Deep states, with {runner.settings.large_envs} envs")
    for settings in runner.settings.large().by_game():
        section.group = settings.game
        usual = functools.partial(envwire_player, settings, envs_per_worker="auto")
        runner.compare({_START: usual, _DEEP: functools.partial(_Restoring, settings)}, section)
    section.summarize(_DEEP, f"x {_START}")
    return section
