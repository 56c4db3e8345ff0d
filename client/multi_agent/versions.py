"""Tracks which versions of each policy are playing, and which are queued by `swap`."""

from __future__ import annotations

from typing import Any

import numpy as np

from envwire.protocol import checks
from envwire.protocol.errors import UsageError, UsageTypeError

MAX_VERSION = 2**63 - 1
MAX_QUEUED = 1024


class PolicyVersions:
    """The versions of all policies of a pool.

    A swap at episode end is gradual: new games get the new version while running games finish with
    the old one. So at most two versions of a policy play at once, and further swaps wait.

    Attributes:
        newest: For each policy, the version that new games get.
        old: For each policy with a swap in progress, the version that is being replaced.
        queues: For each policy, the versions that wait for their swap to begin.
    """

    def __init__(self, given: Any, count: int) -> None:
        given = [0] * count if given is None else given
        listed = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(listed, list | tuple | range):
            raise UsageTypeError(f"versions must list one integer per policy, not {given!r:.80}.")
        if len(listed) != count:
            raise UsageError(f"Got {len(listed)} versions for {count} policies. Give one for each.")
        self.newest = np.array([checked(version) for version in listed], np.int64)
        self.old: dict[int, int] = {}
        self.queues: list[list[int]] = [[] for _ in listed]

    def serving(self, policy: int) -> tuple[int, ...]:
        """Return the versions of a policy that may be playing, oldest first."""
        newest = int(self.newest[policy])
        return (self.old[policy], newest) if policy in self.old else (newest,)

    def replace(self, policy: int, version: int) -> None:
        """Make `version` the policy's only one. The caller must end the other versions' games."""
        self.newest[policy], self.queues[policy] = version, []
        self.old.pop(policy, None)

    def enqueue(self, policy: int, version: int) -> None:
        """Queue a swap at episode end. `advance` begins it when its turn has come."""
        if len(self.queues[policy]) >= MAX_QUEUED:
            raise UsageError(
                f"{MAX_QUEUED} swaps of policy {policy} are waiting for games to end. Swap less "
                "often, or with when='now'."
            )
        self.queues[policy].append(version)
        self.old.setdefault(policy, int(self.newest[policy]))

    def advance(self, policies: np.ndarray, held: np.ndarray) -> None:
        """Finish each swap whose old version no longer plays, and begin the next in its queue.

        `policies` and `held` give the policy and the version of each agent that is in a game.
        """
        for policy in list(self.old):
            versions, queue = held[policies == policy], self.queues[policy]
            while np.all(versions == self.newest[policy]):
                if not queue:
                    del self.old[policy]
                    break
                self.old[policy], self.newest[policy] = int(self.newest[policy]), queue.pop(0)

    def to_data(self) -> list[Any]:
        """Return `[serving, queued]` for each policy, as JSON data."""
        return [[list(self.serving(policy)), queue] for policy, queue in enumerate(self.queues)]

    @classmethod
    def from_data(cls, data: Any, count: int) -> PolicyVersions:
        versions = cls([serving[-1] for serving, _ in data], count)
        for policy, (serving, queue) in enumerate(data):
            if len(serving) > 1 or queue:
                versions.old[policy] = checked(serving[0])
            versions.queues[policy] = [checked(version) for version in queue]
        return versions


def checked(version: Any) -> int:
    return checks.integer("A version", version, 0, MAX_VERSION)
