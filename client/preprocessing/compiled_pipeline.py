"""Generates machine code for the preprocessing of a step or an automatic reset.

Importing this module loads that code.

The numpy code in this package and in `ReferenceStepper` is the reference. Each code generator here
names the method that it must match. The generators share these arguments:

- `state`: the pool's `PipelineStruct`, which points at its per-env arrays and holds its settings.
- `slots`, `count`: an int64 array of the indices of the envs to work on, and its length.
- `batch`: the index of the output batch in the pool's ring of batches, or negative for none.
- `rows`: an int64 array with the row of that batch for each env in `slots`.
- `stacking`: where the frame stacks are. An env's "history" is its circular buffer of frames.
  `state.pushes` counts the frames added since the history was last refilled, so modulo
  `state.depth` it is the index of the oldest frame.
- `row` (singular): the record in which a worker reports one env's result.
"""

from __future__ import annotations

from collections.abc import Callable
from ctypes import c_float, c_int32, c_int64, c_uint8, c_void_p
from typing import NamedTuple

import numpy as np

from envwire.client.preprocessing.action_sets import CODES
from envwire.client.preprocessing.pipeline_struct import PipelineStruct
from envwire.client.state import rng
from envwire.client.state.env_state import (
    DONE,
    IDLE,
    RESETTING,
    RUNNING,
    STEPPING,
    WAITING,
)
from envwire.native import library, sources
from envwire.native.codegen import if_else, loop, switch, when
from envwire.native.memory import Array, Variables, View, memcpy
from envwire.native.values import Bool, Int, Value, as_int, maximum, select, sign_extend
from envwire.protocol.rows import AtariRowHeader
from envwire.steppath import shared_code
from envwire.steppath.stacking import Stacking
from envwire.steppath.tasks import HEAD_BYTES, NOTHING, RESET, STEP, Task, strengths_offset

_GAMMA, _SIGN = sign_extend(rng.GAMMA, 64), sign_extend(1 << 63, 64)


def _prepare(
    state: View,
    slots: Value,
    rows: Value,
    count: Value,
    batch: Value,
    actions: Value,
    action_bytes: Int,
    floats: Int,
) -> Int:
    """Write each env's next task for its worker: a step, or a reset if its episode has ended.

    Matches `ReferenceStepper.start`, which sends messages instead. `actions` has `action_bytes` for
    each env, as `Actions.for_tasks` returns them. `floats` is for `Task.floats`.

    A task cannot carry a seed. If a reset needs one, no reset gets a task, and this returns 1.
    """
    local = Variables(by_message=0)
    with loop(0, count) as position:
        slot = Array(slots, c_int64)[position]
        with when((state.phase[slot] == DONE) & (state.autoresets != 0), likely=False):
            local.by_message |= state.seed_due[slot] | state.resets_by_message
    with loop(0, count) as position:
        slot = Array(slots, c_int64)[position]
        task = View(state.tasks.offset(slot * state.task_bytes), Task)
        task.batch, task.row, task.floats = batch, Array(rows, c_int64)[position], floats
        action, payload = actions.offset(position * action_bytes), task.address.offset(HEAD_BYTES)
        steps, resets = state.phase[slot] != DONE, state.autoresets != 0
        task.type = select(steps, STEP, select(resets & (local.by_message == 0), RESET, NOTHING))
        state.doing[slot] = select(steps, STEPPING, select(resets, RESETTING, WAITING))
        with when(_stacks_frames(state)):
            task.oldest = state.pushes[slot] % state.depth
        with if_else(state.is_atari != 0) as (atari, other):
            with atari:
                with when(steps, likely=True):
                    _encode(state, slot, action, payload)
                with when(task.type == RESET):
                    _prepare_reset(state, slot, task, payload)
            with other:
                memcpy(payload, action, action_bytes)
    return local.by_message


def _stacks_frames(state: View) -> Bool:
    """Return whether these are Atari envs with any number of seats. `is_atari` means one seat."""
    return state.pushes.address != 0


