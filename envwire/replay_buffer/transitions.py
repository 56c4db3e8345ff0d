"""Turns a pool's steps into a table of n-step transitions, of which it keeps the newest."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from envwire.client.state.env_state import DONE, RUNNING, STEPPING, WAITING
from envwire.client.state.followers import Follower
from envwire.client.state.selection import Selection
from envwire.client.stepping.core import PoolCore
from envwire.protocol import spaces
from envwire.replay_buffer.frames import FrameStore
from envwire.replay_buffer.priorities import SumTree

NONE = -1
_CHUNK_FRAMES = 14  # A longer chunk saves memory, and a shorter one is faster to read.


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Shape:
    """A buffer's settings, and what it must know of its pool."""

    capacity: int
    n_step: int
    gamma: float
    alpha: float
    envs: int
    observation_space: spaces.Space
    action_space: spaces.Space
    depth: int  # The number of frames in an observation. 1 for other envs than Atari.
    zero_padded: bool  # Whether a stack has zeros before its episode's first frame, or copies.

    @property
    def leaf_bytes(self) -> list[int]:
        """The bytes that each leaf of the observation has in a frame."""
        leaves = spaces.leaves(self.observation_space)
        return [np.dtype(x.dtype).itemsize * math.prod(x.shape or ()) // self.depth for x in leaves]


def row_dtype(shape: Shape) -> np.dtype[np.void]:
    """Return the record of one transition. These names and types are stored in files."""
    actions = enumerate(spaces.leaves(shape.action_space))
    return np.dtype(
        [
            ("env", "<u2"),
            # The oldest frame that the observation needs, and the number of frames after that one.
            *(("chunk", "<i4"), ("offset", "u1"), ("age", "u1")),
            ("steps", "<u2"),  # From `obs` to `next_obs`.
            *(("reward", "<f4"), ("discount", "<f4")),
            ("following", "<i4"),  # The row of the episode's next transition, or NONE.
            *((f"action{index}", leaf.dtype, leaf.shape) for index, leaf in actions),
        ]
    )


class Transitions(Follower):
    """A ring of complete transitions, and each env's newest ones, which wait for more rewards.

    Transitions are numbered as they become complete. Number `i` is in row `i % capacity`.
    """

    def __init__(self, shape: Shape, chunk_frames: int = _CHUNK_FRAMES) -> None:
        self.shape, dtype = shape, row_dtype(shape)
        self.frames = FrameStore(shape.envs, sum(shape.leaf_bytes), max(chunk_frames, shape.depth))
        self.rows, self.count = np.zeros(shape.capacity, dtype), 0
        self.priorities = SumTree(shape.capacity) if shape.alpha else None
        self.top_weight = 1.0  # The highest weight so far, which each new transition gets.
        # For each env, the incomplete transitions from the oldest on, and their number.
        self.waiting = np.zeros((shape.envs, shape.n_step), dtype)
        self.waiting_count = np.zeros(shape.envs, np.int64)
        self._started = np.zeros(shape.envs, dtype)  # The transition of each step in flight.
        self.action_names = [name for name in dtype.names or () if name.startswith("action")]
        self._previous = np.full(shape.envs, NONE)  # The number of the episode's last transition.
        # Whether each env's latest frames in the store are those of its observation.
        self._is_current = np.zeros(shape.envs, np.bool_)

    def follow(self, core: PoolCore) -> None:
        self._state, self._observations = core.state, core.pipeline.observations
        core.episodes.followers.append(self)

    def before_step(self, chosen: Selection, actions: list[np.ndarray]) -> None:
        if not actions:
            return
        at, started = chosen.ascending, self._started
        if not self._is_current[chosen.at].all():
            self._store_whole_stacks(at[~self._is_current[at] & (self._state.phase[at] == RUNNING)])
        started["age"][chosen.at] = ages = self._ages(at)
        started["chunk"][chosen.at], started["offset"][chosen.at] = self.frames.place_of(at, ages)
        for name, leaf in zip(self.action_names, actions, strict=True):
            started[name][chosen.at] = leaf

    def after_step(self, chosen: Selection, doing: np.ndarray) -> None:
        at, state, current = chosen.ascending, self._state, self._is_current[chosen.at]
        if len(seen := at[current & (doing != WAITING)]):
            self.frames.append(seen, self._frames_of(seen, 0))
        stepped = at[current & (doing == STEPPING)]
        if len(stepped) < len(seen):
            self.end_episodes(np.setdiff1d(seen, stepped))
        new, waiting, places = self._started[stepped], self.waiting, self.waiting_count[stepped]
        new["env"], new["discount"], new["following"] = stepped, 1, NONE
        waiting[stepped, places] = new
        self.waiting_count[stepped] += 1
        # Unused places are updated too, which is harmless.
        discounts = waiting["discount"][stepped]
        waiting["reward"][stepped] += discounts * state.reward[stepped, None]
        goes_on = ~state.terminated[stepped, None]
        waiting["discount"][stepped] = discounts * self.shape.gamma * goes_on
        waiting["steps"][stepped] += 1
        self._complete(stepped[places + 1 == self.shape.n_step])
        if len(ended := stepped[state.phase[stepped] == DONE]):
            self.end_episodes(ended)

    def after_break(self, slots: list[int]) -> None:
        self._is_current[slots] = False
        self.end_episodes(np.array(slots, np.int64))

    def end_episodes(self, at: np.ndarray) -> None:
        """Complete these envs' waiting transitions with the steps that they have."""
        while len(left := at[self.waiting_count[at] > 0]):
            self._complete(left)
        self._previous[at] = NONE

    def _complete(self, at: np.ndarray) -> None:
        """Move each of these envs' oldest waiting transition to the ring."""
        capacity, rows, waiting = self.shape.capacity, self.rows, self.waiting
        numbers = np.arange(self.count, self.count + len(at))
        places = numbers % capacity
        if self.count + len(at) > capacity:
            evicted = rows[places[numbers >= capacity]]
            self.frames.forget_before(evicted["env"], evicted["chunk"])
        rows[places], previous = waiting[at, 0], self._previous[at]
        self.count += len(at)
        linked = previous >= max(self.count - capacity, 0)
        rows["following"][previous[linked] % capacity] = places[linked]
        self._previous[at] = numbers
        waiting[at, :-1] = waiting[at, 1:]
        self.waiting_count[at] -= 1
        if self.priorities is not None:
            self.priorities.set(places, self.top_weight)

    def _ages(self, at: np.ndarray) -> np.ndarray:
        """Return how many frames of each env's stack, apart from the newest, are no padding."""
        if self.shape.depth == 1:
            return np.zeros(len(at), np.int64)
        return np.minimum(self._state.arrays["pushes"][at], self.shape.depth - 1)  # type: ignore[no-any-return]

    def _store_whole_stacks(self, at: np.ndarray) -> None:
        ages = self._ages(at)
        for back in range(ages.max(initial=-1), -1, -1):
            self.frames.append(some := at[ages >= back], self._frames_of(some, back))
        self._is_current[at] = True

    def _frames_of(self, at: np.ndarray, back: int) -> np.ndarray:
        leaves = self._observations.frame(at, back)
        flat = [leaf.reshape(len(at), -1).view(np.uint8) for leaf in leaves]
        return flat[0] if len(flat) == 1 else np.hstack(flat)
