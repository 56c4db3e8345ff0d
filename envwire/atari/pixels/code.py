"""Writes the compiled twin of the numpy pixel reduction.

One kernel serves every plan. It redoes only the outputs that changed pixels reach, and must round
each product and sum as numpy does. A weight of zero leaves a sum as it was.
"""

from __future__ import annotations

from ctypes import c_float, c_int32, c_uint8, c_uint16, c_uint64

from envwire.atari.pixels.layout import BAND_STEP, LANES, SIDE, SLACK, WORD
from envwire.native.codegen import if_else, jump_if, loop, new_label, place_label, subroutine, when
from envwire.native.memory import Array, Variables, View, memcpy, memset, stack_array
from envwire.native.values import Int, Value, as_int, maximum, minimum, select, splat

_PIECE = 16  # Pixels of a window that are loaded at once.


@subroutine
def absorb(canvas: View, screens: Value, previous: Value, unsettled: Value) -> None:
    """Copy two screens onto a canvas, and note what has changed since the two before.

    Of those, `previous` holds the second, and `unsettled` the words in which the first differed.
    """
    plan, stored, pending = canvas.plan[0], Array(previous, c_uint8), Array(unsettled, c_uint64)
    width, size = plan.width, plan.width * plan.height
    memcpy(canvas.first, screens, 2 * size)
    first, second = Array(canvas.first, c_uint8), Array(canvas.second, c_uint8)
    with loop(0, plan.height) as y:
        found = Variables(differing=0, moved=0)
        with loop(0, width, SLACK) as x:  # Beyond a row's end, it notes too much.
            new = second.load_vector(at := y * width + x, SLACK)
            found.differing |= _words_in(new ^ first.load_vector(at, SLACK)) << x // WORD
            found.moved |= _words_in(new ^ stored.load_vector(at, SLACK)) << x // WORD
        canvas.changed[y] |= pending[y] | found.differing | found.moved
        pending[y] = found.differing
    memcpy(previous, canvas.second, size)


@subroutine
def reduce(canvas: View) -> None:
    """Bring a canvas's frame up to date."""
    plan, rows, words = canvas.plan[0], stack_array(c_int32, SIDE), stack_array(c_uint64, SIDE)
    edges = stack_array(c_uint64, SIDE)  # By row of the screens: the words unlike those above them.
    due = Variables(
        count=0, words=0, compared=1
    )  # The rows to redo, and the words that reach them.
    with loop(0, plan.rows) as row:
        first, found = plan.first_sources[row], Variables(words=0)
        with loop(first, stop := first + plan.taps) as y:
            found.words |= canvas.changed[y]
        with when(found.words != 0):
            rows[due.count], words[due.count] = row, found.words
            due.count += 1
            due.words |= found.words
            with loop(maximum(first, due.compared), stop) as y:
                edges[y] = _unlike_above(canvas, y)
            due.compared = stop
    memset(canvas.changed.address, 0, 8 * plan.height)
    with loop(0, plan.channels) as channel, loop(0, plan.tile_count) as index:
        tile = plan.tiles[index]
        with when((reach := tile.words) & due.words != 0):
            window = _Window(canvas, tile, channel, edges)
            with loop(0, due.count) as at, when(words[at] & reach != 0):
                _store(canvas, tile, channel, rows[at], _sum_down(plan, window, rows[at]))


def _unlike_above(canvas: View, y: Int) -> Int:
    """It may name too many words at the row's end."""
    width, found = canvas.plan[0].width, Variables(words=0)
    screens = [Array(each.offset(y * width), c_uint8) for each in (canvas.first, canvas.second)]
    with loop(0, width, SLACK) as x:
        first, second = (
            row.load_vector(x, SLACK) ^ row.load_vector(x - width, SLACK) for row in screens
        )
        found.words |= _words_in(first | second) << x // WORD
    return found.words


def _words_in(difference: Value) -> Int:
    return as_int(difference.bitcast(8 * WORD) != 0)


