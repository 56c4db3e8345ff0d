"""Generates a ROM's translation: the functions `run(console)` and `rules(console)`, in native code.

`run` returns when the frame ends, when `Board.cutoff` is near, or when it reaches an address that
was not translated. The interpreter then continues. For speed, the code counts no instructions. It
compares the cycle with `Console.stop_cycle` only at the heads of loops, after an access that may
have ended the frame or switched banks, and at least every `_UNCHECKED_CYCLES`.
"""

from __future__ import annotations

import collections
from typing import Any

from envwire.atari.console import scoring
from envwire.atari.console.board import Board, Console
from envwire.atari.console.chips import cartridge
from envwire.atari.console.chips.instructions import MODIFIES, OTHERS, READS, WRITES
from envwire.atari.console.chips.opcodes import BRANCHES, JUMPS, Access, Mode
from envwire.atari.console.machine import LINE_CYCLES, RAM_BYTES
from envwire.atari.console.translator import wait_loops
from envwire.atari.console.translator.accesses import StaticBusProcessor
from envwire.atari.console.translator.discovery import Instruction, Region
from envwire.native.codegen import (
    Label,
    export,
    jump,
    jump_if,
    jump_to_case,
    new_label,
    place_label,
    repeat,
    subroutine,
    switch,
    when,
)
from envwire.native.memory import Variables, View
from envwire.native.values import Bool, Int, in_range

_UNCHECKED_CYCLES = 8 * LINE_CYCLES  # The most cycles between two checks of `stop_cycle`.
_LONGEST_INSTRUCTION = 8 + LINE_CYCLES  # In cycles, including a wait for WSYNC.
# The ranges of the stack pointer in which these instructions touch only RAM. Outside of them, the
# interpreter runs the instruction.
_STACK_IN_RAM = {
    "JSR": (0x81, 0x100),
    "RTS": (0x80, 0xFE),
    "BRK": (0x82, 0x100),
    "RTI": (0x80, 0xFD),
}


def write(module: Any, board: Board, regions: list[Region], hot: int) -> None:
    """Generate `run` in an LLVM module, with one subroutine for each region.

    An instruction that ran at least `hot` times in the profile is optimized for speed, and the
    others for size.
    """

    @subroutine
    def run_region(console: View, *, number: int) -> None:
        _RegionWriter(console, board, regions[number], hot).write_all()

    # Maps 4 * slice + window to the index of the region that runs when that slice is in that
    # window. `chips.cartridge` explains slices and windows, and `discovery` regions.
    numbers = {
        region.slices[window] * 4 + window: number  # type: ignore[operator]
        for number, region in enumerate(regions)
        for window in region.windows
    }

    def run(console: View) -> None:
        machine = console.machine
        with repeat() as done:
            jump_if(machine.cpu.halted != 0, done)
            console.stop_cycle = board.cutoff - _UNCHECKED_CYCLES
            window = cartridge.window_of(machine.cpu.pc)
            for key in switch(machine.slices[window] * 4 + window, numbers):
                run_region(console, number=numbers[key])
            jump_if(console.stop_cycle != 0, done)  # 0 means a switch of region, or a halt.

    def rules(console: View) -> None:
        scoring.apply_known_rules(console, board)

    export(module, run, Console)
    export(module, rules, Console)


