"""Plays a sequence of steps, in which each env stops where its episode ends."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from envwire.client.planning import ram
from envwire.client.state import selection
from envwire.client.state.env_state import RUNNING, WAITING, Arrays
from envwire.client.state.selection import Selection
from envwire.client.stepping.core import PoolCore
from envwire.protocol import checks, limits, ragged, rows, spaces
from envwire.protocol.errors import UsageError, UsageTypeError


class Played(NamedTuple):
    """A rollout's results. Each array has an entry for each env of the pool, by slot."""

    steps: np.ndarray  # How many steps each env has played.
    by_step: Arrays  # Each is shaped (steps, envs, ...), and is zero where no step was played.


class Rollout:
    """A rollout whose arguments are checked.

    Args:
        core: The pool's core.
        chosen: The envs.
        steps: The number of steps that there are actions for.
        lengths: The user's number of steps for each env, or None.
        trajectory: The user's names of what to keep of each step.
        always: Whole-pool arrays of which each step's values are kept in any case, by name.
    """

    def __init__(
        self,
        core: PoolCore,
        chosen: Selection,
        steps: int,
        lengths: Any,
        trajectory: Any,
        always: Arrays,
    ) -> None:
        self._core, self._chosen, pipeline = core, chosen, core.pipeline
        self._steps = checks.integer(
            "A rollout's number of steps", steps, 1, limits.MAX_ROLLOUT_STEPS
        )
        self._lengths = None if lengths is None else _checked_lengths(lengths, steps, chosen)
        self._arrays = dict(always)
        self._keys = _listed(trajectory)
        if self._keys:
            offered = pipeline.transition_info() | pipeline.state_info()
            for key in self._keys:
                checks.choice("A key of trajectory", key, dict.fromkeys(["obs", "ram", *offered]))
            self._arrays |= {key: offered[key] for key in self._keys if key in offered}
        if "ram" in self._keys:
            ram.check_has_ram(core)
        if "obs" in self._keys:
            ragged.refuse(core.engine.schema.declared_observation_space, "trajectory='obs'")
        self._space = pipeline.observations.space

    def play(self, actions: list[np.ndarray]) -> Played:
        """Play `actions`, which are shaped (steps, envs in ascending order, ...).

        With `illegal_action="refuse"`, an env also stops at an illegal action.
        """
        core, chosen = self._core, self._chosen
        state, episodes, active = core.state, core.episodes, chosen
        played = Played(np.zeros(core.count, np.int64), {})
        goes_on = state.phase[chosen.at] == RUNNING
        if self._lengths is not None:
            goes_on &= self._lengths > 0
        episodes.settle(chosen.ascending[~goes_on], WAITING)
        self._keep(played.by_step, None, chosen)
        for step in range(self._steps):
            if core.settings.illegal_action == "refuse" and core.engine.schema.seat_names is None:
                goes_on &= core.pipeline.allows(chosen.ascending, actions[0][step])
            if not (count := np.count_nonzero(goes_on)):
                break
            if count < active.count:
                active = Selection(chosen.ascending[goes_on], core.count)
            episodes.begin(active, [leaf[step, goes_on] for leaf in actions])
            episodes.finish(active)
            self._keep(played.by_step, step, active)
            played.steps[active.at] += state.error_code[active.at] == 0
            goes_on &= state.phase[chosen.at] == RUNNING
            if self._lengths is not None:
                goes_on &= self._lengths > step + 1
        return played

    def trajectory(
        self, played: Played, pick: Callable[[np.ndarray], np.ndarray]
    ) -> dict[str, Any]:
        """Return what the user asked for. `pick` turns an array of `by_step` into a result."""
        found: dict[str, Any] = {k: pick(played.by_step[k]) for k in self._keys if k != "obs"}
        if "obs" in self._keys:
            leaves = (pick(played.by_step[name]) for name in rows.observation_names(self._space))
            found["obs"] = spaces.join(self._space, leaves)
        return found

    def _keep(self, by_step: Arrays, step: int | None, active: Selection) -> None:
        """Copy a step's values to `by_step`. For a `step` of None, allocate its arrays."""
        core = self._core
        if step is None:
            forms = {name: (array.shape[1:], array.dtype) for name, array in self._arrays.items()}
            if "ram" in self._keys:
                forms["ram"] = (rows.RAM_BYTES,), np.dtype(np.uint8)
            if "obs" in self._keys:
                forms |= core.pipeline.observations.forms()
            for name, (shape, dtype) in forms.items():
                by_step[name] = np.zeros((self._steps, core.count, *shape), dtype)
            return
        for name, array in self._arrays.items():
            by_step[name][step, active.at] = array[active.at]
        if "ram" in self._keys:
            by_step["ram"][step, active.at], failed = ram.latest_ram(core, active)
            core.episodes.fail(failed, mid_episode=True)
        if "obs" in self._keys:
            forms = core.pipeline.observations.forms()
            leaves = [np.empty((len(active), *shape), dtype) for shape, dtype in forms.values()]
            core.pipeline.observations.write(active.at, leaves)
            for name, leaf in zip(forms, leaves, strict=True):
                by_step[name][step, active.at] = leaf


def _listed(trajectory: Any) -> list[str]:
    keys = trajectory.replace(",", " ").split() if isinstance(trajectory, str) else trajectory
    if not isinstance(keys, list | tuple | set):
        raise UsageTypeError(f"trajectory must be a tuple such as ('ram',), not {keys!r:.80}.")
    return list(keys)


def _checked_lengths(lengths: Any, steps: int, chosen: Selection) -> np.ndarray:
    """Return the user's `lengths` in ascending order of envs."""
    given = selection.as_array("lengths", lengths)
    if given.shape != (len(chosen),) or (given.size and given.dtype.kind not in "iu"):
        raise UsageError(f"lengths must have an integer for each of the {len(chosen)} envs.")
    for bad in given[(given < 0) | (given > steps)][:1]:
        raise UsageError(f"A length is {bad}, and there are actions for 0 to {steps} steps.")
    return given[chosen.order]
