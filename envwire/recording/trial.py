"""Finds out whether an env that is no Atari game can be recorded."""

from __future__ import annotations

import contextlib
import copy

import numpy as np
from gymnasium.vector.utils import batch_space

from envwire.client.multi_agent.seating import Seating
from envwire.client.stepping.core import PoolCore, ResetPlan
from envwire.protocol import spaces
from envwire.protocol.errors import Error, UsageError

_STEPS = 100
_RESTORE_AT = (0, 10)


def refuse_unless_replayable(core: PoolCore) -> None:
    """Raise UsageError unless an env does the same again from its snapshots. Close the pool.

    Args:
        core: A new pool of two envs of one kind, with autoreset on the next step.
    """
    with contextlib.closing(core):
        try:
            problem = _first_difference(core)
        except Error as error:
            problem = str(error).rstrip(".")
    if problem is not None:
        raise UsageError(
            f"{core.engine.names[0]} cannot be recorded, since it cannot be replayed exactly: "
            f"{problem}. Leave `record` out, and save a ReplayBuffer instead."
        )


def _first_difference(core: PoolCore) -> str | None:
    space, scores = copy.deepcopy(core.pipeline.actions.space), core.pipeline.scores
    if isinstance(scores, Seating):
        space = batch_space(space, len(scores.names))
    space.seed(0)
    core.reset(ResetPlan(core.all, [1, 2]))
    for step in range(_STEPS):
        core.guard.close()
        if step in _RESTORE_AT:
            core.restore(core.plan_restore(core.clone([0]), [1], None, strict=True))
            core.guard.close()
        actions = [np.stack([leaf] * 2) for leaf in spaces.split(space, space.sample())]
        if (mask := core.pipeline.observations.mask) is not None:
            actions[0] = mask.argmax(axis=-1) + getattr(core.pipeline.actions.space, "start", 0)
        core.episodes.begin(core.all, actions)
        core.episodes.finish(core.all)
        for name, (one, other) in core.state.arrays.items():
            if one.tobytes() != other.tobytes():
                return f"two copies of one state differ in {name!r} after the same actions"
    core.guard.close()
    return None