class _RegionWriter(StaticBusProcessor):
    """Generates the subroutine of one region, instruction by instruction in address order."""

    def __init__(self, console: View, board: Board, region: Region, hot: int) -> None:
        super().__init__(console, board, region)
        self._hot_visits = hot
        self._out = Variables(pc=self.cpu.pc)
        self._dispatch, self._exit = new_label(), new_label()
        self._return: tuple[Label, Instruction] | None = None
        self._ordered = [region.instructions[at] for at in sorted(region.instructions)]
        # `_loops` holds the first address of each loop, which is the target of a backward jump.
        targets, self._loops = set(region.entries), set()
        for this, after in zip(self._ordered, [*self._ordered[1:], None], strict=True):
            next_is_elsewhere = after is None or after.address != this.following
            for target in (this.target, this.following if next_is_elsewhere else None):
                if target in region.instructions:
                    targets.add(target)
                    if target <= this.address:
                        self._loops.add(target)
        self._labels = {target: new_label() for target in sorted(targets)}
        # For each address, the most cycles that may have passed since `stop_cycle` was checked.
        self._unchecked: dict[int, int] = collections.defaultdict(int)
        self._spent = 0  # That count of cycles, for the instruction that is being generated.

    def write_all(self) -> None:
        """Generate a dispatch on the program counter, then all the instructions, then the exit."""
        place_label(self._dispatch)
        jump_if(self._must_stop(), self._exit, likely=False)
        entries = {at: self._labels[at] for at in sorted(self.region.entries)}
        jump_to_case(self._out.pc, entries, self._exit)
        for before, instruction in zip([None, *self._ordered], self._ordered, strict=False):
            self._previous = None if instruction.address in self._labels else before
            self._write_instruction(instruction)
        if self._return is not None:  # RTS takes much code, so the region has one shared copy.
            place_label(self._return[0])
            self._write_operation(self._return[1])
        place_label(self._exit)
        self.cpu.pc = self._out.pc
        self.save()

    def fetch(self) -> Int:
        this = self._this
        self.last_byte = this.code[self._fetched]
        if this.in_ram and self._fetched:
            self.last_byte = self.console.machine.memory[(this.address + self._fetched) % RAM_BYTES]
        self._fetched += 1
        self.pc = self._this.address + self._fetched & 0xFFFF
        return self.last_byte

    def jump(self, target: Int) -> None:
        # Only these targets were considered when the loops were found. Any other, such as BRK's,
        # needs the check of `stop_cycle` in the dispatch.
        is_planned = isinstance(target, int) and target in (self._this.target, self._this.following)
        if is_planned and target in self._labels:
            if self.may_stop:
                self._exit_if(self._must_stop(), target)
            self._record_unchecked_cycles(target)
            return jump(self._labels[target])
        self._out.pc, self.console.bus = target, self.last_byte
        if self.board.sliced:  # The target may be in another window, and so in another region.
            window = cartridge.window_of(target)
            with when(window != self.region.windows[0]):
                self.console.stop_cycle = 0
        return jump(self._dispatch)

    def branch(self, taken: Bool, target: Int, cycles: Int) -> None:
        with when(taken):
            if self._previous and self._previous.address == self._this.target:
                wait_loops.skip(self, self._previous, self._this, cycles)
            self.r.cycle += cycles
            self.jump(target)

    def _write_instruction(self, this: Instruction) -> None:
        """Generate one instruction, with its label, its checks and the step to the next."""
        address, name = this.address, this.opcode.name
        if address in self._labels:
            place_label(self._labels[address])
        self._spent = self._unchecked[address]
        if address in self._loops or self._spent + _LONGEST_INSTRUCTION > _UNCHECKED_CYCLES:
            self._exit_if(self._must_stop(), address)
            self._spent = 0
        if this.in_ram:
            self._exit_if(self.console.machine.memory[address % RAM_BYTES] != this.code[0], address)
        if name in _STACK_IN_RAM:
            self._exit_if(~in_range(self.cpu.sp, *_STACK_IN_RAM[name]), address)
        if name == "RTS":
            self._return = self._return or (new_label(), this)
            return jump(self._return[0])
        self._write_operation(this)
        if name in JUMPS:
            return None
        if this.following in self._labels or this.following not in self.region.instructions:
            return self.jump(this.following)
        if self.may_stop:
            self._exit_if(self._must_stop(), this.following)
        return self._record_unchecked_cycles(this.following)

    def _write_operation(self, this: Instruction) -> None:
        """Generate the instruction's own effect."""
        name, mode, access, cycles, _ = this.opcode
        self._this, self._fetched, self.hot = this, 0, this.visits >= self._hot_visits
        self.may_stop = self.may_wait = False
        self.fetch()
        self.r.cycle += cycles
        if name in _STACK_IN_RAM:
            with self.stack_in_ram():
                OTHERS[name](self)
        elif access == Access.NONE:
            OTHERS[name](self)
        elif mode == Mode.IMMEDIATE:
            READS[name](self, self.fetch())
        elif mode == Mode.ACCUMULATOR:
            self.r.a = MODIFIES[name](self, self.r.a)
        else:
            address, possible = self.locate(mode, access == Access.READ)
            if access == Access.READ:
                READS[name](self, self.read(address, possible))
            elif access == Access.WRITE:
                self.write(address, WRITES[name](self, address), possible)
            else:
                self.write(address, MODIFIES[name](self, self.read(address, possible)), possible)

    def _record_unchecked_cycles(self, target: int) -> None:
        """Record how many unchecked cycles may have passed on reaching `target` from here."""
        cycles = self._this.opcode.cycles + 1 + (self._this.opcode.name in BRANCHES)
        spent = self._spent + cycles + LINE_CYCLES * self.may_wait
        self._unchecked[target] = max(self._unchecked[target], spent)

    def _must_stop(self) -> Bool:
        return self.r.cycle >= self.console.stop_cycle

    def _exit_if(self, truth: Bool, address: int) -> None:
        """Return from the region if the condition holds, with `address` as the program counter."""
        self._out.pc = address
        jump_if(truth, self._exit, likely=False)
