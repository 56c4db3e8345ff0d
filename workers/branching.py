"""The Branch request: a RestoreState, a Rollout and a CloneState, with states in shared memory."""

from __future__ import annotations

import numpy as np

from envwire.protocol import messages as m
from envwire.protocol.errors import UsageError
from envwire.workers.env_group import EnvGroup


def branch(group: EnvGroup, request: m.Branch, buffers: np.ndarray) -> m.Result:
    """Restore each env from its source buffer, play its actions, and clone it to its target."""
    envs, codes = request.envs, request.actions
    if codes.ndim != 3 or len(codes) != len(envs) or request.playing.shape != (len(envs),):
        raise UsageError("A Branch takes codes (envs, steps, frames), and a flag for each env.")
    for indices in (request.sources, request.targets):
        fits = indices.dtype == np.int64 and indices.shape == (len(envs),) and len(envs) > 0
        if not (fits and 0 <= indices.min() <= indices.max() < len(buffers)):
            raise UsageError(f"A Branch takes sources and targets as i8, below {len(buffers)}.")
    group.rollout_actions(m.Rollout(envs=envs, actions=[codes]))  # Checked before any env changes.

    group.use_state_buffers(envs, buffers, True, request.sources.copy())
    trace = np.zeros((codes.shape[1], len(envs), group.row.itemsize), np.uint8)
    steps, playing = np.zeros(len(envs), np.int64), np.flatnonzero(request.playing)
    if len(playing):
        rollout = m.Rollout(envs=[envs[each] for each in playing], actions=[codes[playing]])
        rollout.life_loss_floor = request.life_loss_floor
        for position, rows in zip(playing, group.rollout(rollout).trace or (), strict=True):
            trace[: len(rows), position], steps[position] = rows, len(rows)
    group.use_state_buffers(envs, buffers, False, request.targets.copy())
    return m.Result(trace=[trace], steps=steps)
