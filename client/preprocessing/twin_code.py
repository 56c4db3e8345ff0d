"""The rules of the pipeline's twin. Importing this module loads them.

Each function names the numpy that defines it. `slots` and `rows` are arrays of int64: envs, and
where each goes in `batch`, which is negative if there is none.
"""

from __future__ import annotations

from ctypes import c_int64, c_uint8, c_void_p

import numpy as np

from envwire.client.preprocessing.action_sets import CODES
from envwire.client.preprocessing.twin import Twin
from envwire.client.state import rng
from envwire.client.state.env_state import (
    DONE,
    IDLE,
    RESETTING,
    RUNNING,
    STEPPING,
    UNSTARTED,
    WAITING,
)
from envwire.native import library, sources
from envwire.native.codegen import if_else, loop, ret, switch, when
from envwire.native.memory import Array, Variables, View, memcpy
from envwire.native.values import Bool, Int, Value, as_int, in_range, maximum, select, sign_extend
from envwire.protocol.rows import Status
from envwire.steppath import shared_code
from envwire.steppath.stacking import Stacking
from envwire.steppath.tasks import HEAD_BYTES, NOTHING, RESET, STEP, Task

_GAMMA, _SIGN = sign_extend(rng.GAMMA, 64), sign_extend(1 << 63, 64)


def _prepare(
    twin: View,
    slots: Value,
    rows: Value,
    count: Value,
    batch: Value,
    actions: Value,
    action_bytes: Int,
    float_bytes: Int,
    by_row: bool = False,
) -> Int:
    """Write tasks, as `Episodes.begin` sends requests. Return 0 at once if one needs a seed."""
    with loop(0, count) as position:
        slot = Array(slots, c_int64)[position]
        with when((twin.phase[slot] == DONE) & (twin.seed_due[slot] != 0), likely=False):
            ret(0)
    with loop(0, count) as position:
        slot = Array(slots, c_int64)[position]
        task = View(twin.tasks.offset(slot * twin.task_bytes), Task)
        task.batch, task.row, task.float_bytes = (
            batch,
            Array(rows, c_int64)[position],
            float_bytes,
        )
        action, room = (
            actions.offset((task.row if by_row else position) * action_bytes),
            task.address.offset(HEAD_BYTES),
        )
        steps, resets = twin.phase[slot] != DONE, twin.autoresets != 0
        task.type = select(steps, STEP, select(resets, RESET, NOTHING))
        twin.doing[slot] = select(steps, STEPPING, select(resets, RESETTING, WAITING))
        with if_else(twin.is_console != 0) as (console, other):
            with console:
                task.oldest = twin.pushes[slot] % twin.depth
                with when(steps, likely=True):
                    encode(twin, slot, Array(action, c_int64)[0], Array(room, c_uint8))
                with when(~steps & resets):
                    _prepare_reset(twin, slot, task, room)
            with other:
                memcpy(room, action, action_bytes)
    return 1


def _prepare_choices(
    twin: View,
    slots: Value,
    rows: Value,
    count: Value,
    batch: Value,
    actions: Value,
    first: Value,
    choices: Value,
) -> Int:
    """Likewise for discrete actions in the order of rows. Return 0 also if `Pool` would refuse."""
    with loop(0, count) as position:
        slot, action = Array(slots, c_int64)[position], Array(actions, c_int64)[position]
        at_rest = (twin.doing[slot] == IDLE) & (twin.phase[slot] != UNSTARTED)
        with when(~(in_range(action - first, 0, choices) & at_rest), likely=False):
            ret(0)
    return _prepare(twin, slots, rows, count, batch, actions, 8, 0, by_row=True)


def _set_aside(twin: View, stacking: View, spare: Value, slots: Value, count: Value) -> None:
    """Copy what these envs' next tasks will replace in their history. See `SpareHistory`."""
    with loop(0, count) as position, loop(0, stacking.leaf_count) as index:
        slot, leaf = Array(slots, c_int64)[position], stacking.leaves[index]
        size, part = leaf.frame_bytes, Variables(first=0, frames=stacking.depth)
        with when((twin.is_console != 0) & (twin.phase[slot] != DONE)):
            part.first, part.frames = twin.pushes[slot] % twin.depth, 1
        with when(twin.doing[slot] == IDLE, likely=True):  # Or the call is about to be refused.
            at = leaf.in_history + slot * stacking.depth * size
            frames = stacking.history.offset(at + part.first * size)
            memcpy(spare.offset(at), frames, part.frames * size)


