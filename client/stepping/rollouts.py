"""Plays a sequence of steps, in which each env stops where its episode ends."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from envwire.client.state.env_state import RUNNING, WAITING
from envwire.client.state.selection import Selection
from envwire.client.stepping.core import PoolCore


class Played(NamedTuple):
    rewards: np.ndarray  # Shaped (steps, envs of the pool).
    steps: np.ndarray  # By slot: how many steps each env has played.


def play_rollout(core: PoolCore, chosen: Selection, actions: list[np.ndarray]) -> Played:
    """Play `actions`, which are shaped (steps, envs in ascending order, ...).

    With `illegal_action="refuse"`, an env also stops at an illegal action.
    """
    state, episodes, active = core.state, core.episodes, chosen
    played = Played(np.zeros((len(actions[0]), core.count)), np.zeros(core.count, np.int64))
    goes_on = state.phase[chosen.at] == RUNNING
    episodes.settle(chosen.ascending[~goes_on], WAITING)
    for step, rewards in enumerate(played.rewards):
        if core.settings.illegal_action == "refuse":
            goes_on &= core.pipeline.allows(chosen.ascending, actions[0][step])
        if not (count := np.count_nonzero(goes_on)):
            break
        if count < active.count:
            active = Selection(chosen.ascending[goes_on], core.count)
        episodes.begin(active, [leaf[step, goes_on] for leaf in actions])
        episodes.finish(active)
        rewards[active.at] = state.reward[active.at]
        played.steps[active.at] += state.error_code[active.at] == 0
        goes_on &= state.phase[chosen.at] == RUNNING
    return played