def _back_up(state: View, stacking: View, spare: Value, slots: Value, count: Value) -> None:
    """Back up to `spare` the frames that the next tasks will overwrite. See `SpareHistory`.

    A reset or restore needs those frames to return the old observations of envs still stepping.
    An Atari step overwrites only the oldest frame of the history. Other tasks overwrite all.
    """
    with loop(0, count) as position, loop(0, stacking.leaf_count) as index:
        slot, leaf = Array(slots, c_int64)[position], stacking.leaves[index]
        size, part = leaf.frame_bytes, Variables(first=0, frames=stacking.depth)
        with when(_stacks_frames(state) & (state.phase[slot] != DONE)):
            part.first, part.frames = state.pushes[slot] % state.depth, 1
        with when(state.doing[slot] == IDLE, likely=True):  # A busy env's step will be refused.
            at = leaf.in_history + slot * stacking.depth * size
            frames = stacking.history.offset(at + part.first * size)
            memcpy(spare.offset(at), frames, part.frames * size)


def _draw(stream: Value, ordinal: Int) -> Value:
    """Look ahead in a random stream: `ordinal` 1 gives the next number. Matches `rng.peek`."""
    mixed: Value = stream + ordinal * _GAMMA
    for shift, factor in rng.ROUNDS:
        mixed = (mixed ^ mixed.logical_shift_right(shift)) * sign_extend(factor, 64)
    return mixed ^ mixed.logical_shift_right(rng.LAST_SHIFT)


def _encode(state: View, slot: Value, action: Value, payload: Value) -> None:
    """Write the ALE action code of each frame of a step. Matches `StickyActions.encode`.

    `action` points at an int64 action. A continuous action is an int32 ALE code and then a float32
    strength, and each frame also gets a strength.
    """
    number, is_continuous = Array(action, c_int32)[0] & 31, state.strength.address != 0
    chosen = select(is_continuous, number, _action_set_of(state, slot).codes[number])
    codes, sticks = Array(payload, c_uint8), Variables(still=as_int(state.sticky_below != 0))
    strengths = Array(payload.offset(strengths_offset(state.frame_skip)), c_float)
    with loop(0, state.frame_skip) as frame:
        with when((sticks.still != 0) & (frame < state.sticky_draws)):
            draw = _draw(state.stream[slot], frame + 1)
            # Flipping both sign bits makes the signed comparison an unsigned one.
            sticks.still = as_int((draw ^ _SIGN) <= (state.sticky_below ^ _SIGN))
        with when(state.planned_sticks[slot] >= 0, likely=False):
            sticks.still = as_int(frame < state.planned_sticks[slot])
        codes[frame] = select(sticks.still != 0, state.previous_action[slot], chosen)
        with when(is_continuous, likely=False):
            new = Array(action, c_float)[1]
            strengths[frame] = select(sticks.still != 0, state.strength[slot], new)


def _prepare_reset(state: View, slot: Value, task: View, presses: Value) -> None:
    """Set the no-ops and button presses of a reset. Matches `StickyActions.prepare_reset`."""
    same_game, action_set, task.noops = state.resumable[slot] != 0, _action_set_of(state, slot), 0
    with when(state.noop_choices != 0):
        task.noops = _draw(state.stream[slot], 1) % state.noop_choices + state.noop_min
        state.stream[slot] += _GAMMA
    # With `idles`, a reset that continues the game after a lost life plays one step of NOOP.
    idles = state.idles_after_life != 0
    task.noops = select(
        idles & same_game, state.frame_skip, maximum(task.noops - action_set.noops_saved, 0)
    )
    task.pool_prologue = idles & (same_game | (action_set.press_count * state.pools_presses != 0))
    task.keep_game, task.keep_history = same_game, same_game & (state.keeps_history != 0)
    task.presses, task.presses_first = action_set.press_count, state.presses_first
    memcpy(presses, action_set.presses.address, action_set.press_count)


