"""Generates the compiled kernel of the pixel reduction. `reducer` has the numpy reference.

One kernel serves every plan. Little of a screen changes from one step to the next, so the kernel
recomputes only the outputs that depend on changed pixels. `layout` explains words and tiles.

The result must equal numpy's to the bit, so products and sums keep the same order and rounding.
The kernel may add or skip terms with a weight of zero, since those leave a sum unchanged.
"""

from __future__ import annotations

from ctypes import c_float, c_int32, c_uint8, c_uint16, c_uint64
from typing import Any

from envwire.atari.pixels.layout import BAND_STEP, COMMON, LANES, SIDE, WORD, PackedPlan
from envwire.native.codegen import if_else, jump_if, loop, new_label, place_label, subroutine, when
from envwire.native.memory import Array, Variables, View, memcpy, memset, stack_array
from envwire.native.values import Int, Value, as_int, maximum, minimum, raw, select, splat

_COMPARED = 32  # Pixels per vector load, when screens are compared.
_CHUNK = 16  # Pixels per vector load, when the two screens are combined into index pairs.


@subroutine
def load_screens(canvas: View, screens: Value, previous: Value, flicker: Value) -> None:
    """Copy two new screens to the canvas, and mark the words that differ from the last call's.

    To avoid keeping both of the last call's screens, `previous` holds only the second of them.
    `flicker` holds, per row, a mask of the words in which the last call's two screens differed from
    each other. These words always count as changed.
    The console does not need this function: it marks changes as it draws.
    """
    plan, pending = canvas.plan[0], Array(flicker, c_uint64)
    width, size = plan.width, plan.width * plan.height
    memcpy(canvas.first, screens, 2 * size)
    with loop(0, plan.height) as y:
        first, second, stored = (
            s.offset(y * width) for s in (canvas.first, canvas.second, previous)
        )
        differing = differing_words(first, second, width)
        canvas.changed[y] |= pending[y] | differing | differing_words(stored, second, width)
        pending[y] = differing
    memcpy(previous, canvas.second, size)


def differing_words(one: Value, other: Value, width: Int) -> Int:
    """Return a mask of the words in which two rows of pixels differ.

    Bits beyond the rows' end may be set too, which is harmless.
    """
    found = Variables(words=0)
    with loop(0, width, _COMPARED) as x:
        ours, theirs = (Array(row, c_uint8).load_vector(x, _COMPARED) for row in (one, other))
        found.words |= as_int((ours ^ theirs).bitcast(8 * WORD) != 0) << x // WORD
    return found.words


@subroutine
def reduce(canvas: View) -> None:
    """Recompute the parts of the frame that depend on changed words, and clear the marks."""
    plan, rows, words = canvas.plan[0], stack_array(c_int32, SIDE), stack_array(c_uint64, SIDE)
    # First list the frame rows to recompute in `rows`, each with its changed words in `words`.
    # `due.words` is the union of these masks. A list is made without branches, which would often be
    # mispredicted: each item is stored, and counted only if it belongs there.
    due, taps, sources = Variables(count=0, words=0), plan.taps, plan.first_sources
    with loop(0, plan.rows) as row:
        first, found = sources[row], Variables(words=0)
        with loop(first, first + taps) as y:
            found.words |= canvas.changed[y]
        rows[due.count], words[due.count] = row, found.words
        due.count += as_int(found.words != 0)
        due.words |= found.words
    memset(canvas.changed.address, 0, 8 * plan.height)
    # Then recompute each tile, but only in the listed rows where a word that it reads has changed.
    own_rows = stack_array(c_int32, SIDE)
    with (
        loop(0, plan.tile_count) as index,
        when((reach := plan.tiles[index].words) & due.words != 0),
    ):
        own = Variables(count=0)
        with loop(0, due.count) as at:
            own_rows[own.count] = rows[at]
            own.count += as_int(words[at] & reach != 0)
        arguments = canvas, plan.tiles[index], own_rows.address, own.count
        with if_else(plan.common != 0, likely=True) as (common, other):
            with common:
                _reduce_tile(*arguments, 0, common=True)
            with other, loop(0, plan.channels) as channel:
                _reduce_tile(*arguments, channel, common=False)


@subroutine
def _reduce_tile(
    canvas: View, tile: View, rows: Value, count: Value, channel: Value, *, common: bool
) -> None:
    """Recompute one channel of a tile in `count` rows. `common` is `PackedPlan.common`."""
    plan = _CommonPlan(canvas.plan[0]) if common else canvas.plan[0]
    horizontal = _HorizontalPass(canvas, plan, tile, channel)
    with loop(0, count) as at:
        row = Array(rows, c_int32)[at]
        _store(canvas, plan, tile, channel, row, _vertical_pass(plan, horizontal, row))


class _CommonPlan:
    """Stands in for a `PackedPlan` whose `common` is set, with constants for the fields it fixes.

    LLVM then removes the branches for other plans. Both passes are also fully unrolled.
    """

    def __init__(self, plan: View) -> None:
        fields = (field[0] for field in PackedPlan._fields_ if field[0] not in COMMON)
        vars(self).update({name: getattr(plan, name) for name in fields})
        vars(self).update({name: Value(raw(value)) for name, value in COMMON.items()})


