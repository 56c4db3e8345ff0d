"""Makes generated functions into builtins of Python.

With cold caches, ctypes takes microseconds over each call, and a step makes eight.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping
from ctypes import c_char_p, c_int, c_int64, c_uint8, c_void_p, py_object, pythonapi
from typing import Any

import numpy as np

from envwire.native import jit
from envwire.native.codegen import Body, call, export, loop, ret, switch, when
from envwire.native.memory import Array, View, stack_array
from envwire.native.values import Value

# Each function's arguments, as `export` takes them. Python passes an address as an int, or for
# `np.ndarray` and `bytes` as the object that holds the data. Nothing checks these types.
Exports = Mapping[Body, tuple[Any, ...]]
_HOLDERS = {np.ndarray: 1, bytes: 2}
_MOST_ARGUMENTS, _FASTCALL = 8, 0x80
_BYTES_DATA_AT = bytes.__basicsize__ - 1
_PYTHONS = ("PyLong_AsUnsignedLongLongMask", "PyLong_FromLongLong", "PyErr_BadArgument")


class _Target(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("to_word", "from_word", "refuse", "function")),
        ("count", c_int64),
        ("holders", c_uint8 * _MOST_ARGUMENTS),
    )


class _Method(ctypes.Structure):
    """Python's PyMethodDef."""

    _fields_ = (("name", c_char_p), ("code", c_void_p), ("flags", c_int), ("doc", c_char_p))


_methods: list[_Method] = []  # Python never copies one.
_builtin = ctypes.PYFUNCTYPE(py_object, c_void_p, py_object, c_void_p)(
    ("PyCFunction_NewEx", pythonapi)
)


def write(exports: Exports, module: Any) -> None:
    for body, kinds in exports.items():
        export(module, body, *(c_void_p if kind in _HOLDERS else kind for kind in kinds))
    export(module, _enter, c_void_p, c_void_p, int)


def load(name: str, version: bytes, exports: Exports) -> list[Callable[..., int]]:
    """Return the functions in order. They keep Python's lock, as most calls are very short."""
    address_of, functions = jit.load(name, version, functools.partial(write, exports)), []
    pythons = [ctypes.cast(getattr(pythonapi, each), c_void_p) for each in _PYTHONS]
    for body, kinds in exports.items():
        holders = tuple(_HOLDERS.get(kind, 0) for kind in kinds)
        target = _Target(*pythons, address_of(body.__name__), len(kinds), holders)
        _methods.append(_Method(body.__name__.encode(), address_of(_enter.__name__), _FASTCALL))
        functions.append(_builtin(ctypes.addressof(_methods[-1]), bytes(target), None))
    return functions


def _enter(described: Value, arguments: Value, count: Value) -> Value:
    """Call a `_Target`. It ignores the words beyond its own, as the C conventions allow."""
    target, words = (
        View(described.offset(_BYTES_DATA_AT), _Target),
        stack_array(c_int64, _MOST_ARGUMENTS),
    )
    with when(count != target.count, likely=False):
        call(target.refuse)
        ret(0)
    with loop(0, count) as index:
        given = Array(arguments, c_void_p)[index]
        for holder in switch(target.holders[index], (0, *_HOLDERS.values())):
            if holder == _HOLDERS[np.ndarray]:  # numpy's ABI puts an array's data first.
                words[index] = Array(given.offset(object.__basicsize__), c_int64)[0]
            elif holder == _HOLDERS[bytes]:
                words[index] = Array(arguments, c_int64)[index] + _BYTES_DATA_AT
            else:
                words[index] = call(target.to_word, given)
    result = call(target.function, *(words[index] for index in range(_MOST_ARGUMENTS)))
    return call(target.from_word, result)
