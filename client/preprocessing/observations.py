"""Keeps each env's current observation: the env's own, or for Atari a stack of frames."""

from __future__ import annotations

import abc
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from envwire.client.preprocessing.presets import AtariSettings
from envwire.client.state.env_state import Arrays, EnvState, Index
from envwire.protocol import rows, spaces

History = dict[str, np.ndarray]  # A backup of the stored observations: see `SpareHistory`.


class Observations(abc.ABC):
    """Copies observations from the workers' latest rows to the env state, and out to results."""

    space: spaces.Space  # The observation space of one agent.
    mask: np.ndarray | None = None  # Each env's legal actions, if the env reports them.
    action_meta: np.ndarray | None = None
    depth, zero_padded = 1, False  # The frames per stack, and whether a reset pads with zeros.

    @abc.abstractmethod
    def after_step(self, at: Index) -> None:
        """Store the new observations of envs that have stepped."""

    @abc.abstractmethod
    def after_reset(self, at: np.ndarray, same_game: np.ndarray | None = None) -> None:
        """Store the first observations. `same_game` marks games that go on after a lost life."""

    @abc.abstractmethod
    def blank(self, at: np.ndarray) -> None:
        """Zero the observations of envs that could not be rebuilt after a fault."""

    @abc.abstractmethod
    def write(self, at: Index, out: list[np.ndarray], history: History | None = None) -> None:
        """Write these envs' observations to `out`, which has an array per leaf of the space."""

    @abc.abstractmethod
    def frame(self, at: np.ndarray, back: int = 0) -> list[np.ndarray]:
        """Return new arrays with what a step has added to the observation, `back` steps ago."""

    @abc.abstractmethod
    def forms(self) -> dict[str, tuple[tuple[int, ...], Any]]:
        """Return the shape and dtype of one env's part of each array of `write`, by leaf name."""

    @abc.abstractmethod
    def of_seats(
        self, envs: np.ndarray, seats: np.ndarray, history: History | None
    ) -> list[np.ndarray]:
        """Return new arrays, one per leaf, with a row for each pair of env and seat."""


class PlainObservations(Observations):
    """Stores observations and legal actions as the env gave them.

    `latest` has the fields of the workers' latest rows, with a seat axis if the env is multi-agent.
    """

    def __init__(self, state: EnvState, latest: Arrays, space: spaces.Space) -> None:
        self.space = space
        forms = {name: (field.shape[1:], field.dtype) for name, field in latest.items()}
        leaves = rows.observation_names(space)
        self._leaves = state.add_history({name: forms[name] for name in leaves})
        others = [name for name in ("mask", "action_meta", "illegal") if name in latest]
        for name in others:
            state.add(name, *forms[name])
        self._copies = [(state.arrays[name], latest[name]) for name in (*leaves, *others)]
        self.mask, self.action_meta = state.arrays.get("mask"), state.arrays.get("action_meta")

    def after_step(self, at: Index) -> None:
        for stored, latest in self._copies:
            stored[at] = latest[at]

    def after_reset(self, at: np.ndarray, same_game: np.ndarray | None = None) -> None:
        self.after_step(at)

    def blank(self, at: np.ndarray) -> None:
        for leaf in self._leaves:
            leaf[at] = 0
        if self.mask is not None:
            self.mask[at] = True  # A policy that samples from the mask needs a legal action.

    def write(self, at: Index, out: list[np.ndarray], history: History | None = None) -> None:
        for leaf, target in zip(history.values() if history else self._leaves, out, strict=True):
            target[...] = leaf[at]

    def frame(self, at: np.ndarray, back: int = 0) -> list[np.ndarray]:
        return [leaf[at] for leaf in self._leaves]

    def forms(self) -> dict[str, tuple[tuple[int, ...], Any]]:
        leaves = zip(rows.observation_names(self.space), self._leaves, strict=True)
        return {name: (leaf.shape[1:], leaf.dtype) for name, leaf in leaves}

    def of_seats(
        self, envs: np.ndarray, seats: np.ndarray, history: History | None
    ) -> list[np.ndarray]:
        return [leaf[envs, seats] for leaf in self._leaves]


class FrameStack(Observations):
    """The last `frame_stack` frames of each Atari env. All seats of an env see the same stack.

    Each stack is a ring buffer: a step overwrites the oldest frame, and `write` puts them in order.
    """

    def __init__(
        self, state: EnvState, latest: np.ndarray, frame: gym_spaces.Box, atari: AtariSettings
    ) -> None:
        dtype, depth = np.dtype(frame.dtype), atari.frame_stack
        self.space = gym_spaces.Box(0, frame.high.max(), (depth, *frame.shape), dtype.type)
        self._latest, self.depth = latest, depth
        self.zero_padded = atari.stack_padding == "zero"
        self._spans_lives = atari.life_loss == "resume"
        (self._frames,) = state.add_history({"frames": ((depth, *frame.shape), dtype)})
        # Frames since the reset. Modulo the depth, the oldest frame's index.
        self._pushes = state.add("pushes")
        self._flat = self._frames.reshape(-1, *frame.shape)
        self._first_frames = np.arange(state.count) * depth
        self._order_by_oldest = (np.arange(depth)[:, None] + np.arange(depth)) % depth

    def after_step(self, at: Index) -> None:
        self._flat[self._first_frames[at] + self._pushes[at] % self.depth] = self._latest[at]
        self._pushes[at] += 1

    def after_reset(self, at: np.ndarray, same_game: np.ndarray | None = None) -> None:
        if self._spans_lives and same_game is not None:
            self.after_step(at[same_game])
            at = at[~same_game]
        self._frames[at] = self._latest[at][:, None]
        self._pushes[at] = 0
        if self.zero_padded:
            self._frames[at, :-1] = 0

    def blank(self, at: np.ndarray) -> None:
        self._frames[at] = 0

    def write(self, at: Index, out: list[np.ndarray], history: History | None = None) -> None:
        oldest = self._pushes[at] % self.depth
        order = self._order_by_oldest.take(oldest, axis=0) + self._first_frames[at, None]
        flat = history["frames"].reshape(self._flat.shape) if history else self._flat
        # The default mode, "raise", would copy through a temporary buffer.
        flat.take(order, axis=0, out=out[0], mode="clip")

    def frame(self, at: np.ndarray, back: int = 0) -> list[np.ndarray]:
        return [self._frames[at, (self._pushes[at] - 1 - back) % self.depth]]

    def forms(self) -> dict[str, tuple[tuple[int, ...], Any]]:
        return {"obs0": (self._frames.shape[1:], self._frames.dtype)}

    def of_seats(
        self, envs: np.ndarray, seats: np.ndarray, history: History | None
    ) -> list[np.ndarray]:
        leaves = [np.empty((len(envs), *self._frames.shape[1:]), self._frames.dtype)]
        self.write(envs, leaves, history)
        return leaves
