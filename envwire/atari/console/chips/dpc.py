"""Generates the DPC, the extra chip in Pitfall 2's cartridge.

It has a random number generator and eight data fetchers. A fetcher is a counter that steps down
through 2 KB of graphics ROM. Its flag is set while the counter is between the fetcher's `top` and
`bottom` registers. The last three fetchers can instead be music voices. In a register's address
`at`, bits 0 to 2 select the fetcher, and bits 3 to 5 the function.
"""

from __future__ import annotations

from envwire.native.codegen import loop, switch, when
from envwire.native.memory import Variables, View
from envwire.native.values import DOUBLE, Int, as_int, select, sign_extend

READABLE = 0x40  # The number of read registers. As many write registers follow them.
FIRST_VOICE = 5  # The first fetcher that has a music mode.
_LAST_GRAPHICS_BYTE = 0x27FF
_AMPLITUDES = (4, 5, 6)  # What each voice adds to the output.
_OSCILLATOR_HZ, _PROCESSOR_HZ = 15_750.0, 1_193_191.66666667


def clock_random(dpc: View) -> None:
    """Advance the random number's shift register, as every access to the chip does."""
    bits = dpc.random
    dpc.random = (bits << 1 | ~(bits >> 7 ^ bits >> 5 ^ bits >> 4 ^ bits >> 3) & 1) & 0xFF


def read(console: View, at: Int, cycle: Int) -> Int:
    """Return a read register's value, and step its fetcher unless the fetcher is in music mode."""
    dpc, index = console.machine.dpc, at & 7
    counter = dpc.counters[index] & 0x7FF
    at_top, at_bottom = counter & 0xFF == dpc.tops[index], counter & 0xFF == dpc.bottoms[index]
    dpc.flags[index] = flag = select(at_top, 0xFF, select(at_bottom, 0, dpc.flags[index]))
    graphics = console.board[0].rom[_LAST_GRAPHICS_BYTE - counter]
    found = Variables(byte=0)
    # By function: the random number, graphics, graphics masked by the flag, and the flag.
    choices = {0: dpc.random & 0xFF, 1: graphics, 2: graphics & flag, 7: flag}
    for function in switch(at >> 3, choices):
        found.byte = choices[function]
    with when(at >> 2 == 1):
        found.byte = _music_amplitude(dpc, cycle)
    with when(dpc.music_mode[index] == 0):
        dpc.counters[index] = dpc.counters[index] - 1 & 0x7FF
    return found.byte


def write(dpc: View, at: Int, value: Int) -> None:
    """Set a fetcher's top, bottom, or counter's low or high byte, or reset the random number."""
    index = at & 7
    counter = dpc.counters[index]
    for function in switch(at >> 3 & 7, (0, 1, 2, 3, 6)):
        match function:
            case 0:
                dpc.tops[index], dpc.flags[index] = value, 0
            case 1:
                dpc.bottoms[index] = value
            case 2:
                low = select(dpc.music_mode[index] != 0, dpc.tops[index], value)
                dpc.counters[index] = counter & 0x700 | low
            case 3:
                dpc.counters[index] = (value & 7) << 8 | counter & 0xFF
                dpc.music_mode[index] = as_int((index >= FIRST_VOICE) & (value & 0x10 != 0))
            case _:
                dpc.random = 1


def _music_amplitude(dpc: View, cycle: Int) -> Int:
    """Advance the three voices to `cycle`, and return the sum of their amplitudes."""
    cycles = sign_extend(cycle - dpc.music_cycle, 32).to_float(DOUBLE)
    phase = cycles * _OSCILLATOR_HZ / _PROCESSOR_HZ + dpc.phase
    beats = phase.to_int()
    dpc.music_cycle, dpc.phase = cycle, phase - beats.to_float(DOUBLE)
    with loop(FIRST_VOICE, 8) as voice, when((beats > 0) & (dpc.music_mode[voice] != 0)):
        top, counter = dpc.tops[voice], dpc.counters[voice]
        low = (counter & 0xFF) - beats % (top + 1)
        low = select(top == 0, 0, select(low < 0, low + top + 1, low))
        inside = select(low <= top, 0xFF, dpc.flags[voice])
        dpc.flags[voice] = select(low <= dpc.bottoms[voice], 0, inside)
        dpc.counters[voice] = counter & 0x700 | low
    voices = enumerate(_AMPLITUDES, FIRST_VOICE)
    return sum(
        select((dpc.music_mode[v] != 0) & (dpc.flags[v] != 0), level, 0) for v, level in voices
    )
