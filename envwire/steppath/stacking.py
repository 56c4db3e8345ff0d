"""Where an observation goes from its row: into its env's history, and stacked into a batch.

An env that is no console has a history of one frame. `shared_code` does the copying.
"""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_int64, c_void_p

import numpy as np

from envwire.protocol import checks, limits
from envwire.protocol import messages as m
from envwire.protocol.errors import UsageError

MAX_DEPTH = 64


class Leaf(ctypes.Structure):
    """One array of an observation: where it begins in a row, in the history and in a batch."""

    _fields_ = tuple(
        (name, c_int64) for name in ("frame_bytes", "in_row", "in_history", "in_batch")
    )


class Stacking(ctypes.Structure):
    _fields_ = (
        ("leaves", POINTER(Leaf)),
        *((name, c_int64) for name in ("leaf_count", "depth", "zero_padded")),
        ("history", c_void_p),
        ("ring", c_void_p),
        *((name, c_int64) for name in ("batch_bytes", "batches", "batch_rows")),
    )


def observation_bytes(row: np.dtype[np.void]) -> list[tuple[int, int]]:
    """Return the size and the offset of each leaf of a row's observation."""
    fields = (row.fields or {}).items()
    return [(dtype.itemsize, at) for name, (dtype, at, *_) in fields if name.startswith("obs")]


def stacking_for(
    plan: m.Attach, row: np.dtype[np.void], envs: int, history: np.ndarray, ring: np.ndarray
) -> Stacking:
    """Refuse a plan by which `envs` rows would be written outside these bytes."""
    frames = observation_bytes(row)
    depth = checks.integer("depth", plan.depth, 1, MAX_DEPTH)
    slots = checks.integer("first_slot", plan.first_slot, 0, limits.MAX_ENVS_PER_POOL) + envs
    checks.integer("batch_rows", plan.batch_rows, 1, limits.MAX_ENVS_PER_POOL)
    if len(ring):  # A client that has no room for a ring stacks only the history.
        checks.integer("batch_bytes", plan.batch_bytes, 1, len(ring))
    if not len(frames) == len(plan.in_history) == len(plan.in_batch):
        raise UsageError(f"Attach needs offsets for {len(frames)} arrays of the observation.")
    leaves = (Leaf * len(frames))()
    for index, (size, in_row) in enumerate(frames):
        in_history, in_batch = plan.in_history[index], plan.in_batch[index]
        checks.integer("in_history", in_history, 0, len(history) - slots * depth * size)
        checks.integer("in_batch", in_batch, 0, plan.batch_bytes - plan.batch_rows * depth * size)
        leaves[index] = Leaf(size, in_row, in_history, in_batch)
    stacking = Stacking(
        *(leaves, len(leaves), depth, plan.zero_padded, history.ctypes.data, ring.ctypes.data),
        *(plan.batch_bytes, len(ring) // plan.batch_bytes, plan.batch_rows),
    )
    vars(stacking)["keeps_mapped"] = history, ring
    return stacking
