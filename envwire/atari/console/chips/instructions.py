"""Generates the code for each 6507 instruction. The interpreter and the translator share it.

The tables at the end map each mnemonic to a function that generates its effect on a `Processor`. As
in ALE, all of an instruction's cycles pass before its first read or write, and most of the real
chip's dummy accesses are left out.
"""

from __future__ import annotations

import abc
from collections.abc import Callable

from envwire.atari.console.chips import decimal
from envwire.atari.console.chips.opcodes import Mode
from envwire.atari.console.machine import JAMMED
from envwire.native.codegen import if_else
from envwire.native.memory import Variables, View
from envwire.native.values import Bool, Int, as_int, select, sign_extend

ANYWHERE, ZERO_PAGE, STACK = range(0x10000), range(0x100), range(0x100, 0x200)
_BREAK_VECTOR = 0xFFFE
_UNSTABLE = 0xEE  # The constant that ALE assumes for the unstable opcodes ANE and LXA.


class Processor(abc.ABC):
    """A 6507 for which code is being generated. A subclass implements memory access and jumps.

    `r` holds the frequently used registers and the cycle count as local variables, which `save`
    writes back to the machine. `r.nz` encodes the N and Z flags, as `Cpu.nz` does.
    """

    pc: Int

    def __init__(self, console: View) -> None:
        self.console, machine = console, console.machine
        self.cpu = cpu = machine.cpu  # The rarely used registers stay in memory.
        self.r = Variables(
            a=cpu.a, x=cpu.x, y=cpu.y, nz=cpu.nz, carry=cpu.carry & 1, cycle=machine.cycle
        )

    def save(self) -> None:
        cpu, r = self.cpu, self.r
        cpu.a, cpu.x, cpu.y, cpu.nz, cpu.carry = r.a, r.x, r.y, r.nz, r.carry
        self.console.machine.cycle = r.cycle

    @abc.abstractmethod
    def fetch(self) -> Int:
        """Return the byte at `pc`, and advance `pc`."""

    @abc.abstractmethod
    def read(self, address: Int, possible: range = ANYWHERE) -> Int:
        """Read a byte. `possible` is a range that is known to contain the address."""

    @abc.abstractmethod
    def write(
        self, address: Int, value: Int, possible: range = ANYWHERE, again: bool = False
    ) -> None:
        """Write a byte. `again` means that the previous access was also a write."""

    @abc.abstractmethod
    def jump(self, target: Int) -> None:
        """Continue at `target`."""

    @abc.abstractmethod
    def branch(self, taken: Bool, target: Int, cycles: Int) -> None:
        """If `taken`, spend the extra `cycles`, and continue at `target`."""

    def locate(self, mode: Mode, reads_only: Bool) -> tuple[Int, range]:
        """Fetch an operand's address, and return it with a range that is known to contain it.

        If `reads_only`, indexing across a page boundary costs an extra cycle.
        """
        r = self.r
        match mode:
            case Mode.ZERO:
                return self.fetch(), ZERO_PAGE
            case Mode.ZERO_X | Mode.ZERO_Y:
                return self.fetch() + (r.x if mode == Mode.ZERO_X else r.y) & 0xFF, ZERO_PAGE
            case Mode.ABSOLUTE:
                return self.fetch_word(), ANYWHERE
            case Mode.ABSOLUTE_X | Mode.ABSOLUTE_Y:
                base = self.fetch_word()
                return self._indexed(base, r.x if mode == Mode.ABSOLUTE_X else r.y, reads_only)
            case Mode.INDIRECT_X:
                return self._pointer(self.fetch() + r.x & 0xFF), ANYWHERE
            case _:
                return self._indexed(self._pointer(self.fetch()), r.y, reads_only)

    def fetch_word(self) -> Int:
        return self.fetch() | self.fetch() << 8

    def _pointer(self, at: Int) -> Int:
        # In ALE, a pointer at 0xFF has its second byte at 0x100, where the real chip wraps to 0.
        return self.read(at, ZERO_PAGE) | self.read(at + 1, range(1, 0x101)) << 8

    def _indexed(self, base: Int, index: Int, reads_only: Bool) -> tuple[Int, range]:
        self.r.cycle += select(reads_only, (base & 0xFF) + index >> 8, 0)
        if isinstance(base, int) and base + 0xFF in ANYWHERE:
            return base + index, range(base, base + 0x100)
        return base + index & 0xFFFF, ANYWHERE

    def push(self, *values: Int) -> None:
        sp = self.cpu.sp
        for count, value in enumerate(values):
            self.write(sp - count & 0xFF | STACK.start, value, STACK, again=count > 0)
        self.cpu.sp = sp - len(values)

    def pull(self, count: int) -> list[Int]:
        """Pop `count` bytes. A dummy read at the stack pointer comes first, as on the real chip."""
        sp = self.cpu.sp
        self.cpu.sp = sp + count
        return [self.read(sp + i & 0xFF | STACK.start, STACK) for i in range(count + 1)][1:]

    @property
    def negative(self) -> Bool:
        return self.r.nz & 0x180 != 0

    @property
    def flags(self) -> Int:
        cpu, zero = self.cpu, self.r.nz & 0xFF == 0
        high = as_int(self.negative) << 7 | (cpu.overflow & 1) << 6 | 0x30
        low = (cpu.decimal & 1) << 3 | (cpu.irq_disable & 1) << 2 | as_int(zero) << 1
        return high | low | self.r.carry

    @flags.setter
    def flags(self, byte: Int) -> None:
        cpu = self.cpu
        cpu.overflow, cpu.decimal, cpu.irq_disable = byte >> 6 & 1, byte >> 3 & 1, byte >> 2 & 1
        self.r.nz, self.r.carry = (byte & 0x80) << 1 | ~byte & 2, byte & 1

    def load(self, value: Int, *registers: str) -> Int:
        """Store a byte in the named registers, set N and Z from it, and return it."""
        for register in (*registers, "nz"):
            setattr(self.r, register, value)
        return value


