"""Follows a pool, and notes what is needed to play its episodes again.

Each step, reset or restore of an env is an "entry". As long as an env only steps and resets as an
autoreset would, its actions are enough. After anything else the env is "lost" to the recording,
until a seed or a state is stored from which its entries go on.
"""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from envwire.client.multi_agent.seating import Seating
from envwire.client.preprocessing.presets import AtariSettings
from envwire.client.state import formats
from envwire.client.state.env_state import DONE, RUNNING, WAITING, Arrays
from envwire.client.state.followers import Follower
from envwire.client.state.selection import Selection
from envwire.client.stepping.call_guard import warn
from envwire.client.stepping.core import PoolCore
from envwire.protocol import messages as m
from envwire.protocol import ragged, spaces
from envwire.protocol.errors import FaultWarning
from envwire.recording import blocks
from envwire.recording.writer import Writer
from envwire.steppath import state_buffers

# Each env gets a keyframe after about this many entries. A reader gives each stretch between two
# keyframes to an env of its own pool, so longer ones would take more of its memory.
KEYFRAME_EVERY = 1024
_STATES_PER_BLOCK = 64
_LOCAL_OPTIONS = ("mode", "difficulty", "auto_rom_install_path")  # Settings, or this host's paths.


def results_of(core: PoolCore) -> Arrays:
    """Return the whole-pool arrays with the results of a step that a recording stores."""
    scores, rewards = core.pipeline.scores, core.engine.latest_rows.fields["reward"]
    flags = scores if isinstance(scores, Seating) else core.state
    return {
        "rewards": rewards if flags is scores else rewards[:, 0],
        "terminated": flags.terminated,
        "truncated": flags.truncated,
        "checks": core.pipeline.checks,
    }


