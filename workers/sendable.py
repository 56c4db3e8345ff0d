"""Fits an env's infos and attributes to the protocol's limits.

A client treats a reply beyond those limits as a fault of the worker.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from envwire.protocol import limits, values
from envwire.protocol.errors import ProtocolError, UsageTypeError

_MAX_DEPTH = limits.MAX_DEPTH - 4  # The message itself takes a few levels.
_KEYS = (str, int, float, bytes, np.number, type(None))


def info(value: Any, depth: int = 0) -> Any:
    """Return an info in which unsupported keys and over-long or over-deep values become `repr`s."""
    of_objects = isinstance(value, np.ndarray) and value.dtype == object
    if not (of_objects or isinstance(value, Mapping | list | tuple)):
        return value  # The codec sends this value, or its repr if it is not plain data.
    length = value.size + 2 if of_objects else len(value)
    if depth >= _MAX_DEPTH or length >= limits.MAX_CONTAINER_LENGTH:
        return repr(value)[: limits.MAX_TEXT_LENGTH]
    if isinstance(value, Mapping):
        keys = (key if isinstance(key, _KEYS) else repr(key) for key in value)
        return dict(zip(keys, (info(v, depth + 1) for v in value.values()), strict=True))
    items = [info(item, depth + 1) for item in (value.flat if of_objects else value)]
    if of_objects:
        return np.fromiter(items, object, len(items)).reshape(value.shape)
    return items if isinstance(value, list) else tuple(items)


def plain(value: Any) -> Any:
    """Like `info`, and also replace unsendable objects by their `repr`.

    This is for replies other than a Result. In a Result, the codec replaces such objects itself.
    """
    return values.settle(values.unpack(*values.pack(info(value), lenient=True)))


def answer(value: Any) -> Any:
    """Return a Call's result, or raise if it cannot be sent. Never substitutes a `repr`."""
    if not isinstance(value, gymnasium.Space):
        try:
            values.from_blob(values.to_blob([[value]]))
        except ProtocolError as error:
            raise UsageTypeError(
                f"This value cannot be sent: {error} Keys are text or numbers, and a list has at "
                f"most {limits.MAX_CONTAINER_LENGTH:,} items. Return an array instead."
            ) from None
    return value
