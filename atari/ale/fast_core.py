"""Makes a loaded ALE run its console with our compiled processor and video chip.

They change no byte, only the time that a frame takes. ALE runs by itself where they cannot be had.
"""

from __future__ import annotations

import ctypes
import functools
import logging
import platform
from pathlib import Path
from typing import Any

from envwire.atari.ale import ale_layout
from envwire.atari.ale.ale_layout import PAGES
from envwire.native.settings import may_compile

log = logging.getLogger("envwire.workers")

_GENERATORS = ("fast_bus.py", "fast_cpu.py", "fast_drawing.py", "fast_video.py")
# These load only to compile. The layout is read now, as imported: an upgrade may come between.
_LAYOUT = Path(ale_layout.__file__).read_bytes()
_RTTI_WORDS = 2  # What precedes the methods in their table.


def install(tia: Any) -> bool:
    """Speed up the console of this `ale_layout.Tia`, and say whether that was possible."""
    system = ale_layout.System.from_address(tia.system)
    cpu = ale_layout.Cpu.from_address(system.cpu)
    pages = (ale_layout.Page * PAGES).from_address(system.pages)
    # A cartridge that watches every fetch, as Robot Tank's does, leaves us no instruction to run.
    usual = (
        cpu.methods == ale_layout.methods_of("M6502Low")
        and (tia.left_margin, tia.width) == (0, 160)
        and all(pages[number].device == system.tia for number in (0, 1, 4, 5))
        and any(page.readable for page in pages[PAGES // 2 :])
    )
    if methods := usual and may_compile() and _methods():
        cpu.methods = methods
    return bool(methods)


@functools.cache
def _methods() -> int:
    """Return a copy of the processor's table of methods, with our `execute`; 0 if we have none."""
    if platform.machine() != "x86_64":  # Where the tests have compared it with ALE.
        return 0
    try:
        from envwire.native import jit

        sources = [Path(__file__).with_name(name).read_bytes() for name in _GENERATORS]
        execute = jit.load("execute", _write, [_LAYOUT, *sources], ale_layout.symbol)
    except Exception as error:  # llvmlite may be missing, too new, or forbidden to map code.
        log.warning("Games run at half speed, because llvmlite cannot be used: %r", error)
        return 0
    table, word = ctypes.c_size_t * (_RTTI_WORDS + ale_layout.CPU_METHODS), 8
    ours = table.from_buffer_copy(
        table.from_address(ale_layout.methods_of("M6502Low") - _RTTI_WORDS * word)
    )
    ours[_RTTI_WORDS + ale_layout.CPU_EXECUTE] = execute
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(ours))  # ALE's destructors may run last of all.
    return ctypes.addressof(ours) + _RTTI_WORDS * word


def _write(module: Any) -> None:
    from envwire.atari.ale.fast_cpu import write_execute

    write_execute(module)
