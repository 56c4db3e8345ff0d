"""Consoles and cells: cloning to them, restoring from them, and a Branch, which does both."""

from __future__ import annotations

import numpy as np

from envwire.protocol import checks, rows
from envwire.protocol import messages as m
from envwire.protocol.errors import SnapshotError, UsageError
from envwire.steppath import cells as cell_form
from envwire.workers.backends import actions
from envwire.workers.backends.base import Backend, BatchedBackend


class Consoles:
    """`envs` are checked uint16 numbers. If a method raises, they may be anywhere on their way."""

    def __init__(self, backends: list[Backend], batched: BatchedBackend, latest: rows.Rows) -> None:
        self._backends, self._batched, self._latest = backends, batched, latest

    def restore(self, envs: np.ndarray, cells: np.ndarray, places: np.ndarray) -> None:
        for position in self._batched.restore(envs, cells, places):
            state = cell_form.read(cells[places[position]]).tobytes()
            self._backends[envs[position]].restore_without_observation(state, None)

    def clone(self, envs: np.ndarray, cells: np.ndarray, places: np.ndarray) -> None:
        for position in self._batched.clone(envs, cells, places):
            if not cell_form.write(cells[places[position]], self._backends[envs[position]].clone()):
                raise SnapshotError("A state does not fit its cell. Use CloneState.")

    def branch(self, request: m.Branch, cells: np.ndarray) -> m.Result:
        envs, codes = np.array(request.envs, np.uint16), self._checked_codes(request)
        sources = _checked_places(request.sources, len(envs), len(cells))
        targets = _checked_places(request.targets, len(envs), len(cells))
        self.restore(envs, cells, sources)
        trace, steps = self._play(request, envs, codes)
        self.clone(envs, cells, targets)
        return m.Result(trace=[trace], steps=steps)

    def _play(
        self, request: m.Branch, envs: np.ndarray, codes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows by step and env, and how many steps each env has played."""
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


def _checked_places(places: np.ndarray, count: int, cells: int) -> np.ndarray:
    fits = places.dtype == np.int64 and places.shape == (count,)
    if not (fits and 0 <= places.min() <= places.max() < cells):
        raise UsageError(f"A Branch takes {count} sources and targets as i8, below {cells}.")
    return places.copy()
