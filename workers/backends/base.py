"""The interface between a worker and its envs, and the public `CloneableEnv`."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import gymnasium
import numpy as np

from envwire.protocol.errors import UsageError
from envwire.protocol.messages import Description, Reset
from envwire.protocol.rows import Rows
from envwire.workers.backends.formats import Format
from envwire.workers.backends.permissions import Permissions

if TYPE_CHECKING:
    from envwire.native.threads import Job, ThreadPool

Info = dict[Any, Any]


class CloneableEnv(gymnasium.Env[Any, Any], abc.ABC):
    """A Gymnasium env that saves and restores its own state.

    Snapshots of other Gymnasium envs may have to replay the current episode. Those of a
    `CloneableEnv` never do. You need not save `np_random`, the last observation or the state of
    wrappers: envwire stores these beside your bytes.

    Example:
        ```python
        import gymnasium
        import envwire

        class Counter(envwire.CloneableEnv):
            observation_space = gymnasium.spaces.Discrete(100)
            action_space = gymnasium.spaces.Discrete(2)

            def reset(self, *, seed=None, options=None):
                super().reset(seed=seed)
                self.count = 0
                return self.count, {}

            def step(self, action):
                self.count += int(action)
                return self.count, 0.0, self.count == 99, False, {}

            def clone_state(self):
                return bytes([self.count])

            def restore_state(self, state):
                self.count = state[0]

        with envwire.make(Counter) as pool:
            pool.reset(seed=0)
            snapshots = pool.clone_state()
            pool.step([1])
            pool.restore_state(snapshots)
            assert pool.get_attr("count") == (0,)
        ```
    """

    @abc.abstractmethod
    def clone_state(self) -> bytes:
        """Save the env's state, without changing it.

        Returns:
            Everything that decides the env's future and what `render` shows, in any format.
        """

    @abc.abstractmethod
    def restore_state(self, state: bytes) -> None:
        """Continue from a saved state.

        Args:
            state: What `clone_state` returned, possibly in another process. On a daemon these bytes
                come from a client, so never unpickle them.
        """


class BatchedBackend(abc.ABC):
    """Operates on many of a worker's envs in generated code, on all of the worker's threads.

    `envs` holds distinct indices as uint16, and `buffers[indices[i]]` is the state buffer for
    `envs[i]`.

    Attributes:
        running: For each env, the address of a bool that says whether it may be stepped.
    """

    running: np.ndarray

    @abc.abstractmethod
    def prepare(self) -> ThreadPool:
        """Get ready for steps, and return the threads that are to run them."""

    @abc.abstractmethod
    def step_job(self, actions: list[np.ndarray]) -> Job:
        """Return a job that steps running envs, and writes their rows.

        `actions` are a Step's arrays, which may be strided. Each run of the job reads them anew.
        """

    @abc.abstractmethod
    def restore(self, envs: np.ndarray, buffers: np.ndarray, indices: np.ndarray) -> list[int]:
        """Restore states from buffers, without writing observations.

        Returns the positions in `envs` that were not restored. The caller must restore those envs
        through their own Backends.
        """

    @abc.abstractmethod
    def clone(self, envs: np.ndarray, buffers: np.ndarray, indices: np.ndarray) -> list[int]:
        """Clone states to buffers. Returns the positions in `envs` that it could not handle."""


class Backend(abc.ABC):
    """Runs one env in a worker, and writes its results to the env's row.

    The row is up to date after `reset`, after `restore`, and after `step` followed by `publish`.

    If `reset`, `step` or `restore` raises, the env counts as broken, and is rebuilt at its next
    reset or restore. If `clone`, `render`, `call` or `set_attr` raises, the episode continues.
    """

    description: Description
    seat_names: list[str] | None = None  # Set for multi-agent envs.
    emulator: str | None = None  # For an Atari game: "console" or "ale".
    # Whether `CloneState.checkpoint` is supported. If so, `clone` must work before the first reset.
    takes_checkpoints = False
    needs_standby = False  # Whether the env may have state that `clone` cannot save.
    running = False  # Whether the env may be stepped: an episode has begun and has not ended.

    @property
    def seats(self) -> int | None:
        return None if self.seat_names is None else len(self.seat_names)

    @property
    def is_new(self) -> bool:
        """Whether the env is unchanged since it was built.

        If a restore is inexact and the env was not new, the worker retries on a new instance.
        """
        return True

    @abc.abstractmethod
    def format(self) -> Format:
        """Return the env's Format, which decides its spaces, row fields and action encoding."""

    def traits(self) -> dict[str, Any] | None:
        """Return the metadata and the spaces' RNG states. Only a worker's first env is asked."""
        return None

    @abc.abstractmethod
    def bind(self, rows: Rows, index: int) -> None:
        """Write all later results to row `index`. Called again if the rows' memory changes."""

    @abc.abstractmethod
    def reset(self, request: Reset, position: int) -> Info | None:
        """Start an episode and return its info. `position` indexes the request's per-env lists."""

    def allows(self, action: Any) -> bool:
        """Return whether an action is legal now. Only used with `illegal_action="refuse"`."""
        return True

    @abc.abstractmethod
    def step(self, action: Any) -> Info | None:
        """Play one action, in the form that the `ActionReader` returns. Return the info."""

    def publish(self) -> None:  # noqa: B027
        """Finish writing a step's row. For speed, a Step calls this after stepping all its envs."""

    def batched(
        self, group: Sequence[Backend], threads: Callable[[], ThreadPool]
    ) -> BatchedBackend | None:
        """Return a BatchedBackend for `group`, the worker's back ends, or None if unsupported."""
        return None

    @abc.abstractmethod
    def clone(self) -> bytes:
        """Return a state from which any env with the same identity continues identically."""

    def check_restore(self, states: list[bytes]) -> None:  # noqa: B027
        """Raise SnapshotError if the states of one request cannot be restored together."""

    def can_restore(self, state: bytes, permissions: Permissions) -> bool:
        """Return whether this instance can restore a state. If not, a new one is built for it.

        The state comes from a client. So check everything that restoring it would do against
        `permissions`, and raise DeniedError if any is not allowed. Do not change the env.
        """
        return True

    @abc.abstractmethod
    def restore(self, state: bytes, seed: int | None) -> None:
        """Continue from a state. If there is a seed, reseed the env's random streams with it.

        For a state that does not belong to this env, raise SnapshotError before changing anything.
        The env then does not count as broken.
        """

    def restore_without_observation(self, state: bytes, seed: int | None) -> None:
        """Like `restore`, but free to leave the row's observation out of date."""
        self.restore(state, seed)

    def inherit(self, broken: Self) -> None:  # noqa: B027
        """Copy what outlives an episode from the broken, closed env that this one replaces.

        Called before the new env's first reset. Not called before a restore, because the restored
        state holds everything.
        """

    @abc.abstractmethod
    def render(self) -> Any: ...

    def call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Return an attribute, or its result if it is a method."""
        raise self._no_attributes()

    def get_ram(self) -> np.ndarray:
        """Return a copy of an Atari game's RAM."""
        raise NotImplementedError

    def set_ram(self, values: dict[int, int], hold: bool) -> None:
        """Write bytes of an Atari game's RAM now, or with `hold` before each frame from now on."""
        raise NotImplementedError

    def set_attr(self, name: str, value: Any) -> None:
        raise self._no_attributes()

    def close(self) -> None:
        self.running = False

    def _no_attributes(self) -> UsageError:
        return UsageError(
            f"{self.description.name} is no Gymnasium env and has no attributes. See pool.config "
            "for its settings and pool.action_meanings for its actions."
        )