def _draw(stream: Value, ordinal: Int) -> Value:
    """As `rng.peek`, counted from 1."""
    mixed: Value = stream + ordinal * _GAMMA
    for shift, factor in rng.ROUNDS:
        mixed = (mixed ^ mixed.logical_shift_right(shift)) * sign_extend(factor, 64)
    return mixed ^ mixed.logical_shift_right(rng.LAST_SHIFT)


def encode(twin: View, slot: Value, action: Value, codes: Array) -> None:
    """As `StickyActions.encode`."""
    chosen = _set_of(twin, slot).codes[action & 31]
    sticks = Variables(still=as_int(twin.sticky_below != 0))
    with loop(0, twin.frame_skip) as frame:
        with when((sticks.still != 0) & (frame < twin.sticky_draws)):
            draw = _draw(twin.stream[slot], frame + 1)
            sticks.still = as_int((draw ^ _SIGN) <= (twin.sticky_below ^ _SIGN))
        codes[frame] = select(sticks.still != 0, twin.previous_action[slot], chosen)


def _prepare_reset(twin: View, slot: Value, task: View, presses: Value) -> None:
    """As `StickyActions.prepare_reset`."""
    same_game, own, task.noops = twin.resumable[slot] != 0, _set_of(twin, slot), 0
    with when(twin.noop_choices != 0):
        task.noops = _draw(twin.stream[slot], 1) % twin.noop_choices + twin.noop_min
        twin.stream[slot] += _GAMMA
    drawn = select(twin.planned_noops[slot] < 0, task.noops, twin.planned_noops[slot])
    idles = twin.idles_after_life != 0
    task.noops = select(idles & same_game, twin.frame_skip, maximum(drawn - own.noops_saved, 0))
    task.pool_prologue = idles & (same_game | (own.press_count * twin.pools_presses != 0))
    task.keep_game, task.keep_history = same_game, same_game & (twin.keeps_history != 0)
    task.presses, task.presses_first = own.press_count, twin.presses_first
    memcpy(presses, own.presses.address, own.press_count)


def _set_of(twin: View, slot: Value) -> View:
    own: View = twin.sets[twin.action_set[slot]]
    return own


def _absorb(
    twin: View, stacking: View, slots: Value, rows: Value, count: Value, batch: Value
) -> Int:
    """Do as `Episodes.absorb` does, and fill the batch. Say if a game or fault is to tell."""
    news = Variables(found=0)
    with loop(0, count) as position:
        slot = Array(slots, c_int64)[position]
        row, doing = twin.rows.offset(slot * twin.row_bytes), twin.doing[slot]
        is_console, oldest = twin.is_console != 0, Variables(replaced=0, then=0)
        for case in switch(doing, (STEPPING, RESETTING, WAITING)):
            if case == WAITING:
                _stay_finished(twin, slot)
                continue
            after = after_step if case == STEPPING else _after_reset
            oldest.replaced = after(twin, slot, View(row, Status))
            with loop(0, twin.kept_count) as index:
                kept = twin.kept[index]
                memcpy(kept.array.offset(slot * kept.size), row.offset(kept.in_row), kept.size)
            with when(twin.delivered[slot] == 0):
                shared_code.push(stacking, slot, row, oldest.replaced)
        with when(is_console):
            oldest.then = twin.pushes[slot] % twin.depth
            news.found |= twin.ended[slot]
        news.found |= twin.error_code[slot]
        with when((twin.delivered[slot] == 0) & (batch >= 0)):
            shared_code.stack(stacking, slot, oldest.then, batch, Array(rows, c_int64)[position])
        twin.delivered[slot], twin.doing[slot] = 0, IDLE
    return news.found


