"""The form in which a value is stored. It is part of the snapshot format.

A tree is None, a bool, an int, a float, a str or bytes, which stand for themselves, or else a list
that starts with one of the tags below. Attributes are a dict of trees. A path, such as
`NormalizeReward.return_rms.mean`, names the place where the reader first met an object.
"""

from __future__ import annotations

import hashlib
from typing import Any

import msgpack

Tree = Any

ALIAS = "alias"  # path: another reference to the object at that path.
NAMED = "named"  # name: a class, a module or a compiled function.
ENUM = "enum"  # class, the member's name or a Flag's value
SCALAR = "scalar"  # dtype, bytes: a numpy scalar.
ARRAY = "array"  # dtype, shape, order, whether a native object owns the memory, bytes
VIEW = "view"  # dtype, shape, strides, offset, the base array
OBJECT_ARRAY = "object_array"  # shape, items
CONSTANT = "constant"  # path, digest, position: see `constants`.
COLLECTION = "collection"  # class, items, a deque's maxlen or a dict's default, attributes
OBJECT = "object"  # class, attributes
FUNCTION = "function"  # name, [defaults, keyword defaults, attributes, closure cells...]
CELL = "cell"  # [its content], or [] if it is empty
METHOD = "method"  # name, the object that it is bound to
GENERATOR = "generator"  # class. A random generator's state is stored apart, under its path.
NATIVE = "native"  # class, the parts that describe it: see `known_types.parts_of`.
BUFFERS = "buffers"  # bytes: see `known_types.NativeArrays`.
OPAQUE = "opaque"  # class. Nothing is known of its content.
PATH = "path"  # A file path that the env was made with. A restore keeps the target env's own path.
IGNORED = "ignored"  # A value that does not affect results, such as a logger or a window.
DELETED = "deleted"  # An attribute that the env was made with, and has since deleted.
DIGEST = "digest"  # hash: replaces a value that is too large, or that a daemon must not reveal.

_WIDE_INT = 0  # msgpack's own integers end at 64 bits.


def pack(tree: Tree) -> bytes:
    packed: bytes = _packer.pack(tree)
    return packed


def unpack(packed: bytes) -> Tree:
    return msgpack.unpackb(
        packed,
        ext_hook=lambda _, data: int.from_bytes(data, "little", signed=True),
        unicode_errors="surrogatepass",
    )


def _pack_wide_int(number: int) -> Any:
    size = number.bit_length() // 8 + 1
    return msgpack.ExtType(_WIDE_INT, number.to_bytes(size, "little", signed=True))


def digest(content: Any) -> bytes:
    return hashlib.sha256(content).digest()[:16]


def hidden(packed: bytes) -> bytes:
    """Replace a packed tree by its hash, which `match` can compare but which hides the value."""
    return packed if packed == PACKED_IGNORED else pack([DIGEST, digest(packed)])


def is_simple(packed: bytes) -> bool:
    """Say whether a tree is a primitive value, a random generator or a deleted attribute."""
    return type(tree := unpack(packed)) is not list or tree[0] in (GENERATOR, DELETED)


def match(saved: bytes, live: bytes) -> bool:
    """Say whether two packed trees describe the same value."""
    return saved == live or saved == hidden(live) or _match(unpack(saved), unpack(live))


def _match(saved: Tree, live: Tree) -> bool:
    if [IGNORED] in (saved, live):
        return True
    if type(saved) is dict and type(live) is dict:
        return all(
            _match(saved.get(key, [DELETED]), live.get(key, [DELETED])) for key in saved | live
        )
    if type(saved) is list and type(live) is list:
        return len(saved) == len(live) and all(map(_match, saved, live))
    return pack(saved) == pack(live)  # Unlike ==, this tells 1 from 1.0, and NaN equals NaN.


_packer = msgpack.Packer(default=_pack_wide_int, unicode_errors="surrogatepass")
PACKED_IGNORED, PACKED_DELETED = pack([IGNORED]), pack([DELETED])
