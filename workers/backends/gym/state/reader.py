"""Walks an env and describes all its state as trees. It changes nothing."""

from __future__ import annotations

import collections
import enum
import functools
import io
import os
import pathlib
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from envwire.protocol.errors import SnapshotError
from envwire.workers.backends.gym.state import generators, known_types, trees
from envwire.workers.backends.gym.state.constants import Constants
from envwire.workers.backends.gym.state.known_types import name_of
from envwire.workers.backends.gym.state.scope import (
    Namespace,
    Scope,
    function_name,
    functions_in,
    link_inward,
)
from envwire.workers.backends.gym.state.trees import Tree

# The name of an attribute that users can define. It lists the attributes that snapshots should
# skip, because a replay rebuilds them.
DECLARATION = "envwire_replayed"
MAX_OBJECTS = 200_000
MAX_ARRAY_BYTES = 8 << 20  # A larger array is stored as a hash, and only compared.
_NUMBERS = frozenset({type(None), bool, int, float})

Attributes = dict[str, dict[str, bytes]]  # Packed trees, by namespace and attribute.


@dataclass(slots=True)
class Origin:
    """What the first walk found, directly after the env was made."""

    constants: Constants = field(default_factory=Constants)
    file_paths: dict[str, Any] = field(default_factory=dict)  # Keyed by attribute path.
    # Attribute names by namespace. `described` has those that were read as state, and `present`
    # has all of them, including methods.
    described: dict[str, set[str]] = field(default_factory=dict)
    present: dict[str, set[str]] = field(default_factory=dict)
    is_complete: bool = False  # Whether the first walk is over.


