"""Finds the instructions in a ROM, and groups them into regions for the translator.

A ROM mixes code and data, so the search starts from the addresses that ran in a profile, and
follows branches and jumps from there. `chips.cartridge` explains slices and windows.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from envwire.atari.console.board import Board
from envwire.atari.console.chips import cartridge, tia
from envwire.atari.console.chips.bus import is_cartridge, is_tia
from envwire.atari.console.chips.opcodes import BRANCHES, JUMPS, OPCODES, Access, Mode, Opcode
from envwire.atari.console.interpreter import OPCODE_SHIFT
from envwire.atari.console.machine import RAM_BYTES
from envwire.atari.games.cartridges import BANK_BYTES
from envwire.native.values import sign_extend

_LIKELY_DATA = {"BRK", "RTI"}  # These bytes count as code only if the profile saw them run.
_RAM = range(RAM_BYTES, 2 * RAM_BYTES)
_LAST_SLICE = 7  # An E0 (sliced) cartridge always maps this slice into its last window.


class Instruction(NamedTuple):
    """A decoded instruction, with its bytes (`code`) and its count in the profile (`visits`).

    A program can change code in the RAM. Such an instruction's opcode is checked before it runs,
    and its operand is not a constant.
    """

    address: int
    opcode: Opcode
    code: bytes
    visits: int

    @property
    def following(self) -> int:
        """The address of the next instruction."""
        return self.address + len(self.code) & 0xFFFF

    @property
    def in_ram(self) -> bool:
        return self.address in _RAM

    @property
    def operand(self) -> int:
        return int.from_bytes(self.code[1:], "little")

    @property
    def target(self) -> int | None:
        """The target of a branch or a jump, or None unless the target is a constant."""
        if self.in_ram:
            return None
        if self.opcode.name in BRANCHES:
            return int(self.following + sign_extend(self.operand, 8) & 0xFFFF)
        return self.operand if self.opcode.name in ("JMP", "JSR") else None

    @property
    def accessed(self) -> int | None:
        """The address that the instruction reads or writes, or None unless it is a constant."""
        is_known = self.opcode.mode in (Mode.ZERO, Mode.ABSOLUTE) and not self.in_ram
        return self.operand if is_known else None

    def writes_to(self, register: int) -> bool:
        """Return whether the instruction is known to write to this TIA register."""
        if (address := self.accessed) is None or self.opcode.access < Access.WRITE:
            return False
        return bool(is_tia(address)) and address & 0x3F == register


@dataclass(eq=False)
class Region:
    """The code that runs under one mapping of the ROM: a bank, or one slice of an E0 cartridge.

    Each region becomes one native function.
    """

    slices: tuple[int | None, ...]  # The ROM slice in each window, or None if it varies.
    windows: tuple[int, ...]  # The windows that the region's code lies in.
    # The cartridge is mirrored at several addresses. This holds the top four bits of each address
    # at which the profile saw the region's code run.
    mirrors: set[int] = field(default_factory=set)
    entries: set[int] = field(default_factory=set)  # The addresses at which the function can start.
    instructions: dict[int, Instruction] = field(default_factory=dict)

    def rom_offset(self, board: Board, address: int) -> int | None:
        """Return an address's offset in the ROM, or None unless it is known to be plain ROM."""
        mapped = self.slices[cartridge.window_of(address)]
        if mapped is None or not cartridge.is_plain(board, address):
            return None
        return int(cartridge.rom_offset(mapped, address, board.bank_bit))


def discover(board: Board, visits: np.ndarray) -> list[Region]:
    """Return a ROM's regions, given the interpreter's profile (see `interpreter.VISITS_SHAPE`)."""
    return _Search(board, visits).run()


class _Search:
    """A worklist search over (region, address) pairs."""

    def __init__(self, board: Board, visits: np.ndarray) -> None:
        self._board, self._visits = board, visits
        self._regions: dict[tuple[int | None, ...], Region] = {}
        self._waiting: list[tuple[Region, int]] = []

    def run(self) -> list[Region]:
        for mapped, address in np.argwhere(self._visits).tolist():
            if is_cartridge(address):
                region = self._region_of(mapped, address)
                region.mirrors.add(address // BANK_BYTES)
                if self._visits[mapped, address] & 1:  # The interpreter has started here.
                    self._enter(region, address)
            elif address in _RAM:
                self._enter(self._region_of(mapped, address), address)
        while self._waiting:
            self._follow(*self._waiting.pop())
        for region in self._regions.values():
            region.entries &= region.instructions.keys()
        return [region for region in self._regions.values() if region.entries]

    def _region_of(self, mapped: int, address: int) -> Region:
        """Return the region that runs at `address` when its window shows the slice `mapped`."""
        window = cartridge.window_of(address)
        slices: tuple[int | None, ...] = tuple(range(mapped - window, mapped - window + 4))
        if self._board.sliced:
            slices = (*(mapped if each == window else None for each in range(3)), _LAST_SLICE)
        windows = (window,) if self._board.sliced else (0, 1, 2, 3)
        return self._regions.setdefault(slices, Region(slices, windows))

    def _enter(self, region: Region, address: int) -> None:
        """Make an address an entry point of a region, and queue it."""
        region.entries.add(address)
        self._waiting.append((region, address))

    def _follow(self, region: Region, address: int) -> None:
        """Add the instruction at an address to its region, and queue its successors."""
        if is_cartridge(address) and cartridge.window_of(address) not in region.windows:
            for mapped in np.flatnonzero(self._visits[:, address]).tolist():
                self._enter(self._region_of(mapped, address), address)
            return
        if address in region.instructions or not (found := self._decode(region, address)):
            return
        region.instructions[address] = found
        name, accessed = found.opcode.name, found.accessed
        if found.target is not None:
            self._waiting.append((region, found.target))
            # The interpreter returns to translated code after a jump, so the target needs an entry.
            if name in JUMPS:
                region.entries.add(found.target)
        if (bank := self._bank_chosen(accessed)) is not None:
            self._enter(self._region_of(4 * bank, 0), found.following)
        elif name == "JSR" or found.writes_to(tia.VSYNC):
            self._enter(region, found.following)
        elif name not in JUMPS:
            self._waiting.append((region, found.following))

    def _decode(self, region: Region, address: int) -> Instruction | None:
        """Return the instruction at an address, or None if it must be left to the interpreter."""
        board, window = self._board, cartridge.window_of(address)
        entry = int(self._visits[region.slices[window] or 0, address])
        if address in _RAM:
            opcode, visits = OPCODES[entry >> OPCODE_SHIFT], entry % (1 << OPCODE_SHIFT) // 2
            fits = visits and opcode.name != "JAM" and address + opcode.length <= _RAM.stop
            code = bytes([entry >> OPCODE_SHIFT]).ljust(opcode.length, b"\0")
            return Instruction(address, opcode, code, visits) if fits else None
        if address // BANK_BYTES not in region.mirrors:
            return None
        code = b""
        while not code or len(code) < OPCODES[code[0]].length:
            if (offset := region.rom_offset(board, address + len(code))) is None:
                return None
            code += bytes([board.rom[offset]])
        opcode = OPCODES[code[0]]
        if opcode.name == "JAM" or (opcode.name in _LIKELY_DATA and not entry):
            return None
        return Instruction(address, opcode, code, entry // 2)

    def _bank_chosen(self, address: int | None) -> int | None:
        """Return the bank that an access to this address switches to, or None."""
        if address is None or not is_cartridge(address) or self._board.sliced:
            return None
        bank: int = address % BANK_BYTES - self._board.first_hotspot
        return bank if 0 <= bank < self._board.hotspots else None
