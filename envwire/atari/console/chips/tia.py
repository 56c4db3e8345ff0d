"""Generates the reads and writes of the registers of the TIA, the video chip, with ALE's timing.

`REGISTERS`, at the end, maps each write register to its handler. A handler updates `Machine.tia`,
and tells the `beam` of any change that could be visible. The sound registers are left out, because
a program cannot read them back.

A "cycle" is a CPU cycle, and a "clock" a color clock: a third of a cycle, or one pixel.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from ctypes import c_uint64
from functools import partial

from envwire.atari.console.board import GROUNDED
from envwire.atari.console.chips.video import beam, hmove, masks, scanlines
from envwire.atari.console.machine import (
    BACKGROUND_COLOR,
    BALL,
    BAR,
    FRAME_ENDED,
    HBLANK_CLOCKS,
    LINE_CLOCKS,
    LINE_CYCLES,
    MISSILE_0,
    MISSILE_1,
    NEVER,
    PLAYER_1,
    PLAYER_COLOR,
    PLAYFIELD,
    PLAYFIELD_COLOR,
    REFLECTED,
    SKIP_FIRST_COPY,
    WIDTH,
)
from envwire.native.codegen import if_else, ret, subroutine, switch, when
from envwire.native.memory import Array, Variables, View, constant_array, store_byte_in_word
from envwire.native.values import Int, Value, as_int, select, sign_extend

VSYNC, WSYNC, HMOVE = 0x00, 0x02, 0x2A
_VDELBL = 2  # The ball's index in `Tia.vdel`.
_PLAYFIELD_REGISTERS = range(0x0D, 0x10)
# The clocks from a write until it takes effect: 1 for VBLANK, REFP and GRP; 8 for NUSIZ and RESM.
_DELAYS = dict.fromkeys((0x01, 0x0B, 0x0C, 0x1B, 0x1C), 1) | dict.fromkeys((4, 5, 0x12, 0x13), 8)
# ALE's special cases for RESM and RESBL soon after an HMOVE. For each object: (cycles since the
# HMOVE, cycle within the line) -> position.
_RESET_QUIRKS = {
    MISSILE_0: {(20, 23): 8},
    MISSILE_1: {(3, 6): 3},
    BALL: {(18, 20): 10, (18, 23): 10, (3, 6): 3, (7, 10): 6, (6, 9): 5},
}
# The registers whose handlers are too long to inline at every use.
_OUT_OF_LINE = {0x00, 0x01, *range(0x10, 0x15)}


class RegisterWrite:
    """One write to a TIA register, as its handler receives it."""

    def __init__(self, console: View, register: int, value: Int, cycle: Int) -> None:
        self.console, self.tia = console, console.machine.tia
        self.value, self.cycle, self.clock = value, cycle, cycle * 3
        self._register = register

    @property
    def seen_at(self) -> Int:
        """The clock at which the write takes effect."""
        return self.clock + _delay(self._register, self.cycle)

    def set_graphics(self, at: int, value: Int, unless_delayed: int | None = None) -> None:
        """Set an entry of `Tia.graphics`, unless `Tia.vdel[unless_delayed]` is set."""
        with (
            when(self.tia.graphics[at] != value),
            when(unless_delayed is None or self.tia.vdel[unless_delayed] == 0),
        ):
            _set_graphics(self.console, value, self.seen_at, at=at)


@contextlib.contextmanager
def _moving(console: View, clock: Int, which: int) -> Iterator[None]:
    """Wrap a change to an object's position or shape: sync the beam, then update the mask."""
    beam.sync(console, clock)
    yield
    beam.object_moved(console, clock, which)


@beam.after_sync
def _set_graphics(console: View, value: Value, clock: Value, *, at: int) -> None:
    console.machine.tia.graphics[at] = value
    ret(beam.object_changed(console, clock, which=min(at, PLAYFIELD)))


@beam.after_sync
def _record_color(console: View, value: Value, clock: Value, *, which: int) -> None:
    beam.palette_changed(console, clock, which, value)


