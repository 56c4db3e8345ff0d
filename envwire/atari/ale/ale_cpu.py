"""Watches ALE's CPU frame by frame, or one instruction at a time, for `atari.trace`.

ALE's Python API stops only between frames. Internally, ALE plays a frame with one virtual call,
which asks its CPU to execute up to 25,000 instructions. `AleCpu` points one CPU object at a copy of
its vtable in which that method is a Python callback. Other instances of ALE are not affected.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ale_py import ALEInterface

from envwire.atari.ale import ale_layout
from envwire.atari.ale.ale_memory import AleInternals
from envwire.atari.console.machine import RAM_BYTES

_EXECUTE = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_uint32)
_VTABLE = ctypes.c_size_t * 10  # The CPU's vtable. Its last entry is `M6502Low::execute`.


class CpuState(NamedTuple):
    """What is compared between the two emulators after an instruction."""

    pc: int
    a: int
    x: int
    y: int
    sp: int
    flags: tuple[bool, ...]  # N, V, D, I, Z and C.
    cycle: int  # Since the frame began.
    ram: bytes


class AleCpu:
    """The CPU of one `ALEInterface` that has loaded `game`."""

    def __init__(self, ale: ALEInterface, game: str) -> None:
        self._internals = AleInternals(ale, game)
        self._system = ale_layout.System.from_address(self._internals.tia.system)
        self._cpu = ale_layout.Cpu.from_address(self._system.cpu)
        execute = ale_layout.symbol(ale_layout.mangled("M6502Low", "execute", "j"))
        if _VTABLE.from_address(self._cpu.vtable)[-1] != execute:
            raise ale_layout.unknown_build()
        self._execute = _EXECUTE(execute)

    def execute(self, instructions: int) -> bool:
        """Run up to `instructions`. Return False if the frame ends, or a JAM halts the CPU."""
        self._execute(self._system.cpu, instructions)
        return not self._cpu.halted

    def state(self) -> CpuState:
        cpu, system = self._cpu, self._system
        negative, overflow, _, decimal, irq_disable, nonzero, carry = cpu.flags
        flags = negative, overflow, decimal, irq_disable, not nonzero, carry
        ram = ctypes.string_at(system.pages[ale_layout.RAM_IN_PAGES], RAM_BYTES)
        return CpuState(cpu.pc, cpu.a, cpu.x, cpu.y, cpu.sp, flags, system.cycle, ram)

    @contextlib.contextmanager
    def intercepting(self, play_frame: Callable[[int], None]) -> Iterator[None]:
        """Within this context, ALE calls `play_frame(max_instructions)` to run each frame.

        `play_frame` must run the frame's instructions with `execute`.
        """

        def execute(_cpu: int, max_instructions: int) -> bool:
            play_frame(max_instructions)
            return True

        original, callback = self._cpu.vtable, _EXECUTE(execute)
        vtable = _VTABLE.from_buffer_copy(_VTABLE.from_address(original))
        vtable[-1] = ctypes.cast(callback, ctypes.c_void_p).value or 0
        self._cpu.vtable = ctypes.addressof(vtable)
        try:
            yield
        finally:
            self._cpu.vtable = original
