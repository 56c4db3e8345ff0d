"""Generates the cartridge's reads and writes: its ROM, bank switching, and any extra RAM.

The cartridge's 4 KB of addresses are four windows of 1 KB. `Machine.slices` says which 1 KB slice
of the ROM each window shows. Accessing a hotspot address changes that mapping.
"""

from __future__ import annotations

from envwire.atari.console.board import ROM_BYTES, Board
from envwire.atari.console.chips import dpc
from envwire.atari.console.machine import RAM_BYTES
from envwire.atari.games.cartridges import BANK_BYTES, SLICE_BYTES
from envwire.native.codegen import if_else, ret, subroutine, when
from envwire.native.memory import View
from envwire.native.values import Bool, Int, Value, in_range

SELECTED = 0x1000  # The address bit that selects the cartridge.


def window_of(address: Int) -> Int:
    """Return the window, from 0 to 3, that an address lies in."""
    return address // SLICE_BYTES & 3


def rom_offset(mapped: Int, address: Int, bank_bit: Int) -> Int:
    """Return an address's offset in the ROM.

    `mapped` is the number of the slice in the address's window. `bank_bit` is `Board.bank_bit`.
    """
    return (mapped * SLICE_BYTES + address % SLICE_BYTES + ((~address & bank_bit) >> 1)) % ROM_BYTES


def is_plain(board: View | Board, address: Int) -> Bool:
    """Return whether an address is plain ROM, which can be read without a side effect."""
    return in_range((address ^ SELECTED) & 0x1FFF, board.plain_from, board.plain_to)


def read_rom(console: View, address: Int) -> Int:
    """Return the ROM's byte at an address under the current mapping, with no side effects."""
    board, mapped = console.board[0], console.machine.slices[window_of(address)]
    return board.rom[rom_offset(mapped, address, board.bank_bit)]


@subroutine
def read(console: View, address: Value, cycle: Value) -> Int:
    """Read any address of the cartridge, with its side effects."""
    board, at = console.board[0], address % BANK_BYTES
    with when((board.has_ram != 0) & in_range(at, RAM_BYTES, 2 * RAM_BYTES)):
        ret(console.machine.memory[at])
    with when((board.has_dpc != 0) & ~is_plain(board, address)):
        dpc.clock_random(console.machine.dpc)
        with when(at < dpc.READABLE):
            ret(dpc.read(console, at, cycle))
    _switch_bank(console, at)
    return read_rom(console, address)


@subroutine
def read_dpc(console: View, cycle: Value, *, at: int) -> Int:
    """A faster `read` for the DPC register `at`, which is known when the code is generated."""
    dpc.clock_random(console.machine.dpc)
    return dpc.read(console, at, cycle)


@subroutine
def write(console: View, address: Value, value: Value) -> None:
    board, at = console.board[0], address % BANK_BYTES
    with when((board.has_ram != 0) & (at < RAM_BYTES)):
        console.machine.memory[RAM_BYTES + at] = value
    with when(board.has_dpc != 0):
        dpc.clock_random(console.machine.dpc)
        with when(in_range(at, dpc.READABLE, 2 * dpc.READABLE)):
            dpc.write(console.machine.dpc, at, value)
    _switch_bank(console, at)


def _switch_bank(console: View, at: Int) -> None:
    """If the offset `at` is a hotspot, remap the ROM, and stop code that uses the old mapping."""
    board, slices = console.board[0], console.machine.slices
    hotspot = at - board.first_hotspot
    with when(in_range(hotspot, 0, board.hotspots)):
        console.stop_cycle = 0
        with if_else(board.sliced != 0) as (one_slice, whole_bank):
            with one_slice:
                slices[hotspot >> 3] = hotspot & 7
            with whole_bank:
                for window in range(4):
                    slices[window] = hotspot * 4 + window
