"""What agents see: an env's own observations, or a console's frame stack."""

from __future__ import annotations

import abc

import numpy as np
from gymnasium import spaces as gym_spaces

from envwire.client.preprocessing.presets import AtariSettings
from envwire.client.state.env_state import EnvState, Index
from envwire.protocol import rows, spaces

History = dict[str, np.ndarray]  # Stands in for the arrays of `EnvState.add_history`.


class Observations(abc.ABC):
    space: spaces.Space  # Of one agent.
    mask: np.ndarray | None = None  # Its legal actions, if the env can have any.
    action_meta: np.ndarray | None = None
    depth, zero_padded = 1, False  # Of its history.

    @abc.abstractmethod
    def after_step(self, at: Index) -> None: ...

    @abc.abstractmethod
    def after_reset(self, at: np.ndarray, same_game: np.ndarray | None = None) -> None:
        """`same_game` marks those of `at` whose game goes on after a lost life."""

    @abc.abstractmethod
    def blank(self, at: np.ndarray) -> None:
        """Show nothing, for envs that could not be rebuilt."""

    @abc.abstractmethod
    def write(self, at: Index, out: list[np.ndarray], history: History | None = None) -> None:
        """Write these envs' observations to one array for each leaf of the space."""

    @abc.abstractmethod
    def of_seats(self, envs: np.ndarray, seats: np.ndarray) -> list[np.ndarray]:
        """Return the leaves of these seats' observations, in new arrays."""


class PlainObservations(Observations):
    """Keeps what the env gave, with its legal actions. `latest` may have a seat axis."""

    def __init__(self, state: EnvState, latest: dict[str, np.ndarray], space: spaces.Space) -> None:
        self.space = space
        forms = {name: (field.shape[1:], field.dtype) for name, field in latest.items()}
        leaves = rows.observation_names(space)
        self._leaves = state.add_history({name: forms[name] for name in leaves})
        others = [name for name in ("mask", "action_meta", "illegal") if name in latest]
        for name in others:
            state.add(name, *forms[name])
        self._kept = [(state.arrays[name], latest[name]) for name in (*leaves, *others)]
        self.mask, self.action_meta = state.arrays.get("mask"), state.arrays.get("action_meta")

    def after_step(self, at: Index) -> None:
        for kept, latest in self._kept:
            kept[at] = latest[at]

    def after_reset(self, at: np.ndarray, same_game: np.ndarray | None = None) -> None:
        self.after_step(at)

    def blank(self, at: np.ndarray) -> None:
        for leaf in self._leaves:
            leaf[at] = 0
        if self.mask is not None:
            self.mask[at] = True  # A policy must find something to choose.

    def write(self, at: Index, out: list[np.ndarray], history: History | None = None) -> None:
        for leaf, target in zip(history.values() if history else self._leaves, out, strict=True):
            target[...] = leaf[at]

    def of_seats(self, envs: np.ndarray, seats: np.ndarray) -> list[np.ndarray]:
        return [leaf[envs, seats] for leaf in self._leaves]


class FrameStack(Observations):
    """A ring per env: a step writes one frame and shifts none. All seats see the same."""

    def __init__(
        self, state: EnvState, latest: np.ndarray, frame: gym_spaces.Box, atari: AtariSettings
    ) -> None:
        dtype, depth = np.dtype(frame.dtype), atari.frame_stack
        self.space = gym_spaces.Box(0, frame.high.max(), (depth, *frame.shape), dtype.type)
        self._latest, self.depth = latest, depth
        self.zero_padded = atari.stack_padding == "zero"
        self._spans_lives = atari.life_loss == "resume"
        (self._frames,) = state.add_history({"frames": ((depth, *frame.shape), dtype)})
        self._pushes = state.add("pushes")  # Modulo the depth, where the oldest frame is.
        self._flat = self._frames.reshape(-1, *frame.shape)
        self._bases = np.arange(state.count) * depth
        self._orders = (np.arange(depth)[:, None] + np.arange(depth)) % depth

    def after_step(self, at: Index) -> None:
        self._flat[self._bases[at] + self._pushes[at] % self.depth] = self._latest[at]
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
        order = self._orders.take(self._pushes[at] % self.depth, axis=0) + self._bases[at, None]
        flat = history["frames"].reshape(self._flat.shape) if history else self._flat
        flat.take(order, axis=0, out=out[0], mode="clip")  # "raise" would copy to a buffer.

    def of_seats(self, envs: np.ndarray, seats: np.ndarray) -> list[np.ndarray]:
        leaves = [np.empty((len(envs), *self._frames.shape[1:]), self._frames.dtype)]
        self.write(envs, leaves)
        return leaves
