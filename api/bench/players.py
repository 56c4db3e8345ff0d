"""Random play on any vector env, a slice at a time."""

from __future__ import annotations

import itertools
import time
from typing import Any, Protocol

import numpy as np

from envwire.bench.slices import Slice, timed


class Contender(Protocol):
    def play(self, seconds: float) -> Slice:
        """Count the env steps that both start and end within the slice. Leave nothing running."""

    def close(self) -> None: ...


def random_actions(choices: int, width: int) -> np.ndarray:
    """Return the actions of many steps, drawn ahead so that no slice pays for them."""
    return np.random.default_rng(0).integers(choices, size=(4096, width), dtype=np.int32)


class Player:
    """Steps all envs together. Owns `env`, which must be reset already."""

    def __init__(self, env: Any, choices: int, width: int) -> None:
        self.env = env
        self._actions = itertools.cycle(random_actions(choices, width))

    def step(self) -> int:
        return len(self.env.step(next(self._actions))[0])

    def play(self, seconds: float) -> Slice:
        return timed(self.step, seconds)

    def close(self) -> None:
        self.env.close()


class AsyncPlayer(Player):
    """Keeps two batches of `width` envs in flight, and answers whichever is ready."""

    def __init__(self, env: Any, choices: int, width: int) -> None:
        super().__init__(env, choices, width)
        self._waiting = [self._receive(), self._receive()]

    def step(self) -> int:
        ids = self._receive()
        self._send(ids)
        return len(ids)

    def play(self, seconds: float) -> Slice:
        start = time.perf_counter()
        for ids in self._waiting:
            self._send(ids)
        steps = timed(self.step, seconds).done
        self._waiting = [self._receive(), self._receive()]
        return Slice(steps + sum(map(len, self._waiting)), time.perf_counter() - start)

    def _send(self, ids: np.ndarray) -> None:
        self.env.send(next(self._actions), ids)

    def _receive(self) -> np.ndarray:
        return np.asarray(self.env.recv()[-1]["env_id"])