def read(console: View, register: int, cycle: Int, last_byte: Int) -> Int:
    """Read a register that is known at compile time.

    The TIA drives bits 6 and 7. The others come from `last_byte`, the previous byte on the bus.
    """
    return _high_bits(console, register, cycle) | last_byte & 0x3F


def _high_bits(console: View, register: int, cycle: Int) -> Int:
    """Return bits 6 and 7 of a read register."""
    machine, tia = console.machine, console.machine.tia
    # The collision latches, CXM0P to CXPPMM. Register 6, CXBLPF, has only one.
    if register < 8:
        beam.sync(console, cycle * 3)
        if register == 6:
            return tia.collisions >> 5 & 0x80
        pair = tia.collisions >> 2 * register - (register == 7)
        return (pair & 1) << 7 | (pair & 2) << 5
    if register < 12:  # INPT0 to INPT3: whether a paddle's capacitor has charged.
        needed, began = console.charge_cycles[register - 8], machine.start_cycle
        charged = cycle - began > tia.charging_since - began + needed & 0xFFFFFFFF
        return as_int(select(needed < 0, needed == GROUNDED, charged & (tia.vblank < 0x80))) << 7
    # INPT4 and INPT5: the joysticks' buttons.
    return console.controls.buttons[register - 12] if register < 14 else 0


def write(console: View, value: Int, cycle: Int, *, register: int) -> None:
    """Write to a register that is known at compile time. A short handler is inlined.

    The caller ensures that `cycle` is before `Board.cutoff`.
    """
    if register in _OUT_OF_LINE:
        write_out_of_line(console, value, cycle, register=register)
    else:
        REGISTERS[register](RegisterWrite(console, register, value, cycle))


@subroutine
def write_out_of_line(console: View, value: Value, cycle: Value, *, register: int) -> None:
    """Like `write`, but through one shared subroutine per register."""
    REGISTERS[register](RegisterWrite(console, register, value, cycle))


def next_line(cycle: Int) -> Int:
    """Return the cycle at which the CPU resumes after a write to WSYNC."""
    return (cycle + LINE_CYCLES - 1) // LINE_CYCLES * LINE_CYCLES


@subroutine
def read_any(console: View, address: Value, cycle: Value, last_byte: Value) -> Int:
    """Read a register that is known only at run time. As in ALE, the beam always catches up."""
    beam.catch_up(console, cycle * 3)
    return read_lazily(console, address, cycle, last_byte)


@subroutine
def read_lazily(console: View, address: Value, cycle: Value, last_byte: Value) -> None:
    """Like `read_any`, but move the beam only if the result depends on it."""
    for register in switch(address & 15, range(16)):
        ret(read(console, register, cycle, last_byte))


@subroutine
def write_any(console: View, address: Value, value: Value, cycle: Value, again: Value) -> Int:
    """Write to a register that is known only at run time. As in ALE, the beam always catches up.

    Return the cycle at which the CPU resumes. WSYNC has no effect if the previous access was also a
    write (`again`).
    """
    register = address & 0x3F
    delays = constant_array("delays", bytes(_delay(r, c) for r in range(64) for c in range(4)))
    beam.catch_up(console, cycle * 3 + delays[register * 4 + (cycle & 3)])
    with when(cycle >= console.board[0].cutoff, likely=False):
        _end_frame(console)
    return select(again != 0, cycle, write_lazily(console, address, value, cycle))


def write_lazily(console: View, address: Int, value: Int, cycle: Int) -> Int:
    """Like `write_any`, but move the beam only if necessary. Valid only before `Board.cutoff`."""
    resumes = Variables(at=cycle)
    with if_else(address & 0x3F == WSYNC, likely=False) as (waits, other):
        with waits:
            resumes.at = next_line(cycle)
        with other:
            _write_register(console, address & 0x3F, value, cycle)
    return resumes.at


@subroutine
def _write_register(console: View, register: Value, value: Value, cycle: Value) -> None:
    for each in switch(register, REGISTERS):
        ret(write_out_of_line(console, value, cycle, register=each))


def _delay(register: int, cycle: Int) -> Int:
    """Return the clocks until a write takes effect. For PF0 to PF2 that depends on the cycle."""
    return (cycle + 2 & 3) + 2 if register in _PLAYFIELD_REGISTERS else _DELAYS.get(register, 0)


