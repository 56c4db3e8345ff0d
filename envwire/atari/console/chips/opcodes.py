"""The table of the 6507's 256 opcodes: each one's mnemonic, addressing mode, cycles and length."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

Mode = IntEnum(
    "Mode",
    "IMPLIED ACCUMULATOR IMMEDIATE ZERO ZERO_X ZERO_Y ABSOLUTE ABSOLUTE_X ABSOLUTE_Y "
    "INDIRECT_X INDIRECT_Y",
)
# What an instruction does with its operand. Branches and jumps count as NONE and IMPLIED, because
# they fetch their operands themselves.
Access = IntEnum("Access", "NONE READ WRITE MODIFY")


class Opcode(NamedTuple):
    name: str
    mode: Mode
    access: Access
    cycles: int  # Without the extra cycles of a taken branch, or of indexing across a page.
    length: int


_NAMES = """
    BRK ORA JAM SLO NOP ORA ASL SLO PHP ORA ASL ANC NOP ORA ASL SLO
    BPL ORA JAM SLO NOP ORA ASL SLO CLC ORA NOP SLO NOP ORA ASL SLO
    JSR AND JAM RLA BIT AND ROL RLA PLP AND ROL ANC BIT AND ROL RLA
    BMI AND JAM RLA NOP AND ROL RLA SEC AND NOP RLA NOP AND ROL RLA
    RTI EOR JAM SRE NOP EOR LSR SRE PHA EOR LSR ALR JMP EOR LSR SRE
    BVC EOR JAM SRE NOP EOR LSR SRE CLI EOR NOP SRE NOP EOR LSR SRE
    RTS ADC JAM RRA NOP ADC ROR RRA PLA ADC ROR ARR JMI ADC ROR RRA
    BVS ADC JAM RRA NOP ADC ROR RRA SEI ADC NOP RRA NOP ADC ROR RRA
    NOP STA NOP SAX STY STA STX SAX DEY NOP TXA ANE STY STA STX SAX
    BCC STA JAM SHA STY STA STX SAX TYA STA TXS TAS SHY STA SHX SHA
    LDY LDA LDX LAX LDY LDA LDX LAX TAY LDA TAX LXA LDY LDA LDX LAX
    BCS LDA JAM LAX LDY LDA LDX LAX CLV LDA TSX LAS LDY LDA LDX LAX
    CPY CMP NOP DCP CPY CMP DEC DCP INY CMP DEX SBX CPY CMP DEC DCP
    BNE CMP JAM DCP NOP CMP DEC DCP CLD CMP NOP DCP NOP CMP DEC DCP
    CPX SBC NOP ISC CPX SBC INC ISC INX SBC NOP SBC CPX SBC INC ISC
    BEQ SBC JAM ISC NOP SBC INC ISC SED SBC NOP ISC NOP SBC INC ISC
"""  # JMI is our name for the indirect JMP.

BRANCHES = {"BPL", "BMI", "BVC", "BVS", "BCC", "BCS", "BNE", "BEQ"}
JUMPS = {"JMP", "JMI", "JSR", "RTS", "RTI", "BRK"}
_WRITES = {"STA", "STX", "STY", "SAX", "SHA", "SHX", "SHY", "TAS"}
_MODIFIES = {"ASL", "ROL", "LSR", "ROR", "DEC", "INC", "SLO", "RLA", "SRE", "RRA", "DCP", "ISC"}
# For the implied mode, the exceptions to 2 cycles and to a length of 1 byte.
_OWN_CYCLES = {"BRK": 7, "JSR": 6, "RTS": 6, "RTI": 6, "JMI": 5, "JMP": 3}
_OWN_CYCLES |= {"PHA": 3, "PHP": 3, "PLA": 4, "PLP": 4}
_OWN_LENGTHS = dict.fromkeys(BRANCHES, 2) | {"JMP": 3, "JMI": 3, "JSR": 3, "BRK": 2}
_SLOW_LAX = 0xA7  # In ALE, this opcode takes one cycle more than on the real chip.

# By mode: the cycles of a read, the cycles of a write, and the length.
_COSTS = {
    Mode.IMMEDIATE: (2, 2, 2),
    Mode.ZERO: (3, 3, 2),
    Mode.ZERO_X: (4, 4, 2),
    Mode.ZERO_Y: (4, 4, 2),
    Mode.ABSOLUTE: (4, 4, 3),
    Mode.ABSOLUTE_X: (4, 5, 3),
    Mode.ABSOLUTE_Y: (4, 5, 3),
    Mode.INDIRECT_X: (6, 6, 2),
    Mode.INDIRECT_Y: (5, 6, 2),
}


def _mode(code: int, name: str) -> Mode:
    """Derive the addressing mode from bits 2 to 4 of the opcode, and from its lowest bit."""
    if name in BRANCHES | JUMPS | {"JAM"}:
        return Mode.IMPLIED
    odd, indexes_by_y = code & 1, code & 0xC2 == 0x82  # Loads and stores of X index with Y.
    return (
        Mode.INDIRECT_X if odd else Mode.IMMEDIATE,
        Mode.ZERO,
        Mode.IMMEDIATE if odd else Mode.ACCUMULATOR if name in _MODIFIES else Mode.IMPLIED,
        Mode.ABSOLUTE,
        Mode.INDIRECT_Y,
        Mode.ZERO_Y if indexes_by_y else Mode.ZERO_X,
        Mode.ABSOLUTE_Y if odd else Mode.IMPLIED,
        Mode.ABSOLUTE_Y if indexes_by_y else Mode.ABSOLUTE_X,
    )[code >> 2 & 7]


def _opcode(code: int, name: str) -> Opcode:
    mode = _mode(code, name)
    if mode == Mode.IMPLIED:
        return Opcode(name, mode, Access.NONE, _OWN_CYCLES.get(name, 2), _OWN_LENGTHS.get(name, 1))
    if mode == Mode.ACCUMULATOR:
        return Opcode(name, mode, Access.MODIFY, 2, 1)
    read, write, length = _COSTS[mode]
    if name in _WRITES:
        return Opcode(name, mode, Access.WRITE, write, length)
    if name in _MODIFIES:
        return Opcode(name, mode, Access.MODIFY, write + 2, length)
    return Opcode(name, mode, Access.READ, read + (code == _SLOW_LAX), length)


OPCODES = tuple(_opcode(code, name) for code, name in enumerate(_NAMES.split()))
