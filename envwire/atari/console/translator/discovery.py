"""Finds a ROM's instructions, by following its branches and jumps from where it was seen to run."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from envwire.atari.console.board import BANK_BYTES, Board
from envwire.atari.console.chips import cartridge, tia
from envwire.atari.console.chips.bus import is_cartridge, is_tia
from envwire.atari.console.chips.opcodes import BRANCHES, JUMPS, OPCODES, Access, Mode, Opcode
from envwire.native.values import sign_extend

_LEFT_TO_INTERPRETER = {"BRK", "RTI", "JAM"}  # Met here, they are most likely data.
_LAST_SLICE = 7  # A sliced cartridge always shows it in its last window.


class Instruction(NamedTuple):
    address: int
    opcode: Opcode
    code: bytes
    visits: int

    @property
    def following(self) -> int:
        return self.address + len(self.code) & 0xFFFF

    @property
    def operand(self) -> int:
        return int.from_bytes(self.code[1:], "little")

    @property
    def target(self) -> int | None:
        """Where it may jump to, if its bytes say so."""
        if self.opcode.name in BRANCHES:
            return int(self.following + sign_extend(self.operand, 8) & 0xFFFF)
        return self.operand if self.opcode.name in ("JMP", "JSR") else None

    @property
    def accessed(self) -> int | None:
        """The address that it reads or writes, if its bytes say so."""
        return self.operand if self.opcode.mode in (Mode.ZERO, Mode.ABSOLUTE) else None

    def writes_to(self, register: int) -> bool:
        """Say whether it is known to write to this register of the video chip."""
        address, writes = self.accessed, self.opcode.access >= Access.WRITE
        return (
            address is not None and writes and bool(is_tia(address)) and address & 0x3F == register
        )


@dataclass(eq=False)
class Region:
    """The code that runs while certain slices are mapped in. It becomes one function."""

    slices: tuple[int | None, ...]  # By window, where that is known.
    windows: tuple[int, ...]  # Those that the code lies in.
    mirrors: set[int] = field(default_factory=set)  # The top four bits of its addresses.
    entries: set[int] = field(default_factory=set)  # Where it can be entered from outside.
    instructions: dict[int, Instruction] = field(default_factory=dict)

    def rom_offset(self, board: Board, address: int) -> int | None:
        """Return where an address lies in the ROM, if it is known and plain to read."""
        mapped = self.slices[cartridge.window_of(address)]
        if mapped is None or not cartridge.is_plain(board, address):
            return None
        return int(cartridge.rom_offset(mapped, address, board.bank_bit))


def discover(board: Board, visits: np.ndarray) -> list[Region]:
    return _Search(board, visits).run()


class _Search:
    def __init__(self, board: Board, visits: np.ndarray) -> None:
        self._board, self._visits = board, visits
        self._regions: dict[tuple[int | None, ...], Region] = {}
        self._waiting: list[tuple[Region, int]] = []

    def run(self) -> list[Region]:
        for mapped, address in np.argwhere(self._visits).tolist():
            if is_cartridge(address):
                region = self._region_of(mapped, address)
                region.mirrors.add(address // BANK_BYTES)
                if self._visits[mapped, address] & 1:
                    self._enter(region, address)
        while self._waiting:
            self._follow(*self._waiting.pop())
        for region in self._regions.values():
            region.entries &= region.instructions.keys()
        return [region for region in self._regions.values() if region.entries]

    def _region_of(self, mapped: int, address: int) -> Region:
        """Return the region in which this slice is mapped in at this address."""
        window = cartridge.window_of(address)
        slices: tuple[int | None, ...] = tuple(range(mapped - window, mapped - window + 4))
        if self._board.sliced:
            slices = (*(mapped if each == window else None for each in range(3)), _LAST_SLICE)
        windows = (window,) if self._board.sliced else (0, 1, 2, 3)
        return self._regions.setdefault(slices, Region(slices, windows))

    def _enter(self, region: Region, address: int) -> None:
        region.entries.add(address)
        self._waiting.append((region, address))

    def _follow(self, region: Region, address: int) -> None:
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
            if name in JUMPS:  # The interpreter hands back after a jump.
                region.entries.add(found.target)
        if (bank := self._bank_chosen(accessed)) is not None:
            self._enter(self._region_of(4 * bank, 0), found.following)
        elif name == "JSR" or found.writes_to(tia.VSYNC):
            self._enter(region, found.following)
        elif name not in JUMPS:
            self._waiting.append((region, found.following))

    def _decode(self, region: Region, address: int) -> Instruction | None:
        board, window = self._board, cartridge.window_of(address)
        if address // BANK_BYTES not in region.mirrors:
            return None
        code = bytearray()
        while not code or len(code) < OPCODES[code[0]].length:
            if (offset := region.rom_offset(board, address + len(code))) is None:
                return None
            code.append(board.rom[offset])
        if OPCODES[code[0]].name in _LEFT_TO_INTERPRETER:
            return None
        visits = int(self._visits[region.slices[window] or 0, address]) // 2
        return Instruction(address, OPCODES[code[0]], bytes(code), visits)

    def _bank_chosen(self, address: int | None) -> int | None:
        if address is None or not is_cartridge(address) or self._board.sliced:
            return None
        bank: int = address % BANK_BYTES - self._board.first_hotspot
        return bank if 0 <= bank < self._board.hotspots else None
