"""Clones and restores Atari games through state buffers, and carries out Branch requests.

A state buffer is a fixed-size slot in shared memory that holds one state (see `steppath/cells.py`).
With state buffers, a planner need not send states in messages.
"""

from __future__ import annotations

import numpy as np

from envwire.protocol import checks, rows
from envwire.protocol import messages as m
from envwire.protocol.errors import SnapshotError, UsageError
from envwire.steppath import cells as buffer_format
from envwire.workers.backends import actions
from envwire.workers.backends.base import Backend, BatchedBackend


class Brancher:
    """Restores, plays and clones a worker's Atari games. All of them must run on our console.

    In the methods, `envs` holds uint16 indices that the caller has validated, and
    `buffers[indices[i]]` is the state buffer for `envs[i]`. If a method raises, the envs may be
    left partway through it.

    Args:
        backends: The back end of each env.
        batched: The fast path. The states that it cannot handle go through `backends`.
        latest: The envs' rows.
    """

    def __init__(self, backends: list[Backend], batched: BatchedBackend, latest: rows.Rows) -> None:
        self._backends, self._batched, self._latest = backends, batched, latest

    def restore(self, envs: np.ndarray, buffers: np.ndarray, indices: np.ndarray) -> None:
        # The fast path returns the positions that it could not handle, here and in `clone`.
        for position in self._batched.restore(envs, buffers, indices):
            state = buffer_format.read(buffers[indices[position]]).tobytes()
            self._backends[envs[position]].restore_without_observation(state, None)

    def clone(self, envs: np.ndarray, buffers: np.ndarray, indices: np.ndarray) -> None:
        for position in self._batched.clone(envs, buffers, indices):
            state = self._backends[envs[position]].clone()
            if not buffer_format.write(buffers[indices[position]], state):
                raise SnapshotError("A state does not fit its buffer. Use CloneState.")

    def branch(self, request: m.Branch, buffers: np.ndarray) -> m.Result:
        """Restore each env from its source, play its actions, and clone it to its target."""
        envs, codes = np.array(request.envs, np.uint16), self._checked_codes(request)
        sources = _checked_indices(request.sources, len(envs), len(buffers))
        targets = _checked_indices(request.targets, len(envs), len(buffers))
        self.restore(envs, buffers, sources)
        trace, steps = self._play(request, envs, codes)
        self.clone(envs, buffers, targets)
        return m.Result(trace=[trace], steps=steps)

    def _play(
        self, request: m.Branch, envs: np.ndarray, codes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows, uint8 (steps, envs, row size), and how many steps each env played.

        `codes` holds the ALE action of each frame, shaped (envs, steps, frames). An env stops at
        its game's end, or at a lost life that leaves at least `request.life_loss_floor` lives.
        """
        latest, fields, floor = self._latest, self._latest.fields, request.life_loss_floor
        trace = np.zeros((codes.shape[1], len(envs), latest.row.itemsize), np.uint8)
        steps, playing = np.zeros(len(envs), np.int64), np.flatnonzero(request.playing)
        for step, played in enumerate(trace):
            at, chosen = envs[playing], codes[playing, step]
            lives = fields["lives"][at]
            if self._batched.stepper(at, chosen)(len(at)) is not None:
                raise UsageError("A state whose game is over cannot play. Clear its `playing`.")
            played[playing], steps[playing] = latest.raw[at], step + 1
            ended = fields["terminated"][at, 0] | fields["truncated"][at, 0]
            if floor is not None:
                ended |= (floor <= (left := fields["lives"][at])) & (left < lives)
            playing = playing[~ended]
        return trace, steps

    def _checked_codes(self, request: m.Branch) -> np.ndarray:
        codes, count = request.actions, len(request.envs)
        if codes.ndim != 3 or len(codes) != count or request.playing.shape != (count,):
            raise UsageError(f"A Branch takes codes ({count}, steps, frames), and {count} flags.")
        most = rows.rollout_limit(self._latest.row, count)
        count *= checks.integer("A branch's length", codes.shape[1], 1, most)
        actions.checked_codes([codes.reshape(count, codes.shape[2])], count)
        return np.ascontiguousarray(codes)


def _checked_indices(indices: np.ndarray, count: int, buffers: int) -> np.ndarray:
    fits = indices.dtype == np.int64 and indices.shape == (count,)
    if not (fits and 0 <= indices.min() <= indices.max() < buffers):
        raise UsageError(f"A Branch takes {count} sources and targets as i8, below {buffers}.")
    return indices.copy()
