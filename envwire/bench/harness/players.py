"""Players, which step a vector env with random actions for one timed slice at a time."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from gymnasium.spaces import Box

from envwire.bench.harness.settings import Settings
from envwire.bench.harness.slices import Slice, timed


class Contender(Protocol):
    """Anything that the benchmark can time."""

    def play(self, seconds: float) -> Slice:
        """Play for about `seconds`, and leave no step running.

        Only env steps that both start and end within the slice are counted.
        """

    def close(self) -> None: ...


def random_actions(choices: int, width: int) -> np.ndarray:
    """Draw 4,096 batches of `width` actions in advance, so that drawing is not timed."""
    return np.random.default_rng(0).integers(choices, size=(4096, width), dtype=np.int32)


class Player:
    """A contender that steps all envs of a vector env together.

    `env` must already be reset, and the player closes it. `choices` is the action space or its
    size, and `width` is the number of envs in one batch of actions.
    """

    def __init__(self, env: Any, choices: Any, width: int, settings: Settings) -> None:
        self.env = env
        self.latencies: list[list[float]] = [[]]  # For each slice, each step's time in seconds.
        self.cpu: list[Slice] = []  # For each slice, its env steps and this process's CPU time.
        self.thread_cpu: list[Slice] = []  # The same for the calling thread alone.
        if isinstance(choices, Box):
            drawn = np.random.default_rng(0).uniform(
                choices.low, choices.high, (4096, width, *choices.shape)
            )
            self._actions = itertools.cycle(drawn.astype(choices.dtype))
        else:
            self._actions = itertools.cycle(
                random_actions(int(getattr(choices, "n", choices)), width)
            )
        self._policy_s = settings.policy_s

    def step(self) -> int:
        """Take one step, record its latency, and return the number of env steps."""
        actions = self._next_actions()
        start = time.perf_counter()
        done = self._advance(actions)
        self.latencies[-1].append(time.perf_counter() - start)
        return done

    def play(self, seconds: float) -> Slice:
        self.latencies.append([])
        before, thread_before = time.process_time(), time.thread_time()
        timings = timed(self.step, seconds)
        self.cpu.append(Slice(timings.done, time.process_time() - before))
        self.thread_cpu.append(Slice(timings.done, time.thread_time() - thread_before))
        return timings

    def close(self) -> None:
        self.env.close()

    def _next_actions(self) -> Any:
        if self._policy_s:  # Imitate a policy on a GPU, which takes time but no CPU core.
            time.sleep(self._policy_s)
        return next(self._actions)

    def _advance(self, actions: Any) -> int:
        """Step the envs with `actions`, and return the number of env steps."""
        return len(self.env.step(actions)[1])


class SinglePlayer(Player):
    """Steps a plain Gymnasium env, and resets it when its episode ends."""

    def _advance(self, actions: Any) -> int:
        _, _, terminated, truncated, _ = self.env.step(actions[0])
        if terminated or truncated:
            self.env.reset()
        return 1


class AsyncPlayer(Player):
    """Keeps two batches of `width` envs in flight, and steps whichever is ready first."""

    def __init__(
        self, env: Any, choices: Any, width: int, settings: Settings, idle: Sequence[Any] = ()
    ) -> None:
        """Set up the player. `idle` holds two arrays of env ids, whose envs await actions.

        If `idle` is empty, all envs must have results pending, as they do after `async_reset`.
        """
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
        self.env.send(self._next_actions(), ids)

    def _receive(self) -> np.ndarray:
        return np.asarray(self.env.recv()[-1]["env_id"])
