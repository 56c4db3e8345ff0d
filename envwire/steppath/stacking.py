"""Where an observation goes from its row: to its env's history, and from there to a batch.

The history is a circular buffer of an env's latest frames. Only Atari envs keep more than one.
`shared_code` does the copying.
"""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_void_p
from typing import Any

import numpy as np

from envwire.protocol import checks, limits, ragged
from envwire.protocol import messages as m
from envwire.protocol.errors import UsageError
from envwire.protocol.rows import observation_bytes

MAX_DEPTH, MAX_ROWS = 64, 1 << 16


class Leaf(ctypes.Structure):
    """One array of an observation: its size, and its offset in a row, the history and a batch."""

    _fields_ = tuple(
        (name, c_int64) for name in ("frame_bytes", "in_row", "in_history", "in_batch", "is_ragged")
    )


class Stacking(ctypes.Structure):
    """An Attach request, with the addresses at which this process has mapped its two files."""

    _fields_ = (
        ("leaves", POINTER(Leaf)),
        *((name, c_int64) for name in ("leaf_count", "depth", "zero_padded")),
        ("history", c_void_p),
        ("ring", c_void_p),
        *((name, c_int64) for name in ("batch_bytes", "batches", "batch_rows")),
        ("row_offsets", POINTER(c_int32)),
        ("more_rows", c_int64),  # The number of `row_offsets` for each env.
    )


def stacking_for(
    plan: m.Attach, row: np.dtype[np.void], envs: int, history: Any, ring: Any
) -> Stacking:
    """Return the structure for the buffers `history` and `ring`, which it keeps mapped.

    Raises UsageError if the observations of `envs` envs would be written outside those buffers.
    """
    history, ring = np.frombuffer(history, np.uint8), np.frombuffer(ring, np.uint8)
    frames = observation_bytes(row)
    depth = checks.integer("depth", plan.depth, 1, MAX_DEPTH)
    slots = checks.integer("first_slot", plan.first_slot, 0, limits.MAX_ENVS_PER_POOL) + envs
    checks.integer("batch_rows", plan.batch_rows, 1, MAX_ROWS)
    if len(ring):  # A client that has no room for a ring stacks only the history.
        checks.integer("batch_bytes", plan.batch_bytes, 1, len(ring))
    if not len(frames) == len(plan.in_history) == len(plan.in_batch):
        raise UsageError(f"Attach needs offsets for {len(frames)} arrays of the observation.")
    leaves = (Leaf * len(frames))()
    for index, (size, in_row) in enumerate(frames):
        in_history, in_batch = plan.in_history[index], plan.in_batch[index]
        checks.integer("in_history", in_history, 0, len(history) - slots * depth * size)
        checks.integer("in_batch", in_batch, 0, plan.batch_bytes - plan.batch_rows * depth * size)
        is_ragged = index in (plan.ragged or ()) and depth == 1 and size >= ragged.MIN_BYTES
        leaves[index] = Leaf(size, in_row, in_history, in_batch, is_ragged)
    stacking = Stacking(
        *(leaves, len(leaves), depth, plan.zero_padded, history.ctypes.data, ring.ctypes.data),
        *(plan.batch_bytes, len(ring) // plan.batch_bytes, plan.batch_rows),
    )
    if (offsets := plan.row_offsets) is not None:
        if offsets.dtype != np.int32 or offsets.ndim != 2 or len(offsets) < slots:
            raise UsageError(f"row_offsets must be int32, with a row for each of {slots} envs.")
        stacking.row_offsets = (c_int32 * offsets.size)(*offsets.ravel().tolist())
        stacking.more_rows = offsets.shape[1]
    vars(stacking)["keeps_mapped"] = history, ring
    return stacking
