"""Generates the memory reads and writes of translated code.

The interpreter decodes every address at run time. The translator usually knows the address, or a
narrow range for it, and so can go straight to the RAM, a ROM constant or one chip's register.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from envwire.atari.console.board import Board
from envwire.atari.console.chips import bus, cartridge, dpc, riot, tia
from envwire.atari.console.chips.instructions import ANYWHERE, STACK, Processor
from envwire.atari.console.chips.video import hmove
from envwire.atari.console.machine import LINE_CYCLES, RAM_BYTES, narrow
from envwire.atari.console.translator.discovery import Region
from envwire.atari.games.cartridges import BANK_BYTES
from envwire.native.codegen import if_else, when
from envwire.native.memory import Variables, View, constant_array
from envwire.native.values import Bool, Int


class StaticBusProcessor(Processor):
    """A `Processor` that resolves addresses at translation time, from its board and region.

    `Processor.read` and `Processor.write` explain the arguments `possible` and `again`.
    The attributes below describe the instruction that is being translated.
    """

    hot = False  # Whether the instruction runs often enough to inline a TIA register's handler.
    may_stop = False  # Whether it may have ended the frame or switched banks.
    may_wait = False  # Whether it may have written to WSYNC, and so waited for the next line.
    last_byte: Int = 0  # The last byte on the data bus.

    def __init__(self, console: View, board: Board, region: Region) -> None:
        super().__init__(console)
        self.board, self.region, self._image = board, region, bytes(board.rom)
        self._stack_is_in_ram = False
        self._found = Variables(byte=0)
        console.line_end = 0

    @contextlib.contextmanager
    def stack_in_ram(self) -> Iterator[None]:
        """Within this context, assume that the stack is in RAM. The caller has checked that.

        In general it need not be: games also point the stack at the TIA's registers.
        """
        self._stack_is_in_ram = True
        yield
        self._stack_is_in_ram = False

    def read(self, address: Int, possible: range = ANYWHERE) -> Int:
        if isinstance(address, int):
            self.last_byte = self._read_known(address)
        else:
            self.last_byte = self._read_dynamic(address, possible)
        return self.last_byte

    def write(
        self, address: Int, value: Int, possible: range = ANYWHERE, again: bool = False
    ) -> None:
        self.last_byte = value
        if isinstance(address, int):
            return self._write_known(address, value)
        memory, r = self.console.machine.memory, self.r
        if possible == STACK and self._stack_is_in_ram:
            memory[address % RAM_BYTES] = value
            return None
        self.may_stop = self.may_wait = True
        with if_else(_is_ram(address, possible)) as (in_ram, elsewhere):
            with in_ram:
                memory[address % RAM_BYTES] = value
            with elsewhere:
                if possible.stop <= STACK.stop:
                    r.cycle = tia.write_lazily(self.console, address, value, r.cycle)
                else:
                    r.cycle = bus.write(self.console, address, value, r.cycle, int(again))
        return None

    def _read_known(self, address: int) -> Int:
        """Read an address that is a constant."""
        console, cycle, at = self.console, self.r.cycle, address % BANK_BYTES
        if bus.is_ram(address):
            return console.machine.memory[address % RAM_BYTES]
        if bus.is_tia(address):
            return tia.read(console, address & 15, cycle, self.last_byte)
        if not bus.is_cartridge(address):
            return riot.read(console, address & 7, cycle)
        if (offset := self.region.rom_offset(self.board, address)) is not None:
            return self._image[offset]
        if self.board.has_ram and RAM_BYTES <= at < 2 * RAM_BYTES:
            return console.machine.memory[at]
        if self.board.has_dpc and at < dpc.READABLE:
            return cartridge.read_dpc(console, cycle, at=at)
        self.may_stop |= at >= self.board.first_hotspot
        return cartridge.read(console, address, cycle)

    def _write_known(self, address: int, value: Int) -> None:
        """Write to an address that is a constant."""
        console, r, register = self.console, self.r, address & 0x3F
        if bus.is_ram(address):
            console.machine.memory[address % RAM_BYTES] = value
        elif bus.is_cartridge(address) and self.board.has_ram and address % BANK_BYTES < RAM_BYTES:
            console.machine.memory[RAM_BYTES + address % RAM_BYTES] = value
        elif bus.is_cartridge(address):
            self.may_stop |= address % BANK_BYTES >= self.board.first_hotspot
            cartridge.write(console, address, value)
        elif not bus.is_tia(address):
            riot.write(console, address, value, r.cycle)
        elif register == tia.WSYNC:
            r.cycle = self._line_end() if self.hot else tia.next_line(r.cycle)
            self.may_wait = True
        elif register == tia.HMOVE and self.hot:
            hmove.write_inline(console, self.board, r.cycle)
        elif register in tia.REGISTERS:
            self.may_stop |= register == tia.VSYNC
            write = tia.write if self.hot else tia.write_out_of_line
            write(console, value, r.cycle, register=register)

    def _line_end(self) -> Int:
        """Return when a WSYNC ends. Usually that is one line after the previous WSYNC ended.

        With that guess, the processor need not wait for the cycle count and a division.
        """
        guess = Variables(end=self.console.line_end)
        with when(self.r.cycle > guess.end):
            guess.end = tia.next_line(narrow(self.r.cycle))
        self.console.line_end = guess.end + LINE_CYCLES
        return guess.end

    def _read_dynamic(self, address: Int, possible: range) -> Int:
        """Read an address that is computed at run time, with a fast path for its likeliest chip."""
        board, memory, found = self.board, self.console.machine.memory, self._found
        if possible == STACK and self._stack_is_in_ram:
            return memory[address % RAM_BYTES]
        first, last = (self.region.rom_offset(board, end) for end in (possible[0], possible[-1]))
        if first is not None and last == first + len(possible) - 1:
            return constant_array("rom", self._image)[address + (first - possible.start)]
        in_ram = possible != ANYWHERE and not bus.is_cartridge(possible.start)
        self.may_stop |= board.hotspots > 0 and possible.stop > cartridge.SELECTED
        usual = _is_ram(address, possible) if in_ram else cartridge.is_plain(board, address)
        with if_else(usual, likely=True) as (directly, through_bus):
            with directly:
                found.byte = memory[address % RAM_BYTES] if in_ram else self._read_rom(address)
            with through_bus:
                read = bus.read if possible.stop > STACK.stop else tia.read_lazily
                found.byte = read(self.console, address, self.r.cycle, self.last_byte)
        return found.byte

    def _read_rom(self, address: Int) -> Int:
        """Read plain ROM at a computed address, from a constant table if the bank is known."""
        first = self.region.slices[0]
        if first is None or self.board.sliced or self.board.bank_bit:
            return cartridge.read_rom(self.console, address)
        return constant_array("rom", self._image)[first // 4 * BANK_BYTES + address % BANK_BYTES]


def _is_ram(address: Int, possible: range) -> Bool:
    """Test for a RAM address. In pages 0 and 1, a single bit tells the RAM from the TIA."""
    return address & RAM_BYTES != 0 if possible.stop <= STACK.stop else bus.is_ram(address)