def _action_set_of(state: View, slot: Value) -> View:
    """Return the env's action set, as a view of a `PackedActionSet`."""
    action_set: View = state.sets[state.action_set[slot]]
    return action_set


def _finish(
    state: View, stacking: View, slots: Value, rows: Value, count: Value, batch: Value
) -> None:
    """Update the envs' state from their workers' results, and write their stacks to the batch.

    Matches `ReferenceStepper.finish`. An env is `stacked` if its worker or relay has done that
    part.
    """
    with loop(0, count) as position:
        slot = Array(slots, c_int64)[position]
        row, doing = state.rows.offset(slot * state.row_bytes), state.doing[slot]
        for case in switch(doing, (STEPPING, RESETTING, WAITING)):
            if case == WAITING:
                _stay_finished(state, slot)
                continue
            after = _after_step if case == STEPPING else _after_reset
            replaced = after(state, slot, View(row, AtariRowHeader))
            with loop(0, state.kept_count) as index:  # Fields that are copied unchanged.
                kept = state.kept[index]
                memcpy(kept.array.offset(slot * kept.size), row.offset(kept.in_row), kept.size)
            with when(state.stacked[slot] == 0):
                shared_code.push(stacking, slot, row, replaced)
        _stack_if_due(state, stacking, slot, batch, Array(rows, c_int64)[position])
        state.doing[slot] = IDLE


def _finish_frames(
    state: View, stacking: View, slots: Value, rows: Value, count: Value, batch: Value
) -> None:
    """The part of `_finish` that multi-agent games need. Matches `FrameStack`."""
    with loop(0, count) as position:
        slot = Array(slots, c_int64)[position]
        row, steps = state.rows.offset(slot * state.row_bytes), state.doing[slot] == STEPPING
        with when(state.doing[slot] != WAITING):
            with when(state.stacked[slot] == 0):
                replaced = select(steps, state.pushes[slot] % state.depth, -1)
                shared_code.push(stacking, slot, row, replaced)
            state.pushes[slot] = select(steps, state.pushes[slot] + 1, 0)
        _stack_if_due(state, stacking, slot, batch, Array(rows, c_int64)[position])


def _stack_if_due(state: View, stacking: View, slot: Value, batch: Value, row: Value) -> None:
    """Copy an env's history to the batch, unless its worker or relay has."""
    with when((state.stacked[slot] == 0) & (batch >= 0)):
        oldest = Variables(frame=0)
        with when(_stacks_frames(state)):
            oldest.frame = state.pushes[slot] % state.depth
        shared_code.stack(stacking, slot, oldest.frame, batch, row)
    state.stacked[slot] = 0


def _after_step(state: View, slot: Value, row: View) -> Int:
    """Record a step's result. Matches `reference_stepper._after_step`.

    Returns the index of the frame in the env's history that the new observation replaces.
    """
    over, truncated, frame = _flag(row.terminated), _flag(row.truncated), Variables(replaced=0)
    state.reward[slot], state.terminated[slot], state.truncated[slot] = row.reward, over, truncated
    with when(state.is_atari != 0):
        state.stream[slot] += state.sticky_draws * _GAMMA
        state.previous_action[slot] = code = row.action & 0xFF
        state.executed_action[slot] = _action_set_of(state, slot).actions[code % CODES]
        frame.replaced = state.pushes[slot] % state.depth
        state.pushes[slot] += 1
        _score_step(state, slot, row, over, truncated)
    state.steps[slot] += 1
    state.phase[slot] = select((state.terminated[slot] != 0) | truncated, DONE, RUNNING)
    return frame.replaced


