"""Generates the address decoding, which routes a CPU read or write to its chip.

Address bits 12, 9 and 7 select the cartridge, the TIA, the RAM or the RIOT's registers.
"""

from __future__ import annotations

from envwire.atari.console.chips import cartridge, riot, tia
from envwire.atari.console.machine import RAM_BYTES
from envwire.native.codegen import ret, subroutine, when
from envwire.native.memory import View
from envwire.native.values import Bool, Int, Value, as_int


def is_cartridge(address: Int) -> Bool:
    return address & cartridge.SELECTED != 0


def is_tia(address: Int) -> Bool:
    return address & 0x1080 == 0


def is_ram(address: Int) -> Bool:
    return address & 0x1280 == 0x80


def is_riot(address: Int) -> Bool:
    return address & 0x1280 == 0x280


@subroutine
def read(console: View, address: Value, cycle: Value, last_byte: Value) -> Int:
    """Return the byte at any address.

    `last_byte` is the previous byte on the data bus. It supplies the six low bits of a read from
    the TIA, which drives only the other two.
    """
    with when(is_ram(address)):
        ret(console.machine.memory[address % RAM_BYTES])
    with when(cartridge.is_plain(console.board[0], address)):
        ret(cartridge.read_rom(console, address))
    console.active |= as_int(~is_riot(address) | (address & 7 >= riot.TIMER))
    with when(is_cartridge(address)):
        ret(cartridge.read(console, address, cycle))
    with when(is_riot(address)):
        ret(riot.read_any(console, address, cycle))
    return tia.read_any(console, address, cycle, last_byte)


@subroutine
def write(console: View, address: Value, value: Value, cycle: Value, again: Value) -> Int:
    """Write to any address, and return the cycle at which the CPU resumes: later after a WSYNC.

    `again` is 1 if the previous access was also a write. WSYNC does not halt the CPU then.
    """
    console.active = True
    with when(is_tia(address)):
        ret(tia.write_any(console, address, value, cycle, again))
    with when(is_ram(address)):
        console.machine.memory[address % RAM_BYTES] = value
        ret(cycle)
    with when(is_cartridge(address)):
        cartridge.write(console, address, value)
        ret(cycle)
    riot.write(console, address, value, cycle)
    return cycle
