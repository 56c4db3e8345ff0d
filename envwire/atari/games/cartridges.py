"""The kinds of cartridge that the console plays, in one table.

The 6507 sees 4 KB of a cartridge at a time, as four windows of 1 KB. A larger ROM is mapped into
those windows in 1 KB slices. Accessing a "hotspot" address changes the mapping.
"""

from __future__ import annotations

from dataclasses import dataclass

BANK_BYTES, SLICE_BYTES = 0x1000, 0x400
_NO_HOTSPOTS = range(BANK_BYTES, BANK_BYTES)


@dataclass(frozen=True, slots=True)
class Cartridge:
    """One kind of cartridge. Addresses are offsets into its 4 KB."""

    name: str  # The standard name, which ALE's states also use.
    sizes: tuple[int, ...]  # The sizes of its ROM files. Bytes after the first size are ignored.
    hotspots: range = _NO_HOTSPOTS
    first_slice: int = 0  # The first of the four slices that a reset maps in.
    sliced: bool = False  # Whether a hotspot maps in one slice, and not a whole bank of four.
    bank_bit: int = 0  # Bank 1 is shown wherever this bit of the CPU's address is clear.
    ram_bytes: int = 0  # Extra RAM, written at the first addresses and read at the next.
    has_dpc: bool = False  # Whether it has the DPC chip, with registers at the first 128 addresses.

    @property
    def banks(self) -> int:
        """The number of banks that hotspots choose from. 0 if they choose no whole banks."""
        return 0 if self.sliced else len(self.hotspots)

    @property
    def plain(self) -> range:
        """The addresses that are plain ROM, which can be read without a side effect."""
        if self.has_dpc:
            return range(0x80, 0xFC0)
        return range(2 * self.ram_bytes, self.hotspots.start)


_TWO_BANKS, _FOUR_BANKS = range(0xFF8, 0xFFA), range(0xFF6, 0xFFA)
CARTRIDGES = {
    each.name: each
    for each in (
        Cartridge("2K", (2048, 4096)),
        Cartridge("4K", (4096, 8192)),
        Cartridge("F8", (8192,), _TWO_BANKS, first_slice=4),
        Cartridge("F8SC", (8192,), _TWO_BANKS, first_slice=4, ram_bytes=128),
        Cartridge("F6", (16384,), _FOUR_BANKS),
        Cartridge("F6SC", (16384,), _FOUR_BANKS, ram_bytes=128),
        Cartridge("E0", (8192,), range(0xFE0, 0xFF8), first_slice=4, sliced=True),
        Cartridge("FE", (8192,), bank_bit=0x2000),
        Cartridge("DPC", (10240, 10495, 10496), _TWO_BANKS, first_slice=4, has_dpc=True),
    )
}
