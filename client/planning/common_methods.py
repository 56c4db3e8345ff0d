"""The public methods that `Pool` and `MultiAgentPool` have in common: RAM, and kept states."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from envwire.client.planning import ram
from envwire.client.planning.branching import Branching
from envwire.client.state.snapshot import Snapshot
from envwire.client.state.type_aliases import EnvIds
from envwire.client.stepping.core import PoolCore


class CommonMethods:
    """A base class of both pools. `indices` always selects envs, and not rows."""

    _core: PoolCore

    def get_ram(self, indices: EnvIds = None) -> np.ndarray:
        """Read the RAM of Atari games. To get it with every step, use `info_keys=("ram",)`.

        Args:
            indices: The envs to read. All by default.

        Returns:
            uint8 `(n, 128)`, in the order of `indices`.

        Raises:
            UsageError: The envs are no Atari games, have not been reset, or are still stepping.
        """
        return ram.get_ram(self._core, indices)

    def set_ram(self, addresses: ArrayLike, values: ArrayLike, indices: EnvIds = None) -> None:
        """Write to the RAM of Atari games now, as ALE's `setRAM` does.

        The current observations stay as they are. Snapshots and recoveries include the edit.

        Args:
            addresses: One address from 0 to 127, or a list of `k` of them.
            values: Bytes: `(k,)` for all envs, or `(n, k)`. For one address, one byte or `(n,)`.
            indices: The envs to change, in the order of the rows of `values`. All by default.

        Raises:
            UsageError: As for `get_ram`, or an address or a value is out of range.

        Examples:
            >>> import envwire
            >>> with envwire.make("breakout", num_envs=2) as pool:
            ...     obs, info = pool.reset()
            ...     pool.set_ram(57, [1, 3])  # The lives.
            ...     pool.step([0, 0])[-1]["lives"]
            array([1, 3])
        """
        ram.set_ram(self._core, addresses, values, indices, hold=False)

    def hold_ram(self, addresses: ArrayLike, values: ArrayLike, indices: EnvIds = None) -> None:
        """Write to the RAM of Atari games before every later frame, including the skipped ones.

        This equals ALE's `setRAM` before each `act`. It replaces what these envs held before, so
        `hold_ram([], [])` ends it. The bytes stay held across resets, seeded ones too, and may be
        given before the first. A snapshot includes them, and a restore replaces them by its own.

        Args:
            addresses: As for `set_ram`.
            values: As for `set_ram`.
            indices: The envs to change, in the order of the rows of `values`. All by default.

        Raises:
            UsageError: The envs are no Atari games or are still stepping, or an address or a value
                is out of range.
        """
        ram.set_ram(self._core, addresses, values, indices, hold=True)

    def keep_states(self, indices: EnvIds = None) -> np.ndarray:
        """Keep the envs' current states inside the pool, for `branch`.

        A kept state is cheaper to use than a snapshot, but is valid only in this pool. It survives
        a worker's death, and lasts until `drop_states` or `close`.

        Args:
            indices: The envs whose states to keep. All by default.

        Returns:
            An int64 array with one handle per env, in the order of `indices`.

        Raises:
            UsageError: An env has not been reset or is still stepping, or the pool would keep more
                than 4,194,304 states.
        """
        return self._branching.keep(self._core.ready(indices))

    def drop_states(self, states: ArrayLike) -> None:
        """Free kept states, and return their memory to the system.

        Args:
            states: Handles from `keep_states` or `branch`.

        Raises:
            UsageError: A handle was already dropped, or is from another pool.
        """
        self._core.guard.check_usable()
        self._branching.drop(states)

    def snapshots_of(self, states: ArrayLike) -> list[Snapshot]:
        """Convert kept states to snapshots, which can be stored or restored in other pools.

        Args:
            states: Handles from `keep_states` or `branch`. They stay valid.

        Returns:
            One `Snapshot` per handle.

        Raises:
            UsageError: A handle was dropped, or is from another pool.
        """
        self._core.guard.check_usable()
        return self._branching.snapshots_of(states)

    def states_of(self, snapshots: Snapshot | Sequence[Snapshot]) -> np.ndarray:
        """Convert snapshots to kept states, for `branch`. No env changes.

        Args:
            snapshots: Snapshots of any of this pool's envs, taken with the same settings.

        Returns:
            An int64 array with one handle per snapshot.

        Raises:
            SnapshotError: A snapshot is damaged, or is of another env or other settings.
        """
        self._core.guard.check_usable()
        listed = list(snapshots) if isinstance(snapshots, list | tuple) else [snapshots]
        return self._branching.states_of(listed, self._check_snapshot)

    def _check_snapshot(self, slot: int, snapshot: Snapshot) -> None:
        self._core.cloning.check(slot, snapshot, strict=True)

    @functools.cached_property
    def _branching(self) -> Branching:
        return Branching(self._core)
