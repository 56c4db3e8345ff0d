"""Generates the 6507 interpreter, which runs any program one instruction at a time."""

from __future__ import annotations

from ctypes import c_uint64

from envwire.atari.console.chips import bus, cartridge
from envwire.atari.console.chips.instructions import (
    ANYWHERE,
    MODIFIES,
    OTHERS,
    READS,
    WRITES,
    Processor,
)
from envwire.atari.console.chips.opcodes import OPCODES, Access, Mode
from envwire.atari.console.machine import RAM_BYTES, Cpu
from envwire.atari.games.cartridges import BANK_BYTES, SLICE_BYTES
from envwire.native.codegen import if_else, jump_if, repeat, subroutine, switch, when
from envwire.native.memory import Array, Variables, View, constant_array, stack_array
from envwire.native.values import Bool, Int, Value, as_int, in_range, maximum, minimum, select

# The shape of `Console.visits`, the translator's profile, indexed by ROM slice and address. An
# entry is twice the number of executions, plus 1 if the interpreter has ever started at that
# address, as it does after a jump or a bank switch. For an address in the RAM, the entry's top byte
# is the opcode that last ran there.
VISITS_SHAPE, OPCODE_SHIFT = (16, 0x10000), 24

# A loop is idle if this many instructions change no register. Most short lengths divide the number.
_IDLE_PROBE = 120
_OPERATIONS = sorted({(opcode.access, opcode.name) for opcode in OPCODES})


@subroutine
def interpret(console: View, instructions: Value) -> Int:
    """Run at most `instructions` instructions, and return how many of those remain.

    The interpreter stops early when the CPU halts. It also stops after a jump or a bank switch,
    where translated code may be able to take over.
    """
    processor, cpu = _Interpreter(console), console.machine.cpu
    count = Variables(left=instructions)
    # Where the last call has only run out of instructions, translated code needs no entry point.
    was_stopped = console.stop_cycle != 1
    console.stop_cycle = cpu.halted == 0
    with repeat() as done:
        jump_if((count.left <= 0) | (console.stop_cycle == 0), done)
        with when(console.visits.address != 0, likely=False):
            _count_visit(console, processor.pc, was_stopped & (count.left == instructions))
        processor.step()
        count.left -= 1
    processor.save()
    return count.left


@subroutine
def interpret_skipping_idle_loops(console: View, instructions: Value) -> Int:
    """Like `interpret`, but skip the repetitions of a loop that only waits for an input to change.

    Inputs are constant during a frame, so such a loop lasts until the instructions run out. Games
    wait in this way for the Reset switch to be released.
    """
    machine, before = console.machine, stack_array(Cpu, 1)
    before[0], began, console.active = machine.cpu, machine.cycle, False
    count = minimum(instructions, _IDLE_PROBE)
    left = instructions - count + interpret(console, count)
    old, new = (Array(cpu.address, c_uint64).load_vector(0, 2) for cpu in (before[0], machine.cpu))
    idles = (as_int(old != new) | console.active == 0) & (left == instructions - _IDLE_PROBE)
    rounds = select(idles, left // _IDLE_PROBE, 0)
    machine.cycle += rounds * (machine.cycle - began)
    return left - rounds * _IDLE_PROBE


def _count_visit(console: View, pc: Int, is_entry: Bool) -> None:
    at = console.machine.slices[cartridge.window_of(pc)] % VISITS_SHAPE[0] * VISITS_SHAPE[1] + pc
    entry = console.visits[at] + 2 | as_int(is_entry)
    opcode = console.machine.memory[pc % RAM_BYTES] << OPCODE_SHIFT
    console.visits[at] = select(bus.is_ram(pc), opcode | entry % (1 << OPCODE_SHIFT), entry)


class _Interpreter(Processor):
    """A `Processor` that decodes each instruction, and each address, at run time."""

    def __init__(self, console: View) -> None:
        super().__init__(console)
        self._now = Variables(pc=self.cpu.pc, bus=console.bus, address=0, operand=0)
        # Most fetches come from the ROM slice that the interpreter starts in. `_direct_range` is
        # the part of that slice where reads have no side effects, so `fetch` can bypass `bus.read`.
        board, start = console.board[0], self.cpu.pc & -SLICE_BYTES
        bank, mapped = start & -BANK_BYTES, console.machine.slices[cartridge.window_of(start)]
        first = maximum(start, bank + board.plain_from)
        stop = maximum(minimum(start + SLICE_BYTES, bank + board.plain_to), first)
        self._direct_range = first, select(bus.is_cartridge(start), stop, first)
        offset = cartridge.rom_offset(mapped, start, board.bank_bit)
        self._code = Array(board.rom.at(offset - start), board.rom.kind)

    @property
    def pc(self) -> Int:
        return self._now.pc

    def save(self) -> None:
        super().save()
        self.cpu.pc, self.console.bus = self._now.pc, self._now.bus

    def step(self) -> None:
        """Generate one instruction: load the operand, do the operation, and store the result."""
        now, r, code = self._now, self.r, self.fetch()
        facts = [
            (o.cycles, o.mode, o.access, _OPERATIONS.index((o.access, o.name))) for o in OPCODES
        ]
        table = constant_array("opcodes", b"".join(map(bytes, facts)))
        cycles, mode, access, operation = (table[code * 4 + column] for column in range(4))
        r.cycle += cycles
        for each in switch(mode, set(Mode) - {Mode.IMPLIED}):
            if each in (Mode.ACCUMULATOR, Mode.IMMEDIATE):
                now.operand = r.a if each == Mode.ACCUMULATOR else self.fetch()
            else:
                now.address, _ = self.locate(Mode(each), access == Access.READ)
        in_memory = mode > Mode.IMMEDIATE
        with when(in_memory & (access != Access.WRITE)):
            now.operand = self.read(now.address)
        for each in switch(operation, range(len(_OPERATIONS))):
            match _OPERATIONS[each]:
                case Access.READ, name:
                    READS[name](self, now.operand)
                case Access.MODIFY, name:
                    now.operand = MODIFIES[name](self, now.operand)
                case Access.WRITE, name:
                    now.operand = WRITES[name](self, now.address)
                case _, name:
                    OTHERS[name](self)
        with when(access >= Access.WRITE), if_else(in_memory) as (to_memory, to_accumulator):
            with to_memory:
                self.write(now.address, now.operand)
            with to_accumulator:
                r.a = now.operand

    def fetch(self) -> Int:
        pc = self._now.pc
        self._now.pc = pc + 1 & 0xFFFF
        with if_else(in_range(pc, *self._direct_range), likely=True) as (near, far):
            with near:
                self._now.bus = self._code[pc]
            with far:
                self._now.bus = bus.read(self.console, pc, self.r.cycle, self._now.bus)
        return self._now.bus

    def read(self, address: Int, possible: range = ANYWHERE) -> Int:
        self._now.bus = bus.read(self.console, address, self.r.cycle, self._now.bus)
        return self._now.bus

    def write(
        self, address: Int, value: Int, possible: range = ANYWHERE, again: bool = False
    ) -> None:
        self._now.bus = value
        self.r.cycle = bus.write(self.console, address, value, self.r.cycle, int(again))

    def jump(self, target: Int) -> None:
        self._now.pc, self.console.stop_cycle = target, 0

    def branch(self, taken: Bool, target: Int, cycles: Int) -> None:
        self._now.pc = select(taken, target, self._now.pc)
        self.r.cycle += select(taken, cycles, 0)
