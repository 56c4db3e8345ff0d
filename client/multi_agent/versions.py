"""Which versions of each policy serve, and which wait for their turn."""

from __future__ import annotations

from typing import Any

import numpy as np

from envwire.protocol import checks
from envwire.protocol.errors import UsageError, UsageTypeError

MAX_VERSION = 2**63 - 1
MAX_QUEUED = 1024


class Versions:
    """New games get a policy's `newest`. Its `old` serves on until no env holds it any more."""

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
        newest = int(self.newest[policy])
        return (self.old[policy], newest) if policy in self.old else (newest,)

    def replace(self, policy: int, version: int) -> None:
        """Leave only this version. The caller ends the games of all others."""
        self.newest[policy], self.queues[policy] = version, []
        self.old.pop(policy, None)

    def enqueue(self, policy: int, version: int) -> None:
        if len(self.queues[policy]) >= MAX_QUEUED:
            raise UsageError(
                f"{MAX_QUEUED} swaps of policy {policy} are waiting for games to end. Swap less "
                "often, or with when='now'."
            )
        self.queues[policy].append(version)
        self.old.setdefault(policy, int(self.newest[policy]))

    def advance(self, policies: np.ndarray, held: np.ndarray) -> None:
        """Finish the change-overs that can be, given the versions that agents in games hold."""
        for policy in list(self.old):
            versions, queue = held[policies == policy], self.queues[policy]
            while np.all(versions == self.newest[policy]):
                if not queue:
                    del self.old[policy]
                    break
                self.old[policy], self.newest[policy] = int(self.newest[policy]), queue.pop(0)

    def to_data(self) -> list[Any]:
        return [[list(self.serving(policy)), queue] for policy, queue in enumerate(self.queues)]

    @classmethod
    def from_data(cls, data: Any, count: int) -> Versions:
        versions = cls([serving[-1] for serving, _ in data], count)
        for policy, (serving, queue) in enumerate(data):
            if len(serving) > 1 or queue:
                versions.old[policy] = checked(serving[0])
            versions.queues[policy] = [checked(version) for version in queue]
        return versions


def checked(version: Any) -> int:
    return checks.integer("A version", version, 0, MAX_VERSION)