def _end_frame(console: View) -> None:
    console.machine.cpu.halted, console.stop_cycle = FRAME_ENDED, 0


def _write_vsync(w: RegisterWrite) -> None:
    """End the frame when VSYNC is turned off after being on for at least one scanline."""
    # ALE counts clocks from the frame's start in 32 bits. Do the same, to wrap as ALE does.
    began = w.console.machine.start_cycle * 3
    w.tia.vsync = w.value
    with if_else(w.value & 2 != 0) as (starting, ending):
        with starting:
            w.tia.vsync_until = w.clock + LINE_CLOCKS
        with ending, when(w.clock - began >= sign_extend(w.tia.vsync_until - began, 32)):
            beam.catch_up(w.console, w.clock)
            w.tia.vsync_until = NEVER + began
            _end_frame(w.console)


def _write_vblank(w: RegisterWrite) -> None:
    """Bit 1 blanks the screen. Bit 7 grounds the paddles' capacitors: clearing it charges them."""
    old = w.tia.vblank
    with when((old ^ w.value) & 2 != 0):
        beam.sync(w.console, w.seen_at)
        with when(beam.is_drawing(w.console)):
            beam.palette_changed(w.console, w.seen_at, scanlines.VBLANK_BYTE, w.value & 2)
        beam.watch_all(w.console, w.seen_at)
    with when(old & ~w.value & 0x80 != 0):
        w.tia.charging_since = w.cycle
    w.tia.vblank = w.value


def _write_nusiz(player: int, w: RegisterWrite) -> None:
    with when(w.tia.nusiz[player] ^ w.value | w.console.beam.by_lines != 0):
        _set_nusiz(w.console, w.value, w.seen_at, player=player)


@beam.after_sync
def _set_nusiz(console: View, value: Value, clock: Value, *, player: int) -> None:
    tia, missile = console.machine.tia, MISSILE_0 + player
    tia.nusiz[player] = value
    _set_shape(console, clock, player, tia.shapes[player] & REFLECTED | value & 7)
    _set_shape(console, clock, missile, beam.missile_shape(value))


def _set_shape(console: View, clock: Int, which: int, shape: Int) -> None:
    with when(console.machine.tia.shapes[which] != shape):
        console.machine.tia.shapes[which] = shape
        beam.object_moved(console, clock, which)


def _write_color(which: int, w: RegisterWrite) -> None:
    color = w.value & 0xFE
    with when(beam.is_drawing(w.console)), when(w.tia.colors[which] != color):
        _record_color(w.console, color, w.seen_at, which=which)
    w.tia.colors[which] = color


def _write_ctrlpf(w: RegisterWrite) -> None:
    with when(w.tia.ctrlpf ^ w.value | w.console.beam.by_lines != 0):
        _set_ctrlpf(w.console, w.value, w.seen_at)


