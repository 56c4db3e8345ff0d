"""Makes an env's live objects match stored trees, as far as it can.

A live object of the right type and shape is changed in place, since native code may refer to it.
But an object among another library's globals is never changed. A value that cannot be written is
left unchanged. The caller detects such values by reading the env again.

A tree may come from an untrusted file, so the writer never imports a module or calls a constructor
that the tree names. It makes only plain data, and bare instances of classes that the env already
uses.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import inspect
import re
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from envwire.workers.backends.gym.state import generators, known_types, reader, trees
from envwire.workers.backends.gym.state.known_types import name_of
from envwire.workers.backends.gym.state.reader import Attributes, Reader
from envwire.workers.backends.gym.state.scope import function_name, functions_in
from envwire.workers.backends.gym.state.trees import Tree

_ABSENT: Any = object()  # Stands for the live value where there is none.
_ALWAYS_KNOWN: dict[str, Any] = {
    name_of(kind): kind
    for kind in (
        *known_types.COLLECTIONS,
        *known_types.REBUILDABLE,
        *(collections.OrderedDict, collections.defaultdict, collections.Counter),
        *(types.SimpleNamespace, int, float, str, bool),
    )
}


class _UnwritableError(Exception):
    """No live object fits this tree, and none can be made for it."""


class Writer:
    """Writes to the env that `live` has just read.

    Unless `may_set` allows every attribute, a tree can refer neither to the objects in other
    attributes nor to the env's code. Such a reference would let a client read forbidden
    objects through `get_attr`, or make the env call a function of the client's choice.
    """

    def __init__(self, live: Reader, may_set: Callable[[str], bool]) -> None:
        self._live, self._origin, self._may_set = live, live.origin, may_set
        self._may_set_all = may_set("")  # True only if every name is allowed.
        self._definitions = _ALWAYS_KNOWN | live.scope.definitions
        self._objects = dict(live.objects)  # By path, as aliases need them.
        # The ids of the live objects that are already in use. A live object may be reused for only
        # one stored object.
        self._taken = {id(each.owner) for each in live.namespaces.values()}

    def write_attributes(self, saved: Attributes, may_write: Callable[[str, bytes], bool]) -> None:
        """Write each saved attribute for which `may_write(name, packed_tree)` is true."""
        for name, namespace in self._live.namespaces.items():
            stored = saved.get(name, {})
            for attribute in (key for key in sorted(stored) if may_write(key, stored[key])):
                old = namespace.attributes.get(attribute, _ABSENT)
                if stored[attribute] != trees.PACKED_DELETED:
                    tree = trees.unpack(stored[attribute])
                    if (new := self._try(tree, old, f"{name}.{attribute}")) is not old:
                        namespace.set(attribute, new)
                elif old is not _ABSENT:
                    namespace.delete(attribute)
            for attribute in added_since(saved, self._live, name):
                is_new = attribute not in self._origin.present[name]
                if is_new and may_write(attribute, trees.PACKED_DELETED):
                    namespace.delete(attribute)

    def write_generators(self, states: dict[str, bytes]) -> None:
        for path, state in states.items():
            if generators.is_generator(type(generator := self._objects.get(path))):
                with contextlib.suppress(Exception):  # The live generator may have another type.
                    generators.set_state(generator, state)

    def _try(self, tree: Tree, old: Any, path: str) -> Any:
        """Like `_write`, but return `old` if the tree cannot be written."""
        try:
            return self._write(tree, old, path)
        except Exception:
            return old

    def _write(self, tree: Tree, old: Any, path: str) -> Any:
        """Return the value that the tree describes, reusing the live value `old` if possible."""
        if old is not _ABSENT and reader.is_ignored(old):
            return old
        if type(tree) is not list:
            return old if type(old) is type(tree) and trees.pack(old) == trees.pack(tree) else tree
        write = _METHODS[tree[0]]
        if tree[0] not in _IN_PLACE or not self._must_not_change(old, tree):
            return write(self, old, path, *tree[1:])
        equals_only_itself = inspect.getattr_static(old, "__eq__") is object.__eq__
        if equals_only_itself or (new := write(self, _ABSENT, path, *tree[1:])) is _ABSENT:
            raise _UnwritableError
        return new

    def _must_not_change(self, old: Any, tree: Tree) -> bool:
        live = self._live.trees.get(id(old), tree)
        return live != tree and self._live.scope.belongs_to_a_library(old)

    def _check_reference(self, path: str) -> None:
        """Refuse a reference to an object within an attribute that may not be set."""
        if not self._may_set_all:
            starts = (f"{name}." for name in self._live.namespaces)
            rests = (path.removeprefix(start) for start in starts if path.startswith(start))
            if not any(self._may_set(re.split(r"[.\[]", rest)[0]) for rest in rests):
                raise _UnwritableError

    def _items(self, items: list[Tree], old: list[Any], path: str) -> list[Any]:
        """Write each item. Raises _UnwritableError if one has no live value and cannot be made."""
        old = old + [_ABSENT] * (len(items) - len(old))
        new = [self._try(item, old[at], f"{path}[{at}]") for at, item in enumerate(items)]
        if any(each is _ABSENT for each in new):
            raise _UnwritableError
        return new

    def _take(self, old: Any, fits: bool, path: str, make: Callable[[], Any]) -> Any:
        """Reuse `old` if it `fits`, is not yet taken and is not a constant. Else call `make`."""
        is_free = id(old) not in self._taken and not self._origin.constants.find(old)
        self._objects[path] = value = old if fits and is_free else make()
        self._taken.add(id(value))
        return value

    def _set_attributes(self, value: Any, stored: dict[str, Tree], path: str) -> None:
        old = reader.attributes_of(value)
        new = {
            name: self._try(tree, old.get(name, _ABSENT), f"{path}.{name}")
            for name, tree in stored.items()
        }
        new = {name: each for name, each in new.items() if each is not _ABSENT}
        if not old and len(new) < len(stored):  # A new object needs all its attributes.
            raise _UnwritableError
        slots = known_types.slots_of(type(value))
        for name in (name for name in old.keys() - new.keys() if not reader.is_ignored(old[name])):
            object.__delattr__(value, name) if name in slots else vars(value).pop(name)
        for name, each in new.items():
            object.__setattr__(value, name, each) if name in slots else vars(value).update(
                {name: each}
            )

    # One method for each tag.

    def _keep(self, old: Any, path: str, *_: Any) -> Any:
        return old

    def _alias(self, old: Any, path: str, first: str) -> Any:
        self._check_reference(first)
        return self._objects[first]

    def _file_path(self, old: Any, path: str) -> Any:
        return self._origin.file_paths[path]

    def _constant(self, old: Any, path: str, *place: Any) -> Any:
        self._check_reference(place[0])
        return self._origin.constants.part(*place)

    def _named(self, old: Any, path: str, name: str) -> Any:
        if type(old) is types.FunctionType and function_name(old) == name:
            return old
        if isinstance(old, type) and name_of(old) == name:
            return old
        known = self._definitions if self._may_set_all else _ALWAYS_KNOWN
        return np.dtype(name[6:]) if name.startswith("dtype:") else known[name]

    def _enum(self, old: Any, path: str, name: str, member: str | int) -> Any:
        kind = self._definitions[name]
        return kind(member) if issubclass(kind, enum.Flag) else kind.__members__[member]

    def _scalar(self, old: Any, path: str, dtype: str, content: bytes) -> Any:
        return np.frombuffer(content, _dtype(dtype, old))[0]

    def _generator(self, old: Any, path: str, kind: str) -> Any:
        fits = generators.is_generator(type(old)) and generators.class_of(old) == kind
        return self._take(old, fits, path, lambda: generators.new(kind))

    def _buffers(self, old: Any, path: str, content: bytes) -> Any:
        old.write(content)
        return old

    def _array(
        self,
        old: Any,
        path: str,
        dtype: str,
        shape: list[int],
        order: Any,
        foreign: bool,
        data: bytes,
    ) -> Any:
        stored = np.frombuffer(data, _dtype(dtype, old)).reshape(shape)
        fits = type(old) is np.ndarray and (old.dtype, old.shape) == (stored.dtype, stored.shape)
        fits = fits and (old.flags.fnc, reader.is_foreign(old)) == (order == "F", foreign)
        fits = fits and type(old.base) is not np.ndarray
        is_equal = fits and old.tobytes() == data
        if foreign and not fits:
            raise _UnwritableError
        fits = is_equal or (fits and old.flags.writeable)
        array = self._take(old, fits, path, lambda: stored.copy(order))
        if array is old and not is_equal:
            array[...] = stored
        return array

    def _view(
        self, old: Any, path: str, dtype: str, shape: Any, strides: Any, offset: int, whole: Tree
    ) -> Any:
        base = self._write(whole, getattr(old, "base", _ABSENT), f"{path}.base")
        if type(base) is not np.ndarray or base.dtype.hasobject:
            raise _UnwritableError
        view = np.ndarray(shape, _dtype(dtype, old), base.ravel("K"), offset, strides)
        fits = type(old) is np.ndarray and old.__array_interface__ == view.__array_interface__
        return self._take(old, fits, path, lambda: view)

    def _object_array(self, old: Any, path: str, shape: list[int], items: list[Tree]) -> Any:
        fits = type(old) is np.ndarray and (old.dtype, list(old.shape)) == (object, shape)
        array = self._take(
            old, fits, path, lambda: np.empty(len(items), object).reshape(shape).copy()
        )
        new = self._items(items, array.ravel().tolist() if array is old else [], path)
        for index, item in zip(np.ndindex(array.shape), new, strict=True):
            array[index] = item
        return array

    def _collection(
        self, old: Any, path: str, name: str, items: list[Tree], extra: Tree, attributes: Any
    ) -> Any:
        fits = name_of(type(old)) == name
        kind: Any = type(old) if fits else self._definitions[name]
        base: Any = next(each for each in kind.__mro__ if each in _COLLECTION_BASES)
        old_items = reader.items_of(old) if fits else []
        if base in (tuple, frozenset):
            new = self._items(items, old_items, path)
            is_same = fits and [*map(id, new)] == [*map(id, old_items)]
            return old if is_same else base.__new__(kind, new)
        if base is collections.deque:
            fits = fits and old.maxlen == extra
        value = self._take(old, fits, path, lambda: base.__new__(kind))
        if value is not old and base is collections.deque:
            base.__init__(value, (), extra)
        new = self._items(items, old_items if value is old else [], path)
        if base is not set or set(new) != value:  # A set that is equal keeps its order.
            base.clear(value)
            _fill(base, value, new)
        if base is collections.defaultdict:
            value.default_factory = self._write(extra, value.default_factory, f"{path}.extra")
        self._set_attributes(value, attributes, path)
        return value

    def _object(self, old: Any, path: str, name: str, attributes: dict[str, Tree]) -> Any:
        def make() -> Any:
            kind = self._definitions[name]
            if hasattr(kind, "__del__") or not known_types.is_pure_python(kind):
                raise _UnwritableError
            return kind() if kind is types.SimpleNamespace else object.__new__(kind)

        value = self._take(old, name_of(type(old)) == name, path, make)
        self._set_attributes(value, attributes, path)
        return value

    def _native(self, old: Any, path: str, name: str, parts: list[Tree]) -> Any:
        if name == "descriptor":
            self._items(parts, functions_in(old), path)
        elif (kind := _ALWAYS_KNOWN.get(name)) in known_types.REBUILDABLE:
            self._objects[path] = old = kind(*self._items(parts, [], path)[0])
        elif name_of(type(old)) == name and id(old) not in self._taken:
            self._take(old, True, path, lambda: old)
            self._items(parts, known_types.parts_of(old), path)
        return old

    def _function(self, old: Any, path: str, name: str, parts: list[Tree]) -> Any:
        """Set the defaults, attributes and closure of an existing function. Never makes one."""
        function = self._objects[path] = self._named(old, path, name)
        defaults, keyword_defaults, *_ = self._items(parts, reader.state_of(function), path)
        function.__defaults__, function.__kwdefaults__ = defaults, keyword_defaults
        return function

    def _cell(self, cell: Any, path: str, content: list[Tree]) -> Any:
        self._objects[path] = cell
        for each in self._items(content, reader.content_of(cell), path):
            cell.cell_contents = each
        return cell

    def _method(self, old: Any, path: str, name: str, bound_to: Tree) -> Any:
        owner = self._write(bound_to, getattr(old, "__self__", _ABSENT), f"{path}.__self__")
        if getattr(old, "__self__", _ABSENT) is owner and old.__name__ == name:
            return old
        method = inspect.getattr_static(owner, name)  # `getattr` would run a property.
        if not (self._may_set_all and isinstance(method, types.FunctionType | classmethod)):
            raise _UnwritableError
        return getattr(owner, name)


_METHODS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys([trees.IGNORED, trees.OPAQUE, trees.DIGEST], Writer._keep),
    trees.ALIAS: Writer._alias,
    trees.PATH: Writer._file_path,
    trees.CONSTANT: Writer._constant,
    trees.NAMED: Writer._named,
    trees.ENUM: Writer._enum,
    trees.SCALAR: Writer._scalar,
    trees.GENERATOR: Writer._generator,
    trees.BUFFERS: Writer._buffers,
    trees.ARRAY: Writer._array,
    trees.VIEW: Writer._view,
    trees.OBJECT_ARRAY: Writer._object_array,
    trees.COLLECTION: Writer._collection,
    trees.OBJECT: Writer._object,
    trees.NATIVE: Writer._native,
    trees.FUNCTION: Writer._function,
    trees.CELL: Writer._cell,
    trees.METHOD: Writer._method,
}
_IN_PLACE = (trees.ARRAY, trees.OBJECT_ARRAY, trees.COLLECTION, trees.OBJECT, trees.NATIVE)
_COLLECTION_BASES: tuple[Any, ...] = (
    *known_types.COLLECTIONS,
    *(collections.OrderedDict, collections.defaultdict),
)


def added_since(saved: Attributes, live: Reader, namespace: str) -> list[str]:
    """Name the attributes that the live env has gained since it was made, and `saved` lacks."""
    known = live.origin.described[namespace] | saved.get(namespace, {}).keys()
    found = live.attributes.get(namespace, {})
    return [name for name in found if name not in known and found[name] != trees.PACKED_IGNORED]


def _fill(base: Any, collection: Any, items: list[Any]) -> None:
    """Add the items with the built-in type's own methods, bypassing a subclass's overrides."""
    if issubclass(base, dict):
        for key, item in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(collection, key, item)
    else:
        (base.update if base is set else base.extend)(collection, items)


def _dtype(name: str, old: Any) -> np.dtype[Any]:
    """Return the named dtype. A structured dtype is not parsed, but taken from `old`.

    Object dtypes are refused, because the stored bytes would be used as pointers.
    """
    dtype: np.dtype[Any] = old.dtype if name.startswith(("[", "{")) else np.dtype(name)
    if dtype.hasobject or reader.dtype_name(dtype) != name:
        raise _UnwritableError
    return dtype
