"""Compiled code for what the processor reads and writes, through ALE's own table of pages."""

from __future__ import annotations

import ctypes
from ctypes import c_size_t, c_uint8
from typing import Any

from envwire.atari.ale import ale_layout
from envwire.atari.ale.ale_layout import PAGE_BYTES, PAGES
from envwire.atari.ale.fast_video import Video
from envwire.native.codegen import Array, Code, Value, Variable, members

RAM_AT = 0x80
_FETCHED_BYTES = 5  # The longest instruction, and a branch after it.
_WINDOW_PAGES = 4  # Each way. Wider windows are left less often, but take longer to find.


class Bus:
    """A write ends its instruction: it jumps to `done`, or to `resume` if ALE has had a part.

    An address is `low` if it is known to be below 256, where there are only the TIA and RAM.
    """

    byte: Value  # The latest on the bus, which shows in the unused bits of the TIA's answers.

    def __init__(self, code: Code, system: Value, done: Any, resume: Any) -> None:
        self._code, self._done, self._resume = code, done, resume
        self.system = members(system, ale_layout.System)
        self._pages = self.system.pages
        self.ram = self.page(code.value(RAM_AT)).readable
        self.cycles = Variable(code, 0)
        self._video = Video(code, self.system.tia, self.cycles)
        # Code is fetched from a window of unbroken memory: where that starts for the console and
        # for us, how many places in it can hold an instruction, and the program counter's place.
        self._window, self._memory, self._places, self._place = (Variable(code, 0) for _ in "1234")
        self._address, self._written = Variable(code, 0), Variable(code, 0)
        self._to_tia, self._to_device = code.label(), code.label()

    def page(self, address: Value) -> Any:
        number = address >> 6 & PAGES - 1
        return members(self._pages + number * ctypes.sizeof(ale_layout.Page), ale_layout.Page)

    def take_over(self) -> None:
        self.cycles.set(self.system.cycles)
        self._video.take_over()

    def hand_over(self) -> None:
        self._video.catch_up()
        self.system.cycles = self.cycles.get()

    def pc(self) -> Value:
        return self._window.get() + self._place.get() & 0xFFFF

    def go_to(self, pc: Value) -> None:
        self._place.set(pc - self._window.get())

    def skip(self, distance: Value | int) -> None:
        self._place.add(distance)

    def note_byte(self) -> None:
        """For a jump, which may land on the TIA: then the byte shows in the next opcode."""
        self.system.bus = self.byte

    def forget_code(self) -> None:
        """For when a cartridge may have switched banks."""
        self._places.set(0)

    def fetch(self, otherwise: Any) -> Value:
        """Return where the next instruction is in our memory, or jump if it is not all there."""
        code = self._code
        with code.when(~self._place.get().below(self._places.get()), False):
            pc = self.pc()
            home, memory = pc & -PAGE_BYTES, self.page(pc).readable
            code.jump_if(memory == 0, otherwise)
            before, after = (self._unbroken(home, memory, way * PAGE_BYTES) for way in (-1, 1))
            self._window.set(home + before)
            self._memory.set(memory + before)
            self._places.set(after - before + PAGE_BYTES - (_FETCHED_BYTES - 1))
            self.go_to(pc)
            code.jump_if(self._place.get() >= self._places.get(), otherwise)
        return self._memory.get() + self._place.get()

    def _unbroken(self, home: Value, memory: Value, step: int) -> Value:
        """Return the distance to the farthest page whose memory runs on from `home`'s."""
        code, reach, end = self._code, Variable(self._code, 0), self._code.label()
        for distance in range(step, step * (_WINDOW_PAGES + 1), step):
            code.jump_if(self.page(home + distance).readable != memory + distance, end)
            reach.set(distance)
        code.place(end)
        return reach.get()

    def read(self, address: Value, low: bool) -> Value:
        code, result, end = self._code, Variable(self._code, 0), self._code.label()
        base, offset = self._locate(address, low, "readable")
        with code.when(address >= RAM_AT if low else base != 0, True):
            result.set(Array(base, c_uint8)[offset])
            code.jump(end)
        self.system.cycles, self.system.bus = self.cycles.get(), self.byte
        if not low:
            with code.when((device := self.page(address).device) != self._video.address):
                result.set(
                    code.call(_method(device, ale_layout.DEVICE_READ), device, address) & 0xFF
                )
                self._forget_code_after(device)
                code.jump(end)
        result.set(self._video.read(address))
        code.place(end)
        self.byte = result.get()
        return self.byte

    def write(self, address: Value, byte: Value, low: bool) -> None:
        code, (base, offset) = self._code, self._locate(address, low, "writable")
        with code.when(address >= RAM_AT if low else base != 0):
            Array(base, c_uint8)[offset] = byte
            code.jump(self._done)
        self._address.set(address)
        self._written.set(byte)
        if not low:
            self.system.bus = self.byte
            code.jump_if(self.page(address).device != self._video.address, self._to_device)
        code.jump(self._to_tia)
        code.place(code.label())  # Nothing gets here.

    def finish(self) -> None:
        """Write the code that all writes to devices share."""
        code = self._code
        code.place(self._to_tia)
        register = self._address.get() & 0x3F
        self._video.write(register, self._written.get(), self._done, self._to_device)
        code.place(self._to_device)
        self.hand_over()
        address = self._address.get()
        device = self.page(address).device
        code.call(_method(device, ale_layout.DEVICE_WRITE), device, address, self._written.get())
        self._forget_code_after(device)
        code.jump(self._resume)

    def _locate(self, address: Value, low: bool, access: str) -> tuple[Value, Value]:
        if low:
            return self.ram, address - RAM_AT
        return getattr(self.page(address), access), address & PAGE_BYTES - 1

    def _forget_code_after(self, device: Value) -> None:
        with self._code.when((device != self.system.riot) & (device != self._video.address)):
            self.forget_code()


def _method(device: Value, place: int) -> Value:
    return Array(Array(device, c_size_t)[0], c_size_t)[place]
