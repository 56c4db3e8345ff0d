"""Converts Gymnasium spaces to and from plain data, and flattens their values.

The "leaves" of a space are the spaces inside its nested Dicts and Tuples, depth first. Observations
and actions are sent as one array per leaf.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from envwire.protocol import limits
from envwire.protocol.errors import ProtocolError
from envwire.protocol.values import DTYPE_NAMES, DTYPES

Space = spaces.Space[Any]
_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_COMMON_LEAVES = (spaces.Box, spaces.Discrete)  # isinstance is slow on these classes.


class CustomSpace(spaces.Space[Any]):
    """The client's placeholder for a user-defined space class, which cannot be sent."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def contains(self, x: Any) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CustomSpace) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"CustomSpace({self.name!r})"


def is_array(leaf: Space) -> bool:
    """Return whether a leaf's values are numeric arrays of a fixed shape. If not, see `ragged`."""
    return isinstance(leaf, _ARRAYS) and leaf.dtype in DTYPE_NAMES


def to_data(space: Space, with_order: bool = True) -> dict[str, Any]:
    """Describe a space as plain data, which `from_data` turns back into the space.

    `with_order=False` leaves out a Dict's `sort_keys`. An env's identity is a hash of that form, so
    the form must not change: stored snapshots contain the identity.
    """
    inner = [to_data(each, with_order) for each in children(space)]
    if isinstance(space, spaces.Dict):
        unsorted = {"sort_keys": False} if with_order and not space.sort_keys else {}
        return {"type": "Dict", "keys": list(space), "spaces": inner, **unsorted}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": inner}
    if isinstance(space, spaces.OneOf):
        return {"type": "OneOf", "spaces": inner}
    if isinstance(space, spaces.Graph):
        return {"type": "Graph", "spaces": inner}
    if isinstance(space, spaces.Sequence):
        return {"type": "Sequence", "spaces": inner, "stack": bool(space.stack)}
    if isinstance(space, spaces.Text):
        lengths = {"min_length": space.min_length, "max_length": space.max_length}
        return {"type": "Text", **lengths, "characters": "".join(space.character_list)}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if space.dtype in DTYPE_NAMES:
        dtype = DTYPE_NAMES[space.dtype]
        if isinstance(space, spaces.Discrete):
            choices = {"n": int(space.n), "start": int(space.start)}
            return {"type": "Discrete", "dtype": dtype, **choices}
        if isinstance(space, spaces.MultiDiscrete):
            return {"type": "MultiDiscrete", "nvec": space.nvec, "start": space.start}
        if isinstance(space, spaces.Box):
            bounds = {"low": _bound(space.low), "high": _bound(space.high)}
            return {"type": "Box", "dtype": dtype, "shape": list(space.shape), **bounds}
    name = space.name if isinstance(space, CustomSpace) else type(space).__name__
    return {"type": "Custom", "name": name}


def children(space: Space) -> list[Space]:
    """Return the spaces directly inside a composite space."""
    if isinstance(space, spaces.Dict):
        return list(space.values())
    if isinstance(space, spaces.Tuple | spaces.OneOf):
        return list(space.spaces)
    if isinstance(space, spaces.Graph):
        return [each for each in (space.node_space, space.edge_space) if each is not None]
    return [space.feature_space] if isinstance(space, spaces.Sequence) else []


def random_states(space: Space) -> list[str | None]:
    """Return the RNG state of a space and of each space inside it, as JSON.

    An entry is None if that space has no generator yet, or one that is not numpy's default.
    """
    found = [each._np_random for each in _nodes(space)]
    return [json.dumps(x.bit_generator.state) if _is_pcg64(x) else None for x in found]


def set_random_states(space: Space, states: Any) -> None:
    """Set the RNG states from a peer's `random_states`. Raises ProtocolError for malformed ones."""
    try:
        for node, state in zip(_nodes(space), states, strict=True):
            if state is not None:
                node.np_random.bit_generator.state = json.loads(state)
    except (TypeError, ValueError, LookupError, OverflowError, RecursionError) as error:
        raise ProtocolError(f"A space's random state is unusable ({error!r:.200}).") from None


