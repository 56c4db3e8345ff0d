"""The frame stack, as a ring per env: a step writes one frame and shifts none."""

from __future__ import annotations

import numpy as np
from gymnasium import spaces

from envwire.client.state.env_state import EnvState, Index


class FrameStack:
    def __init__(self, state: EnvState, frame: spaces.Box, depth: int, padding: str) -> None:
        dtype = np.dtype(frame.dtype)
        self.space = spaces.Box(0, frame.high.max(), (depth, *frame.shape), dtype.type)
        self.slots = np.arange(state.count)
        self._depth, self._zero_padded = depth, padding == "zero"
        self._frames = state.add("frames", dtype, self.space.shape)
        self._pushes = state.add("pushes", np.int64)  # Modulo the depth, where the oldest frame is.
        self._flat = self._frames.reshape(-1, *frame.shape)
        self._bases = self.slots * depth
        self._orders = (np.arange(depth)[:, None] + np.arange(depth)) % depth

    def push(self, at: Index, frames: np.ndarray) -> None:
        self._flat[self._bases[at] + self._pushes[at] % self._depth] = frames
        self._pushes[at] += 1

    def fill(self, at: np.ndarray, frames: np.ndarray) -> None:
        self._frames[at] = frames[:, None]
        self._pushes[at] = 0
        if self._zero_padded:
            self._frames[at, :-1] = 0

    def read(self, at: Index, out: np.ndarray) -> None:
        """Write the stacks to `out`, oldest frame first."""
        order = self._orders.take(self._pushes[at] % self._depth, axis=0) + self._bases[at, None]
        self._flat.take(order, axis=0, out=out, mode="clip")  # "raise" would copy through a buffer.