class Reader:
    """One walk over an env. The attributes of this object are its result.

    Args:
        layers: The env's wrappers, and the env.
        skipped: The layers to leave out.
        origin: Filled in by the first walk, and used by all later ones.

    Raises:
        SnapshotError: The env holds too many objects, or one that cannot be read.
    """

    def __init__(self, layers: list[Any], skipped: list[Any], origin: Origin) -> None:
        self.origin = origin
        self.scope = Scope([each for each in layers if not any(each is other for other in skipped)])
        self.namespaces: dict[str, Namespace] = {}
        self.attributes: Attributes = {}
        self.objects: dict[str, Any] = {}  # By path.
        self.generators: dict[str, bytes] = {}  # Their states, by path.
        self.opaque: dict[str, Any] = {}  # Objects that cannot be looked into, by path.
        self.declared: list[str] = []  # Paths that the user has listed in DECLARATION.
        self.shared: dict[str, bytes] = {}  # State common to all envs of the process, by path.
        self.has_native = False  # Whether the walk found a native type not in `known_types`.
        self.trees: dict[int, Tree] = {}  # By the id of an object.
        self._paths: dict[int, str] = {}
        for place, layer in enumerate(layers):
            self._note(layer, type(layer).__name__ + "'" * _same_name_count(layers, place))
        for namespace in self.scope:
            self._read_namespace(namespace)
        origin.is_complete = True

    def _read_namespace(self, namespace: Namespace) -> None:
        name, generators_before = namespace.name, len(self.generators)
        live, had_native = dict(namespace.attributes), self.has_native
        if namespace.is_shared:
            live = {key: value for key, value in live.items() if _may_hold_state(key, value)}
        else:
            live.pop(link_inward(namespace.owner), None)  # The next layer is a namespace itself.
        try:
            found = {
                k: trees.pack(v) for k, v in self._attributes(live, namespace.owner, name).items()
            }
        except SnapshotError:
            raise
        except Exception as error:  # For example, objects may be nested too deeply.
            raise SnapshotError(f"{name} cannot be read ({error!r:.200})") from None
        if namespace.is_shared:  # A replay does not rebuild globals, so ignore their native types.
            self.has_native = had_native
        self.origin.present.setdefault(name, set(namespace.attributes))
        original_names = self.origin.described.setdefault(name, set(found))
        found |= dict.fromkeys(original_names - namespace.attributes.keys(), trees.PACKED_DELETED)
        self.namespaces[name] = namespace
        if found or not namespace.is_shared:
            self.attributes[name] = found
        if namespace.is_shared:
            self.shared |= {f"{name}.{key}": packed for key, packed in found.items()}
            self.shared |= dict(list(self.generators.items())[generators_before:])

    def _attributes(self, live: Mapping[str, Any], owner: Any, path: str) -> dict[str, Tree]:
        """Read attributes in sorted order, so that every walk gives an object the same path."""
        declared = live.get(DECLARATION) or getattr(type(owner), DECLARATION, ())
        declared = [declared] if isinstance(declared, str) else declared
        found = {}
        for name in sorted(live):
            value, place = live[name], f"{path}.{name}"
            if name in declared:
                self.declared.append(place)
            if name in declared or name in known_types.IGNORED_ATTRIBUTES:
                found[name] = [trees.IGNORED]
            else:
                if not self.origin.is_complete:
                    self.origin.constants.offer(place, value)
                found[name] = self.read(value, place)
        return found

    def read(self, value: Any, path: str) -> Tree:
        kind = type(value)
        if kind in _NUMBERS or kind is bytes:
            return value
        if kind is str or isinstance(value, pathlib.PurePath):
            if (kind is not str or os.sep in value) and self._is_own_path(value, path):
                return [trees.PATH]
            if kind is str:
                return value
        if found := self.origin.constants.find(value):
            return [trees.CONSTANT, found[0].path, found[0].digest, found[1]]
        if (first := self._paths.get(id(value))) is not None:
            return [trees.ALIAS, first]
        self.trees[id(value)] = tree = _method_for(kind)(self, value, path)
        return tree

    def _is_own_path(self, file_path: Any, path: str) -> bool:
        """Return whether the attribute at `path` still holds the file path it was made with.

        The first walk records these file paths. A slash is not enough to make a string a file path:
        see `_looks_like_a_path`.
        """
        if not self.origin.is_complete and _looks_like_a_path(file_path):
            self.origin.file_paths[path] = file_path
        return bool(self.origin.file_paths.get(path) == file_path)

    def _note(self, value: Any, path: str) -> None:
        """Remember a mutable object, so that any further reference to it becomes an alias."""
        self._paths[id(value)], self.objects[path] = path, value
        if len(self.objects) > MAX_OBJECTS:
            raise SnapshotError(f"{path[:200]} is past the limit of {MAX_OBJECTS:,} objects")

    def _items(self, items: Any, path: str) -> list[Tree]:
        if _NUMBERS.issuperset(map(type, items)):
            return list(items)
        return [self.read(item, f"{path}[{place}]") for place, item in enumerate(items)]

    def _class(self, kind: type) -> str:
        self.scope.meet(kind)
        return name_of(kind)

    # One method for each kind of value. `_method_for` chooses.

    def _ignored(self, value: Any, path: str) -> Tree:
        return [trees.IGNORED]

    def _opaque(self, value: Any, path: str) -> Tree:
        self._note(value, path)
        self.opaque[path] = value
        return [trees.OPAQUE, name_of(type(value))]

    def _file(self, value: io.IOBase, path: str) -> Tree:
        return [trees.IGNORED] if is_ignored(value) else self._native(value, path)

    def _named(self, value: Any, path: str) -> Tree:
        if isinstance(value, type):
            return [trees.NAMED, self._class(value)]
        if isinstance(value, np.dtype):
            return [trees.NAMED, f"dtype:{dtype_name(value)}"]
        if isinstance(value, types.ModuleType):
            self.scope.meet(value)
        return [trees.NAMED, getattr(value, "__name__", type(value).__name__)]

    def _enum(self, value: enum.Enum, path: str) -> Tree:
        member = value.value if isinstance(value, enum.Flag) else value.name  # Flags combine.
        return [trees.ENUM, self._class(type(value)), member]

    def _scalar(self, value: np.generic, path: str) -> Tree:
        return [trees.SCALAR, dtype_name(value.dtype), value.tobytes()]

    def _generator(self, value: Any, path: str) -> Tree:
        self._note(value, path)
        self.generators[path] = generators.state_of(value)
        return [trees.GENERATOR, generators.class_of(value)]

    def _buffers(self, value: known_types.NativeArrays, path: str) -> Tree:
        return [trees.BUFFERS, value.read()]

    def _array(self, array: np.ndarray, path: str) -> Tree:
        if not self.origin.is_complete:
            self.origin.constants.offer(path, array)
            if self.origin.constants.find(array):
                return self.read(array, path)
        self._note(array, path)
        dtype, shape, base = array.dtype, list(array.shape), array.base
        if dtype.hasobject:
            return [trees.OBJECT_ARRAY, shape, self._items(array.ravel().tolist(), path)]
        if type(base) is np.ndarray and base.flags.forc:
            offset = array.ctypes.data - base.ctypes.data
            whole = self.read(base, f"{path}.base")
            return [trees.VIEW, dtype_name(dtype), shape, list(array.strides), offset, whole]
        if array.nbytes > MAX_ARRAY_BYTES:
            return [trees.DIGEST, trees.digest(array.tobytes())]
        order = "F" if array.flags.fnc else "C"
        return [trees.ARRAY, dtype_name(dtype), shape, order, is_foreign(array), array.tobytes()]

    def _collection(self, value: Any, path: str) -> Tree:
        kind = type(value)
        if is_ignored(value):
            return [trees.IGNORED]
        if not isinstance(value, tuple | frozenset):
            self._note(value, path)
        items = self._items(items_of(value), path)
        extra = self.read(getattr(value, extra_of(value), None), f"{path}.extra")
        attributes = self._attributes(getattr(value, "__dict__", {}), value, path)
        return [trees.COLLECTION, self._class(kind), items, extra, attributes]

    def _object(self, value: Any, path: str) -> Tree:
        kind, live = type(value), attributes_of(value)
        if not self.scope.is_own(kind):
            if "__wrapped__" in live:  # A function under numba's or another library's decorator.
                return self._named(value, path)
            if known_types.defines_its_state(kind):
                return self._native(value, path)
        self._note(value, path)
        return [trees.OBJECT, self._class(kind), self._attributes(live, value, path)]

    def _native(self, value: Any, path: str) -> Tree:
        if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
            return self._named(value, path)
        try:
            parts = known_types.parts_of(value)
        except Exception:
            return self._opaque(value, path)
        if type(value) not in known_types.REBUILDABLE or isinstance(value, known_types.MUTABLE):
            self._note(value, path)
        self.has_native |= not known_types.is_known(type(value))
        return [trees.NATIVE, name_of(type(value)), self._items(parts, path)]

    def _function(self, function: types.FunctionType, path: str) -> Tree:
        self.scope.meet(function)
        if not _has_state(function):
            return [trees.NAMED, function_name(function)]
        self._note(function, path)
        return [trees.FUNCTION, function_name(function), self._items(state_of(function), path)]

    def _descriptor(self, value: Any, path: str) -> Tree:
        return [trees.NATIVE, "descriptor", self._items(functions_in(value), path)]

    def _cell(self, cell: types.CellType, path: str) -> Tree:
        self._note(cell, path)
        return [trees.CELL, self._items(content_of(cell), path)]

    def _method(self, method: Any, path: str) -> Tree:
        if not _is_bound(method):
            return self._named(method, path)
        return [trees.METHOD, method.__name__, self.read(method.__self__, f"{path}.__self__")]


