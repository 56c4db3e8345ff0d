"""The layout of a row: the fixed-size record that holds one env's latest result.

A row has the same bytes in shared memory and in a message. docs/protocol.md lists its fields.

Per-agent fields have a leading seat axis, of length 1 for a single-agent env (`seats=None`). All
seats of an Atari env share one observation. The observation is the last field, so the others have
the same offsets whether the pixels are reduced in the worker or in the client.
"""

from __future__ import annotations

import math
import struct
from ctypes import Structure, c_double, c_int32, c_int64, c_uint32, c_uint64
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from envwire.protocol import checks, limits, spaces
from envwire.protocol.errors import UsageError
from envwire.protocol.messages import STRENGTHS, Open
from envwire.protocol.reduction import Reduction
from envwire.protocol.values import DTYPE_NAMES, DTYPES

Field = tuple[str, str, tuple[int, ...]]  # Name, dtype, shape.

SEATS = 1  # The length of the seat axis in a single-agent env.
RAM_BYTES = 128
# The fields that have no seat axis.
PER_ENV_FIELDS = ("check", "lives", "frame_number", "ram", "screen", "frame_actions")
_COMMON: list[Field] = [
    ("reward", "f8", (SEATS,)),
    ("terminated", "b1", (SEATS,)),
    ("truncated", "b1", (SEATS,)),
    # A checksum that an exact replay reproduces. It need not cover the env's whole state: for an
    # Atari env, it is a CRC of the RAM and the frame number.
    ("check", "u4", ()),
]
_ATARI = [*_COMMON, ("lives", "i4", ()), ("frame_number", "i8", ()), ("action", "u1", (SEATS,))]
# ATARI_ROW_HEADER writes all of the _ATARI fields in one call, which makes a step measurably
# faster. Each field is padded to eight bytes.
_PADDED = {"f8": "d", "i8": "q", "u4": "I4x", "i4": "i4x", "b1": "?7x", "u1": "B7x"}
ATARI_ROW_HEADER = struct.Struct("<" + "".join(_PADDED[dtype] for _, dtype, _ in _ATARI))


class AtariRowHeader(Structure):
    """The first fields of a single-player Atari row, as generated code sees them.

    The rows of all other single-agent envs also begin with `reward`, the two flags and `check`.
    """

    _fields_ = (
        ("reward", c_double),
        *((name, c_uint64) for name in ("terminated", "truncated")),
        *(("check", c_uint32), ("_", c_uint32), ("lives", c_int32), ("frame_number", c_int64)),
        ("action", c_uint64),
    )


def reduction_of(request: Open) -> Reduction:
    try:
        return Reduction(**request.reduction)
    except TypeError:
        raise UsageError("A reduction has the keys size, color, resize, dtype and rows.") from None


def atari_observation_space(request: Open, screen_sizes: list[list[int]]) -> gym_spaces.Box:
    """Return the space of the `obs0` field, for Atari envs with these (height, width) screens."""
    unknown_extras = {*request.extras} - {"ram", "screen"}
    if request.observe not in ("screens", "reduced", "ram") or unknown_extras:
        raise UsageError("observe must be screens, reduced or ram, and extras ram or screen.")
    reduction = reduction_of(request)
    sizes = {(height, width) for height, width in screen_sizes}
    native = request.observe != "ram" and reduction.size is None
    if len(sizes) > 1 and (native or "screen" in request.extras):
        raise UsageError(
            f"These games have screens of different sizes ({sorted(sizes)}), so native frames do "
            "not fit one batch. Set screen_size, and leave 'screen' out of info_keys."
        )
    largest = max(sizes, key=math.prod)
    if request.observe == "ram":
        return gym_spaces.Box(0, 255, (RAM_BYTES,), np.uint8)
    if request.observe == "screens":
        return gym_spaces.Box(0, 255, (2, *largest), np.uint8)
    if reduction.dtype == "float32":
        return gym_spaces.Box(0, 1, reduction.shape(largest), np.float32)
    return gym_spaces.Box(0, 255, reduction.shape(largest), np.uint8)


def atari_row(
    request: Open, screen_sizes: list[list[int]], seats: int | None = None
) -> np.dtype[np.void]:
    """Return the row dtype for a worker's Atari envs, which have these screen sizes."""
    observation = atari_observation_space(request, screen_sizes)
    fields = _with_seat_axis(_ATARI, seats) + _turn_fields(seats)
    if STRENGTHS in (request.conventions or ()):
        fields.append(("strength", "f4", (SEATS,)))
    if "ram" in request.extras:
        fields.append(("ram", "u1", (RAM_BYTES,)))
    if "screen" in request.extras:
        fields.append(("screen", "u1", (*screen_sizes[0], 3)))
    if request.frame_actions is not None:
        room = checks.integer("frame_actions", request.frame_actions, 1, limits.MAX_FRAMES_PER_STEP)
        fields.append(("frame_actions", "u1", (room,)))
    return _lay_out(fields + _observation_fields(observation), len(screen_sizes))


