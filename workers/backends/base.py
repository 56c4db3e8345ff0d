"""All that a worker asks of an env, and what users implement for native snapshots."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any, Self

import gymnasium
import numpy as np

from envwire.protocol.errors import UsageError
from envwire.protocol.messages import Description, Reset
from envwire.protocol.rows import Rows
from envwire.workers.backends.formats import Format
from envwire.workers.backends.permissions import Permissions

Info = dict[Any, Any]


class CloneableEnv(gymnasium.Env[Any, Any], abc.ABC):
    """A Gymnasium env that can save itself, so that its snapshots need no replay.

    envwire saves `np_random`, the last observation and the state of any wrappers beside your bytes.
    """

    @abc.abstractmethod
    def clone_state(self) -> bytes:
        """Return everything that decides the env's future, and what `render` shows."""

    @abc.abstractmethod
    def restore_state(self, state: bytes) -> None:
        """Continue from what `clone_state` returned. A client sends these bytes: no pickle."""


class BatchedBackend(abc.ABC):
    """Quicker ways to work on many of a worker's consoles. `envs` are their uint16 numbers."""

    @abc.abstractmethod
    def stepper(self, envs: np.ndarray, codes: np.ndarray) -> Callable[[int], int | None]:
        """Return what steps and publishes the first so many that these arrays then hold.

        If one of them is not running, it steps none and returns that one.
        """

    @abc.abstractmethod
    def restore(self, envs: np.ndarray, cells: np.ndarray, places: np.ndarray) -> list[int]:
        """Restore blindly from these cells. Return the positions that are left to do."""

    @abc.abstractmethod
    def clone(self, envs: np.ndarray, cells: np.ndarray, places: np.ndarray) -> list[int]:
        """Clone to these cells, likewise."""


class Backend(abc.ABC):
    """One env of a worker. Reset, restore, and step with publish leave their result in its row.

    An exception from `reset`, `step` or `restore` breaks the env, which is built anew when it is
    next reset or restored. After one from `clone`, `render`, `call` or `set_attr`, it goes on.
    """

    description: Description
    seat_names: list[str] | None = None  # Of a multi-agent env.
    emulator: str | None = None  # Of an Atari game: the one that runs it, "console" or "ale".
    takes_checkpoints = False  # Whether `clone` works before the first reset too.
    needs_standby = False  # Whether it may have state that `clone` cannot save.
    running = False  # Whether it may be stepped: an episode has begun and has not ended.

    @property
    def seats(self) -> int | None:
        return None if self.seat_names is None else len(self.seat_names)

    @property
    def is_new(self) -> bool:
        """If it is not, a restore that is not exact is tried again on a new instance."""
        return True

    @abc.abstractmethod
    def format(self) -> Format:
        """Return what decides the spaces, the fields of a row and the form of an action."""

    def traits(self) -> dict[str, Any] | None:
        """Return what `Opened` tells of a worker's first env."""
        return None

    @abc.abstractmethod
    def bind(self, rows: Rows, index: int) -> None:
        """Write all later results to this row. It is called again if the rows move."""

    @abc.abstractmethod
    def reset(self, request: Reset, position: int) -> Info | None:
        """Carry out the part of `request` at `position`."""

    def allows(self, action: Any) -> bool:
        """Say whether an action is legal now. Asked before any env steps, under "refuse"."""
        return True

    @abc.abstractmethod
    def step(self, action: Any) -> Info | None:
        """Play one action, as the format's `ActionReader` gives it."""

    def publish(self) -> None:  # noqa: B027
        """Finish a step's row. A worker does this for all envs in one go, which is faster."""

    def batched(self, group: Sequence[Backend]) -> BatchedBackend | None:
        """Return quicker ways to work on any of these, if there are such."""
        return None

    @abc.abstractmethod
    def clone(self) -> bytes:
        """Return a state from which any env of this identity continues alike."""

    def check_restore(self, states: list[bytes]) -> None:  # noqa: B027
        """Raise SnapshotError if the states of one request cannot be restored batched."""

    def can_restore(self, state: bytes, permissions: Permissions) -> bool:
        """Say whether this instance can take a state. If not, a new one is built for it.

        A client sends these bytes, so check with `permissions` all that restoring them would do in
        the client's name. Change nothing.
        """
        return True

    @abc.abstractmethod
    def restore(self, state: bytes, seed: int | None) -> None:
        """Continue from a state, with new random streams if there is a seed.

        Refuse a foreign state with SnapshotError before anything changes: that breaks no env.
        """

    def restore_without_observation(self, state: bytes, seed: int | None) -> None:
        """Like `restore`, but the row's observation is not wanted."""
        self.restore(state, seed)

    def inherit(self, broken: Self) -> None:  # noqa: B027
        """Take over what outlives an episode from the closed env that this one replaces.

        A reset follows. Before a restore this is not called, since a state holds everything.
        """

    @abc.abstractmethod
    def render(self) -> Any: ...

    def call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Return an attribute, or its result if it is a method."""
        raise self._no_attributes()

    def set_attr(self, name: str, value: Any) -> None:
        raise self._no_attributes()

    def close(self) -> None:
        self.running = False

    def _no_attributes(self) -> UsageError:
        return UsageError(
            f"{self.description.name} is no Gymnasium env and has no attributes. See pool.config "
            "for its settings and pool.action_meanings for its actions."
        )
