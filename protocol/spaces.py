"""Gymnasium spaces as plain data, and their values as flat lists of arrays (leaves)."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from envwire.protocol import limits
from envwire.protocol.errors import ProtocolError, UsageError
from envwire.protocol.values import DTYPE_NAMES, DTYPES

Space = spaces.Space[Any]


def to_data(space: Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "keys": list(space), "spaces": list(map(to_data, space.values()))}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": list(map(to_data, space))}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if space.dtype in DTYPE_NAMES:
        dtype = DTYPE_NAMES[space.dtype]
        if isinstance(space, spaces.Discrete):
            return {
                "type": "Discrete",
                "dtype": dtype,
                "n": int(space.n),
                "start": int(space.start),
            }
        if isinstance(space, spaces.MultiDiscrete):
            return {"type": "MultiDiscrete", "nvec": space.nvec, "start": space.start}
        if isinstance(space, spaces.Box):
            bounds = {"low": _bound(space.low), "high": _bound(space.high)}
            return {"type": "Box", "dtype": dtype, "shape": list(space.shape), **bounds}
    raise UsageError(
        f"A {type(space).__name__} space has no fixed numeric layout. Wrap the env so that it uses "
        "Box, Discrete, MultiDiscrete or MultiBinary, alone or in Dict and Tuple."
    )


def _bound(bound: np.ndarray) -> np.ndarray:
    return np.asarray(bound.flat[0]) if bound.size and (bound == bound.flat[0]).all() else bound


def from_data(data: dict[str, Any]) -> Space:
    """Rebuild a peer's space, refusing one that is malformed or too large before it is built."""
    bytes_left, leaves_left = limits.MAX_PAYLOAD_BYTES, limits.MAX_SPACE_LEAVES

    def spend(shape: Any, itemsize: int) -> None:
        nonlocal bytes_left, leaves_left
        if len(shape) > limits.MAX_ARRAY_DIMENSIONS or not all(
            type(n) is int and n > 0 for n in shape
        ):
            raise ValueError("bad shape")
        bytes_left -= math.prod(shape) * itemsize
        leaves_left -= 1
        if bytes_left < 0 or leaves_left < 0:
            raise ValueError(
                f"past {limits.MAX_PAYLOAD_BYTES:,} bytes or {limits.MAX_SPACE_LEAVES} leaves"
            )

    def build(node: dict[str, Any]) -> Space:
        match node["type"]:
            case "Dict":
                return spaces.Dict(list(zip(node["keys"], map(build, node["spaces"]), strict=True)))
            case "Tuple":
                return spaces.Tuple(map(build, node["spaces"]))
            case "MultiBinary":
                spend(node["n"] if isinstance(node["n"], list) else [node["n"]], 1)
                return spaces.MultiBinary(node["n"])
            case "Discrete":
                spend([], 8)
                return spaces.Discrete(node["n"], start=node["start"], dtype=dtype_of(node))
            case "MultiDiscrete":
                nvec = node["nvec"]
                spend(nvec.shape, nvec.itemsize)
                return spaces.MultiDiscrete(nvec, nvec.dtype, start=node["start"])
            case "Box":
                shape, dtype = node["shape"], dtype_of(node)
                spend(shape, np.dtype(dtype).itemsize)
                low, high = (np.full(shape, node[end], dtype) for end in ("low", "high"))
                return spaces.Box(low, high, dtype=dtype)
        raise ValueError("unknown type")

    def dtype_of(node: dict[str, Any]) -> Any:
        return DTYPES[node["dtype"]].type

    try:
        return build(data)
    except Exception as error:  # Gymnasium refuses bad arguments with many types of exception.
        raise ProtocolError(f"A space is unusable ({error!r:.200}).") from None


def leaves(space: Space) -> list[Space]:
    """Return the spaces inside nested Dicts and Tuples, depth first."""
    if isinstance(space, spaces.Dict):
        return [leaf for child in space.values() for leaf in leaves(child)]
    if isinstance(space, spaces.Tuple):
        return [leaf for child in space for leaf in leaves(child)]
    return [space]


def seated(space: Space, seats: int) -> Space:
    """Return the space of one value for each seat: the leaves, each behind a seat axis."""

    def widened(leaf: Any) -> Space:
        def each(value: Any) -> np.ndarray:
            return np.broadcast_to(value, (seats, *leaf.shape)).copy()

        if isinstance(leaf, spaces.Box):
            return spaces.Box(each(leaf.low), each(leaf.high), dtype=leaf.dtype.type)
        if isinstance(leaf, spaces.MultiBinary):
            return spaces.MultiBinary([seats, *leaf.shape])
        counts = leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec
        return spaces.MultiDiscrete(each(counts), leaf.dtype, start=each(leaf.start))

    return spaces.Tuple(map(widened, leaves(space)))


def split(space: Space, value: Any) -> list[Any]:
    """Return the parts of one value, or of a batch, in the order of `leaves`."""
    children: Iterable[tuple[Any, Space]]
    if type(space) is spaces.Box:  # The common case; isinstance is slow on these classes.
        return [value]
    if isinstance(space, spaces.Dict):
        children = space.items()
    elif isinstance(space, spaces.Tuple):
        children = enumerate(space)
    else:
        return [value]
    if len(value) != len(space):
        raise ValueError(f"expected {len(space)} parts, got {len(value)}")
    return [part for key, child in children for part in split(child, value[key])]


def join(space: Space, parts: Iterator[Any]) -> Any:
    """Undo `split`."""
    if type(space) is not spaces.Box:
        if isinstance(space, spaces.Dict):
            return {key: join(child, parts) for key, child in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(join(child, parts) for child in space)
    return next(parts)