def _add(p: Processor, operand: Int, subtract: bool = False) -> None:
    """ADC, or SBC with `subtract`."""
    r = p.r
    a, carry = r.a, r.carry
    with if_else(p.cpu.decimal != 0, likely=False) as (in_decimal, in_binary):
        with in_decimal:
            _unpack(p, (decimal.subtract if subtract else decimal.add)(a, operand, carry))
        with in_binary:
            term = operand ^ 0xFF if subtract else operand
            total = a + term + carry
            r.carry, p.cpu.overflow = total >> 8, ((total ^ a) & (total ^ term)) >> 7 & 1
            p.load(total & 0xFF, "a")


def _unpack(p: Processor, outcome: Int) -> None:
    """Store a result from the `decimal` module in the accumulator and the flags."""
    p.load(outcome & 0xFF, "a")
    p.r.carry, p.cpu.overflow = outcome >> decimal.CARRY & 1, outcome >> decimal.OVERFLOW & 1


def _compare(p: Processor, register: Int, operand: Int, *into: str) -> None:
    p.r.carry = as_int(register >= operand)
    p.load(register - operand & 0xFF, *into)


def _test_bits(p: Processor, operand: Int) -> None:
    p.r.nz, p.cpu.overflow = p.r.a & operand | (operand & 0x80) << 1, operand >> 6 & 1


def _shift_left(p: Processor, operand: Int, incoming: Int) -> Int:
    p.r.carry = operand >> 7
    return p.load(operand << 1 & 0xFF | incoming)


def _shift_right(p: Processor, operand: Int, incoming: Int) -> Int:
    p.r.carry = operand & 1
    return p.load(operand >> 1 | incoming << 7)


def _and_into_carry(p: Processor, operand: Int) -> None:
    p.r.carry = p.load(p.r.a & operand, "a") >> 7


def _and_then_rotate(p: Processor, operand: Int) -> None:
    masked = p.r.a & operand
    rotated = masked >> 1 | p.r.carry << 7
    with if_else(p.cpu.decimal != 0, likely=False) as (in_decimal, in_binary):
        with in_decimal:
            _unpack(p, decimal.adjust_rotation(masked, rotated))
        with in_binary:
            p.r.a, p.r.carry = rotated, rotated >> 6 & 1
            p.cpu.overflow = (masked ^ rotated) >> 6 & 1
    p.r.nz = rotated