def after_step(twin: View, slot: Value, row: View) -> Int:
    """As `Episodes._absorb_step`. Return the frame of the history that the step replaces."""
    over, truncated, frame = _flag(row.terminated), _flag(row.truncated), Variables(replaced=0)
    twin.reward[slot], twin.terminated[slot], twin.truncated[slot] = row.reward, over, truncated
    with when(twin.is_console != 0):
        twin.stream[slot] += twin.sticky_draws * _GAMMA
        twin.previous_action[slot] = code = row.action & 0xFF
        twin.executed_action[slot] = _set_of(twin, slot).actions[code % CODES]
        frame.replaced = twin.pushes[slot] % twin.depth
        twin.pushes[slot] += 1
        _score_step(twin, slot, row, over, truncated)
    twin.steps[slot] += 1
    twin.phase[slot] = select((twin.terminated[slot] != 0) | truncated, DONE, RUNNING)
    return frame.replaced


def _score_step(twin: View, slot: Value, row: View, over: Bool, truncated: Bool) -> None:
    """As `AtariScores.after_step`."""
    raw, floor, restarts = row.reward, twin.life_loss_floor, twin.restarts_at_life != 0
    life_lost = (floor >= 0) & (row.lives < twin.lives[slot]) & (row.lives >= floor)
    with when((floor >= 0) & ~restarts):
        twin.resumable[slot] = life_lost & ~(over | truncated)
    with when(twin.reward_clip != 0):
        twin.reward[slot] = select(raw > 0, 1, select(raw < 0, -1, select(raw == 0, 0, raw)))
    twin.terminated[slot] = over | life_lost
    twin.raw_reward[slot], twin.game_over[slot] = raw, over
    twin.lives[slot], twin.frame_number[slot] = row.lives, row.frame_number
    twin.game_return[slot] += raw
    twin.game_length[slot] += 1
    with when(over | truncated | (restarts & life_lost), likely=False):
        _end_game(twin, slot)


def _after_reset(twin: View, slot: Value, row: View) -> Int:
    """As `Episodes._absorb_reset`. Return the frame that it replaces, or -1 for all."""
    frame = Variables(replaced=-1)
    with when(twin.is_console != 0):
        twin.previous_action[slot], twin.executed_action[slot] = 0, -1
        goes_on = _score_reset(twin, slot, row) & (twin.keeps_history != 0)
        frame.replaced = select(goes_on, twin.pushes[slot] % twin.depth, -1)
        twin.pushes[slot] = select(goes_on, twin.pushes[slot] + 1, 0)
    twin.phase[slot] = RUNNING
    twin.episode[slot] += 1
    for name in ("reward", "terminated", "truncated", "steps", "error_code", "fault_id"):
        getattr(twin, name)[slot] = 0
    return frame.replaced


def _score_reset(twin: View, slot: Value, row: View) -> Bool:
    """As `AtariScores.after_reset`."""
    kept, restarted = twin.resumable[slot] != 0, _flag(row.terminated)
    with when(kept):
        twin.game_return[slot] += row.reward
        with when(restarted):
            _end_game(twin, slot)
    with when(~kept | restarted):
        twin.game_return[slot], twin.game_length[slot] = select(restarted, 0, row.reward), 0
    twin.lives[slot], twin.frame_number[slot] = row.lives, row.frame_number
    twin.raw_reward[slot] = twin.resumable[slot] = twin.game_over[slot] = 0
    return kept & ~restarted


def _stay_finished(twin: View, slot: Value) -> None:
    twin.reward[slot] = 0
    with when(twin.is_console != 0):
        twin.executed_action[slot], twin.raw_reward[slot] = -1, 0


def _end_game(twin: View, slot: Value) -> None:
    twin.ended[slot] = 1
    twin.ended_return[slot], twin.ended_length[slot] = (
        twin.game_return[slot],
        twin.game_length[slot],
    )


def _flag(word: Value) -> Bool:
    return word & 0xFF != 0


prepare, prepare_choices, set_aside, absorb = library.load(
    "twin",
    sources.fingerprint(__name__),
    {
        _prepare: (Twin, np.ndarray, np.ndarray, int, int, np.ndarray, int, int),
        _prepare_choices: (Twin, np.ndarray, np.ndarray, int, int, np.ndarray, int, int),
        _set_aside: (Twin, Stacking, c_void_p, np.ndarray, int),
        _absorb: (Twin, Stacking, np.ndarray, np.ndarray, int, int),
    },
)
