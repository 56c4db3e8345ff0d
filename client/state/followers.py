"""`Follower`, the interface by which recordings and replay buffers learn what a pool does."""

from __future__ import annotations

import numpy as np

from envwire.client.state.env_state import RUNNING, STEPPING, Arrays, EnvState
from envwire.client.state.selection import Selection
from envwire.protocol import messages as m


class Follower:
    """Is told of every change to a pool's envs, in order. Add one to `Episodes.followers`.

    A follower reads the results from the pool's `EnvState`. A recovery changes no result, and so
    is not reported.
    """

    def before_step(self, chosen: Selection, actions: list[np.ndarray]) -> None:
        """The envs are idle, and will now step, or reset if their episode has ended.

        `actions` has an array for each leaf of the action space, in ascending order of envs. It
        may be empty if none of the envs is running.
        """

    def before_reset(self, request: m.Reset, resume: bool) -> None:
        """The envs `request.envs` will now be reset. Most automatic resets are not announced.

        With `resume`, a game may go on after a lost life.
        """

    def after_step(self, chosen: Selection, doing: np.ndarray) -> None:
        """The envs have finished. `doing` says for each: STEPPING, RESETTING or WAITING."""

    def after_break(self, slots: list[int]) -> None:
        """These envs' episodes do not go on from their last step.

        The cause is a restore, a fault or an interrupt. Or a step in flight is being discarded:
        then `after_step` is still called for that step.
        """

    def after_edit(self, slots: list[int]) -> None:
        """The caller may have changed these envs' RAM or attributes. Their episodes go on."""


class EpisodeFlags(Follower):
    """Keeps the entries that `episode_flags=True` adds to `info`."""

    def __init__(self, state: EnvState) -> None:
        self._state = state
        self._real, self._first, self._cleared = np.zeros((3, state.count), np.bool_)
        self.transition_info: Arrays = {"is_transition": self._real}
        self.state_info: Arrays = {"is_first": self._first, "stack_cleared": self._cleared}

    def after_step(self, chosen: Selection, doing: np.ndarray) -> None:
        self._update(chosen.ascending, doing == STEPPING)

    def after_break(self, slots: list[int]) -> None:
        self._update(np.array(slots, np.int64), False)

    def _update(self, at: np.ndarray, real: np.ndarray | bool) -> None:
        state, pushes = self._state, self._state.arrays.get("pushes")
        self._real[at] = real
        self._first[at] = first = (state.steps[at] == 0) & (state.phase[at] == RUNNING)
        self._cleared[at] = first if pushes is None else first & (pushes[at] == 0)
