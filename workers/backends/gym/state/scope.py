"""Finds the namespaces that can hold an env's state: its wrappers, classes and modules."""

from __future__ import annotations

import dis
import functools
import importlib.machinery
import sys
import types
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from envwire.workers.backends.gym.state import generators
from envwire.workers.backends.gym.state.known_types import name_of

GLOBAL_GENERATORS = "the global generator of"
# The envs of these packages keep no state in classes or modules.
_STATELESS_PACKAGES = frozenset({"gymnasium", "gym", "pettingzoo", "shimmy", "stable_baselines3"})
# Gymnasium's wrappers that only check or draw. A snapshot fits an env with or without them.
_UNREAD_WRAPPERS = ("PassiveEnvChecker", "RecordVideo", "RenderCollection", "HumanRendering")
_LIBRARY_DEPTH = 5  # From a module through a class, a dict and a list, to the list's items.
_COMPILED_SUFFIXES = tuple(importlib.machinery.EXTENSION_SUFFIXES)


@dataclass(frozen=True, slots=True)
class Namespace:
    name: str
    attributes: Mapping[str, Any]  # The owner's own mapping, not a copy.
    owner: Any  # An env, a wrapper, a class, or a module's dict.
    is_shared: bool  # Whether the other envs of this process see it too.

    def set(self, attribute: str, value: Any) -> None:
        if isinstance(self.attributes, dict):
            self.attributes[attribute] = value
        else:
            setattr(self.owner, attribute, value)

    def delete(self, attribute: str) -> None:
        if isinstance(self.attributes, dict):
            del self.attributes[attribute]
        else:
            delattr(self.owner, attribute)


def layers_of(env: Any) -> list[Any]:
    """Return a Gymnasium or PettingZoo env's wrappers, outermost first, and the env within them."""
    layers = [env]
    while link := link_inward(layers[-1]):
        layers.append(vars(layers[-1])[link])
    return layers


def link_inward(layer: Any) -> str:
    """Name the attribute in which a wrapper holds the env that it wraps, or return ""."""
    links = (name for name in ("env", "aec_env") if name in vars(layer))
    return next((name for name in links if hasattr(type(vars(layer)[name]), "unwrapped")), "")


class Scope:
    """The namespaces of one walk over an env.

    The env's "own code" is the packages that define it and its wrappers, and any code outside
    site-packages, such as the user's scripts. Only those classes and modules are searched for
    state. Other libraries are assumed not to change.
    """

    def __init__(self, layers: list[Any]) -> None:
        self._packages = {_package(b.__module__) for each in layers for b in type(each).__mro__}
        self._known: dict[int, Namespace] = {}
        self._names: set[str] = set()
        self._found: list[Namespace] = []
        self.has_own_code = False
        self.compiled_modules: set[str] = set()  # Own extension modules, which may hide state.
        self.definitions: dict[str, Any] = {}  # Classes and functions seen by `meet`, by name.
        self._met: set[int] = set()
        self._libraries: set[str] = set()  # The other packages that the env's code refers to.

        self._add(GLOBAL_GENERATORS, found := generators.global_generators(), found)
        for layer in layers:
            self.meet(type(layer))
        for layer in layers:
            if type(layer).__name__ not in _UNREAD_WRAPPERS:
                self._add(type(layer).__name__, vars(layer), layer, is_shared=False)

    def __iter__(self) -> Iterator[Namespace]:
        """Yield each namespace, including those that `meet` adds during the iteration."""
        yield from self._found

    def is_own(self, definition: Any) -> bool:
        """Say whether a class is defined in the env's own code."""
        name = getattr(definition, "__module__", "builtins")
        file = getattr(sys.modules.get(name), "__file__", None)
        return self._is_own_module(name, file) and not _is_compiled(file)

    def belongs_to_a_library(self, value: Any) -> bool:
        """Say whether a library's globals hold `value`, such as the map of a game level."""
        return any(id(value) in _globals_of(name, len(sys.modules)) for name in self._libraries)

    def meet(self, value: Any) -> None:
        """Note a class, a function or a module, and add all namespaces that its code can reach."""
        if id(value) in self._met:
            return
        self._met.add(id(value))
        if isinstance(value, type):
            self.definitions.setdefault(name_of(value), value)
            if self.is_own(value):
                for base in value.__bases__:
                    self.meet(base)
                self._add_code(f"class {name_of(value)}", vars(value), value)
        elif isinstance(value, types.ModuleType):
            self._add_module(vars(value))
        elif isinstance(value, types.BuiltinFunctionType):
            if module := sys.modules.get(value.__module__ or ""):
                self.meet(module)
        elif self._add_module(value.__globals__):
            self.definitions.setdefault(function_name(value), value)
            for name in _imported_names(value.__code__):
                if module := sys.modules.get(name):
                    self.meet(module)

    def _add_module(self, attributes: dict[str, Any]) -> bool:
        name, file = str(attributes.get("__name__")), attributes.get("__file__")
        is_own = self._is_own_module(name, file)
        if is_own and id(attributes) not in self._known:
            if _is_compiled(file):
                self.compiled_modules.add(name)
            else:
                self._add_code(f"module {name}", attributes, attributes)
        return is_own

    def _add_code(self, name: str, attributes: Mapping[str, Any], owner: Any) -> None:
        self.has_own_code = True
        self._add(name, attributes, owner)
        for _, value in sorted(attributes.items()):
            if isinstance(value, type | types.ModuleType | types.BuiltinFunctionType):
                self.meet(value)
            for function in functions_in(value):
                self.meet(function)

    def _add(
        self, name: str, attributes: Mapping[str, Any], owner: Any, is_shared: bool = True
    ) -> None:
        while name in self._names:  # A wrapper is used twice, or cloudpickle has copied a module.
            name += "'"
        self._names.add(name)
        self._known[id(owner)] = namespace = Namespace(name, attributes, owner, is_shared)
        self._found.append(namespace)

    def _is_own_module(self, name: str, file: str | None) -> bool:
        package = _package(name)
        if package in sys.stdlib_module_names or package == "envwire":
            return False
        if file is None:  # A script, a notebook, or a part of a compiled library.
            file = getattr(sys.modules.get(package), "__file__", None) or ""
        is_own = package in self._packages or "-packages/" not in file
        if is_own and package not in _STATELESS_PACKAGES:
            return True
        self._libraries.add(package)
        return False


