"""Makes generated functions callable from Python, as builtins like those of a C extension.

ctypes would be simpler, but too slow for the `single` benchmark. With six arguments, a call takes
0.1 µs as a builtin, and 1.3 µs through ctypes even if arrays are passed as raw objects. A step
makes at least eight calls, so ctypes would add 10 µs to the 60 µs of a step of one Atari env.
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

# Maps each code generator to the types of its parameters. For `int`, `c_void_p` or a ctypes
# structure, Python passes an int (the structure's address). For `np.ndarray` or `bytes` it passes
# the object, and the generated code receives a pointer to its data. Only the number of arguments
# is checked: an argument of the wrong type can crash the process.
Exports = Mapping[Body, tuple[Any, ...]]

# How `_trampoline`, the C entry point that all the builtins share, converts an argument.
_AS_INT, _AS_ARRAY, _AS_BYTES = range(3)
_BUFFER_TYPES = {np.ndarray: _AS_ARRAY, bytes: _AS_BYTES}
_MAX_ARGUMENTS, _METH_FASTCALL = 8, 0x80
_BYTES_DATA_OFFSET = bytes.__basicsize__ - 1  # Where a `bytes` object's content begins.
_C_API = ("PyLong_AsUnsignedLongLongMask", "PyLong_FromLongLong", "PyErr_BadArgument")


class _Target(ctypes.Structure):
    """One builtin's data: the `_C_API` functions, the callee, and how to convert its arguments."""

    _fields_ = (
        *((name, c_void_p) for name in ("unbox_int", "box_int", "raise_type_error", "function")),
        ("count", c_int64),
        ("conversions", c_uint8 * _MAX_ARGUMENTS),
    )


class _PyMethodDef(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("code", c_void_p), ("flags", c_int), ("doc", c_char_p))


_methods: list[_PyMethodDef] = []  # A builtin points at its PyMethodDef, which must stay alive.
_new_builtin = ctypes.PYFUNCTYPE(py_object, c_void_p, py_object, c_void_p)(
    ("PyCFunction_NewEx", pythonapi)
)


def write(exports: Exports, module: Any) -> None:
    """Emit the exported functions and the trampoline into an llvmlite module."""
    for body, kinds in exports.items():
        export(module, body, *(c_void_p if kind in _BUFFER_TYPES else kind for kind in kinds))
    export(module, _trampoline, c_void_p, c_void_p, int)


def load(name: str, version: bytes, exports: Exports) -> list[Callable[..., int]]:
    """Compile the functions, or load them from the cache, and return them in the same order.

    They hold the GIL while they run, since most calls are too short to be worth releasing it.
    """
    find = jit.link(jit.object_file(name, version, functools.partial(write, exports)))
    c_api = [ctypes.cast(getattr(pythonapi, each), c_void_p) for each in _C_API]
    trampoline, functions = find(_trampoline.__name__), []
    for body, kinds in exports.items():
        conversions = tuple(_BUFFER_TYPES.get(kind, _AS_INT) for kind in kinds)
        target = _Target(*c_api, find(body.__name__), len(kinds), conversions)
        _methods.append(_PyMethodDef(body.__name__.encode(), trampoline, _METH_FASTCALL))
        functions.append(_new_builtin(ctypes.addressof(_methods[-1]), bytes(target), None))
    return functions


def address_of(function: Callable[..., int]) -> int:
    """Return the address of the generated code behind a function that `load` returned."""
    return int(_Target.from_buffer_copy(function.__self__).function)  # type: ignore[attr-defined]


def without_gil(function: Callable[..., int]) -> Callable[[int, int], None]:
    """Return a form of a function from `load` that releases the GIL. It takes two ints."""
    return ctypes.CFUNCTYPE(None, c_int64, c_int64)(address_of(function))


def _trampoline(self: Value, arguments: Value, count: Value) -> Value:
    """Emit the C body of every builtin: unbox the arguments, call the target, box its result.

    `self` is the `bytes` object that `load` bound to the builtin, and holds a `_Target`.
    """
    target = View(self.offset(_BYTES_DATA_OFFSET), _Target)
    words = stack_array(c_int64, _MAX_ARGUMENTS)
    with when(count != target.count, likely=False):
        call(target.raise_type_error)
        ret(0)
    with loop(0, count) as index:
        argument = Array(arguments, c_void_p)[index]
        for conversion in switch(target.conversions[index], (_AS_INT, _AS_ARRAY, _AS_BYTES)):
            if conversion == _AS_ARRAY:  # In numpy's ABI, the data pointer follows the header.
                words[index] = Array(argument.offset(object.__basicsize__), c_int64)[0]
            elif conversion == _AS_BYTES:
                words[index] = Array(arguments, c_int64)[index] + _BYTES_DATA_OFFSET
            else:
                words[index] = call(target.unbox_int, argument)
    # The C calling conventions let a callee ignore surplus arguments, so we always pass them all.
    result = call(target.function, *(words[index] for index in range(_MAX_ARGUMENTS)))
    return call(target.box_int, result)
