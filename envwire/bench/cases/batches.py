"""Measures batches from a collector process (`open_batches`) against stepping a pool directly."""

from __future__ import annotations

import dataclasses
import time
from functools import partial
from typing import Any

from envwire.bench.harness.contenders import Start, envwire_player
from envwire.bench.harness.figures import Section
from envwire.bench.harness.players import Player
from envwire.bench.harness.runner import Runner
from envwire.bench.harness.settings import Settings
from envwire.bench.harness.slices import Slice, timed
from envwire.collecting import open_batches

_AS_IN_TRAINING: dict[str, Any] = {"envs_per_worker": "auto", "frame_stack": 1}


def measure(runner: Runner) -> Section:
    section = Section("Shared-memory batches of single frames, in two groups")
    for count in (runner.settings.large_envs, runner.settings.wide_envs):
        settings = dataclasses.replace(runner.settings, num_envs=count + count % 2)
        section.group = f"{settings.game}, {settings.num_envs} envs"
        starts: dict[str, Start] = {
            "the pool": partial(envwire_player, settings, **_AS_IN_TRAINING),
            "its halves in turn": partial(envwire_player, settings, halves=True, **_AS_IN_TRAINING),
            "batches": partial(_Consumer, settings),
        }
        runner.compare(starts, section)
    return section


class _Consumer(Player):
    """Takes each batch from the collector, and answers it with random actions."""

    def __init__(self, settings: Settings) -> None:
        options = {"sticky_p": settings.sticky_p, **_AS_IN_TRAINING}
        batches = open_batches(settings.game, settings.num_envs, seed=0, **options)
        self._rows = settings.num_envs // batches.groups
        super().__init__(batches, batches.single_action_space.n, self._rows, settings)  # type: ignore[attr-defined]
        self._drain()

    def step(self) -> int:
        with self.env.take() as batch:
            self.env.send(batch.group, self._next_actions())
        return self._rows

    def play(self, seconds: float) -> Slice:
        start = time.perf_counter()
        for group in range(self.env.groups):
            self.env.send(group, self._next_actions())
        steps = timed(self.step, seconds).done + self._drain()
        return Slice(steps, time.perf_counter() - start)

    def _drain(self) -> int:
        """Receive every group's outstanding batch, and return the number of env steps in them."""
        for _ in range(self.env.groups):
            self.env.take().release()
        return int(self.env.num_envs)
