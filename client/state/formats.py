"""Every name and number that users have stored. docs/snapshots.md describes the layouts.

Nothing here may change or go. A new layout gets a new version, and a reader for the old one.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any

from envwire.protocol.errors import SnapshotError


@dataclass(frozen=True, slots=True)
class Header:
    """A file's start: eight bytes of magic, a u16 version, and `fields` in struct's notation."""

    magic: bytes
    version: int
    fields: str
    refusal: str  # Follows the name of something else that was given in its place.

    @property
    def size(self) -> int:
        return struct.calcsize(f"<8sH{self.fields}")

    def pack(self, *values: int) -> bytes:
        return struct.pack(f"<8sH{self.fields}", self.magic, self.version, *values)

    def unpack(self, data: bytes, name: str) -> list[Any]:
        if len(data) < self.size or not data.startswith(self.magic):
            raise SnapshotError(f"{name} {self.refusal}")
        _, version, *values = struct.unpack_from(f"<8sH{self.fields}", data)
        if version != self.version:
            raise SnapshotError(
                f"{name} is damaged, or has format {version} where this envwire reads "
                f"{self.version}. Upgrade envwire."
            )
        return values


# The body's size before and after compression.
SNAPSHOT = Header(b"ENVWSNAP", 1, "II", "is no envwire snapshot. Pass what to_bytes() returned.")
# The number of envs.
POOL = Header(b"ENVWPOOL", 1, "I", "is no saved pool. Pass a file that pool.save() wrote.")
# The size and the CRC-32 of the versions.
MULTI_AGENT_POOL = Header(
    b"ENVWSEAT", 1, "II", "is no saved multi-agent pool. Pass what its save() or clone_all() made."
)

# The keys of a snapshot's body, in the order of `Snapshot`'s fields.
SNAPSHOT_KEYS = ("env", "identity", "settings", "record", "state")

# The keys of its settings, for a console. Any other env has "illegal_action" alone, and an env
# with seats also "shuffle_seats".
ATARI_SETTINGS = (
    *("frame_skip", "frame_stack", "stack_padding", "sticky_p", "sticky_per", "noop_max"),
    *("fire_on_reset", "life_loss", "reward_clip", "max_episode_frames", "full_action_space"),
    *("obs_type", "screen_size", "screen_rows", "grayscale", "gray", "resize", "obs_dtype"),
    *("mode", "difficulty"),
)
LATER_SETTINGS = ("screen_rows",)  # Early snapshots lack these, and go on under any value.
# A snapshot has each of these only if it differs from this value.
ADDED_SETTINGS = {
    "max_pool": True,
    "noop_min": 1,
    "count_prologue": True,
    "continuous": False,
    "continuous_action_threshold": 0.5,
}

# The keys of its record, with their dtypes; None where the observation space decides.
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
# An env that is no console has "obs0", "obs1" and so on for the leaves of its observation.
PLAIN_RECORD = {"obs": None, "mask": "?", "action_meta": "i4", "illegal": "?"}
STACK_RECORD = {"frames": None, "pushes": "i8"}
ATARI_RECORD = {  # A console with seats has these too, all zero.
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
    "seat_action": "u1",  # Only of a console.
}
RECORD: dict[str, str | None] = {
    **ANY_ENV_RECORD,
    **PLAIN_RECORD,
    **STACK_RECORD,
    **ATARI_RECORD,
    **SEATS_RECORD,
    "strength": "f4",  # Only of a console with continuous actions.
}
