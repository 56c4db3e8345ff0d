"""Handles "ragged" leaves: the parts of a space that have no fixed size.

These are Text, Sequence, Graph, OneOf and custom spaces. In a row or a Step, such a value is a
uint8 array: a u32 length, the value serialized by `values.to_blob`, and zero padding.
"""

from __future__ import annotations

import copy
import functools
import struct
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces
from gymnasium.vector.utils import create_empty_array

from envwire.protocol import limits, spaces, values
from envwire.protocol.errors import UsageError, UsageTypeError
from envwire.protocol.spaces import Space

MIN_BYTES = 4
_LENGTH = struct.Struct("<I")
_TEXT_OVERHEAD = 16
# An observation's text, such as MiniGrid's mission, usually stays the same from step to step.
_CACHED_BYTES = 1024
_cached_from_blob = functools.lru_cache(256)(values.from_blob)
_text_to_blob = functools.lru_cache(64)(values.to_blob)


def has_any(space: Space) -> bool:
    """Return whether any leaf of the space is ragged."""
    return not all(map(spaces.is_array, spaces.leaves(space)))


def refuse(space: Space, user: str) -> None:
    """Raise UsageError if the space has a ragged leaf. `user` names the refusing feature."""
    for leaf in spaces.leaves(space):
        if not spaces.is_array(leaf):
            raise UsageError(
                f"{user} cannot take {leaf!r:.80}, which has no fixed numeric layout. Wrap the env "
                "so that it uses Box, Discrete, MultiDiscrete or MultiBinary, alone or in Dict "
                "and Tuple."
            )


def refuse_in(envs: Any, user: str) -> None:
    """Apply `refuse` to a vector env's observation space and action space."""
    refuse(envs.single_observation_space, user)
    refuse(envs.single_action_space, user)


def in_rows(space: Space) -> Space:
    """Return the space as rows store it: each ragged leaf becomes a fixed-size Box of bytes."""

    def as_array(leaf: Space) -> Space:
        is_text = isinstance(leaf, gym_spaces.Text)
        size = 4 * leaf.max_length + _TEXT_OVERHEAD if is_text else limits.MAX_RAGGED_BYTES  # type: ignore[attr-defined]
        return leaf if spaces.is_array(leaf) else gym_spaces.Box(0, 255, (size,), np.uint8)

    return spaces.with_leaves(space, as_array) if has_any(space) else space


def write(target: np.ndarray, leaf: Space, value: Any) -> None:
    """Serialize one env's value of a ragged leaf into `target`, its field in the row."""
    blob = _text_to_blob(value) if type(value) is str else values.to_blob(value)
    if _LENGTH.size + len(blob) > len(target):
        raise ValueError(
            f"The observation's part in {leaf!r:.80} takes {len(blob):,} bytes, and the limit is "
            f"{len(target) - _LENGTH.size:,}. Shorten it, or pad it to a Box."
        )
    field, content = target.data, _LENGTH.pack(len(blob)) + blob
    if field[: len(content)].tobytes() != content:
        # Only the previous value needs clearing: the rest is zeros already.
        content = content.ljust(min(used_bytes(field), len(field)), b"\0")
        field[: len(content)] = content


def used_bytes(memory: memoryview, offset: int = 0) -> int:
    """Return the size of the value that starts at `offset`, with its length and without padding."""
    return _LENGTH.size + int(_LENGTH.unpack_from(memory, offset)[0])


def encode(leaf: Space, batch: Any, depth: int) -> np.ndarray:
    """Serialize a batch of ragged actions to uint8, shaped (*batch axes, longest value's bytes).

    `depth` is the number of batch axes, which `batch` has as nested sequences.
    """
    shape, items = [], [batch]
    for _ in range(depth):
        are_batches = all(isinstance(each, list | tuple | np.ndarray) for each in items)
        if not are_batches or len({len(each) for each in items}) != 1:
            raise UsageTypeError(f"Pass a list or tuple with one action of {leaf!r:.80} per env.")
        shape.append(len(items[0]))
        items = [item for each in items for item in each]
    blobs = [_LENGTH.pack(len(blob)) + blob for blob in map(values.to_blob, items)]
    width = max(map(len, blobs), default=_LENGTH.size)
    padded = b"".join(blob.ljust(width, b"\0") for blob in blobs)
    return np.frombuffer(padded, np.uint8).reshape(*shape, width)


def without_padding(raw: np.ndarray) -> np.ndarray:
    """Return a serialized value's length prefix and content, without the trailing zeros."""
    return raw[: _LENGTH.size + _LENGTH.unpack_from(raw.data)[0]]


def value_of(leaf: Space, part: Any) -> Any:
    """Return one env's action for a leaf: deserialized if the leaf is ragged, else unchanged."""
    return part if spaces.is_array(leaf) else _value(leaf, part)


def read(leaf: Space, batch: np.ndarray) -> Any:
    """Return a leaf's batch as Gymnasium's vector envs do: for a ragged leaf, a tuple of values."""
    return batch if spaces.is_array(leaf) else tuple(_value(leaf, each) for each in batch)


def _value(leaf: Space, raw: np.ndarray) -> Any:
    if length := _LENGTH.unpack_from(raw.data)[0]:
        blob = bytes(raw.data[_LENGTH.size : _LENGTH.size + length])
        value = _cached_from_blob(blob) if length <= _CACHED_BYTES else values.from_blob(blob)
        return value if type(value) is str else _typed(leaf, copy.deepcopy(value))
    # The row is all zeros, because the env could not be made. Return a placeholder.
    empty: Any = [None] if isinstance(leaf, spaces.CustomSpace) else create_empty_array(leaf, 1)
    return empty[0]


def _typed(space: Space, value: Any) -> Any:
    """Rebuild the GraphInstances within a value, which msgpack delivers as plain tuples."""
    if isinstance(space, gym_spaces.Graph) and isinstance(value, tuple) and len(value) == 3:
        return gym_spaces.GraphInstance(*value)
    if isinstance(space, gym_spaces.Dict) and isinstance(value, dict):
        return {key: _typed(space.spaces.get(key, space), item) for key, item in value.items()}
    if not isinstance(value, tuple | list):
        return value
    if isinstance(space, gym_spaces.Sequence):
        return type(value)(_typed(space.feature_space, item) for item in value)
    if isinstance(space, gym_spaces.Tuple) and len(value) == len(space):
        return type(value)(map(_typed, space, value))
    if isinstance(space, gym_spaces.OneOf) and len(value) == 2 and value[0] in range(len(space)):
        chosen = [value[0], _typed(space[value[0]], value[1])]
        return chosen if isinstance(value, list) else tuple(chosen)
    return value
