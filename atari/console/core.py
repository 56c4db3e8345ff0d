"""The console's compiled code. Importing this module loads it, or compiles it on first use."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import c_int64, c_void_p
from pathlib import Path
from typing import Any

from envwire.atari.console import envs, frames
from envwire.atari.console.board import Console, Env
from envwire.native import jit
from envwire.native.codegen import export

_FOLDER = Path(__file__).parent
VERSION = jit.fingerprint(
    _FOLDER, _FOLDER / "chips", _FOLDER.parent / "pixels", _FOLDER.parent / "games"
)
_EXPORTS: dict[Callable[..., Any], tuple[Any, ...]] = {
    frames.play: (Console, c_void_p, int, int),
    frames.hold: (Console, int, int, int),
    frames.show: (Console,),
    frames.draw: (Console, int),
    envs.step: (Env, c_void_p, int),
    envs.step_all: (c_void_p, c_void_p, int, c_void_p, c_void_p),
    envs.report: (Env, int, int, int),
    envs.publish: (Env, int, int, int),
}


def write(module: Any) -> None:
    for body, arguments in _EXPORTS.items():
        export(module, body, *arguments)


_library = jit.load("console", VERSION, write)
# A structure is passed by its address. They keep Python's lock: most calls are very short.
play, hold, show, draw, step, step_all, report, publish = (
    ctypes.PYFUNCTYPE(c_int64, *(c_int64 if kind is int else c_void_p for kind in kinds))(
        _library(body.__name__)
    )
    for body, kinds in _EXPORTS.items()
)
