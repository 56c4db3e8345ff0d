"""Carries out a Branch: consoles are restored from cells, play, and are cloned to other cells."""

from __future__ import annotations

import numpy as np

from envwire.protocol import checks, rows
from envwire.protocol import messages as m
from envwire.protocol.errors import SnapshotError, UsageError
from envwire.steppath import cells as cell_form
from envwire.workers.backends import actions
from envwire.workers.backends.base import Backend, Together


def branch(
    request: m.Branch,
    backends: list[Backend],
    together: Together,
    latest: rows.Rows,
    cells: np.ndarray,
) -> m.Result:
    """`request.envs` are checked. If this raises, they may be anywhere between start and end."""
    envs, codes = np.array(request.envs, np.uint16), _checked_codes(request, latest)
    sources, targets = (
        _places(each, len(envs), len(cells)) for each in (request.sources, request.targets)
    )
    for position in together.restore(envs, cells, sources):
        state = cell_form.read(cells[sources[position]]).tobytes()
        backends[envs[position]].restore_blindly(state, None)
    trace, steps = _play(request, envs, codes, together, latest)
    for position in together.clone(envs, cells, targets):
        if not cell_form.write(cells[targets[position]], backends[envs[position]].clone()):
            raise SnapshotError("A state does not fit its cell. Use CloneState.")
    return m.Result(trace=[trace], steps=steps)


def _play(
    request: m.Branch, envs: np.ndarray, codes: np.ndarray, together: Together, latest: rows.Rows
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows by step and env, and how many steps each env has played."""
    trace = np.zeros((codes.shape[1], len(envs), latest.row.itemsize), np.uint8)
    steps, floor, fields = np.zeros(len(envs), np.int64), request.life_loss_floor, latest.fields
    playing = np.flatnonzero(request.playing)
    for step, played in enumerate(trace):
        at, chosen = envs[playing], codes[playing, step]
        lives = fields["lives"][at]
        if together.stepper(at, chosen)(len(at)) is not None:
            raise UsageError("A state whose game is over cannot play. Clear its `playing`.")
        played[playing], steps[playing] = latest.raw[at], step + 1
        ended = fields["terminated"][at, 0] | fields["truncated"][at, 0]
        if floor is not None:
            ended |= (floor <= (left := fields["lives"][at])) & (left < lives)
        playing = playing[~ended]
    return trace, steps


def _checked_codes(request: m.Branch, latest: rows.Rows) -> np.ndarray:
    codes, count = request.actions, len(request.envs)
    if codes.ndim != 3 or len(codes) != count or request.playing.shape != (count,):
        raise UsageError(
            f"A Branch takes codes shaped ({count}, steps, frames), and {count} flags."
        )
    steps = checks.integer(
        "A branch's length", codes.shape[1], 1, rows.rollout_limit(latest.row, count)
    )
    actions.checked_codes([codes.reshape(count * steps, codes.shape[2])], count * steps)
    return codes


def _places(places: np.ndarray, count: int, cells: int) -> np.ndarray:
    if (
        places.dtype != np.int64
        or places.shape != (count,)
        or not 0 <= places.min() <= places.max() < cells
    ):
        raise UsageError(
            f"A Branch takes {count} sources and targets as i8, from 0 to {cells - 1}."
        )
    return places.copy()
