"""`Lineup`, which says which agent each row of a multi-agent batch belongs to."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from envwire.protocol import checks, limits
from envwire.protocol.errors import UsageError, UsageTypeError


class Lineup:
    """Maps the rows of a multi-agent pool to envs, seats and policies. Get it as `pool.lineup`.

    Rows are ordered by group, then policy, then env. A row's env, policy and group never change.
    With `shuffle_seats`, its seat can change between games. A group is a set of envs that step
    together: env `e` is in group `e % groups`. The arrays are read-only int64.

    Attributes:
        num_rows (int): The number of rows: envs times seats.
        num_policies (int): The number of policies.
        groups (int): The number of groups.
        env (np.ndarray): Each row's env.
        policy (np.ndarray): Each row's policy.
        group (np.ndarray): Each row's group.
        slices (tuple[tuple[slice, ...], ...]): `slices[group][policy]` selects that policy's rows
            within that group's batch. It may be empty.

    Examples:
        >>> import envwire
        >>> with envwire.make_multi_agent("mock", 2, policies=[0, 0, 1]) as pool:
        ...     lineup = pool.lineup
        >>> lineup.policy, lineup.env
        (array([0, 0, 0, 0, 1, 1]), array([0, 0, 1, 1, 0, 1]))
        >>> lineup.rows(group=0, policy=1)
        slice(4, 6, None)
    """

    def __init__(self, policies: np.ndarray, groups: int, seats: np.ndarray) -> None:
        """`policies` and `seats` give each agent's policy and seat, shaped `(envs, agents)`.

        `Seating` updates `seats` in place.
        """
        envs, agents = np.indices(policies.shape).reshape(2, -1)
        order = np.lexsort((agents, envs, policies.ravel(), envs % groups))
        self.num_rows, self.num_policies = policies.size, int(policies.max()) + 1
        self.groups = groups
        self.env, self.policy = _frozen(envs[order]), _frozen(policies.ravel()[order])
        self.group = _frozen(self.env % groups)
        self._agent, self._seats = agents[order], seats
        # Each env's first row, and how far after that its other rows lie.
        rows = self.env.argsort(kind="stable").reshape(policies.shape)
        self._first_rows = rows[:, 0]
        self._row_offsets = (rows[:, 1:] - rows[:, :1]).astype(np.int32)
        bounds = np.searchsorted(
            self.group * self.num_policies + self.policy, range(groups * self.num_policies + 1)
        ).tolist()
        # For each group: the first row of each policy, and then the group's end.
        self._bounds = [
            bounds[at : at + self.num_policies + 1]
            for at in range(0, len(bounds) - 1, self.num_policies)
        ]
        self.slices = tuple(
            tuple(slice(start - own[0], end - own[0]) for start, end in itertools.pairwise(own))
            for own in self._bounds
        )

    @property
    def seat(self) -> np.ndarray:
        """Each row's seat, as of the latest results."""
        return _frozen(self._seats[self.env, self._agent])

    @property
    def row(self) -> np.ndarray:
        """The row that occupies each seat, shaped `(envs, seats)`, as of the latest results."""
        rows = np.empty_like(self._seats)
        rows[self.env, self.seat] = range(self.num_rows)
        return _frozen(rows)

    def rows(self, group: int, policy: int | None = None) -> slice:
        """Locate a group's rows among all the pool's rows.

        Args:
            group: The group.
            policy: If given, only this policy's rows of the group.

        Returns:
            A slice of the pool's rows.
        """
        bounds = self._bounds[checks.integer("group", group, 0, self.groups - 1)]
        if policy is None:
            return slice(bounds[0], bounds[-1])
        return slice(*bounds[self._checked(policy) :][:2])

    def envs_of(self, policy: int) -> np.ndarray:
        """List the envs in which a policy plays.

        Args:
            policy: The policy's id.

        Returns:
            The sorted indices of the envs that have the policy in any seat.
        """
        return np.unique(self.env[self.policy == self._checked(policy)])

    def _checked(self, policy: int) -> int:
        return checks.integer("A policy's id", policy, 0, self.num_policies - 1)

    def __repr__(self) -> str:
        return f"Lineup({self.num_rows} rows, {self.num_policies} policies, {self.groups} groups)"


def read_policies(policies: Any, num_envs: int) -> np.ndarray:
    """Validate a user's `policies`, and return them as int64 `(envs, seats)`."""
    listed = _listed(policies)
    if listed is None:
        raise UsageTypeError(
            f"policies must list an id for each seat, such as [0, 1], or one such list per env; "
            f"not {policies!r:.80}."
        )
    shared = all(_listed(each) is None for each in listed)
    table = [listed] if shared else [_listed(each) or [] for each in listed]
    if not shared and len(table) != num_envs:
        raise UsageError(
            f"policies has {len(table)} lists for {num_envs} envs. Give one for each env, or one "
            "flat list for all."
        )
    seats = max(1, *map(len, table))
    for env, ids in enumerate(table):
        for seat, id in enumerate([*ids, *[None] * (seats - len(ids))]):
            if id is None:
                raise UsageError(f"Seat {seat} of env {env} has no policy. Give every seat an id.")
            most = limits.MAX_ENVS_PER_POOL * limits.MAX_SEATS
            checks.integer(f"The policy in seat {seat} of env {env}", id, 0, most)
    checked = np.array(table, np.int64)
    used = np.unique(checked)
    if used[-1] >= len(used):
        missing = np.flatnonzero(used != np.arange(len(used)))[0]
        raise UsageError(
            f"policies names policy {used[-1]}, but no seat has policy {missing}. Number them "
            "from 0, without gaps."
        )
    return np.broadcast_to(checked, (num_envs, seats)).copy()


def _listed(value: Any) -> list[Any] | None:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple | range) else None


def _frozen(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array
