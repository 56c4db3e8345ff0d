"""Generates the compiled kernel of the pixel reduction. `reducer` has the numpy reference.

One kernel serves every plan. Little of a screen changes from one step to the next, so the kernel
recomputes only the outputs that depend on changed pixels. `layout` explains words and tiles.

The result must equal numpy's to the bit, so products and sums keep the same order and rounding.
The kernel may add or skip terms with a weight of zero, since those leave a sum unchanged.
"""

from __future__ import annotations

from ctypes import c_float, c_int32, c_uint8, c_uint16, c_uint64

from envwire.atari.pixels.layout import BAND_STEP, LANES, SIDE, SLACK, WORD
from envwire.native.codegen import if_else, jump_if, loop, new_label, place_label, subroutine, when
from envwire.native.memory import Array, Variables, View, memcpy, memset, stack_array
from envwire.native.values import Int, Value, as_int, maximum, minimum, select, splat

_CHUNK = 16  # Pixels per vector load, when the two screens are combined into index pairs.


@subroutine
def load_screens(canvas: View, screens: Value, previous: Value, flicker: Value) -> None:
    """Copy two new screens to the canvas, and mark the words that differ from the last call's.

    To avoid keeping both of the last call's screens, `previous` holds only the second of them.
    `flicker` holds, per row, a mask of the words in which the last call's two screens differed from
    each other. These words always count as changed.
    The console does not need this function: it marks changes as it draws.
    """
    plan, stored, pending = canvas.plan[0], Array(previous, c_uint8), Array(flicker, c_uint64)
    width, size = plan.width, plan.width * plan.height
    memcpy(canvas.first, screens, 2 * size)
    first, second = Array(canvas.first, c_uint8), Array(canvas.second, c_uint8)
    with loop(0, plan.height) as y:
        found = Variables(differing=0, moved=0)
        with loop(0, width, SLACK) as x:  # May mark words beyond the row's end: harmless.
            new = second.load_vector(at := y * width + x, SLACK)
            found.differing |= _nonzero_words(new ^ first.load_vector(at, SLACK)) << x // WORD
            found.moved |= _nonzero_words(new ^ stored.load_vector(at, SLACK)) << x // WORD
        canvas.changed[y] |= pending[y] | found.differing | found.moved
        pending[y] = found.differing
    memcpy(previous, canvas.second, size)


@subroutine
def reduce(canvas: View) -> None:
    """Recompute the parts of the frame that depend on changed words, and clear the marks."""
    plan, rows, words = canvas.plan[0], stack_array(c_int32, SIDE), stack_array(c_uint64, SIDE)
    edges = stack_array(c_uint64, SIDE)  # Per screen row, the words that differ from the row above.
    # First list the frame rows to recompute in `rows`, each with its changed words in `words`.
    # `due.words` is the union of these masks. `edges` is filled up to screen row `due.compared`.
    due = Variables(count=0, words=0, compared=1)
    with loop(0, plan.rows) as row:
        first, found = plan.first_sources[row], Variables(words=0)
        with loop(first, stop := first + plan.taps) as y:
            found.words |= canvas.changed[y]
        with when(found.words != 0):
            rows[due.count], words[due.count] = row, found.words
            due.count += 1
            due.words |= found.words
            with loop(maximum(first, due.compared), stop) as y:
                edges[y] = _differs_from_above(canvas, y)
            due.compared = stop
    memset(canvas.changed.address, 0, 8 * plan.height)
    # Then recompute each tile, but only in the listed rows where a word that it reads has changed.
    with loop(0, plan.channels) as channel, loop(0, plan.tile_count) as index:
        tile = plan.tiles[index]
        with when((reach := tile.words) & due.words != 0):
            horizontal = _HorizontalPass(canvas, tile, channel, edges)
            with loop(0, due.count) as at, when(words[at] & reach != 0):
                _store(canvas, tile, channel, rows[at], _vertical_pass(plan, horizontal, rows[at]))