def _score_step(state: View, slot: Value, row: View, over: Bool, truncated: Bool) -> None:
    """Clip the reward, detect a lost life and score the game. Matches `AtariScores.after_step`."""
    raw, floor, restarts = row.reward, state.life_loss_floor, state.restarts_at_life != 0
    life_lost = (floor >= 0) & (row.lives < state.lives[slot]) & (row.lives >= floor)
    with when((floor >= 0) & ~restarts):
        state.resumable[slot] = life_lost & ~(over | truncated)
    with when(state.reward_clip != 0):
        state.reward[slot] = select(raw > 0, 1, select(raw < 0, -1, select(raw == 0, 0, raw)))
    state.terminated[slot] = over | life_lost
    state.raw_reward[slot], state.game_over[slot] = raw, over
    state.lives[slot], state.frame_number[slot] = row.lives, row.frame_number
    state.game_return[slot] += raw
    state.game_length[slot] += 1
    with when(over | truncated | (restarts & life_lost), likely=False):
        _end_game(state, slot)


def _after_reset(state: View, slot: Value, row: View) -> Int:
    """Record a reset's result. Matches `reference_stepper._after_reset`.

    Returns the index of the frame in the env's history to replace, or -1 to replace all of them.
    """
    frame = Variables(replaced=-1)
    with when(state.is_atari != 0):
        state.previous_action[slot], state.executed_action[slot] = 0, -1
        keeps_frames = _score_reset(state, slot, row) & (state.keeps_history != 0)
        frame.replaced = select(keeps_frames, state.pushes[slot] % state.depth, -1)
        state.pushes[slot] = select(keeps_frames, state.pushes[slot] + 1, 0)
    state.phase[slot] = RUNNING
    state.episode[slot] += 1
    for name in ("reward", "terminated", "truncated", "steps", "error_code", "fault_id"):
        getattr(state, name)[slot] = 0
    return frame.replaced


def _score_reset(state: View, slot: Value, row: View) -> Bool:
    """Return whether the same game goes on after a reset. Matches `AtariScores.after_reset`."""
    kept, restarted = state.resumable[slot] != 0, _flag(row.terminated)
    with when(kept):
        state.game_return[slot] += row.reward
        with when(restarted):
            _end_game(state, slot)
    with when(~kept | restarted):
        state.game_return[slot], state.game_length[slot] = select(restarted, 0, row.reward), 0
    state.lives[slot], state.frame_number[slot] = row.lives, row.frame_number
    state.raw_reward[slot] = state.resumable[slot] = state.game_over[slot] = 0
    return kept & ~restarted


def _stay_finished(state: View, slot: Value) -> None:
    """Record a step in which a finished env played nothing, because autoreset is disabled."""
    state.reward[slot] = 0
    with when(state.is_atari != 0):
        state.executed_action[slot], state.raw_reward[slot] = -1, 0


def _end_game(state: View, slot: Value) -> None:
    """Keep a finished game's return and length for `info`."""
    state.ended[slot] = 1
    state.ended_return[slot] = state.game_return[slot]
    state.ended_length[slot] = state.game_length[slot]


def _flag(word: Value) -> Bool:
    """Read a boolean from the low byte of a row's field."""
    return word & 0xFF != 0


class CompiledPipeline(NamedTuple):
    """The compiled functions above, as Python calls them. A structure is passed by its address."""

    prepare: Callable[[int, np.ndarray, np.ndarray, int, int, np.ndarray, int, int], int]
    back_up: Callable[[int, int, int, np.ndarray, int], int]
    finish: Callable[[int, int, np.ndarray, np.ndarray, int, int], int]
    finish_frames: Callable[[int, int, np.ndarray, np.ndarray, int, int], int]


_functions = library.load(
    "pipeline",
    sources.fingerprint(__name__),
    {
        _prepare: (PipelineStruct, np.ndarray, np.ndarray, int, int, np.ndarray, int, int),
        _back_up: (PipelineStruct, Stacking, c_void_p, np.ndarray, int),
        _finish: (PipelineStruct, Stacking, np.ndarray, np.ndarray, int, int),
        _finish_frames: (PipelineStruct, Stacking, np.ndarray, np.ndarray, int, int),
    },
)
PIPELINE = CompiledPipeline(*_functions)
