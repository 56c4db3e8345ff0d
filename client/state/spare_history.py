"""A backup of the frames that local workers overwrite while an asynchronous step is in flight.

A reset or restore returns the observations of all envs, including those still stepping after
`send`. Workers write new frames straight into the shared history (`EnvState.add_history`), so those
envs' old observations must be rebuilt from this backup.
"""

from __future__ import annotations

import numpy as np

from envwire.client.state.env_state import RESETTING, STEPPING, EnvState
from envwire.system.memory.pages import Pages


class SpareHistory:
    """Memory with the history's layout, which the compiled pipeline's `back_up` fills.

    For a stepping env, index 0 of the backup holds the oldest frame of the env's stack, which the
    step in flight will overwrite. For a resetting env, the backup holds the whole stack.
    """

    def __init__(self, state: EnvState, depth: int) -> None:
        self._state, self._depth = state, depth
        self.pages = Pages(state.history_layout.size)

    def history_before(self, doing: np.ndarray) -> dict[str, np.ndarray]:
        """Return a copy of the history's arrays as they were before the steps in flight.

        `doing` is `Episodes.doing`, which says whether each env is stepping or resetting.
        """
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
