"""The random draws for sticky actions: which frames of a step repeat the previous action."""

from __future__ import annotations

import numpy as np

from envwire.client.state import rng

_STEPS_AHEAD = 16


class Stickiness:
    """Computes the draws from the envs' random streams, without advancing the streams.

    The caller adds `stride` to an env's stream for each step that the env plays. A step has one
    draw per frame, or a single draw if `per` is "step".
    """

    def __init__(self, probability: float, per: str, frames: int) -> None:
        self._frames, self.draws = frames, frames if per == "frame" else 1
        self.threshold = np.uint64(min(int(probability * 2**64), 2**64 - 1))
        self.stride = rng.stride(self.draws)
        # Results of `next_step`, keyed by the streams' bytes.
        self._cache: dict[bytes, np.ndarray] = {}

    def steps(self, stream: np.ndarray, count: int) -> np.ndarray:
        """Return which frames stick in the next `count` steps: bool `(count, envs, frames)`."""
        draws = rng.peek(stream, count * self.draws).reshape(len(stream), count, self.draws)
        sticks = (draws <= self.threshold) & bool(self.threshold)
        # A frame plays the old action only if all earlier frames of the step did too.
        stuck = np.logical_and.accumulate(sticks, axis=2).repeat(self._frames // self.draws, axis=2)
        return stuck.swapaxes(0, 1)

    def next_step(self, stream: np.ndarray) -> np.ndarray:
        """Return which frames stick in the next step: bool `(envs, frames)`.

        Drawing for many steps costs numpy little more than for one, so later steps are cached.
        """
        key = stream.tobytes()
        if key not in self._cache:
            if len(self._cache) > 8 * _STEPS_AHEAD:  # Resets and changing subsets leave stale keys.
                self._cache.clear()
            count = max(1, min(_STEPS_AHEAD, 4096 // (len(stream) * self.draws)))
            later = stream + np.arange(count, dtype=np.uint64)[:, None] * self.stride
            self._cache.update(zip(map(bytes, later), self.steps(stream, count), strict=True))
        return self._cache.pop(key)
