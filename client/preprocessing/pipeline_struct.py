"""The C structure that gives `compiled_pipeline` access to a pool's arrays and settings."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_int8, c_int64, c_uint8, c_uint64, c_void_p
from typing import Any

import numpy as np

from envwire.client.preprocessing.actions import StickyActions
from envwire.client.preprocessing.pipeline import Pipeline
from envwire.client.preprocessing.presets import AtariSettings
from envwire.client.preprocessing.scores import AtariScores
from envwire.client.state import formats
from envwire.client.state.env_state import EnvState
from envwire.protocol.rows import Rows
from envwire.steppath.tasks import MAX_FRAMES

# The per-env arrays that the structure points at, with their dtypes. Snapshots hold `_STORED`.
_STORED = formats.ANY_ENV_RECORD | formats.ATARI_RECORD | {"pushes": formats.RECORD["pushes"]}
_ARRAYS: dict[str, Any] = _STORED | {"doing": "u1", "stacked": "?", "ended": "?", "strength": "f4"}
_ARRAYS |= {"ended_return": "f8", "ended_length": "i8"}
_ARRAYS |= {"action_set": "i8", "planned_sticks": "i8"}
# The fields of a worker's row that are copied unchanged to the `EnvState` array of the same name.
_COPIED = ("mask", "action_meta", "illegal", "strength")
# The structure's integer settings. `_set_atari_settings` shows what the Atari ones come from.
_SETTINGS = (
    *("autoresets", "is_atari", "frame_skip", "sticky_draws", "sticky_below", "noop_min"),
    *("noop_choices", "presses_first", "pools_presses", "idles_after_life", "keeps_history"),
    *("life_loss_floor", "restarts_at_life", "reward_clip", "resets_by_message"),
)


class PackedActionSet(ctypes.Structure):
    """An `ActionSet` and its rows of the `ActionSets` tables, as a C structure."""

    _fields_ = (
        ("codes", c_uint8 * 32),  # The ALE code of each action.
        ("actions", c_int8 * 32),  # The action of each ALE code.
        *((name, c_int64) for name in ("noops_saved", "press_count")),
        ("presses", c_uint8 * (2 * MAX_FRAMES)),
    )


class CopiedField(ctypes.Structure):
    """A field of a worker's row that is copied unchanged: its offset, size and target array."""

    _fields_ = (("in_row", c_int64), ("size", c_int64), ("array", c_void_p))


class PipelineStruct(ctypes.Structure):
    """Pointers to the arrays of `EnvState`, the pipeline and the stepper, and the settings."""

    _fields_ = (
        *((name, POINTER(np.ctypeslib.as_ctypes_type(kind))) for name, kind in _ARRAYS.items()),
        *((name, c_void_p) for name in ("rows", "tasks")),
        *((name, c_int64) for name in ("row_bytes", "task_bytes", "kept_count", "depth")),
        ("kept", POINTER(CopiedField)),
        *((name, c_uint64 if name == "sticky_below" else c_int64) for name in _SETTINGS),
        ("sets", POINTER(PackedActionSet)),
    )


def make_pipeline_struct(
    state: EnvState, pipeline: Pipeline, latest: Rows, more: dict[str, np.ndarray]
) -> PipelineStruct:
    """Return the structure for one pool. `more` has the arrays `doing` and `stacked`.

    The structure holds raw pointers, so the caller must keep all the arrays alive.
    """
    struct = PipelineStruct(rows=latest.raw.ctypes.data, row_bytes=latest.row.itemsize)
    struct.depth = pipeline.observations.depth
    arrays, actions, scores = state.arrays | more, pipeline.actions, pipeline.scores
    if isinstance(actions, StickyActions) and isinstance(scores, AtariScores):
        arrays |= {name: getattr(scores, name) for name in _ARRAYS if name.startswith("ended")}
        arrays |= {"action_set": actions.sets.number, "planned_sticks": actions.planned_sticks}
        _set_atari_settings(struct, actions, actions.atari, scores.life_loss_floor)
    for name in _ARRAYS.keys() & arrays.keys():
        setattr(struct, name, arrays[name].ctypes.data_as(type(getattr(struct, name))))

    copied = pipeline.extras | {"check": pipeline.checks}
    copied |= {name: arrays[name] for name in _COPIED if name in arrays}
    fields: Any = latest.row.fields
    kept = [
        CopiedField(fields[n][1], fields[n][0].itemsize, a.ctypes.data) for n, a in copied.items()
    ]
    struct.kept, struct.kept_count = (CopiedField * len(kept))(*kept), len(kept)
    return struct


def _set_atari_settings(
    struct: PipelineStruct, actions: StickyActions, atari: AtariSettings, floor: int | None
) -> None:
    struct.is_atari, struct.frame_skip = True, atari.frame_skip
    struct.noop_min, struct.noop_choices = atari.noop_min, atari.noop_max and atari.noop_choices
    struct.sticky_draws, struct.sticky_below = actions.sticky.draws, int(actions.sticky.threshold)
    sets = actions.sets
    packed = [
        PackedActionSet((*codes,), (*inverse,), own.noops_saved, len(own.presses), (*own.presses,))
        for own, codes, inverse in zip(sets.distinct, sets.codes, sets.actions, strict=True)
    ]
    struct.sets = (PackedActionSet * len(packed))(*packed)
    struct.idles_after_life = actions.idles_after_life
    struct.presses_first = atari.fire_on_reset == "first"
    struct.pools_presses = atari.fire_on_reset is True  # Max-pool the presses' last two frames.
    struct.keeps_history, struct.reward_clip = atari.life_loss == "resume", atari.reward_clip
    struct.life_loss_floor = -1 if floor is None else floor
    struct.restarts_at_life = atari.restarts_at_life