def _and_stack_pointer(p: Processor, operand: Int) -> None:
    p.cpu.sp = p.load(p.cpu.sp & operand, "a", "x")


def _store_stack_pointer(p: Processor, address: Int) -> Int:
    p.cpu.sp = p.r.a & p.r.x
    return WRITES["SHA"](p, address)


def _next_page(address: Int) -> Int:
    return (address >> 8) + 1


def _modify_then_read(first: str, second: str) -> Callable[[Processor, Int], Int]:
    """Return an undocumented instruction made of `MODIFIES[first]`, then `READS[second]`."""

    def both(p: Processor, operand: Int) -> Int:
        READS[second](p, result := MODIFIES[first](p, operand))
        return result

    return both


def _branch(p: Processor, taken: Bool) -> None:
    distance = sign_extend(p.fetch(), 8)
    target = p.pc + distance & 0xFFFF
    p.branch(taken, target, 1 + as_int(target >> 8 != p.pc >> 8))


def _jump_indirect(p: Processor) -> None:
    at = p.fetch_word()
    p.jump(p.read(at) | p.read(at & 0xFF00 | at + 1 & 0xFF) << 8)


def _call(p: Processor) -> None:
    low = p.fetch()
    p.pull(0)  # Pops nothing, but makes the dummy read of the stack.
    p.push(p.pc >> 8, p.pc & 0xFF)
    p.jump(low | p.fetch() << 8)


def _return(p: Processor) -> None:
    low, high = p.pull(2)
    p.read(last := low | high << 8)
    p.jump(last + 1 & 0xFFFF)


def _jam(p: Processor) -> None:
    p.cpu.halted, p.console.stop_cycle = JAMMED, 0


def _break(p: Processor) -> None:
    p.fetch()
    p.push(p.pc >> 8, p.pc & 0xFF, p.flags)
    p.cpu.irq_disable = 1
    p.jump(p.read(_BREAK_VECTOR) | p.read(_BREAK_VECTOR + 1) << 8)


def _return_from_break(p: Processor) -> None:
    p.flags, low, high = p.pull(3)
    p.jump(low | high << 8)


