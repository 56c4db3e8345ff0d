"""Generates the TIA's collision detection.

The TIA sets a latch when the beam passes a pixel that two objects both cover. To save time, this
happens in two stages. When an object changes, `watch` finds the pairs that overlap anywhere on the
line. When the beam moves, `latch` tests only those pairs against the pixels that it passes.
"""

from __future__ import annotations

from envwire.atari.console.chips.video import masks
from envwire.atari.console.machine import (
    BALL,
    LINE_CLOCKS,
    MISSILE_0,
    MISSILE_1,
    PLAYER_0,
    PLAYER_1,
    PLAYFIELD,
    WIDTH,
    narrow,
)
from envwire.native.codegen import jump_if, repeat, when
from envwire.native.memory import Variables, View, constant_array
from envwire.native.values import Bool, Int, Value, as_int, bitwise_or, maximum, minimum, select

# The pairs of objects, by their bit in `Tia.collisions`.
PAIRS = (
    *((MISSILE_0, PLAYER_1), (MISSILE_0, PLAYER_0), (MISSILE_1, PLAYER_0), (MISSILE_1, PLAYER_1)),
    *((one, other) for one in range(BALL) for other in (PLAYFIELD, BALL)),
    *((BALL, PLAYFIELD), (PLAYER_0, PLAYER_1), (MISSILE_0, MISSILE_1)),
)


def watch(console: View, objects: list[Value], *changed: int) -> Bool:
    """Add to `Beam.watched` the unlatched, overlapping pairs that include a `changed` object.

    `objects` are the six masks. Return whether there are any such pairs.
    """
    found = Variables(pairs=0)
    # One cheap test for any overlap comes first, as most changes cause none.
    covered = [mask for each, mask in enumerate(objects) if each not in changed]
    overlaps = []
    for each in changed:
        overlaps += [objects[each] & bitwise_or(covered)] if covered else []
        covered = [bitwise_or([*covered, objects[each]])]
    with when(_any(bitwise_or(overlaps))):
        found.pairs = ~console.machine.tia.collisions & bitwise_or(
            as_int(_any(objects[one] & objects[other])) << bit
            for bit, (one, other) in enumerate(PAIRS)
            if one in changed or other in changed
        )
        console.beam.watched |= found.pairs
    return found.pairs != 0


def latch(console: View, target: Int) -> None:
    """Latch the watched pairs that overlap between the beam's position and the clock `target`.

    A pair stays watched only if its objects overlap somewhere on the line, but not in that span.
    During VBLANK nothing collides, and no pair stays watched.
    """
    tia, beam = console.machine.tia, console.beam
    start = narrow(tia.beam_clock)
    left = start % LINE_CLOCKS
    right = left + target - start  # Like `left`, counted from the start of the beam's line.
    swept = masks.passed_at(minimum(right, LINE_CLOCKS)) & ~masks.passed_at(left)
    swept |= masks.passed_at(minimum(maximum(right - LINE_CLOCKS, 0), LINE_CLOCKS))
    swept &= masks.left_of(WIDTH)
    objects = constant_array("pairs", bytes(each for pair in PAIRS for each in pair))
    pairs = Variables(untested=select(tia.vblank & 2 == 0, beam.watched, 0), hit=0, overlap=0)
    with repeat() as done:
        jump_if(pairs.untested == 0, done)
        bit = pairs.untested.trailing_zeros()
        one, other = (beam.masks.load_vector(4 * objects[2 * bit + side], 4) for side in range(2))
        pairs.hit |= as_int(_any(one & other & swept)) << bit
        pairs.overlap |= as_int(_any(one & other)) << bit
        pairs.untested &= pairs.untested - 1
    tia.collisions |= pairs.hit
    beam.watched = pairs.overlap & ~pairs.hit


def _any(mask: Value) -> Bool:
    return as_int(mask != 0) != 0
