"""The headers, keys and dtypes of the stored formats. docs/snapshots.md describes the layouts.

Users have files with these names and numbers, so none may change or be removed. A new layout gets a
new version, and a reader for the old one.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any

from envwire.protocol.errors import SnapshotError


@dataclass(frozen=True, slots=True)
class Header:
    """The start of a file: 8 bytes of magic, a u16 version, then `fields` in `struct` notation."""

    magic: bytes
    version: int
    fields: str
    refusal: str  # The error message for a wrong magic. The data's name is put before it.

    @property
    def size(self) -> int:
        return struct.calcsize(f"<8sH{self.fields}")

    def pack(self, *values: int) -> bytes:
        return struct.pack(f"<8sH{self.fields}", self.magic, self.version, *values)

    def unpack(self, data: bytes, name: str) -> list[Any]:
        """Check the magic and version, and return the fields. Errors call the data `name`."""
        if len(data) < self.size or not data.startswith(self.magic):
            raise SnapshotError(f"{name} {self.refusal}")
        _, version, *values = struct.unpack_from(f"<8sH{self.fields}", data)
        if version != self.version:
            raise SnapshotError(
                f"{name} is damaged, or has format {version} where this envwire reads "
                f"{self.version}. Upgrade envwire."
            )
        return values


# Fields: the body's size before and after compression.
SNAPSHOT = Header(b"ENVWSNAP", 1, "II", "is no envwire snapshot. Pass what to_bytes() returned.")
# Field: the number of envs.
POOL = Header(b"ENVWPOOL", 1, "I", "is no saved pool. Pass a file that pool.save() wrote.")
# Fields: the size and the CRC-32 of the JSON that lists the policies' versions.
MULTI_AGENT_POOL = Header(
    b"ENVWSEAT", 1, "II", "is no saved multi-agent pool. Pass what its save() or clone_all() made."
)

# The keys of a snapshot's body, in the order of `Snapshot`'s fields.
SNAPSHOT_KEYS = ("env", "identity", "settings", "record", "state")

# The keys of an Atari env's settings in a snapshot. Any other env stores only "illegal_action". A
# multi-agent env of either kind also stores "shuffle_seats".
ATARI_SETTINGS = (
    *("frame_skip", "frame_stack", "stack_padding", "sticky_p", "sticky_per", "noop_max"),
    *("fire_on_reset", "life_loss", "reward_clip", "max_episode_frames", "full_action_space"),
    *("obs_type", "screen_size", "screen_rows", "grayscale", "gray", "resize", "obs_dtype"),
    *("mode", "difficulty"),
)
# Early snapshots lack these keys. For such a snapshot, a restore does not compare these settings.
LATER_SETTINGS = ("screen_rows",)
# A snapshot stores each of these settings only if it differs from the value here.
ADDED_SETTINGS = {
    "max_pool": True,
    "noop_min": 1,
    "count_prologue": True,
    "continuous": False,
    "continuous_action_threshold": 0.5,
}

# The keys of a snapshot's record, with their dtypes. None means that the env decides the dtype.
ANY_ENV_RECORD = {
    "phase": "u1",
    "reward": "f8",
    "terminated": "?",
    "truncated": "?",
    "stream": "u8",
    "seed": "u8",
    "seed_due": "?",
    "episode": "i8",
    "steps": "i8",
    "error_code": "u1",
    "fault_id": "u8",
}
# For envs other than Atari. "obs" stands for "obs0", "obs1" and so on: one key for each leaf of the
# observation space.
PLAIN_RECORD = {"obs": None, "mask": "?", "action_meta": "i4", "illegal": "?"}
STACK_RECORD = {"frames": None, "pushes": "i8"}
ATARI_RECORD = {  # A multi-agent Atari env stores these too, all zero.
    "previous_action": "u1",
    "executed_action": "i8",
    "lives": "i8",
    "frame_number": "i8",
    "raw_reward": "f8",
    "game_over": "?",
    "resumable": "?",
    "game_return": "f8",
    "game_length": "i8",
}
SEATS_RECORD = {
    "seat": "i8",
    "version": "i8",
    "policy": "i8",
    "seat_reward": "f8",
    "seat_return": "f8",
    "seat_terminated": "?",
    "seat_truncated": "?",
    "alive": "?",
    "acting": "?",
    "acted": "?",
    "first": "?",
    "mixed": "?",
    "seat_action": "u1",  # Atari envs only.
}
RECORD: dict[str, str | None] = {
    **ANY_ENV_RECORD,
    **PLAIN_RECORD,
    **STACK_RECORD,
    **ATARI_RECORD,
    **SEATS_RECORD,
    "strength": "f4",  # Atari envs with continuous actions only.
}
