"""Measures a `ReplayBuffer`'s memory, and its sampling beside an uncompressed numpy ring."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from envwire.bench.harness import figures
from envwire.bench.harness.bare_emulators import precompile
from envwire.bench.harness.contenders import envwire_player
from envwire.bench.harness.figures import Measurement, Section
from envwire.bench.harness.players import Player
from envwire.bench.harness.runner import Runner
from envwire.bench.harness.settings import Settings
from envwire.bench.harness.slices import Slice, interleave, timed
from envwire.replay_buffer.buffer import ReplayBuffer

_MILLION, _BATCHES = 10**6, (32, 256)
_RING_SHARE = 10  # The ring holds a tenth as much, so that it fits in memory. That favors it.


class _Ring:
    """Stores each frame once, uncompressed. It ignores where episodes end, which favors it."""

    def __init__(self, count: int, stack: np.ndarray) -> None:
        self._frames = np.repeat(stack[-1:], count + len(stack), axis=0)
        self._columns = [np.ones(count, dtype) for dtype in (np.int64, np.float32, np.float32)]
        self._stack, self._random = np.arange(len(stack)), np.random.default_rng(0)

    def sample(self, count: int) -> list[np.ndarray]:
        at = self._random.integers(len(self._columns[0]), size=count)
        stacks = at[:, None] + self._stack
        return [self._frames[stacks], self._frames[stacks + 1], *(a[at] for a in self._columns)]


class _Followed:
    """A pool, and a full buffer that follows it."""

    def __init__(self, settings: Settings) -> None:
        self._player: Player = envwire_player(settings, envs_per_worker="auto")
        self.play, self.close = self._player.play, self._player.close
        capacity = int(np.clip(_MILLION * settings.case_s**2, 100 * settings.num_envs, _MILLION))
        self._buffer = ReplayBuffer(self._player.env, capacity, seed=0)
        while len(self._buffer) < capacity:
            self._player.step()

    def bytes_per_transition(self) -> float:
        return self._buffer.nbytes / len(self._buffer)

    def time_sampling(self, settings: Settings) -> dict[str, list[Slice]]:
        ring = _Ring(len(self._buffer) // _RING_SHARE, self._buffer.sample(1).obs[0])
        samplers: dict[str, Any] = {"ring": ring, "buffer": self._buffer}
        cases = {
            f"{name}, {count}": functools.partial(_timed, each.sample, count, settings.slice_s / 4)
            for count in _BATCHES
            for name, each in samplers.items()
        }
        return interleave(cases, settings.slices)


def _timed(sample: Callable[[int], object], count: int, seconds: float) -> Slice:
    return timed(lambda: int(sample(count) is not None), seconds)


def measure(runner: Runner) -> Section:
    section = Section(f'A replay buffer on {runner.settings.large_envs} envs, "auto"')
    for settings in runner.settings.large().by_game():
        section.group = settings.game
        precompile(settings.game)
        starts: dict[str, Any] = {
            "the pool alone": functools.partial(envwire_player, settings, envs_per_worker="auto"),
            "buffer": functools.partial(_Followed, settings),
        }
        with runner.started(starts) as processes:
            size = processes["buffer"].call(_Followed.bytes_per_transition)
            times = processes["buffer"].call(
                functools.partial(_Followed.time_sampling, settings=settings)
            )
            section.add_comparison(runner.measure(processes))
        section.add("buffer", "MB per million", Measurement.exact(size))
        for case, slices in times.items():
            section.add(case, "us per batch", figures.duration(slices, 1e-6))
        for count in _BATCHES:
            slower = figures.ratio(times[f"ring, {count}"], times[f"buffer, {count}"])
            section.add(f"buffer, {count}", "x the ring's time", slower)
    section.summarize("buffer", "MB per million")
    return section