@known_types.per_type
def _method_for(kind: type) -> Callable[[Reader, Any, str], Tree]:
    by_base: dict[Any, Callable[[Reader, Any, str], Tree]] = {
        enum.Enum: Reader._enum,
        np.generic: Reader._scalar,
        (type, types.ModuleType, np.dtype, np.ufunc): Reader._named,
        known_types.COLLECTIONS: Reader._collection,
        types.FunctionType: Reader._function,
        (property, staticmethod, classmethod, functools.cached_property): Reader._descriptor,
        (types.MethodType, types.BuiltinMethodType): Reader._method,
        types.CellType: Reader._cell,
        known_types.NativeArrays: Reader._buffers,
        io.IOBase: Reader._file,
    }
    if kind is np.ndarray:
        return Reader._array
    if known_types.is_ignored_type(kind):
        return Reader._ignored
    if known_types.is_opaque_type(kind):
        return Reader._opaque
    if generators.is_generator(kind):
        return Reader._generator
    other = Reader._object if known_types.is_pure_python(kind) else Reader._native
    return next((method for base, method in by_base.items() if issubclass(kind, base)), other)


def is_ignored(value: Any) -> bool:
    """Say whether a value cannot affect results: a logger, a log file, images for `render`."""
    method = _method_for(type(value))
    if method is Reader._file:
        return bool(value.closed or not value.readable())
    if type(value) in (list, tuple, dict) and value:
        items = value.values() if type(value) is dict else value
        return all(_method_for(type(item)) is Reader._ignored for item in items)
    return method is Reader._ignored