def env_row(
    observation_space: spaces.Space,
    action_space: spaces.Space,
    action_meta_size: int,
    envs: int,
    seats: int | None = None,
) -> np.dtype[np.void]:
    """Return the row dtype for envs other than Atari envs. The worker has `envs` of them."""
    fields = _COMMON + _turn_fields(seats)
    if count := masked_actions(action_space):
        fields += [("illegal", "b1", (SEATS,)), ("mask", "b1", (SEATS, count))]
        if action_meta_size > 0:
            fields.append(("action_meta", "i4", (SEATS, count, action_meta_size)))
    return _lay_out(_with_seat_axis(fields + _observation_fields(observation_space), seats), envs)


def _turn_fields(seats: int | None) -> list[Field]:
    """Return the fields that only multi-agent envs have."""
    return [("alive", "b1", (seats,)), ("acting", "b1", (seats,))] if seats else []


def _with_seat_axis(fields: list[Field], seats: int | None) -> list[Field]:
    return [
        (name, dtype, shape if name in PER_ENV_FIELDS else (seats or SEATS, *shape[1:]))
        for name, dtype, shape in fields
    ]


def masked_actions(action_space: spaces.Space) -> int:
    """Return the length of this space's legal-action mask, or 0 if it has none."""
    count = int(action_space.n) if isinstance(action_space, gym_spaces.Discrete) else 0
    return count if count <= limits.MAX_MASKED_ACTIONS else 0


def observation_names(space: spaces.Space) -> list[str]:
    """Return the names of the observation's fields, one for each leaf of the space."""
    return [f"obs{index}" for index in range(len(spaces.leaves(space)))]


def observation_bytes(row: np.dtype[np.void]) -> list[tuple[int, int]]:
    """Return the size and the offset of each leaf of a row's observation."""
    fields = (row.fields or {}).items()
    return [(dtype.itemsize, at) for name, (dtype, at, *_) in fields if name.startswith("obs")]


def _observation_fields(space: spaces.Space) -> list[Field]:
    return [
        (name, DTYPE_NAMES[np.dtype(leaf.dtype)], (SEATS, *(leaf.shape or ())))
        for name, leaf in zip(observation_names(space), spaces.leaves(space), strict=True)
    ]


def _lay_out(fields: list[Field], envs: int) -> np.dtype[np.void]:
    """Align each field to 8 bytes, and check that `envs` such rows fit one message."""
    offsets, end = [], 0
    for _, dtype, shape in fields:
        offsets.append(end)
        end += (DTYPES[dtype].itemsize * math.prod(shape) + 7) // 8 * 8
    if end * envs > limits.MAX_PAYLOAD_BYTES:
        raise UsageError(
            f"{envs} envs of {end:,} bytes a step are past one worker's limit of "
            f"{limits.MAX_PAYLOAD_BYTES:,}. Lower envs_per_worker or shrink the observation."
        )
    names = [name for name, _, _ in fields]
    formats = [(DTYPES[dtype], shape) for _, dtype, shape in fields]
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": end})


def rollout_limit(row: np.dtype[np.void], envs: int) -> int:
    """Return a rollout's maximum number of steps: its trace and final rows must fit one reply."""
    return min(limits.MAX_ROLLOUT_STEPS, limits.MAX_PAYLOAD_BYTES // (row.itemsize * envs) - 1)


def field_table(row: np.dtype[np.void]) -> list[Any]:
    """Return [name, dtype, shape, offset] for each field, as Opened carries it."""
    return [
        [name, DTYPE_NAMES[dtype.base], list(dtype.shape), offset]
        for name, (dtype, offset, *_) in (row.fields or {}).items()
    ]


class Rows:
    """The rows of several envs.

    Args:
        row: The dtype of one row.
        count: The number of envs.
        memory: A buffer that holds the rows, such as shared memory. New zeros by default.

    Attributes:
        raw: The bytes, uint8 (count, row size).
        fields: A view of each field by name, shaped (count, ...).
    """

    def __init__(self, row: np.dtype[np.void], count: int, memory: Any = None) -> None:
        size = count * row.itemsize
        flat = np.zeros(size, np.uint8) if memory is None else np.frombuffer(memory, np.uint8, size)
        records = flat.view(row)
        self.row = row
        self.raw = flat.reshape(count, row.itemsize)
        self.fields: dict[str, np.ndarray] = {name: records[name] for name in row.names or ()}

    def of(self, index: int) -> dict[str, np.ndarray]:
        """Return writable views of one row's fields; a scalar is a view of shape ()."""
        return {name: field[index, ...] for name, field in self.fields.items()}
