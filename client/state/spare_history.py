"""What envs showed before the steps that are under way, which their workers may overwrite."""

from __future__ import annotations

import numpy as np

from envwire.client.state.env_state import RESETTING, STEPPING, EnvState
from envwire.system.memory.pages import Pages


class SpareHistory:
    """Has the history's layout, and is filled by the compiled pipeline's `set_aside`.

    An env that steps has the frame which that replaces in its first place. One that resets has all.
    """

    def __init__(self, state: EnvState, depth: int) -> None:
        self._state, self._depth = state, depth
        self.pages = Pages(state.history_layout.size)

    def history_before(self, doing: np.ndarray) -> dict[str, np.ndarray]:
        """Return a copy of the history's arrays, in which no env has begun what it is `doing`."""
        state, depth = self._state, self._depth
        stepping, resetting = np.flatnonzero(doing == STEPPING), doing == RESETTING
        oldest = state.arrays["pushes"][stepping] % depth if depth > 1 else 0
        history = {}
        for name, spare in state.history_layout.views(np.frombuffer(self.pages, np.uint8)).items():
            history[name] = before = state.arrays[name].copy()
            before[resetting] = spare[resetting]
            frames = state.count, depth, before[0].size // depth
            before.reshape(frames)[stepping, oldest] = spare.reshape(frames)[stepping, 0]
        return history