def _may_hold_state(name: str, value: Any) -> bool:
    """Say whether a class's or module's attribute is data, or a function that holds data."""
    if functions := functions_in(value):
        is_renamed = type(value) is types.FunctionType and value.__name__ != name
        return any(map(_has_state, functions)) or (is_renamed and not name.startswith("__"))
    if name.startswith("__") and name.endswith("__"):
        return False
    if isinstance(value, type):
        return value.__name__ != name
    is_compiled = isinstance(value, types.ModuleType | types.BuiltinFunctionType)
    is_member = hasattr(type(value), "__get__") and _method_for(type(value)) is not Reader._object
    return not ((is_compiled or is_member) and not _is_bound(value))


def _looks_like_a_path(value: str | pathlib.PurePath) -> bool:
    if not isinstance(value, str):
        return True
    first = value.partition(os.sep)[0]
    return first in ("", "~") or os.path.isdir(first)


def _is_bound(value: Any) -> bool:
    """Say whether `value` is a method bound to an instance, as `random.randint` is."""
    is_method = isinstance(value, types.MethodType | types.BuiltinMethodType)
    return is_method and not isinstance(value.__self__, types.ModuleType | type | None)


def _has_state(function: types.FunctionType) -> bool:
    """Say whether a function has a closure, attributes, or defaults that can change."""
    if function.__code__.co_freevars not in ((), ("__class__",)) or function.__dict__:
        return True
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    is_local = "<locals>" in function.__qualname__  # It may be made again with other defaults.
    return any(is_local or not isinstance(each, int | float | str | None) for each in defaults)


def _same_name_count(layers: list[Any], place: int) -> int:
    return sum(type(each).__name__ == type(layers[place]).__name__ for each in layers[:place])


# How a value is taken apart. The writer does the same, so that its paths equal the reader's.


def attributes_of(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", ()))
    for name in known_types.slots_of(type(value)):
        if hasattr(value, name):
            found[name] = getattr(value, name)
    return found


def items_of(collection: Any) -> list[Any]:
    """Return a dict's keys and values alternately, and a set's items sorted by their `repr`."""
    if isinstance(collection, dict):
        return [each for pair in collection.items() for each in pair]
    is_set = isinstance(collection, set | frozenset)
    return sorted(collection, key=repr) if is_set else list(collection)


def extra_of(collection: Any) -> str:
    """Name the attribute that holds a deque's or a defaultdict's only state besides its items."""
    return "maxlen" if isinstance(collection, collections.deque) else "default_factory"


def state_of(function: types.FunctionType) -> list[Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = [cell for name, cell in cells if name != "__class__"]
    return [function.__defaults__, function.__kwdefaults__, function.__dict__, *closure]


def content_of(cell: types.CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # Its variable has no value.
        return []


def is_foreign(array: np.ndarray) -> bool:
    """Say whether something other than an array owns this memory, and may read or write it."""
    return array.base is not None and array.flags.writeable


def dtype_name(dtype: np.dtype[Any]) -> str:
    return str(dtype) if dtype.names else dtype.str
