"""The console's compiled functions. Importing this module loads them, compiling on a cache miss.

`_EXPORTS` lists the Python functions that generate them. A compiled function takes the same
arguments as its generator, except that a structure is passed as its address.
"""

from __future__ import annotations

import functools

import numpy as np

from envwire.atari.console import envs, frames, interpreter, state_buffers
from envwire.atari.console.board import Console, Env, Steps
from envwire.native import library, sources

_BUFFER_ARGUMENTS = (np.ndarray, np.ndarray, np.ndarray, np.ndarray, int, np.ndarray)
_EXPORTS: library.Exports = {
    frames.play: (Console, bytes, int, int),
    frames.hold: (Console, int, int, int),
    frames.show: (Console,),
    frames.draw: (Console, int),
    envs.step: (Env, bytes, int),
    envs.step_all: (np.ndarray, int, Steps, int),
    envs.report: (Env, int, int, int),
    envs.publish: (Env, int, int, int),
    state_buffers.load_all: _BUFFER_ARGUMENTS,
    state_buffers.save_all: _BUFFER_ARGUMENTS,
    frames.begin_stepping: (Console, int),
    interpreter.interpret: (Console, int),
}


write = functools.partial(library.write, _EXPORTS)
_functions = library.load("console", sources.fingerprint(__name__), _EXPORTS)
play, hold, show, draw, step, step_all, report, publish, load_all, save_all = _functions[:-2]
begin_stepping, interpret = _functions[-2:]
