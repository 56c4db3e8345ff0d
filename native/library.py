"""Python's side of generated functions."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping
from ctypes import c_int64, c_void_p
from typing import Any

import numpy as np

from envwire.native import jit
from envwire.native.codegen import Body, export

Exports = Mapping[Body, tuple[Any, ...]]  # Each function's arguments, as `export` takes them.
_PASSED_AS = {int: c_int64, np.ndarray: ctypes.py_object}


def write(exports: Exports, module: Any) -> None:
    for body, arguments in exports.items():
        export(module, body, *arguments)


def load(name: str, version: bytes, exports: Exports) -> list[Callable[..., int]]:
    """Return the functions in order. They keep Python's lock, as most calls are very short."""
    address_of = jit.load(name, version, functools.partial(write, exports))
    return [
        ctypes.PYFUNCTYPE(c_int64, *(_PASSED_AS.get(kind, c_void_p) for kind in kinds))(
            address_of(body.__name__)
        )
        for body, kinds in exports.items()
    ]