def _differs_from_above(canvas: View, y: Int) -> Int:
    """Return a mask of the words of row `y` that differ from the row above, in either screen.

    Bits beyond the row's end may be set too, which is harmless.
    """
    width, found = canvas.plan[0].width, Variables(words=0)
    screens = [Array(each.offset(y * width), c_uint8) for each in (canvas.first, canvas.second)]
    with loop(0, width, SLACK) as x:
        first, second = (
            row.load_vector(x, SLACK) ^ row.load_vector(x - width, SLACK) for row in screens
        )
        found.words |= _nonzero_words(first | second) << x // WORD
    return found.words


def _nonzero_words(difference: Value) -> Int:
    """Return a mask of the words of a byte vector that are not all zero."""
    return as_int(difference.bitcast(8 * WORD) != 0)


class _HorizontalPass:
    """Emits the horizontal pass for one tile.

    Most rows of an Atari screen equal the row above, so the last row's sums are kept for reuse.
    """

    def __init__(self, canvas: View, tile: View, channel: Int, edges: Array) -> None:
        self._plan = plan = canvas.plan[0]
        self._screens = [Array(s.offset(tile.left), c_uint8) for s in (canvas.first, canvas.second)]
        self._stride, self._width, self._reach = plan.width, tile.width, tile.words
        self._edges = edges
        self._pooled = Array(plan.pooled.at(channel << 16), c_float)
        self._weights = Array(plan.bands.at(tile.weights), c_float)
        self._pairs = stack_array(c_uint16, SIDE + _CHUNK)
        self._last = Variables(y=-2, sums=splat(0, LANES))

    def sums(self, y: Int) -> Value:
        """Return the tile's `LANES` horizontal sums in screen row `y`."""
        last, reuse = self._last, new_label()
        jump_if(y == last.y, reuse)
        with when(y == last.y + 1):
            jump_if(self._edges[y] & self._reach == 0, reuse)
        row, last.sums = y * self._stride, splat(0, LANES)
        with loop(0, self._width, _CHUNK) as x:
            first, second = (
                screen.load_vector(row + x, _CHUNK).zero_extend(16) for screen in self._screens
            )
            self._pairs.store_vector(x, first << 8 | second)
        with if_else(self._plan.fraction_bits == 0, likely=True) as (floating, fixed):
            with floating, loop(0, self._width, BAND_STEP) as x:
                for at in (x + each for each in range(BAND_STEP)):
                    color, weights = self._factors(at)
                    last.sums += color * weights
            with fixed:
                total = Variables(ints=splat(0, LANES, 32))
                with loop(0, self._width) as x:
                    color, weights = self._factors(x)
                    total.ints += color.to_int(32) * weights.to_int(32)
                last.sums = _round_fixed_point(self._plan, total.ints)
        place_label(reuse)
        last.y = y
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


def _vertical_pass(plan: View, horizontal: _HorizontalPass, row: Int) -> Value:
    """Emit the vertical pass, and return a tile's gray levels in one row of the frame."""
    total = Variables(floats=splat(0, LANES), ints=splat(0, LANES, 32))
    integer, first, taps = plan.integer != 0, plan.first_sources[row], plan.taps
    with loop(0, taps) as tap, when((weight := plan.row_weights[row * taps + tap]) != 0):
        sums = horizontal.sums(first + tap)
        total.floats += sums * splat(weight, LANES)
        with when(integer, likely=False):
            before, after = (splat(s, LANES, 32) for s in (plan.shift_before, plan.shift_after))
            total.ints += (sums.to_int(32) >> before) * splat(weight.to_int(), LANES, 32) >> after
    with when(integer, likely=False):
        biased = _round_fixed_point(plan, total.ints) + splat(plan.bias, LANES)
        total.floats = biased * splat(plan.gain, LANES)
    levels: Value = select(plan.rounds != 0, total.floats.rounded(), minimum(total.floats, 255))
    return levels


def _store(canvas: View, tile: View, channel: Int, row: Int, levels: Value) -> None:
    """Write a tile's gray levels to the frame: as one vector if it is gray uint8, else by lane."""
    plan, as_bytes = canvas.plan[0], levels.to_int(32).truncate(8)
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
