"""Generates the registers of the RIOT chip, with ALE's behavior: the timer and the input ports.

The timer does not tick. Its value is computed on each read, from the cycles since it was set.
"""

from __future__ import annotations

from envwire.native.codegen import ret, subroutine, switch, when
from envwire.native.memory import Variables, View, constant_array
from envwire.native.values import Int, Value, as_int, sign_extend

TIMER, TIMER_FLAG = 4, 5  # INTIM and TIMINT. Registers 6 and 7 mirror them.


def read(console: View, register: int, cycle: Int) -> Int:
    """Read a register, from 0 to 7, that is known when the code is generated."""
    riot, controls = console.machine.riot, console.controls
    if register < TIMER:
        # SWCHA, SWACNT, SWCHB and SWBCNT.
        return (controls.sticks, riot.swacnt, controls.switches, 0)[register]
    timer = Variables(left=riot.ticks - 1 - (_elapsed(riot, cycle) >> (riot.shift & 15)))
    if register & 1:
        return as_int((sign_extend(timer.left, 32) < 0) & (riot.expiry_read == 0)) << 7
    with when(timer.left < 0, likely=False):
        timer.left = _read_expired(console, cycle)
    return timer.left


def cycles_above(riot: View, floor: int, cycle: Int) -> Int:
    """Return the number of cycles until the timer reads less than `floor`, or expires."""
    return (riot.ticks - floor << (riot.shift & 15)) - _elapsed(riot, cycle)


@subroutine
def read_any(console: View, address: Value, cycle: Value) -> None:
    """Read a register whose address is known only at run time."""
    for register in switch(address & 7, range(8)):
        ret(read(console, register, cycle))


@subroutine
def write(console: View, address: Value, value: Value, cycle: Value) -> None:
    """Write to SWACNT, or start the timer through TIM1T, TIM8T, TIM64T or T1024T."""
    riot = console.machine.riot
    with when(address & 7 == 1):
        riot.swacnt = value
    with when(address & 0x14 == 0x14):
        riot.shift = constant_array("timer_shifts", bytes([0, 3, 6, 10]))[address & 3]
        riot.ticks, riot.set_at, riot.expiry_read = value, cycle, 0


def _elapsed(riot: View, cycle: Int) -> Int:
    return cycle - 1 - riot.set_at & 0xFFFFFFFF


@subroutine
def _read_expired(console: View, cycle: Value) -> Int:
    """Read a timer that has expired.

    After expiry the timer counts down once per cycle. Once the program has read the expired timer,
    it again counts down once per tick of `2 ** shift` cycles.
    """
    riot = console.machine.riot
    elapsed, shift = _elapsed(riot, cycle), riot.shift & 15
    in_ticks = riot.ticks - (elapsed >> shift)
    # The timer may have been set so long ago that the 32-bit count has wrapped around.
    with when(sign_extend(in_ticks - 1, 32) >= 0):
        ret(in_ticks - 1 & 0xFF)
    in_cycles = sign_extend((riot.ticks << shift) - elapsed - 1, 32)
    with when(riot.expiry_read == 0):
        with when(in_cycles > -2):
            ret(in_cycles & 0xFF)
        riot.expiry_read, riot.expiry_read_at = 1, cycle
    return in_ticks - (riot.expiry_read_at - riot.set_at - (riot.ticks << shift)) & 0xFF