class _Window:
    """Sums along the screen's rows for one tile. Most rows are like the one above."""

    def __init__(self, canvas: View, tile: View, channel: Int, edges: Array) -> None:
        self._plan = plan = canvas.plan[0]
        self._screens = [Array(s.offset(tile.left), c_uint8) for s in (canvas.first, canvas.second)]
        self._stride, self._width, self._reach, self._edges = (
            plan.width,
            tile.width,
            tile.words,
            edges,
        )
        self._pooled = Array(plan.pooled.at(channel << 16), c_float)
        self._weights = Array(plan.bands.at(tile.weights), c_float)
        self._pairs = stack_array(c_uint16, SIDE + _PIECE)
        self._last = Variables(y=-2, sums=splat(0, LANES))

    def sums(self, y: Int) -> Value:
        last, known = self._last, new_label()
        jump_if(y == last.y, known)
        with when(y == last.y + 1):
            jump_if(self._edges[y] & self._reach == 0, known)
        row, last.sums = y * self._stride, splat(0, LANES)
        with loop(0, self._width, _PIECE) as x:
            first, second = (
                screen.load_vector(row + x, _PIECE).zero_extend(16) for screen in self._screens
            )
            self._pairs.store_vector(x, first << 8 | second)
        with if_else(self._plan.fraction_bits == 0, likely=True) as (real, fixed):
            with real, loop(0, self._width, BAND_STEP) as x:
                for at in (x + each for each in range(BAND_STEP)):
                    color, weights = self._factors(at)
                    last.sums += color * weights
            with fixed:
                total = Variables(whole=splat(0, LANES, 32))
                with loop(0, self._width) as x:
                    color, weights = self._factors(x)
                    total.whole += color.to_int(32) * weights.to_int(32)
                last.sums = _whole_part(self._plan, total.whole)
        place_label(known)
        last.y = y
        sums: Value = last.sums
        return sums

    def _factors(self, x: Int) -> tuple[Value, Value]:
        return splat(self._pooled[self._pairs[x]], LANES), self._weights.load_vector(
            x * LANES, LANES
        )


def _whole_part(plan: View, sums: Value) -> Value:
    half, bits = (splat(each, LANES, 32) for each in (plan.half, plan.fraction_bits))
    levels: Value = (sums + half >> bits).to_float()
    return levels


def _sum_down(plan: View, window: _Window, row: Int) -> Value:
    total = Variables(real=splat(0, LANES), whole=splat(0, LANES, 32))
    integer, first, taps = plan.integer != 0, plan.first_sources[row], plan.taps
    with loop(0, taps) as tap, when((weight := plan.row_weights[row * taps + tap]) != 0):
        sums = window.sums(first + tap)
        total.real += sums * splat(weight, LANES)
        with when(integer, likely=False):
            before, after = (splat(s, LANES, 32) for s in (plan.shift_before, plan.shift_after))
            total.whole += (sums.to_int(32) >> before) * splat(weight.to_int(), LANES, 32) >> after
    with when(integer, likely=False):
        total.real = (_whole_part(plan, total.whole) + splat(plan.bias, LANES)) * splat(
            plan.gain, LANES
        )
    levels: Value = select(plan.rounds != 0, total.real.rounded(), minimum(total.real, 255))
    return levels


def _store(canvas: View, tile: View, channel: Int, row: Int, levels: Value) -> None:
    plan, as_bytes = canvas.plan[0], levels.to_int(32).truncate(8)
    first, floats = row * plan.columns + tile.column, plan.floats != 0
    with if_else(~floats & (plan.channels == 1) & (plan.columns >= LANES), likely=True) as (
        usual,
        other,
    ):
        with usual:
            Array(canvas.frame, c_uint8).store_vector(first, as_bytes)
        with other:
            shares = levels / 255
            with loop(0, minimum(plan.columns, LANES)) as lane, if_else(floats) as (real, whole):
                with real:
                    at = (first + lane) * plan.channels + channel
                    Array(canvas.frame, c_float)[at] = shares.lane(lane)
                with whole:
                    at = (first + lane) * plan.channels + channel
                    Array(canvas.frame, c_uint8)[at] = as_bytes.lane(lane)
