"""The usual step: discrete actions, the default layout, and nothing for Python to decide.

The emulator leaves the caches cold, so that each call of a Python function costs about as much as
several envs' share of the rest. This makes few of them, and gives what `Pool` otherwise would.
Resets and restores take the same way to their results.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces
from gymnasium.vector import AutoresetMode

from envwire.client.state.layout import Layout
from envwire.client.state.selection import Selection
from envwire.client.stepping.core import Lend, PoolCore
from envwire.client.stepping.results import Info, Stepped, add_fault_ids, add_games
from envwire.protocol import ragged, spaces
from envwire.steppath.ring import Batch

_INTEGERS = frozenset(map(np.dtype, ("i1", "i2", "i4", "i8", "u1", "u2", "u4")))


class UsualStep:
    """Either half may decline with None, and the pool then does that half in the general way."""

    def __init__(self, core: PoolCore) -> None:
        settings, state, pipeline = core.settings, core.state, core.pipeline
        self._engine, self._guard, self._pipeline = core.engine, core.guard, pipeline
        self._quick, self._delivery = core.episodes.quick, core.episodes.quick.delivery
        space = pipeline.actions.space
        self._choices = (0, 0)  # The first action, and how many there are.
        plain = (settings.layout, settings.copy) == (Layout(), True)
        if type(space) is gym_spaces.Discrete and space.dtype == np.int64:
            self._choices = int(space.start), int(space.n)
        self._begins = plain and self._choices[1] > 0 and settings.illegal_action != "refuse"
        self._finishes = plain and settings.autoreset_mode is not AutoresetMode.SAME_STEP
        declared = core.engine.schema.declared_observation_space
        self._finishes &= not ragged.has_any(declared)
        self._space = pipeline.observations.space
        self._is_nested = isinstance(self._space, gym_spaces.Dict | gym_spaces.Tuple)
        self._state, self._outcome = state, (state.reward, state.terminated, state.truncated)
        info = pipeline.transition_info() | {"error_code": state.error_code} | pipeline.state_info()
        self._info = [(name, "_" + name, column) for name, column in info.items()]
        self._mask, self._everyone = np.ones(core.count, np.bool_), core.all
        self.can_show_all = plain and type(declared) is gym_spaces.Box
        self._batch_form = (core.count, *(self._space.shape or ())), self._space.dtype

    def begin(self, chosen: Selection, actions: Any, lend: Lend | None = None) -> Batch | None:
        """Open the call, and post its tasks. The pool must be usable."""
        quick, engine, at = self._quick, self._engine, chosen.ascending
        if not (
            self._begins
            and type(actions) is np.ndarray
            and actions.shape == at.shape
            and actions.dtype in _INTEGERS
            and quick.code
            and engine.may_post()
            and self._delivery
        ):
            return None
        self._guard.open(chosen.slots)
        ring, wide = self._delivery.attach(), actions.astype(np.int64)
        batch = lend(chosen) if lend else ring.lend(chosen.count)
        if (
            batch
            and batch.ring is ring
            and quick.code.prepare_choices(
                quick.address, at, chosen.order, chosen.count, batch.index, wide, *self._choices
            )
        ):
            engine.post(at)
            return batch
        self._guard.close()
        return None

    def finish(self, chosen: Selection, batch: Batch, with_ids: bool) -> Stepped | None:
        """Wait, and close the call."""
        quick, at, delivery = self._quick, chosen.ascending, self._delivery
        if not (self._finishes and delivery and (code := quick.code)):
            return None
        if self._engine.wait(at) or batch.ring.retired:
            return None
        unusual = code.absorb(
            quick.address, delivery.stacking, at, chosen.order, chosen.count, batch.index
        )
        reward, terminated, truncated = self._outcome
        if chosen.is_all:
            mask, outcome = self._mask.copy(), (reward.copy(), terminated.copy(), truncated.copy())
        else:
            rows = chosen.given
            mask, outcome = self._mask[rows], (reward[rows], terminated[rows], truncated[rows])
        info = self._info_of(chosen, mask, unusual)
        if with_ids:
            info["env_id"], info["_env_id"] = chosen.given.copy(), mask
        obs = spaces.join(self._space, iter(batch.leaves)) if self._is_nested else batch.leaves[0]
        self._guard.close()
        return obs, *outcome, info

    def show_all(self, asked: Selection) -> tuple[np.ndarray, Info]:
        """Return the whole batch after a reset or restore, and close the call."""
        everyone, mask = self._everyone, np.zeros(self._state.count, np.bool_)
        mask[asked.at] = True
        self._pipeline.observations.write(everyone.at, [obs := np.empty(*self._batch_form)])
        info = self._info_of(everyone, mask, unusual=True)
        self._guard.close()
        return obs, info

    def _info_of(self, chosen: Selection, mask: np.ndarray, unusual: int) -> Info:
        info, rows = {}, None if chosen.is_all else chosen.given
        for name, mask_name, column in self._info:
            info[name], info[mask_name] = column.copy() if rows is None else column[rows], mask
        if unusual:
            add_fault_ids(info, self._state, chosen.rows)
            add_games(info, self._pipeline, chosen.rows)
        return info