class _HorizontalPass:
    """Emits the horizontal pass for one tile.

    Most rows of an Atari screen equal the row above, so the last row's sums are kept for reuse.
    """

    def __init__(self, canvas: View, plan: Any, tile: View, channel: Int) -> None:
        self._plan = plan
        self._screens = [Array(s.offset(tile.left), c_uint8) for s in (canvas.first, canvas.second)]
        self._stride, self._width = plan.width, plan.band_width
        self._pooled = Array(plan.pooled.at(channel << 16), c_float)
        self._weights = Array(plan.bands.at(tile.weights), c_float)
        self._pairs = stack_array(c_uint16, SIDE + 2 * _CHUNK)
        self._unrolled = COMMON["band_width"] if isinstance(plan, _CommonPlan) else BAND_STEP
        memset(self._pairs.at(_CHUNK), 0, 2 * maximum(self._width - 1 & -_CHUNK, 0))
        self._last = Variables(is_unset=1, sums=splat(0, LANES), pairs=splat(0, _CHUNK, 16))

    def sums(self, y: Int) -> Value:
        """Return the tile's `LANES` horizontal sums in screen row `y`."""
        last, reuse, row = self._last, new_label(), y * self._stride

        def pairs_at(x: Int) -> Value:
            first, second = (s.load_vector(row + x, _CHUNK).zero_extend(16) for s in self._screens)
            return first << 8 | second

        pairs = pairs_at(0)
        in_band = (1 << minimum(self._width, _CHUNK)) - 1
        found = Variables(differing=as_int(pairs != last.pairs) & in_band | last.is_unset)
        with loop(_CHUNK, self._width, _CHUNK) as x:
            found.differing |= as_int((more := pairs_at(x)) != self._pairs.load_vector(x, _CHUNK))
            self._pairs.store_vector(x, more)
        jump_if(found.differing == 0, reuse)
        last.is_unset, last.pairs, last.sums = 0, pairs, splat(0, LANES)
        self._pairs.store_vector(0, pairs)
        with if_else(self._plan.fraction_bits == 0, likely=True) as (floating, fixed):
            with floating, loop(0, self._width, self._unrolled) as x:
                for at in (x + each for each in range(self._unrolled)):
                    color, weights = self._factors(at)
                    last.sums += color * weights
            with fixed:
                total = Variables(ints=splat(0, LANES, 32))
                with loop(0, self._width) as x:
                    color, weights = self._factors(x)
                    total.ints += color.to_int(32) * weights.to_int(32)
                last.sums = _round_fixed_point(self._plan, total.ints)
        place_label(reuse)
        sums: Value = last.sums
        return sums

    def _factors(self, x: Int) -> tuple[Value, Value]:
        """Return the pooled color of the tile's source pixel `x`, and its weight in each lane."""
        color = splat(self._pooled[self._pairs[x]], LANES)
        return color, self._weights.load_vector(x * LANES, LANES)


def _round_fixed_point(plan: View, sums: Value) -> Value:
    """Round fixed-point sums to whole numbers, with ties going up, and return them as floats."""
    half, bits = (splat(each, LANES, 32) for each in (plan.half, plan.fraction_bits))
    levels: Value = (sums + half >> bits).to_float()
    return levels


def _vertical_pass(plan: Any, horizontal: _HorizontalPass, row: Int) -> Value:
    """Emit the vertical pass, and return a tile's gray levels in one row of the frame."""
    total = Variables(floats=splat(0, LANES), ints=splat(0, LANES, 32))
    integer, first, taps = plan.integer != 0, plan.first_sources[row], plan.taps

    def add(tap: Int) -> None:
        weight, sums = plan.row_weights[row * taps + tap], horizontal.sums(first + tap)
        total.floats += sums * splat(weight, LANES)
        with when(integer, likely=False):
            before, after = (splat(s, LANES, 32) for s in (plan.shift_before, plan.shift_after))
            total.ints += (sums.to_int(32) >> before) * splat(weight.to_int(), LANES, 32) >> after

    if isinstance(plan, _CommonPlan):
        for each in range(COMMON["taps"]):
            add(each)
    else:
        with loop(0, taps) as tap, when(plan.row_weights[row * taps + tap] != 0):
            add(tap)
    with when(integer, likely=False):
        biased = _round_fixed_point(plan, total.ints) + splat(plan.bias, LANES)
        total.floats = biased * splat(plan.gain, LANES)
    levels: Value = select(plan.rounds != 0, total.floats.rounded(), minimum(total.floats, 255))
    return levels


def _store(canvas: View, plan: Any, tile: View, channel: Int, row: Int, levels: Value) -> None:
    """Write a tile's gray levels to the frame: as one vector if it is gray uint8, else by lane."""
    as_bytes = levels.to_int(32).truncate(8)
    first, floats = row * plan.columns + tile.column, plan.floats != 0
    contiguous = ~floats & (plan.channels == 1) & (plan.columns >= LANES)
    with if_else(contiguous, likely=True) as (as_vector, by_lane):
        with as_vector:
            Array(canvas.frame, c_uint8).store_vector(first, as_bytes)
        with by_lane:
            fractions = levels / 255
            with loop(0, minimum(plan.columns, LANES)) as lane, if_else(floats) as (f32, u8):
                with f32:
                    at = (first + lane) * plan.channels + channel
                    Array(canvas.frame, c_float)[at] = fractions.lane(lane)
                with u8:
                    at = (first + lane) * plan.channels + channel
                    Array(canvas.frame, c_uint8)[at] = as_bytes.lane(lane)
