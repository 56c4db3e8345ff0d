"""Compiled code for the processor, a 6507. It stands in for ALE's `execute(cpu, instructions)`.

It works on ALE's own registers and memory, and leaves them exactly as ALE would, so ALE can take
over at any instruction. ALE does, for one instruction, whenever that is rare or odd: undocumented,
decimal, about interrupts, fetched through a device, or using a stack outside RAM.

As in ALE, an instruction's cycles pass before it touches memory, and it makes no idle accesses.
"""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Callable
from ctypes import c_int8, c_uint8, c_uint16
from typing import Any

from envwire.atari.ale import ale_layout
from envwire.atari.ale.fast_bus import RAM_AT, Bus
from envwire.native.codegen import Array, Code, Value, Variable, members

# An opcode is its operation's base plus four times the place of its mode in the operation's row.
_ARITHMETIC = "(zp,x) zp # abs (zp),y zp,x abs,y abs,x"
_SHIFT, _STEP = "- zp a abs - zp,x - abs,x", "- zp - abs - zp,x - abs,x"
_WITH_OPERAND = {
    "ora": (0x01, _ARITHMETIC),
    "and": (0x21, _ARITHMETIC),
    "eor": (0x41, _ARITHMETIC),
    "adc": (0x61, _ARITHMETIC),
    "sta": (0x81, _ARITHMETIC.replace("#", "-")),
    "lda": (0xA1, _ARITHMETIC),
    "cmp": (0xC1, _ARITHMETIC),
    "sbc": (0xE1, _ARITHMETIC),
    "asl": (0x02, _SHIFT),
    "rol": (0x22, _SHIFT),
    "lsr": (0x42, _SHIFT),
    "ror": (0x62, _SHIFT),
    "stx": (0x82, "- zp - abs - zp,y"),
    "ldx": (0xA2, "# zp - abs - zp,y - abs,y"),
    "dec": (0xC2, _STEP),
    "inc": (0xE2, _STEP),
    "bit": (0x20, "- zp - abs"),
    "sty": (0x80, "- zp - abs - zp,x"),
    "ldy": (0xA0, "# zp - abs - zp,x - abs,x"),
    "cpy": (0xC0, "# zp - abs"),
    "cpx": (0xE0, "# zp - abs"),
}
_LOGIC = {"ora": operator.or_, "and": operator.and_, "eor": operator.xor}
_CHANGES = ("asl", "rol", "lsr", "ror", "dec", "inc")
# Opcode: (to, from, plus). The stack pointer alone is set without the flags.
_MOVES = {0xAA: ("x", "a", 0), 0xA8: ("y", "a", 0), 0x8A: ("a", "x", 0), 0x98: ("a", "y", 0)}
_MOVES |= {0xE8: ("x", "x", 1), 0xCA: ("x", "x", -1), 0xC8: ("y", "y", 1), 0x88: ("y", "y", -1)}
_MOVES |= {0xBA: ("x", "sp", 0), 0x9A: ("sp", "x", 0)}
_SETS = {0x18: ("carry", 0), 0x38: ("carry", 1), 0xD8: ("decimal", 0), 0xF8: ("decimal", 1)}
_BRANCHES = {0x10: ("negative", 0), 0x30: ("negative", 1), 0x50: ("overflow", 0)}
_BRANCHES |= {0x70: ("overflow", 1), 0x90: ("carry", 0), 0xB0: ("carry", 1)}
_BRANCHES |= {0xD0: ("nonzero", 1), 0xF0: ("nonzero", 0)}
_STATUS_BITS = {"carry": 0, "masked": 2, "decimal": 3, "broke": 4, "overflow": 6}
_JAMMED = 2
_TIMER_AT = 0x284
_BACK_UNLESS_ZERO, _BACK_IF_POSITIVE = 0xFBD0, 0xFB10  # BNE and BPL to a load just before them.


def write_execute(module: Any) -> None:
    _Processor(Code(module, "execute", 2)).write()


