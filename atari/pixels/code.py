"""Writes the compiled twin of the numpy pixel reduction: `reduce(screens, memory)`.

One kernel serves every plan. It finds the words of eight pixels that changed since its last call
and redoes only the outputs that they reach. It must round each product and sum as numpy does.
"""

from __future__ import annotations

import functools
import operator
from ctypes import c_float, c_int32, c_size_t, c_uint8, c_uint64
from typing import Any

from envwire.atari.pixels.layout import LANES, SIDE, WORD, Memory, PackedPlan
from envwire.native.codegen import FLOAT, Array, Code, Value, Variable, members

_BLOCK_WORDS = 4  # Compared at once.
_BLOCK = _BLOCK_WORDS * WORD
_ATARI_WIDTH = 160


def write_reduce(module: Any) -> None:
    _Kernel(Code(module, "reduce", 2)).write()


class _Kernel:
    def __init__(self, code: Code) -> None:
        array, memory = code.arguments
        self._code, self._memory = code, members(memory, Memory)
        self._plan = plan = members(self._memory.plan, PackedPlan)
        self._height, self._width = plan.height, plan.width
        # numpy's ABI puts an array's data first. Asking for it in Python takes microseconds.
        first = Array(array + object.__basicsize__, c_size_t)[0]
        self._screens = first, first + self._height * self._width
        # On the stack, all envs of a process share these, and they stay in the CPU's cache.
        self._changed, self._colors = code.scratch(c_uint64, SIDE), code.scratch(c_float, SIDE)
        self._total = code.scratch(c_float, SIDE + LANES)
        self._integer_total = code.scratch(c_int32, SIDE + LANES)
        self._zeros = code.join([code.value(0, FLOAT)] * LANES)

    def write(self) -> None:
        code, plan = self._code, self._plan
        with code.loop(
            0, SIDE, LANES
        ) as x:  # Overshooting lanes read anywhere; denormals are slow.
            code.store(self._colors.at(x), self._zeros)
        with code.loop(0, self._height) as y:
            self._find_changes(y)
        with code.loop(0, plan.rows.outputs) as out_y:
            words = Variable(code, 0)
            with code.loop(0, plan.rows.taps) as tap:
                words.set(words.get() | self._changed[plan.rows.starts[out_y] + tap])
            code.place(again := code.label())
            with code.when(words.get() != 0):
                # Adding the lowest set bit carries through the first run of changed words.
                first = words.get().trailing_zeros()
                carried = words.get() + (code.value(1) << first)
                words.set(words.get() & carried)
                start, stop = plan.reach_start[first], plan.reach_stop[carried.trailing_zeros() - 1]
                with code.when(start < stop), code.loop(0, plan.channels) as channel:
                    self._sum_span(channel, out_y, start, stop)
                    self._finish_span(channel, out_y, start, stop)
                code.jump(again)
        code.give()

    def _find_changes(self, y: Value) -> None:
        """Set a bit in `changed[y]` for each word to redo, and remember the second screen."""
        code, width, done = self._code, self._width, self._code.label()
        first, second, previous = (at + y * width for at in (*self._screens, self._memory.previous))
        unsettled = Array(self._memory.unsettled, c_uint64)

        def block(address: Value) -> Value:
            return code.load_vector(address, _BLOCK_WORDS, 64)

        self._changed[y], unsettled[y] = unsettled[y], 0
        with code.when(width == _ATARI_WIDTH):  # Most rows are the same in all three.
            differences = (
                block(second + x) ^ block(other + x)
                for x in range(0, _ATARI_WIDTH, _BLOCK)
                for other in (first, previous)
            )
            code.jump_if((functools.reduce(operator.or_, differences) != 0).number() == 0, done)
        differing, moved, whole = Variable(code, 0), Variable(code, 0), width & -_BLOCK
        with code.when(whole > 0), code.loop(0, whole, _BLOCK) as x:
            for found, other in ((differing, first), (moved, previous)):
                found.set(
                    found.get() | (block(second + x) != block(other + x)).number() << x // WORD
                )
            code.store(previous + x, block(second + x))
        with code.when(whole < width), code.loop(whole, width) as x:
            pixel = Array(second, c_uint8)[x]
            for found, other in ((differing, first), (moved, previous)):
                found.set(found.get() | (pixel != Array(other, c_uint8)[x]).number() << x // WORD)
            Array(previous, c_uint8)[x] = pixel
        self._changed[y] |= differing.get() | moved.get()
        unsettled[y] = differing.get()
        code.place(done)

    def _sum_span(self, channel: Value, out_y: Value, start: Value, stop: Value) -> None:
        """Leave the sums of one output row's columns from start to stop in the totals."""
        code, plan = self._code, self._plan
        rows, columns, integer = plan.rows, plan.columns, plan.integer != 0
        with code.loop(start, stop, LANES) as i:
            code.store(self._total.at(i), self._zeros)
            code.store(self._integer_total.at(i), self._zeros)
        left, right = columns.starts[start], columns.starts[stop - 1] + columns.taps
        with code.loop(0, rows.taps) as tap:
            weight = rows.weights[tap * rows.outputs + out_y]
            with code.when(weight != 0):
                self._look_up(channel, rows.starts[out_y] + tap, left, right)
                factor = code.join([integer.pick(1, weight)] * LANES)
                with code.loop(start, stop, LANES) as i:
                    terms = self._sum_lanes(i) * factor
                    code.store(self._total.at(i), self._total.vector(i, LANES) + terms)
                with code.when(integer), code.loop(start, stop) as column:
                    term = weight.whole() * (self._total[column].whole() >> plan.shift_before)
                    self._integer_total[column] += term >> plan.shift_after
                    self._total[column] = 0

    def _look_up(self, channel: Value, y: Value, left: Value, right: Value) -> None:
        """Write the pooled colors of these pixels of row `y` to `colors`."""
        code, width = self._code, self._width
        first, second = (Array(screen + y * width, c_uint8) for screen in self._screens)
        pooled = Array(self._plan.pooled + (channel << 16) * 4, c_float)
        with code.either(width >= WORD, True) as cases:
            for case, count in zip(cases, (WORD, 1), strict=True):
                with case, code.loop(left, right, count) as wanted:
                    at = wanted.at_most(width - count)
                    for x in (at + k for k in range(count)):
                        self._colors[x] = pooled[first[x] << 8 | second[x]]

    def _sum_lanes(self, i: Value) -> Value:
        """Return the sums along the row in `colors`, for the outputs from `i` on."""
        code, columns = self._code, self._plan.columns
        sources = [columns.starts[i + lane] for lane in range(LANES)]

        def term(tap: Value | int) -> Value:
            values = code.join([self._colors[source + tap] for source in sources])
            weights: Value = columns.weights.vector(columns.outputs * tap + i, LANES)
            return values * weights

        sums = Variable(code, term(0))
        with code.either(columns.taps == 3, True) as (default, other):
            with default:
                sums.set(sums.get() + term(1) + term(2))
            with other, code.when(columns.taps > 1), code.loop(1, columns.taps) as tap:
                sums.add(term(tap))
        return sums.get()

    def _finish_span(self, channel: Value, out_y: Value, start: Value, stop: Value) -> None:
        code, plan, frame = self._code, self._plan, self._memory.frame
        integer, rounds, floats = plan.integer != 0, plan.rounds != 0, plan.floats != 0
        channels, row = plan.channels, out_y * plan.columns.outputs
        with code.loop(start, stop) as column:
            total = Variable(code, self._total[column])
            with code.when(integer, False):
                total.set((self._integer_total[column].real() + plan.bias) * plan.gain)
            value = rounds.pick(total.get().rounded(), total.get().at_most(255))
            place = (row + column) * channels + channel
            with code.either(floats) as (as_float, as_byte):
                with as_float:
                    Array(frame, c_float)[place] = value / 255
                with as_byte:
                    Array(frame, c_uint8)[place] = value.whole()