class Recorder(Follower):
    """Records a pool to a new file, until the pool is closed."""

    def __init__(
        self, core: PoolCore, path: Path, atari: AtariSettings | None, spec: m.EnvSpec
    ) -> None:
        """`spec` is that of one of the pool's envs, which all have the same options."""
        schema, space = core.engine.schema, core.pipeline.actions.space
        for each in (schema.declared_observation_space, space):
            ragged.refuse(each, "A recording")
        self._state, self._cloning, self._is_atari = core.state, core.cloning, atari is not None
        count, seats = core.count, () if schema.seat_names is None else (len(schema.seat_names),)
        self._actions = [
            np.zeros((count, *seats, *(leaf.shape or ())), _stored_dtype(leaf))
            for leaf in spaces.leaves(space)
        ]
        self._columns = {"envs": np.arange(count, dtype=np.uint16), "phase": core.state.phase}
        self._columns |= {f"action{index}": leaf for index, leaf in enumerate(self._actions)}
        if any(leaf.dtype == np.float64 for leaf in self._actions):
            self._columns["action_types"] = np.zeros((count, len(self._actions)), np.uint8)
        if atari is not None and atari.life_loss in ("continue", "resume"):
            self._columns["game_length"] = core.state.arrays["game_length"]
        self._columns |= results_of(core)

        self._lost = np.ones(count, np.bool_)
        self._edited, self._keyframe_due = np.zeros((2, count), np.bool_)
        # Whether a seed decides all of an env's state. A restore or an edit can leave bytes held.
        self._seed_suffices = np.full(count, spec.kind in m.GAME_KINDS)
        self._needs_states, self._until_keyframes = True, KEYFRAME_EVERY * count
        settings = {
            "envs": core.engine.names,
            "identities": [env.identity for env in core.engine.envs],
            "seats": schema.seat_names,
            "atari": atari and dataclasses.asdict(atari),
            "options": {
                k: v for k, v in spec.options.items() if not (atari and k in _LOCAL_OPTIONS)
            },
            "render_fps": core.config()["render_fps"],
            "illegal_action": core.settings.illegal_action,
            "versions": {k: v for k, v in core.config()["versions"].items() if k != "servers"},
        }
        self.writer = writer = Writer(
            path, settings, self._columns | {"kinds": core.episodes.doing}
        )
        self._queue = writer.queue
        core.engine.on_close.append(writer.close)
        core.episodes.followers.append(self)

    def before_step(self, chosen: Selection, actions: list[np.ndarray]) -> None:
        self._until_keyframes -= chosen.count
        if self._until_keyframes < 0:
            self._until_keyframes = KEYFRAME_EVERY * self._state.count
            self._keyframe_due[:] = self._needs_states = True
        if self._needs_states:
            self._store_due_states(chosen.ascending)
        for kept, given in zip(self._actions, actions, strict=False):
            kept[chosen.at] = given
        if actions and (types := self._columns.get("action_types")) is not None:
            types[chosen.at] = [ord(given.dtype.char) for given in actions]

    def before_reset(self, request: m.Reset, resume: bool) -> None:
        at, seeds = np.array(request.envs, np.int64), request.seeds or [None] * len(request.envs)
        seeded = np.array([seed is not None for seed in seeds], np.bool_)
        as_autoreset = (self._state.phase[at] == DONE) & ~seeded & ~self._edited[at]
        if not resume and (resumable := self._state.arrays.get("resumable")) is not None:
            as_autoreset &= ~resumable[at]
        self._lose(at if request.options else at[~as_autoreset])
        if (from_seed := seeded & self._seed_suffices[at]).any():
            given = np.array([seed or 0 for seed in seeds], np.uint64)[from_seed]
            self._queue.append({"kind": blocks.SEED, "envs": at[from_seed], "seeds": given})
            self._lost[at[from_seed]] = False

    def after_step(self, chosen: Selection, doing: np.ndarray) -> None:
        kinds = doing.tobytes()  # STEPPING and RESETTING have the numbers of STEP and RESET.
        if self._needs_states or WAITING in kinds:
            played = ~self._lost[chosen.at] & (doing != WAITING)
            self._add_entries(chosen.ascending[played], doing[played].tobytes())
        else:
            self._add_entries(None if chosen.is_all else chosen.at, kinds)

    def after_break(self, slots: list[int]) -> None:
        self._lose(slots)
        self._seed_suffices[slots] = False

    def after_edit(self, slots: list[int]) -> None:
        self._edited[slots] = self._needs_states = True
        self._seed_suffices[slots] = False

    def _lose(self, at: Any) -> None:
        self._lost[at] = self._needs_states = True

    def _add_entries(self, at: Any, kinds: bytes) -> None:
        """Note an entry for each of these envs, or for all envs if `at` is None."""
        if kinds:
            columns = self._columns.values()
            call = [(column if at is None else column[at]).tobytes() for column in columns]
            self._queue.append([*call, kinds])

    def _store_due_states(self, at: np.ndarray) -> None:
        """Store the states that these idle envs need before their next entry."""
        phase, lost, edited = self._state.phase[at], self._lost[at], self._edited[at]
        # Other envs than Atari may be restored by replaying their episode, so theirs must be over.
        keyframes = self._keyframe_due[at] & ~lost & ~edited & (self._is_atari | (phase == DONE))
        self._store(blocks.KEYFRAME, at[keyframes])
        self._lost[at[edited & ~lost]] = True
        self._lost[self._store(blocks.EDITED, at[edited & ~lost])] = False
        self._lost[found := self._store(blocks.RESTORED, at[lost & (phase == RUNNING)])] = False
        self._add_entries(found, bytes([blocks.RESTORE]) * len(found))
        self._edited[at] = self._keyframe_due[at[keyframes | lost | edited]] = False
        self._needs_states = bool((self._lost | self._edited | self._keyframe_due).any())

    def _store(self, kind: str, at: np.ndarray) -> np.ndarray:
        """Store the states of these envs, and return those that could be cloned."""
        if not len(at):
            return at
        buffers, failed = self._cloning.clone_blobs(at)
        if failed:
            if kind != blocks.KEYFRAME:
                warn(f"The recording omits steps of the envs {sorted(failed)}.", FaultWarning)
            cloned = ~np.isin(at, list(failed))
            at, buffers = at[cloned], buffers[cloned]
        # A reader builds its stacks from the frames that it plays, except where an episode begins.
        left_out = () if kind == blocks.RESTORED else formats.STACK_RECORD
        arrays = {name: each for name, each in self._state.arrays.items() if name not in left_out}
        for start in range(0, len(at), _STATES_PER_BLOCK):
            part = slice(start, start + _STATES_PER_BLOCK)
            record = {name: array[at[part]] for name, array in arrays.items()}
            states = [state_buffers.read(buffer).copy() for buffer in buffers[part]]
            self._queue.append({"kind": kind, "envs": at[part], "record": record, "states": states})
        return at


def _stored_dtype(leaf: spaces.Space) -> Any:
    """Return a dtype that holds every action of this leaf of the action space."""
    if isinstance(leaf, gym_spaces.Box):  # An env gets floats in the precision that the user gave.
        return np.float64
    is_small = isinstance(leaf, gym_spaces.Discrete) and 0 <= leaf.start <= 256 - leaf.n
    return np.uint8 if is_small else leaf.dtype