@subroutine
def _set_ctrlpf(console: View, value: Value, clock: Value) -> None:
    """Set the ball's size and the playfield's mode.

    Once the beam has reached the middle of the line, a change of mirroring waits for the next line.
    """
    tia, mirrored = console.machine.tia, value & 1
    beam.sync(console, clock)
    mode_changes, tia.ctrlpf = (tia.ctrlpf ^ value) & 7, value
    _set_shape(console, clock, BALL, BAR | value >> 4 & 3)
    with when(mode_changes | tia.shapes[PLAYFIELD] ^ mirrored != 0):
        with when(clock % LINE_CLOCKS < HBLANK_CLOCKS + WIDTH // 2 - 1):
            tia.shapes[PLAYFIELD] = mirrored
        with when(tia.shapes[PLAYFIELD] != mirrored):
            beam.await_line_end(console, clock)
        beam.object_moved(console, clock, PLAYFIELD)


def _write_refp(player: int, w: RegisterWrite) -> None:
    flips = (w.tia.shapes[player] ^ w.value) & REFLECTED != 0
    with when(flips), _moving(w.console, w.seen_at, player):
        w.tia.shapes[player] ^= REFLECTED


def _write_pf(part: int, w: RegisterWrite) -> None:
    w.set_graphics(PLAYFIELD + part, w.value if part else w.value & 0xF0)


def _reset_position(w: RegisterWrite, lag: int) -> Int:
    """Return where RESxx puts an object: `lag` pixels after the beam, or at the left edge."""
    x = w.clock % LINE_CLOCKS - HBLANK_CLOCKS
    return select(x < 0, lag - 2, (x + lag) % WIDTH)


def _write_resp(player: int, w: RegisterWrite) -> None:
    """Move a player to the beam's position.

    NUSIZ can draw up to three copies of a player on a line. The first copy is skipped for the rest
    of the line, unless the write comes just before a copy would start. A copy that is already being
    drawn gets 11 more clocks at the old position.
    """
    tia, position = w.tia, _reset_position(w, 5)
    about_to, under_way = 1, 2
    phases = bytearray(8 * WIDTH)
    for mode, (copies, stretch) in enumerate(zip(masks.COPIES, masks.STRETCH, strict=True)):
        for at in (mode * WIDTH + start for start in copies):
            phases[at : at + 4 + 8 * stretch] = [about_to] * 4 + [under_way] * 8 * stretch
    distance = (position + 2 * WIDTH - tia.positions[player]) % WIDTH
    phase = constant_array("phases", bytes(phases))[(tia.nusiz[player] & 7) * WIDTH + distance]
    with when(phase == under_way):
        beam.catch_up(w.console, w.clock + 11)
    with _moving(w.console, w.seen_at, player):
        _place(tia, player, position)
        shape = tia.shapes[player] & ~SKIP_FIRST_COPY
        tia.shapes[player] = shape | select(phase == about_to, 0, SKIP_FIRST_COPY)
    beam.await_line_end(w.console, w.seen_at)


def _write_resm_or_resbl(bar: int, w: RegisterWrite) -> None:
    position, since = _reset_position(w, 4), sign_extend(w.clock - w.tia.hmove_clock, 32)
    for (cycles, cycle), quirk in _RESET_QUIRKS[bar].items():
        position = select((since == 3 * cycles) & (w.cycle % LINE_CYCLES == cycle), quirk, position)
    with _moving(w.console, w.seen_at, bar):
        _place(w.tia, bar, position)


def _place(tia: View, which: int, position: Int) -> None:
    """Set an object's position."""
    store_byte_in_word(tia.positions.address, which, position)
    if which == MISSILE_0:  # Undo any change of shape by the starfield effect.
        tia.shapes[which] = beam.missile_shape(tia.nusiz[0])


def _write_grp(player: int, w: RegisterWrite) -> None:
    """Set GRP0 or GRP1, and update the other player's delayed GRP. GRP1 also sets `old_enabl`.

    Once its delayed copy is up to date, an object shows the same with or without vertical delay.
    """
    tia, other = w.tia, 1 - player
    tia.grp[player] = w.value
    w.set_graphics(player, w.value, unless_delayed=player)
    tia.old_grp[other] = graphics = tia.grp[other]
    w.set_graphics(other, graphics)
    if player == PLAYER_1:
        tia.old_enabl = on = tia.enabl
        w.set_graphics(BALL, on)


def _write_enam(player: int, w: RegisterWrite) -> None:
    w.tia.enam[player] = on = w.value >> 1 & 1
    w.set_graphics(MISSILE_0 + player, on & ~w.tia.resmp[player])


def _write_enabl(w: RegisterWrite) -> None:
    w.tia.enabl = on = w.value >> 1 & 1
    w.set_graphics(BALL, on, unless_delayed=_VDELBL)


def _write_motion(which: int, w: RegisterWrite) -> None:
    """Set one of the motion registers, HMP0 to HMBL.

    Changing HMM0 from 7 to 6, 21 cycles after HMOVE, starts the glitch of `Tia.starfield`.
    """
    tia, motion = w.tia, sign_extend(w.value, 8) >> 4
    if which == MISSILE_0:
        is_21_cycles_later = sign_extend(w.clock - tia.hmove_clock, 32) == 21 * 3
        with when(is_21_cycles_later & (tia.motions[which] == 7) & (motion == 6), likely=False):
            _start_starfield(w.console, w.seen_at)
    store_byte_in_word(tia.motions.address, which, motion)  # HMOVE loads them all at once.


@subroutine
def _start_starfield(console: View, clock: Value) -> None:
    beam.sync(console, clock)
    console.machine.tia.starfield, console.machine.tia.star_phase = 1, 0
    beam.await_line_end(console, clock)


def _write_vdel(which: int, w: RegisterWrite) -> None:
    """Set VDELP0, VDELP1 or VDELBL, which selects the delayed copy of an object's graphics."""
    tia, delayed = w.tia, w.value & 1
    tia.vdel[which] = delayed
    if which == _VDELBL:
        w.set_graphics(BALL, select(delayed != 0, tia.old_enabl, tia.enabl))
    else:
        w.set_graphics(which, select(delayed != 0, tia.old_grp[which], tia.grp[which]))


def _write_resmp(player: int, w: RegisterWrite) -> None:
    """Hide a missile while it is locked to its player, and center it on the player on release."""
    with when(w.tia.resmp[player] != (locked := w.value >> 1 & 1)):
        _set_resmp(w.console, locked, w.seen_at, player=player)


@beam.after_sync
def _set_resmp(console: View, locked: Value, clock: Value, *, player: int) -> None:
    tia = console.machine.tia
    with when(locked == 0):
        middle = 4 * constant_array("stretch", bytes(masks.STRETCH))[tia.nusiz[player] & 7]
        _place(tia, MISSILE_0 + player, (tia.positions[player] + middle) % WIDTH)
    tia.resmp[player] = locked
    tia.graphics[MISSILE_0 + player] = tia.enam[player] & ~locked
    beam.object_changed(console, clock, which=MISSILE_0 + player)


def _write_hmclr(w: RegisterWrite) -> None:
    Array(w.tia.motions.address, c_uint64)[0] = 0


def _write_cxclr(w: RegisterWrite) -> None:
    beam.sync(w.console, w.seen_at)
    with when(w.tia.collisions != 0):
        w.tia.collisions = 0
        beam.watch_all(w.console, w.seen_at)


def _consecutive(
    first: int, write: Callable[[int, RegisterWrite], None], *which: int
) -> dict[int, _Handler]:
    """Return handlers for consecutive registers from `first` on, one for each of `which`."""
    return {first + offset: partial(write, each) for offset, each in enumerate(which)}


_Handler = Callable[[RegisterWrite], object]
REGISTERS: dict[int, _Handler] = {
    VSYNC: _write_vsync,
    0x01: _write_vblank,  # VBLANK
    **_consecutive(0x04, _write_nusiz, 0, 1),  # NUSIZ
    **_consecutive(0x06, _write_color, PLAYER_COLOR, PLAYER_COLOR + 1),  # COLUP
    **_consecutive(0x08, _write_color, PLAYFIELD_COLOR, BACKGROUND_COLOR),  # COLUPF, COLUBK
    0x0A: _write_ctrlpf,  # CTRLPF
    **_consecutive(0x0B, _write_refp, 0, 1),  # REFP
    **_consecutive(0x0D, _write_pf, 0, 1, 2),  # PF
    **_consecutive(0x10, _write_resp, 0, 1),  # RESP
    **_consecutive(0x12, _write_resm_or_resbl, MISSILE_0, MISSILE_1, BALL),  # RESM, RESBL
    **_consecutive(0x1B, _write_grp, 0, 1),  # GRP
    **_consecutive(0x1D, _write_enam, 0, 1),  # ENAM
    0x1F: _write_enabl,  # ENABL
    **_consecutive(0x20, _write_motion, *range(PLAYFIELD)),  # HMP, HMM, HMBL
    **_consecutive(0x25, _write_vdel, 0, 1, 2),  # VDELP, VDELBL
    **_consecutive(0x28, _write_resmp, 0, 1),  # RESMP
    HMOVE: lambda w: hmove.write(w.console, w.cycle),
    0x2B: _write_hmclr,  # HMCLR
    0x2C: _write_cxclr,  # CXCLR
}
