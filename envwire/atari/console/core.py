"""The console's compiled functions. Importing this module loads them, compiling on a cache miss.

`_EXPORTS` lists the Python functions that generate them. A compiled function takes the same
arguments as its generator, except that a structure is passed as its address.
"""

from __future__ import annotations

import functools

import numpy as np

from envwire.atari.console import envs, frames, interpreter, state_buffers
from envwire.atari.console.board import Console, Env, StateCopies, Steps
from envwire.native import library, sources

_EXPORTS: library.Exports = {
    frames.play: (Console, bytes, int, int),
    frames.hold: (Console, int, int, int),
    frames.show: (Console,),
    frames.draw: (Console, int),
    envs.step: (Env, bytes, int),
    envs.step_job: (Steps, int, int),
    envs.report: (Env, int, int),
    envs.publish: (Env, int, int),
    state_buffers.load_job: (StateCopies, int, int),
    state_buffers.save_job: (StateCopies, int, int),
    envs.convert_screen: (Console, np.ndarray, int, np.ndarray),
    frames.begin_stepping: (Console, int),
    interpreter.interpret: (Console, int),
}


write = functools.partial(library.write, _EXPORTS)
_functions = library.load("console", sources.fingerprint(__name__), _EXPORTS)
play, hold, show, draw, step, step_job, report, publish, load_job, save_job = _functions[:-3]
convert_screen, begin_stepping, interpret = _functions[-3:]