def functions_in(value: Any) -> list[types.FunctionType]:
    """Return the functions behind a member of a class or a module, which may be none."""
    if type(value) is types.FunctionType:
        return [value]
    if isinstance(value, property):
        return [f for each in (value.fget, value.fset) for f in functions_in(each)]
    if isinstance(value, staticmethod | classmethod):
        return functions_in(value.__func__)
    return functions_in(value.func) if isinstance(value, functools.cached_property) else []


def function_name(function: types.FunctionType) -> str:
    """Return a function's full name. Add a checksum of a lambda's code, to tell lambdas apart."""
    if function.__name__ != "<lambda>":
        return name_of(function)
    code = function.__code__
    literals = [each for each in code.co_consts if isinstance(each, int | float | str)]
    checksum = zlib.crc32(code.co_code + repr([code.co_names, literals]).encode())
    return f"{name_of(function)}:{checksum:x}"


@functools.cache
def _imported_names(code: types.CodeType) -> list[str]:
    """Return the modules that a function imports in its body, and the names imported from them."""
    names, module = [], ""
    if dis.opmap["IMPORT_NAME"] in code.co_code[::2]:
        for instruction in dis.get_instructions(code):
            if instruction.opname == "IMPORT_NAME":
                names.append(module := instruction.argval)
            elif instruction.opname == "IMPORT_FROM":
                names.append(f"{module}.{instruction.argval}")
    return names


@functools.lru_cache(maxsize=64)
def _globals_of(package: str, modules_loaded: int) -> dict[int, Any]:
    """Return what a package's modules and classes hold, by id.

    `modules_loaded` is only part of the cache key, so that a new import invalidates the entry.
    """
    modules = [each for name, each in list(sys.modules.items()) if _package(name) == package]
    found: dict[int, Any] = {}
    level: list[Any] = [getattr(each, "__dict__", None) for each in modules]
    for _ in range(_LIBRARY_DEPTH):
        new = {id(each): each for each in level if id(each) not in found}
        found |= new
        level = [item for each in new.values() for item in _held_by(each, package)]
    return found


def _held_by(value: Any, package: str) -> Iterable[Any]:
    if issubclass(type(value), type):
        return vars(value).values() if _package(name_of(value)) == package else ()
    if type(value) is dict:
        return value.values()
    return value if type(value) in (list, tuple) else ()


def _is_compiled(file: str | None) -> bool:
    return file is not None and file.endswith(_COMPILED_SUFFIXES)


def _package(module: str) -> str:
    return str(module).partition(".")[0]
