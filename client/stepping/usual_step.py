"""The usual `pool.step`: all envs, discrete actions, and nothing for Python to decide.

The emulator leaves the caches cold, so that each call of a Python function costs about as much as
an env's share of the rest. This makes few of them, and gives what `Pool.step` otherwise would.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from envwire.client.state.layout import Layout
from envwire.client.stepping.core import PoolCore
from envwire.client.stepping.results import Stepped, add_games
from envwire.protocol.spaces import join
from envwire.steppath.ring import Batch

_INTEGERS = frozenset(map(np.dtype, ("i1", "i2", "i4", "i8", "u1", "u2", "u4")))


def usual_step(core: PoolCore) -> Callable[[Any], Stepped | Batch | None] | None:
    """Return it, if the pool's settings allow it.

    It may decline with None, having changed nothing. If the step takes an unusual turn, it leaves
    the call open, and returns the batch to finish it with.
    """
    settings, state, pipeline, engine = core.settings, core.state, core.pipeline, core.engine
    quick, guard, space = core.episodes.quick, core.guard, pipeline.actions.space
    if not (
        type(space) is spaces.Discrete
        and space.dtype == np.int64
        and (settings.layout, settings.copy) == (Layout(), True)
        and settings.illegal_action != "refuse"
        and (delivery := quick.delivery) is not None
        and engine.mailboxes is not None
    ):
        return None
    twin, count, slots, at = quick.address, core.count, core.all.slots, core.all.ascending
    quick.twin.slots, quick.twin.count = at.ctypes.data, count
    quick.twin.first_action, quick.twin.choices = int(space.start), int(space.n)
    stays = settings.autoreset_mode is not AutoresetMode.SAME_STEP
    observed = pipeline.observations.space
    is_array = not isinstance(observed, spaces.Dict | spaces.Tuple)
    columns = pipeline.transition_info() | {"error_code": state.error_code} | pipeline.state_info()
    named = [(name, "_" + name, column.copy) for name, column in columns.items()]
    everyone = np.ones(count, np.bool_).copy
    reward, terminated, truncated = state.reward.copy, state.terminated.copy, state.truncated.copy

    def step(actions: Any) -> Stepped | Batch | None:
        if type(actions) is not np.ndarray or actions.shape != at.shape:
            return None
        guard.check_usable()
        if not (actions.dtype in _INTEGERS and (code := quick.code) and engine.may_post()):
            return None
        guard.open(slots)
        ring = delivery.attach()
        batch = ring.lend(count)
        if not (batch and code.prepare_all(twin, actions.astype(np.int64), batch.index)):
            guard.close()
            return None
        engine.post(at)
        if engine.wait(at) or ring.retired or not stays:
            return batch
        ended = code.absorb_all(twin, delivery.stacking, batch.index)
        info, mask = {}, everyone()
        for name, mask_name, column in named:
            info[name], info[mask_name] = column(), mask
        if ended:
            add_games(info, pipeline, core.all.at)
        obs = batch.leaves[0] if is_array else join(observed, iter(batch.leaves))
        stepped = obs, reward(), terminated(), truncated(), info
        guard.close()
        return stepped

    return step
