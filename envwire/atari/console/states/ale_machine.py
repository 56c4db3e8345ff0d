"""Converts between the console's `Machine` and the named fields of the same state in ALE.

The fields are those that ALE serializes (see `ale_fields`), and those that it leaves out, which
`format1` stores beside them: `half_drawn`, `grayed`, `cursor`, and `mask0` to `mask5`. The two
emulators differ in two main ways:

- ALE counts time from the cycle at which the frame began, and the console from the start of the
  scanline in which it began. The difference is `Machine.start_cycle`.
- ALE keeps each object's pixels as an offset into a table of masks. The console keeps a shape and a
  position.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from envwire.atari.console import machine as m
from envwire.atari.console.machine import LINE_CLOCKS, LINE_CYCLES, RAM_BYTES, WIDTH, Machine
from envwire.atari.console.states.ale_fields import Fields
from envwire.atari.games.game import Game

BLANK_MASK = -1  # The offset that stands for the mask with no pixels.
_MASK_ORDER = (m.BALL, m.MISSILE_0, m.MISSILE_1, m.PLAYER_0, m.PLAYER_1)
_MASK_ROW = 2 * WIDTH  # The bytes of one shape in a table of masks.
# The number of shapes in each object's table. The table repeats them for each position modulo 4.
_MASK_SHAPES = {m.BALL: 4, m.MISSILE_0: 32, m.MISSILE_1: 32, m.PLAYER_0: 16, m.PLAYER_1: 16}
# The highest valid offset of each mask: the five objects of `_MASK_ORDER`, then the playfield.
LAST_MASKS = (*(4 * _MASK_SHAPES[each] * _MASK_ROW - WIDTH for each in _MASK_ORDER), 4 * WIDTH)
_ENABLED_BITS = {m.PLAYER_0: 1, m.MISSILE_0: 2, m.PLAYER_1: 4, m.MISSILE_1: 8, m.BALL: 16}
_PLAYFIELD_ENABLED = 32


def fields_of(game: Game, machine: Machine) -> Fields:
    """Return ALE's fields for a machine, without the game's counters (score, lives, ...)."""
    cpu, tia, began = machine.cpu, machine.tia, machine.start_cycle
    fields = {
        name: (getattr(owner, key) if isinstance(key, str) else owner[key]) - began * per_cycle
        for name, owner, key, per_cycle in _shared_fields(machine)
    }
    playfield = tia.graphics[m.PLAYFIELD] >> 4 | tia.graphics[m.PLAYFIELD + 1] << 4
    playfield |= tia.graphics[m.PLAYFIELD + 2] << 12
    enabled = sum(bit for each, bit in _ENABLED_BITS.items() if tia.graphics[each])
    top = game.first_line * LINE_CLOCKS - 3 * began
    fields |= {
        "negative": cpu.nz & 0x180,
        "nonzero": cpu.nz & 0xFF,
        "brk": 1,
        "began": -3 * began,
        "top": top,
        "bottom": top + game.height * LINE_CLOCKS,
        "line_left": LINE_CLOCKS if tia.beam_clock == tia.top else -tia.beam_clock % LINE_CLOCKS,
        "cursor": m.pixels_before(tia.beam_clock) - m.pixels_before(tia.top),
        "lines": machine.cycle // LINE_CYCLES,
        "enabled": enabled | _PLAYFIELD_ENABLED * bool(playfield),
        "order": (tia.ctrlpf & (m.SCORE | m.PRIORITY)) << 5,
        "playfield": playfield,
        "blanking": tia.hmove_line >= m.next_hmove_line(tia.beam_clock),
        "grounded": tia.vblank & 0x80,
        "bank": machine.slices[0] // 4,
        "phase": int(machine.dpc.phase * 1e8) if 0 <= machine.dpc.phase < 1 else 0,
        "paddle_min": m.PADDLE_MIN,
        "paddle_max": game.paddle_max,
        "mask5": 4 * WIDTH * tia.shapes[m.PLAYFIELD],
    }
    for each in range(4):
        fields[f"color{each}"] = (tia.colors[each] | tia.color_loss) * 0x01010101
    for each in range(m.PLAYFIELD):
        fields[f"motion{each}"] = tia.motions[each] & 15
    for player in (m.PLAYER_0, m.PLAYER_1):
        fields[f"reflected{player}"] = reflected = tia.shapes[player] & m.REFLECTED
        fields[f"shown{player}"] = _reversed_if(reflected, tia.graphics[player])
    for index, each in enumerate(_MASK_ORDER):
        fields[f"mask{index}"] = _mask_offset(each, tia.shapes[each], tia.positions[each])
    return fields


def machine_of(game: Game, fields: Mapping[str, int]) -> Machine:
    """Return the machine for ALE's fields. The game's counters (score, lives, ...) stay 0."""
    machine = Machine(start_cycle=fields["began"] // -3)
    for name, owner, key, per_cycle in _shared_fields(machine):
        if name in fields:
            assign = setattr if isinstance(key, str) else type(owner).__setitem__
            assign(owner, key, fields[name] + machine.start_cycle * per_cycle)
    machine.cpu.nz = fields["negative"] << 8 | fields["nonzero"]
    if not game.cartridge.sliced:
        machine.slices[:] = range(4 * fields.get("bank", 0), 4 * fields.get("bank", 0) + 4)
    # Only a DPC cartridge stores this field. For the others it must be 1, as after a reset.
    machine.dpc.random |= not game.cartridge.has_dpc

    tia, playfield = machine.tia, fields["playfield"]
    tia.top = max(m.pixels_before(tia.beam_clock) - fields["cursor"], 0) // WIDTH * LINE_CLOCKS
    tia.hmove_line = m.next_hmove_line(tia.beam_clock) if fields["blanking"] else m.NO_LINE
    tia.color_loss = fields["color0"] & 1
    tia.colors[:] = [fields[f"color{each}"] & 0xFE for each in range(4)]
    tia.graphics[m.PLAYFIELD :] = playfield << 4, playfield >> 4, playfield >> 12
    tia.shapes[m.PLAYFIELD] = bool(fields["mask5"])
    for index, each in enumerate(_MASK_ORDER):
        tia.motions[each] = (fields[f"motion{each}"] ^ 8) - 8
        tia.graphics[each] = bool(fields["enabled"] & _ENABLED_BITS[each])
        tia.shapes[each] = _shape(each, fields[f"mask{index}"])
    for player in (m.PLAYER_0, m.PLAYER_1):
        reflected = fields[f"reflected{player}"]
        tia.shapes[player] |= m.REFLECTED * reflected
        tia.graphics[player] = _reversed_if(reflected, fields[f"shown{player}"] & 0xFF)
    return machine


def implied_fields(game: Game, fields: Mapping[str, int]) -> Fields:
    """Return the fields that ALE leaves out of a state, as its registers imply them."""
    sizes, control = (fields["nusiz0"], fields["nusiz1"]), fields["ctrlpf"]
    missiles = (m.BAR | (size & 7) << 2 | size >> 4 & 3 for size in sizes)
    shapes = (*(size & 7 for size in sizes), *missiles, m.BAR | control >> 4 & 3)
    drawn = m.pixels_before(fields["beam_clock"] - fields["began"]) - game.first_line * WIDTH
    half_drawn = int(fields["halted"] != m.FRAME_ENDED)
    found = {"half_drawn": half_drawn, "grayed": half_drawn, "cursor": drawn, "mask5": control & 1}
    for index, each in enumerate(_MASK_ORDER):
        found[f"mask{index}"] = _mask_offset(each, shapes[each], fields[f"position{each}"])
    return found


def _shared_fields(machine: Machine) -> Iterator[tuple[str, Any, Any, int]]:
    """Yield `(name, owner, key, per_cycle)` for each field that both emulators store alike.

    The console's value is the attribute or item `key` of `owner`. For a point in time, `per_cycle`
    is its units per CPU cycle: 1 for cycles, 3 for color clocks. For other fields it is 0.
    """
    cpu, riot, tia, dpc = machine.cpu, machine.riot, machine.tia, machine.dpc
    for owner, per_cycle, names in (
        (machine, 0, "frames episode_frames mode difficulty"),
        (cpu, 0, "a x y sp pc overflow decimal irq_disable carry halted"),
        (riot, 0, "ticks shift expiry_read swacnt"),
        (tia, 0, "last_lines vsync vblank ctrlpf enabl old_enabl collisions starfield star_phase"),
        (tia, 0, "half_drawn grayed"),
        (dpc, 0, "random"),
        (machine, 1, "cycle"),
        (riot, 1, "set_at expiry_read_at"),
        (tia, 1, "charging_since"),
        (dpc, 1, "music_cycle"),
        (tia, 3, "beam_clock vsync_until hmove_clock"),
    ):
        yield from ((name, owner, name, per_cycle) for name in names.split())
    for name, array, places in (
        ("paddle", machine.paddles, range(2)),
        ("more_paddle", machine.more_paddles, range(2)),
        ("ram", machine.memory, range(RAM_BYTES)),
        ("extra_ram", machine.memory, range(RAM_BYTES, 2 * RAM_BYTES)),
        ("slice", machine.slices, range(4)),
        ("nusiz", tia.nusiz, range(2)),
        ("enam", tia.enam, range(2)),
        ("position", tia.positions, range(m.PLAYFIELD)),
        *((name, getattr(tia, name), range(2)) for name in ("grp", "old_grp", "resmp")),
        ("vdel", tia.vdel, range(3)),
        ("counter", dpc.counters, range(8)),
        *((name, getattr(dpc, name), range(8)) for name in ("tops", "bottoms", "flags")),
        ("music_mode", dpc.music_mode, range(5, 8)),
    ):
        yield from ((f"{name}{index}", array, place, 0) for index, place in enumerate(places))


def _mask_offset(which: int, shape: int, position: int) -> int:
    """Return the offset in ALE's table of the mask for object `which`."""
    if shape == m.NO_SHAPE:
        return BLANK_MASK
    row = shape & 7 | (shape & m.SKIP_FIRST_COPY) >> 1 if which <= m.PLAYER_1 else shape - m.BAR
    return (position % 4 * _MASK_SHAPES[which] + row) * _MASK_ROW + WIDTH - (position & -4)


def _shape(which: int, offset: int) -> int:
    """Return the console's shape for a mask offset. This inverts `_mask_offset`."""
    if offset == BLANK_MASK:
        return m.NO_SHAPE
    row = offset // _MASK_ROW % _MASK_SHAPES[which]
    return row & 7 | row << 1 & m.SKIP_FIRST_COPY if which <= m.PLAYER_1 else m.BAR + row


def _reversed_if(reflected: int, byte: int) -> int:
    """Reverse a player's 8 bits if REFP is set, as ALE stores them."""
    return int(f"{byte:08b}"[::-1], 2) if reflected else byte
