"""Random play on any vector env, a slice at a time."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from envwire.bench.harness.settings import Settings
from envwire.bench.harness.slices import Slice, timed


class Contender(Protocol):
    def play(self, seconds: float) -> Slice:
        """Count the env steps that both start and end within the slice. Leave nothing running."""

    def close(self) -> None: ...


def random_actions(choices: int, width: int) -> np.ndarray:
    """Return the actions of many steps, drawn ahead so that no slice pays for them."""
    return np.random.default_rng(0).integers(choices, size=(4096, width), dtype=np.int32)


class Player:
    """Steps all envs together. Owns `env`, which must be reset already."""

    def __init__(self, env: Any, choices: Any, width: int, settings: Settings) -> None:
        self.env = env
        self.latencies: list[list[float]] = [[]]  # Of each step in seconds, by slice.
        self.cpu: list[Slice] = []  # Each slice's env steps, and this process's CPU time in it.
        self._actions = itertools.cycle(random_actions(int(choices), width))
        self._policy_s = settings.policy_s

    def step(self) -> int:
        actions = self._decide()
        start = time.perf_counter()
        done = self._advance(actions)
        self.latencies[-1].append(time.perf_counter() - start)
        return done

    def play(self, seconds: float) -> Slice:
        self.latencies.append([])
        before = time.process_time()
        timings = timed(self.step, seconds)
        self.cpu.append(Slice(timings.done, time.process_time() - before))
        return timings

    def close(self) -> None:
        self.env.close()

    def _decide(self) -> Any:
        if self._policy_s:  # As a policy on a GPU does, it takes time and no core.
            time.sleep(self._policy_s)
        return next(self._actions)

    def _advance(self, actions: Any) -> int:
        return len(self.env.step(actions)[0])


class SinglePlayer(Player):
    """Steps a plain Gymnasium env, and resets it when its episode ends."""

    def _advance(self, actions: Any) -> int:
        _, _, terminated, truncated, _ = self.env.step(actions[0])
        if terminated or truncated:
            self.env.reset()
        return 1


class AsyncPlayer(Player):
    """Keeps two batches of `width` envs in flight, and answers whichever is ready."""

    def __init__(
        self, env: Any, choices: Any, width: int, settings: Settings, idle: Sequence[Any] = ()
    ) -> None:
        """Without two `idle` batches, all envs must be under way."""
        super().__init__(env, choices, width, settings)
        self._waiting = idle or [self._receive(), self._receive()]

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
        self.env.send(self._decide(), ids)

    def _receive(self) -> np.ndarray:
        return np.asarray(self.env.recv()[-1]["env_id"])