# Instructions that read an operand. Each function takes the processor `p` and the operand `m`.
READS: dict[str, Callable[[Processor, Int], object]] = {
    "LDA": lambda p, m: p.load(m, "a"),
    "LDX": lambda p, m: p.load(m, "x"),
    "LDY": lambda p, m: p.load(m, "y"),
    "AND": lambda p, m: p.load(p.r.a & m, "a"),
    "ORA": lambda p, m: p.load(p.r.a | m, "a"),
    "EOR": lambda p, m: p.load(p.r.a ^ m, "a"),
    "ADC": _add,
    "SBC": lambda p, m: _add(p, m, subtract=True),
    "CMP": lambda p, m: _compare(p, p.r.a, m),
    "CPX": lambda p, m: _compare(p, p.r.x, m),
    "CPY": lambda p, m: _compare(p, p.r.y, m),
    "BIT": _test_bits,
    "NOP": lambda p, m: None,
    # Undocumented instructions.
    "LAX": lambda p, m: p.load(m, "a", "x"),
    "LXA": lambda p, m: p.load((p.r.a | _UNSTABLE) & m, "a", "x"),
    "ANE": lambda p, m: p.load((p.r.a | _UNSTABLE) & p.r.x & m, "a"),
    "ALR": lambda p, m: p.load(_shift_right(p, p.r.a & m, 0), "a"),
    "SBX": lambda p, m: _compare(p, p.r.a & p.r.x, m, "x"),
    "ANC": _and_into_carry,
    "ARR": _and_then_rotate,
    "LAS": _and_stack_pointer,
}
# Read-modify-write instructions. Each function takes the operand, and returns its new value.
MODIFIES: dict[str, Callable[[Processor, Int], Int]] = {
    "ASL": lambda p, m: _shift_left(p, m, 0),
    "ROL": lambda p, m: _shift_left(p, m, p.r.carry),
    "LSR": lambda p, m: _shift_right(p, m, 0),
    "ROR": lambda p, m: _shift_right(p, m, p.r.carry),
    "INC": lambda p, m: p.load(m + 1 & 0xFF),
    "DEC": lambda p, m: p.load(m - 1 & 0xFF),
    "SLO": _modify_then_read("ASL", "ORA"),
    "RLA": _modify_then_read("ROL", "AND"),
    "SRE": _modify_then_read("LSR", "EOR"),
    "RRA": _modify_then_read("ROR", "ADC"),
    "DCP": _modify_then_read("DEC", "CMP"),
    "ISC": _modify_then_read("INC", "SBC"),
}
# Store instructions. Each function takes the address, and returns the byte to store there.
WRITES: dict[str, Callable[[Processor, Int], Int]] = {
    "STA": lambda p, at: p.r.a,
    "STX": lambda p, at: p.r.x,
    "STY": lambda p, at: p.r.y,
    "SAX": lambda p, at: p.r.a & p.r.x,
    "SHA": lambda p, at: p.r.a & p.r.x & _next_page(at),
    "SHX": lambda p, at: p.r.x & _next_page(at),
    "SHY": lambda p, at: p.r.y & _next_page(at),
    "TAS": _store_stack_pointer,
}
# Instructions without an operand, and the branches and jumps, which fetch their own.
OTHERS: dict[str, Callable[[Processor], object]] = {
    "NOP": lambda p: None,
    "JAM": _jam,
    "TAX": lambda p: p.load(p.r.a, "x"),
    "TAY": lambda p: p.load(p.r.a, "y"),
    "TXA": lambda p: p.load(p.r.x, "a"),
    "TYA": lambda p: p.load(p.r.y, "a"),
    "TSX": lambda p: p.load(p.cpu.sp, "x"),
    "TXS": lambda p: setattr(p.cpu, "sp", p.r.x),
    "INX": lambda p: p.load(p.r.x + 1 & 0xFF, "x"),
    "INY": lambda p: p.load(p.r.y + 1 & 0xFF, "y"),
    "DEX": lambda p: p.load(p.r.x - 1 & 0xFF, "x"),
    "DEY": lambda p: p.load(p.r.y - 1 & 0xFF, "y"),
    "CLC": lambda p: setattr(p.r, "carry", 0),
    "SEC": lambda p: setattr(p.r, "carry", 1),
    "CLV": lambda p: setattr(p.cpu, "overflow", 0),
    "CLD": lambda p: setattr(p.cpu, "decimal", 0),
    "SED": lambda p: setattr(p.cpu, "decimal", 1),
    "CLI": lambda p: setattr(p.cpu, "irq_disable", 0),
    "SEI": lambda p: setattr(p.cpu, "irq_disable", 1),
    "PHA": lambda p: p.push(p.r.a),
    "PHP": lambda p: p.push(p.flags),
    "PLA": lambda p: p.load(p.pull(1)[0], "a"),
    "PLP": lambda p: setattr(p, "flags", p.pull(1)[0]),
    "BPL": lambda p: _branch(p, p.r.nz & 0x180 == 0),
    "BMI": lambda p: _branch(p, p.negative),
    "BNE": lambda p: _branch(p, p.r.nz & 0xFF != 0),
    "BEQ": lambda p: _branch(p, p.r.nz & 0xFF == 0),
    "BCC": lambda p: _branch(p, p.r.carry == 0),
    "BCS": lambda p: _branch(p, p.r.carry != 0),
    "BVC": lambda p: _branch(p, p.cpu.overflow == 0),
    "BVS": lambda p: _branch(p, p.cpu.overflow != 0),
    "JMP": lambda p: p.jump(p.fetch_word()),
    "JMI": _jump_indirect,
    "JSR": _call,
    "RTS": _return,
    "BRK": _break,
    "RTI": _return_from_break,
}
