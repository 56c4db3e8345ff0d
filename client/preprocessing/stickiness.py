"""Which frames of a step still play the previous action."""

from __future__ import annotations

import numpy as np

from envwire.client.state import rng

_STEPS_AHEAD = 16


class Stickiness:
    """Reads streams and never moves them. A step uses up `stride`."""

    def __init__(self, probability: float, per: str, frames: int) -> None:
        self._frames, self.draws = frames, frames if per == "frame" else 1
        self.threshold = np.uint64(min(int(probability * 2**64), 2**64 - 1))
        self.stride = rng.stride(self.draws)
        self._ahead: dict[bytes, np.ndarray] = {}  # By the streams that they belong to.

    def steps(self, stream: np.ndarray, count: int) -> np.ndarray:
        """Return bool (count, envs, frames) for the next `count` steps."""
        draws = rng.peek(stream, count * self.draws).reshape(len(stream), count, self.draws)
        sticks = (draws <= self.threshold) & bool(self.threshold)
        # Once the new action has got through, repeating the previous frame's changes nothing.
        stuck = np.logical_and.accumulate(sticks, axis=2).repeat(self._frames // self.draws, axis=2)
        return stuck.swapaxes(0, 1)

    def next_step(self, stream: np.ndarray) -> np.ndarray:
        """Return bool (envs, frames). Drawing for many steps costs little more than for one."""
        key = stream.tobytes()
        if key not in self._ahead:
            if len(self._ahead) > 8 * _STEPS_AHEAD:  # What resets and changing groups have left.
                self._ahead.clear()
            count = max(1, min(_STEPS_AHEAD, 4096 // (len(stream) * self.draws)))
            later = stream + np.arange(count, dtype=np.uint64)[:, None] * self.stride
            self._ahead.update(zip(map(bytes, later), self.steps(stream, count), strict=True))
        return self._ahead.pop(key)