class _Processor:
    def __init__(self, code: Code) -> None:
        self._code, self._cpu = code, members(code.arguments[0], ale_layout.Cpu)
        self._next, self._to_ale, self._resume = code.label(), code.label(), code.label()
        self._bus = Bus(code, self._cpu.system, self._next, self._resume)
        self._cycles = self._bus.cycles
        self._left = Variable(code, code.arguments[1] & 0xFFFFFFFF)
        # The latest result holds two flags: zero in its low byte, negative in bit 7 or 8.
        self._result = Variable(code, 0)
        table = ale_layout.symbol(ale_layout.mangled("M6502", "ourInstructionProcessorCycleTable"))
        self._costs = list((ctypes.c_uint32 * 256).from_address(table))

    def write(self) -> None:
        code, cpu, bus = self._code, self._cpu, self._bus
        cpu.halted &= _JAMMED
        code.place(from_ale := code.label())
        bus.go_to(cpu.pc)
        bus.forget_code()
        self._result.set(cpu.negative << 8 | cpu.nonzero)
        cpu.has_just_read = True  # As before each write that we make, which WSYNC depends on.
        code.place(self._resume)
        bus.take_over()
        code.jump_if(cpu.halted != 0, end := code.label(), False)

        code.place(self._next)
        self._left.add(-1)
        with code.when(self._left.get() <= 0, False):  # The last one is ALE's: it notes the opcode.
            code.jump_if(self._left.get() < 0, end)
            code.jump(self._to_ale)
        self._text = bus.fetch(self._to_ale)
        code.switch(Array(self._text, c_uint8)[0], 256, self._to_ale, self._instructions())

        code.place(self._to_ale)
        self._hand_over()
        code.call(code.symbol(ale_layout.mangled("M6502Low", "execute", "j")), code.arguments[0], 1)
        code.jump(from_ale)

        bus.finish()

        code.place(end)
        self._hand_over()
        code.give((cpu.halted != _JAMMED).number())

    def _hand_over(self) -> None:
        cpu = self._cpu
        cpu.pc, cpu.negative, cpu.nonzero = self._bus.pc(), *map(self._is, ("negative", "nonzero"))
        self._bus.hand_over()

    def _is(self, flag: str) -> Value:
        bits = {"negative": 0x180, "nonzero": 0xFF}.get(flag)
        value: Value = self._result.get() & bits if bits else getattr(self._cpu, flag)
        return value != 0

    def _leave_to_ale(self, truth: Value) -> None:
        """Only before the instruction has had any effect."""
        self._code.jump_if(truth, self._to_ale, False)

    def _instructions(self) -> dict[int, Callable[[], None]]:
        bind = functools.partial
        known: dict[int, Callable[[], None]] = {0xEA: bind(self._begin, 1)}
        for name, (base, modes) in _WITH_OPERAND.items():
            for place, mode in enumerate(modes.split()):
                if mode != "-":
                    known[base + 4 * place] = bind(self._operate, name, mode)
        known |= {opcode: bind(self._move, *how) for opcode, how in _MOVES.items()}
        known |= {opcode: bind(self._set, *how) for opcode, how in _SETS.items()}
        known |= {opcode: bind(self._branch, *how) for opcode, how in _BRANCHES.items()}
        known |= {0x4C: self._jump, 0x20: self._call, 0x60: self._return, 0x68: self._pull}
        known |= {0x48: lambda: self._push(self._cpu.a), 0x08: lambda: self._push(self._status())}

        def case(opcode: int) -> None:
            self._opcode, self._cost = opcode, self._costs[opcode]
            known[opcode]()
            self._code.jump(self._next)

        return {opcode: bind(case, opcode) for opcode in known}

    def _begin(self, length: int) -> None:
        self._bus.skip(length)
        self._cycles.add(self._cost)
        self._bus.byte = Array(self._text, c_uint8)[length - 1]

    def _write(self, address: Value, byte: Value, low: bool) -> None:
        self._cpu.opcode = self._opcode  # In case the write ends the frame.
        self._bus.write(address, byte, low)

    def _skip_wait(self, address: Value) -> None:
        """Games idle for up to a fifth of a frame, loading the timer until it has run down."""
        code, pc = self._code, self._bus.pc()
        with code.when(address & 0x1FFF == _TIMER_AT, False):
            riot = members(self._bus.system.riot, ale_layout.Riot)
            branch = Array(self._text + 3, c_uint16)[0]
            passed = self._cycles.get() - 1 - riot.set_at
            until_zero = (riot.timer - 1 << riot.shift) - passed
            below_128 = riot.timer - (passed >> riot.shift) <= 128
            loops = (branch == _BACK_UNLESS_ZERO) | (branch == _BACK_IF_POSITIVE) & below_128
            with code.when(loops & (passed >= 0) & (until_zero > 0) & (riot.timer <= 0xFF)):
                period = self._branch_cycles(pc + 2, pc - 3) + 2 + self._cost
                # The round that we skip to reads no zero yet, and is not the last instruction.
                rounds = ((until_zero - 1) // period).at_most((self._left.get() - 1) // 2)
                self._cycles.add(rounds * period)
                self._left.add(rounds * -2)

    def _address(self, mode: str, only_reads: bool) -> Value:
        cpu, byte = self._cpu, Array(self._text, c_uint8)[1]
        if mode.startswith("zp"):
            return byte + getattr(cpu, mode[-1]) & 0xFF if "," in mode else byte
        if mode.startswith("abs"):
            base = Array(self._text + 1, c_uint16)[0]
        else:
            base = Array(self._bus.ram + self._pointer_at(mode), c_uint16)[0]
            self._bus.byte = base >> 8
        if mode in ("abs", "(zp,x)"):
            return base
        address: Value = base + getattr(cpu, mode[-1])
        if only_reads:
            self._cycles.add((address ^ base) >> 8 & 1)
        return address & 0xFFFF

    def _pointer_at(self, mode: str) -> Value:
        """Return the place in RAM of an indirect mode's pointer."""
        return self._address("zp,x" if mode == "(zp,x)" else "zp", False) - RAM_AT

    def _operate(self, name: str, mode: str) -> None:
        cpu, bus, low = self._cpu, self._bus, mode.startswith("zp")
        if name in ("adc", "sbc"):
            self._leave_to_ale(self._is("decimal"))
        if mode.startswith("("):
            self._leave_to_ale(~self._pointer_at(mode).below(0x7F))
        self._begin(1 if mode == "a" else 3 if mode.startswith("abs") else 2)
        if mode == "a":
            cpu.a = self._change(name, cpu.a)
        elif mode == "#":
            self._use(name, bus.byte)
        elif name.startswith("st"):
            self._write(self._address(mode, False), getattr(cpu, name[-1]), low)
        elif name in _CHANGES:
            address = self._address(mode, False)
            self._write(address, self._change(name, bus.read(address, low)), low)
        else:
            address = self._address(mode, True)
            if name.startswith("ld") and mode == "abs":
                self._skip_wait(address)
            self._use(name, bus.read(address, low))

    def _flag(self, result: Value) -> Value:
        self._result.set(result & 0xFF)
        return result & 0xFF

    def _use(self, name: str, byte: Value) -> None:
        cpu, a = self._cpu, self._cpu.a
        match name:
            case "lda" | "ldx" | "ldy":
                setattr(cpu, name[-1], self._flag(byte))
            case "ora" | "and" | "eor":
                cpu.a = self._flag(_LOGIC[name](a, byte))
            case "cmp" | "cpx" | "cpy":
                ours = a if name == "cmp" else getattr(cpu, name[-1])
                cpu.carry = ours >= byte
                self._flag(ours - byte)
            case "bit":
                cpu.overflow = byte >> 6 & 1
                self._result.set((byte & 0x80) << 1 | a & byte)
            case "adc" | "sbc":
                byte = byte ^ 0xFF if name == "sbc" else byte
                total = a + byte + cpu.carry
                cpu.carry, cpu.overflow = total >> 8, ((a ^ total) & (byte ^ total)) >> 7 & 1
                cpu.a = self._flag(total)

    def _change(self, name: str, byte: Value) -> Value:
        if name in ("inc", "dec"):
            return self._flag(byte + (1 if name == "inc" else -1))
        entering = self._cpu.carry if name.startswith("ro") else self._code.value(0)
        leftwards = name.endswith("l")
        self._cpu.carry = byte >> 7 if leftwards else byte & 1
        return self._flag(byte << 1 | entering if leftwards else byte >> 1 | entering << 7)

    def _move(self, to: str, source: str, plus: int) -> None:
        self._begin(1)
        value = getattr(self._cpu, source) + plus
        setattr(self._cpu, to, value if to == "sp" else self._flag(value))

    def _set(self, flag: str, value: int) -> None:
        self._begin(1)
        setattr(self._cpu, flag, value)

    def _branch(self, flag: str, value: int) -> None:
        self._begin(2)
        with self._code.when(self._is(flag) == value):
            pc, distance = self._bus.pc(), Array(self._text, c_int8)[1]
            self._cycles.add(self._branch_cycles(pc, pc + distance))
            self._bus.skip(distance)
            self._bus.note_byte()
            self._code.jump(self._next)

    def _branch_cycles(self, pc: Value, target: Value) -> Value:
        """What a branch costs more if it is taken."""
        return ((target ^ pc) >> 8 & 1) + 1

    def _jump(self) -> None:
        self._begin(3)
        self._bus.go_to(Array(self._text + 1, c_uint16)[0])
        self._bus.note_byte()

    def _stack(self, below: int, above: int) -> Array:
        """Return the memory at the stack pointer, if it is RAM for so far each way."""
        sp = self._cpu.sp
        self._leave_to_ale((sp < RAM_AT + below) | (sp > 0xFF - above))
        return Array(self._bus.ram + sp - RAM_AT, c_uint8)

    def _call(self) -> None:
        stack, last = self._stack(1, 0), self._bus.pc() + 2
        self._leave_to_ale(last & 0x1000 == 0)  # Code in RAM might be overwritten by the push.
        stack[0], stack[-1] = last >> 8, last
        self._cpu.sp -= 2
        self._jump()

    def _return(self) -> None:
        stack = self._stack(0, 2)
        last = stack[1] | stack[2] << 8
        memory = self._bus.page(last).readable  # ALE reads there in passing.
        self._leave_to_ale(memory == 0)
        self._begin(1)
        self._cpu.sp += 2
        self._bus.go_to(last + 1)
        self._bus.byte = Array(memory, c_uint8)[last & ale_layout.PAGE_BYTES - 1]
        self._bus.note_byte()

    def _pull(self) -> None:
        stack = self._stack(0, 1)
        self._begin(1)
        self._cpu.sp += 1
        self._cpu.a = self._flag(stack[1])

    def _push(self, byte: Value) -> None:
        self._begin(1)
        sp = self._cpu.sp
        self._cpu.sp = sp - 1
        self._write(sp, byte, low=True)  # The stack's page mirrors the first.

    def _status(self) -> Value:
        status = self._is("negative").pick(0xA0, 0x20) | self._is("nonzero").pick(0, 2)
        for flag, bit in _STATUS_BITS.items():
            status |= getattr(self._cpu, flag) << bit
        return status
