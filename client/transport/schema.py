"""Validates a worker's Opened reply, and turns it into spaces and a row layout."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from envwire.protocol import limits, ragged, rows, spaces
from envwire.protocol import messages as m
from envwire.protocol.errors import ProtocolError, printable
from envwire.protocol.messages import ATARI_KINDS, MULTI_AGENT_KINDS
from envwire.protocol.reduction import MAX_SIDE


@dataclass(frozen=True, slots=True, kw_only=True)
class Schema:
    """What the client knows about one worker's envs.

    Attributes:
        envs: Each env's name and identity.
        observation_space: The observation as rows store it. For an Atari env, one reduced frame or
            the RAM. Subspaces of no fixed size appear as arrays of bytes.
        declared_observation_space: The same, but with those subspaces as the env declares them.
        action_space: The action space of one env, or of one seat.
        row: The dtype of the rows that the worker writes.
        reduced_row: The row's dtype once the screens are reduced (max-pooled and resized) to one
            frame. It is the same for all workers of a pool.
        seat_names: The seats of a multi-agent env, else None.
        metadata: The first env's metadata.

    The other fields repeat what `Opened` says.
    """

    envs: list[m.Description]
    observation_space: spaces.Space
    declared_observation_space: spaces.Space
    action_space: spaces.Space
    row: np.dtype[np.void]
    reduced_row: np.dtype[np.void]
    seat_names: list[str] | None = None
    has_mailbox: bool = False
    branches: bool = False
    threads: int = 1
    takes_checkpoints: bool = False
    emulator: str | None = None
    machine_code: bool | None = None
    fallback_reason: str | None = None
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        """The envs' names, shortened and escaped for error messages."""
        return [printable(each.name[:100]) for each in self.envs]


def read_schema(request: m.Open, opened: m.Opened) -> Schema:
    """Raise ProtocolError unless `opened` describes the requested envs by the protocol's rules."""
    seats = None if opened.seat_names is None else len(opened.seat_names)
    kind = request.envs[0].kind
    if not (
        len(opened.envs) == len(request.envs)
        and 1 <= opened.seats == (rows.SEATS if seats is None else seats) <= limits.MAX_SEATS
        and (kind == "callable" or (kind in MULTI_AGENT_KINDS) == (seats is not None))
    ):
        raise ProtocolError("Opened does not describe the envs that were asked for.")
    action_space, traits = spaces.from_data(opened.action_space), opened.traits or {}
    if not isinstance(traits.get("metadata", {}), dict):
        raise ProtocolError("Opened describes bad metadata.")
    if kind in ATARI_KINDS:
        sizes = [_screen_size(each.console) for each in opened.envs]
        observe = "reduced" if request.observe == "screens" else request.observe
        reduced = dataclasses.replace(request, observe=observe)
        declared_observation_space: spaces.Space = rows.atari_observation_space(reduced, sizes)
        observation_space = declared_observation_space
        row, reduced_row = (rows.atari_row(each, sizes, seats) for each in (request, reduced))
    else:
        declared_observation_space = spaces.from_data(opened.observation_space)
        seeded = {"observation_random": declared_observation_space, "action_random": action_space}
        for name, space in seeded.items():
            if name in traits:
                spaces.set_random_states(space, traits[name])
        observation_space = ragged.in_rows(declared_observation_space)
        row = reduced_row = rows.env_row(
            observation_space, action_space, opened.action_meta_size, len(opened.envs), seats
        )
    if repr((opened.fields, opened.row_bytes)) != repr((rows.field_table(row), row.itemsize)):
        raise ProtocolError(f"Opened gives other fields than {rows.field_table(row)}.")
    return Schema(
        envs=opened.envs,
        observation_space=observation_space,
        declared_observation_space=declared_observation_space,
        action_space=action_space,
        metadata=traits.get("metadata", {}),
        row=row,
        reduced_row=reduced_row,
        seat_names=opened.seat_names,
        has_mailbox=opened.mailbox == request.mailbox == m.MAILBOX,
        branches=bool(opened.branches),
        threads=opened.threads or 1,
        takes_checkpoints=bool(opened.checkpoints),
        emulator=opened.emulator and printable(opened.emulator[:100]),
        machine_code=opened.machine_code,
        fallback_reason=opened.fallback_reason and printable(opened.fallback_reason[:300]),
    )


def _screen_size(console: m.AtariInfo | None) -> list[int]:
    if not (
        console is not None
        and len(console.screen_size) == 2
        and all(0 < side <= MAX_SIDE for side in console.screen_size)
        and 0 < len(console.actions) <= 18
        and all(0 <= code < 18 for code in console.actions)
        and (console.rgb_palette.shape, console.gray_palette.shape) == ((256, 3), (256,))
        and console.rgb_palette.dtype == console.gray_palette.dtype == np.uint8
    ):
        raise ProtocolError(
            "Opened describes an Atari env with a bad screen, action set or palette."
        )
    return console.screen_size