def _is_pcg64(generator: Any) -> bool:
    return isinstance(getattr(generator, "bit_generator", None), np.random.PCG64)


def _nodes(space: Space) -> Iterator[Space]:
    yield space
    for child in children(space):
        yield from _nodes(child)


def _bound(bound: np.ndarray) -> np.ndarray:
    """Shrink a Box's bound to a scalar if all of its entries are equal."""
    return np.asarray(bound.flat[0]) if bound.size and (bound == bound.flat[0]).all() else bound


def from_data(data: dict[str, Any]) -> Space:
    """Rebuild a peer's space from `to_data`'s output.

    Raises ProtocolError if the space is malformed. A space that is too large is refused before its
    memory is allocated.
    """
    bytes_left, leaves_left = limits.MAX_PAYLOAD_BYTES, limits.MAX_SPACE_LEAVES

    def count_against_limits(shape: Any, itemsize: int) -> None:
        nonlocal bytes_left, leaves_left
        has_sizes = all(type(n) is int and n > 0 for n in shape)
        if len(shape) > limits.MAX_ARRAY_DIMENSIONS or not has_sizes:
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
                pairs = list(zip(node["keys"], map(build, node["spaces"]), strict=True))
                return spaces.Dict(pairs, sort_keys=bool(node.get("sort_keys", True)))
            case "OneOf":
                return spaces.OneOf(map(build, node["spaces"]))
            case "Graph":
                nodes, *edges = map(build, node["spaces"])
                return spaces.Graph(nodes, edges[0] if edges else None)
            case "Sequence":
                return spaces.Sequence(build(node["spaces"][0]), stack=bool(node["stack"]))
            case "Text":
                count_against_limits([node["max_length"] + 1], 4)
                least, characters = node["min_length"], str(node["characters"])
                return spaces.Text(node["max_length"], min_length=least, charset=characters)
            case "Custom":
                count_against_limits([], 1)
                return CustomSpace(str(node["name"]))
            case "Tuple":
                return spaces.Tuple(map(build, node["spaces"]))
            case "MultiBinary":
                count_against_limits(node["n"] if isinstance(node["n"], list) else [node["n"]], 1)
                return spaces.MultiBinary(node["n"])
            case "Discrete":
                count_against_limits([], 8)
                return spaces.Discrete(node["n"], start=node["start"], dtype=dtype_of(node))
            case "MultiDiscrete":
                nvec = node["nvec"]
                count_against_limits(nvec.shape, nvec.itemsize)
                return spaces.MultiDiscrete(nvec, nvec.dtype, start=node["start"])
            case "Box":
                shape, dtype = node["shape"], dtype_of(node)
                count_against_limits(shape, np.dtype(dtype).itemsize)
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


def with_leaves(space: Space, change: Callable[[Space], Space]) -> Space:
    """Return a copy of the space in which each leaf is replaced by `change(leaf)`."""
    if isinstance(space, spaces.Dict):
        pairs = [(key, with_leaves(child, change)) for key, child in space.items()]
        return spaces.Dict(pairs, sort_keys=space.sort_keys)
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(with_leaves(child, change) for child in space)
    return change(space)


def seated(space: Space, seats: int) -> Space:
    """Return the space of all seats' values: a Tuple of the leaves, each with a seat axis first."""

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
    inner: Iterable[tuple[Any, Space]]
    if type(space) in _COMMON_LEAVES:
        return [value]
    if isinstance(space, spaces.Dict):
        inner = space.items()
    elif isinstance(space, spaces.Tuple):
        inner = enumerate(space)
    else:
        return [value]
    if len(value) != len(space):
        raise ValueError(f"expected {len(space)} parts, got {len(value)}")
    return [part for key, child in inner for part in split(child, value[key])]


def join(space: Space, parts: Iterator[Any]) -> Any:
    """Undo `split`: nest one part per leaf in dicts and tuples, as the space does."""
    if type(space) not in _COMMON_LEAVES:
        if isinstance(space, spaces.Dict):
            return {key: join(child, parts) for key, child in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(join(child, parts) for child in space)
    return next(parts)
