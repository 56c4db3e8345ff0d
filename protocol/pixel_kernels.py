"""The compiled twin of the numpy pixel reduction. Importing this module imports numba.

One kernel serves every plan. It finds the words of eight pixels that changed since its last call
and redoes only the outputs that they reach. It must round each product and sum as numpy does, so
it is never compiled with fastmath.

All compiled code stays in this file, because numba's disk cache notices changes to no other.
"""

# numba's extension API is typed in part, and differently in each release; llvmlite not at all.
# mypy: disable-error-code="import-untyped, no-untyped-call"

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from envwire.protocol.pixel_plan import Plan, Taps

if cast(Any, numba.config).DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set")

_WORD = 8
_SIDE = 64 * _WORD  # At one bit per word, a row's changes fit a uint64.
_BLOCK = 4 * _WORD  # Pixels compared at once.
_LANES = 8  # Outputs summed at once. Buffers have room for the lanes that overshoot a row.
_ATARI_WIDTH = 160

# Every argument adds to the cost of a call, so the plan travels as one record.
_AXIS = np.dtype(
    [
        ("outputs", "u4"),
        ("taps", "u4"),
        ("starts", "u2", _SIDE + _LANES),
        ("weights", "f4", 3 * _SIDE + _LANES),  # Tap by tap; taps <= source / outputs + 2.
    ],
    align=True,
)
_PLAN = np.dtype(
    [
        ("rows", _AXIS),
        ("columns", _AXIS),
        ("reach_start", "u2", 64),  # The range of output columns that each word reaches.
        ("reach_stop", "u2", 64),
        ("channels", "u1"),
        ("integer", "?"),
        ("rounds", "?"),
        ("floats", "?"),
        ("shift_before", "u1"),
        ("shift_after", "u1"),
        ("bias", "f4"),
        ("gain", "f4"),
    ],
    align=True,
)
# It lives on the stack, where all envs of a process share it and it stays in the CPU's cache.
_SCRATCH = np.dtype(
    [
        ("changed", "u8", _SIDE),
        ("colors", "f4", _SIDE),
        ("total", "f4", _SIDE + _LANES),
        ("integer_total", "i4", _SIDE + _LANES),
    ],
    align=True,
)

_Record = Any  # numba reads a record's fields as attributes.
_Function = TypeVar("_Function", bound=Callable[..., None])

# numba tests each index for wrapping around, unless it is unsigned or plainly not negative.
_int, _index = np.int64, np.uint64


def make_updater(plan: Plan) -> Callable[[np.ndarray], np.ndarray]:
    """Return `update(screens)`, which returns a frame that it owns and reuses.

    `screens` must be C-contiguous uint8 of the plan's shape: nothing here checks bounds.
    """
    kernel, record, pooled = _compile(), _pack(plan), plan.pooled
    height, width = plan.screen_shape
    previous = np.zeros((height, width), np.uint8)
    # Words in which the two screens differed count as changed in the next call too. That way one
    # remembered screen is enough, and the first call needs no special case.
    unsettled = np.full(height, (1 << (width + _WORD - 1) // _WORD) - 1, np.uint64)
    frame = np.zeros(plan.shape, plan.dtype)
    frame_bytes = frame.reshape(-1).view(np.uint8)

    def update(screens: np.ndarray) -> np.ndarray:
        kernel(screens, record, pooled, previous, unsettled, frame_bytes)
        return frame

    return update


@functools.lru_cache(maxsize=32)
def _pack(plan: Plan) -> np.ndarray:
    record = np.zeros(1, _PLAN)
    _pack_axis(plan.rows, record["rows"])
    _pack_axis(plan.columns, record["columns"])
    word_starts = np.arange(0, _SIDE, _WORD)
    record["reach_start"] = np.searchsorted(plan.columns.sources[-1], word_starts)
    record["reach_stop"] = np.searchsorted(plan.columns.sources[0], word_starts + _WORD)
    record["channels"] = len(plan.pooled)
    record["integer"] = plan.shifts is not None
    record["rounds"] = plan.rounds
    record["floats"] = plan.dtype == np.float32
    record["shift_before"], record["shift_after"] = plan.shifts or (0, 0)
    record["bias"], record["gain"] = plan.bias, plan.gain
    return record


def _pack_axis(taps: Taps, axis: np.ndarray) -> None:
    axis["taps"], axis["outputs"] = taps.weights.shape
    axis["starts"][0, : taps.sources.shape[1]] = taps.sources[0]
    axis["weights"][0, : taps.weights.size] = taps.weights.ravel()


@functools.cache
def _compile() -> Callable[..., None]:
    signature = types.void(
        types.Array(types.uint8, 3, "C", readonly=True),
        numba.from_dtype(_PLAN)[::1],
        types.float32[:, ::1],
        types.uint8[:, ::1],
        types.uint64[::1],
        types.uint8[::1],
    )
    # Without its runtime, numba neither allocates for each argument nor counts references.
    jit = functools.partial(numba.njit, signature, error_model="numpy", _nrt=False)
    kernel: Callable[..., None]
    try:
        kernel = jit(cache=True)(_update)
    except Exception:
        # A cache that is unwritable, full or damaged fails in many ways. Any other fault recurs.
        kernel = jit(cache=False)(_update)
    return kernel


def _inline(function: _Function) -> _Function:
    return cast(_Function, numba.njit(inline="always")(function))


def _update(
    screens: np.ndarray,
    record: np.ndarray,
    pooled: np.ndarray,
    previous: np.ndarray,
    unsettled: np.ndarray,
    frame: np.ndarray,
) -> None:
    _forbid_wide_vectors()
    plan, scratch = record[0], _stack_scratch()
    for x in range(_SIDE):
        scratch.colors[x] = 0  # Overshooting lanes read anywhere in it, and denormals are slow.

    _find_changes(screens, previous, unsettled, scratch.changed)
    for out_y in range(plan.rows.outputs):
        words = np.uint64(0)
        for tap in range(plan.rows.taps):
            words |= scratch.changed[plan.rows.starts[out_y] + _index(tap)]
        while words:
            # Adding the lowest set bit carries through the first run of changed words.
            first = _trailing_zeros(words)
            carried = words + (_index(1) << first)
            words &= carried
            start = _int(plan.reach_start[first])
            stop = _int(plan.reach_stop[_trailing_zeros(carried) - _index(1)])
            if start < stop:
                for channel in range(plan.channels):
                    _sum_span(plan, scratch, screens, pooled, channel, out_y, start, stop)
                    _finish_span(plan, scratch, frame, channel, out_y, start, stop)


@_inline
def _find_changes(
    screens: np.ndarray, previous: np.ndarray, unsettled: np.ndarray, changed: np.ndarray
) -> None:
    """Set a bit in `changed[y]` for each word of row y to redo, and remember the second screen."""
    height, width = previous.shape
    for y in range(height):
        first, second = y * width, (height + y) * width
        changed[y] = unsettled[y]
        if width == _ATARI_WIDTH and _atari_row_is_still(screens, previous, first, second):
            unsettled[y] = 0
            continue
        differing = moved = np.uint64(0)
        for block in range(width // _BLOCK):
            x, bit = block * _BLOCK, _index(block * (_BLOCK // _WORD))
            differing |= _unequal_words(screens, second + x, screens, first + x) << bit
            moved |= _unequal_words(screens, second + x, previous, first + x) << bit
            _copy_block(screens, second + x, previous, first + x)
        for rest in range(width % _BLOCK):
            column = _index(width - 1 - rest)
            pixel, bit = screens[1, y, column], column // _index(_WORD)
            differing |= _index(pixel != screens[0, y, column]) << bit
            moved |= _index(pixel != previous[y, column]) << bit
            previous[y, column] = pixel
        changed[y] |= differing | moved
        unsettled[y] = differing


@_inline
def _sum_span(
    plan: _Record,
    scratch: _Record,
    screens: np.ndarray,
    pooled: np.ndarray,
    channel: int,
    out_y: int,
    start: np.int64,
    stop: np.int64,
) -> None:
    """Leave the sums of one output row's columns from start to stop in the scratch totals."""
    rows, columns, colors, total = plan.rows, plan.columns, scratch.colors, scratch.total
    starts, weights, taps, outputs = columns.starts, columns.weights, columns.taps, columns.outputs
    _, height, width = screens.shape
    left, right = _int(starts[start]), _int(starts[_index(stop - 1)]) + taps
    i = start
    while i < stop:
        _zero_lanes(total, i)
        _zero_lanes(scratch.integer_total, i)
        i += _LANES

    for tap in range(rows.taps):
        weight = rows.weights[_index(tap * rows.outputs + out_y)]
        if weight == 0:
            continue
        y, x = _int(rows.starts[out_y]) + tap, left
        while x < right:
            if width >= _WORD:
                x = min(x, width - _WORD)
                first, second = y * width + x, (height + y) * width + x
                _look_up_word(colors, x, pooled, channel << 16, screens, first, second)
                x += _WORD
            else:
                colors[x] = pooled[channel, _int(screens[0, y, x]) << 8 | screens[1, y, x]]
                x += 1

        i, factor = start, np.float32(1) if plan.integer else weight
        while i < stop:
            if taps == 3:  # The default's count. As a constant it unrolls.
                _add_lanes(total, i, factor, colors, starts, weights, 3, outputs)
            else:
                _add_lanes(total, i, factor, colors, starts, weights, taps, outputs)
            i += _LANES
        if plan.integer:
            for column in range(start, stop):
                term = _int(weight) * (_int(total[column]) >> plan.shift_before)
                scratch.integer_total[column] += term >> plan.shift_after
                total[column] = 0


@_inline
def _finish_span(
    plan: _Record,
    scratch: _Record,
    frame: np.ndarray,
    channel: int,
    out_y: int,
    start: np.int64,
    stop: np.int64,
) -> None:
    channels, row = plan.channels, out_y * plan.columns.outputs
    integer, rounds, floats = plan.integer, plan.rounds, plan.floats
    for column in range(start, stop):
        value = scratch.total[column]
        if integer:
            value = (np.float32(scratch.integer_total[column]) + plan.bias) * plan.gain
        value = np.rint(value) if rounds else min(value, np.float32(255))
        place = (row + column) * channels + channel
        if floats:
            _store_float(frame, place, value / np.float32(255))
        else:
            frame[_index(place)] = _int(value)


# The spans are a few pixels long, too short for LLVM's loop vectorizer to pay off. The steps below
# spell out their vectors in LLVM's portable form, and assume nothing about alignment.

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_WORDS = ir.VectorType(_I64, _BLOCK // _WORD)
_FLOATS = ir.VectorType(ir.FloatType(), _LANES)


def _emits(result: Any) -> Callable[[Callable[..., ir.Value]], Callable[..., Any]]:
    """Make `emit(builder, ...)` callable in the kernel. Arrays reach it as pointers to data."""

    def decorate(emit: Callable[..., ir.Value]) -> Callable[..., Any]:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, packed: Any) -> ir.Value:
            values = cgutils.unpack_tuple(builder, packed[0])
            for i, kind in enumerate(signature.args[0]):
                if isinstance(kind, types.Array):
                    values[i] = context.make_array(kind)(context, builder, values[i]).data
            return emit(builder, *values)

        def typer(context: Any, *kinds: Any) -> Any:
            widened = [types.int64 if isinstance(kind, types.Integer) else kind for kind in kinds]
            return result(types.StarArgTuple.from_types(widened)), generate

        typer.__name__ = emit.__name__
        step: Callable[..., Any] = intrinsic(typer)
        return step

    return decorate


def _address(builder: ir.IRBuilder, array: ir.Value, *offsets: ir.Value, kind: ir.Type) -> ir.Value:
    for offset in offsets:
        array = builder.gep(array, [_I64(offset) if isinstance(offset, int) else offset])
    return builder.bitcast(array, kind.as_pointer()) if kind else array


def _load(
    builder: ir.IRBuilder, array: ir.Value, *offsets: ir.Value, kind: ir.Type = None
) -> ir.Value:
    return builder.load(_address(builder, array, *offsets, kind=kind), align=1)


def _store(builder: ir.IRBuilder, value: ir.Value, array: ir.Value, *offsets: ir.Value) -> None:
    builder.store(value, _address(builder, array, *offsets, kind=value.type), align=1)


def _lanes(builder: ir.IRBuilder, values: Iterable[ir.Value]) -> ir.Value:
    vector = _FLOATS(None)
    for lane, value in enumerate(values):
        vector = builder.insert_element(vector, value, _I32(lane))
    return vector


@_emits(numba.from_dtype(_SCRATCH))
def _stack_scratch(builder: ir.IRBuilder) -> ir.Value:
    with builder.goto_entry_block():
        memory = builder.alloca(ir.ArrayType(ir.IntType(8), _SCRATCH.itemsize))
    memory.align = 32
    return memory


@_emits(types.boolean)
def _forbid_wide_vectors(builder: ir.IRBuilder) -> ir.Value:
    """Keep the function that this is inlined in from using AVX-512 registers.

    On a Skylake Xeon, one use slowed the emulator frames that followed it by 35%.
    """
    features = cpu_target.target_context.codegen().magic_tuple()[2]
    if "+avx512f" in features:
        # llvmlite's own `add` admits only the attributes that it knows.
        set.add(builder.function.attributes, f'"target-features"="{features},-avx512f"')
    return cgutils.true_bit


@_emits(types.uint64)
def _trailing_zeros(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    """Count the zeros below the lowest set bit: 64 if none is set."""
    return builder.cttz(bits, cgutils.false_bit)


@_emits(types.boolean)
def _atari_row_is_still(builder: ir.IRBuilder, *arguments: ir.Value) -> ir.Value:
    """Tell whether a row is the same in both screens and the remembered one. Most rows are."""
    screens, previous, first, second = arguments
    bits = _WORDS(None)
    for x in range(0, _ATARI_WIDTH, _BLOCK):
        block = _load(builder, screens, second, x, kind=_WORDS)
        for array in (screens, previous):
            other = _load(builder, array, first, x, kind=_WORDS)
            bits = builder.or_(bits, builder.xor(block, other))
    whole = ir.IntType(8 * _BLOCK)
    return builder.icmp_unsigned("==", builder.bitcast(bits, whole), whole(0))


@_emits(types.uint64)
def _unequal_words(builder: ir.IRBuilder, *arguments: ir.Value) -> ir.Value:
    """Return a bit for each word in which two blocks differ."""
    one, one_offset, other, other_offset = arguments
    unequal = builder.icmp_unsigned(
        "!=",
        _load(builder, one, one_offset, kind=_WORDS),
        _load(builder, other, other_offset, kind=_WORDS),
    )
    return builder.zext(builder.bitcast(unequal, ir.IntType(_WORDS.count)), _I64)


@_emits(types.void)
def _copy_block(builder: ir.IRBuilder, *arguments: ir.Value) -> None:
    source, source_offset, target, target_offset = arguments
    _store(builder, _load(builder, source, source_offset, kind=_WORDS), target, target_offset)


@_emits(types.void)
def _look_up_word(builder: ir.IRBuilder, *arguments: ir.Value) -> None:
    """Write the pooled colors of a word's worth of pixels to `colors[x:]`."""
    colors, x, pooled, plane, screens, first, second = arguments
    for k in range(_WORD):
        high, low = (builder.zext(_load(builder, screens, at, k), _I64) for at in (first, second))
        pair = builder.or_(builder.shl(high, _I64(8)), low)
        _store(builder, _load(builder, pooled, plane, pair), colors, x, k)


@_emits(types.void)
def _zero_lanes(builder: ir.IRBuilder, array: ir.Value, i: ir.Value) -> None:
    _store(builder, _FLOATS(None), array, i)


@_emits(types.void)
def _add_lanes(builder: ir.IRBuilder, *arguments: ir.Value) -> None:
    """Add `factor` times their sums along one source row to the lanes of `total[i:]`."""
    total, i, factor, colors, starts, weights, taps, outputs = arguments
    firsts = [builder.zext(_load(builder, starts, i, lane), _I64) for lane in range(_LANES)]
    sums = cgutils.alloca_once(builder, _FLOATS)
    builder.store(_FLOATS([-0.0] * _LANES), sums)  # LLVM may drop an addition of -0.0, not of 0.0.
    with cgutils.for_range(builder, taps) as tap:
        values = _lanes(builder, (_load(builder, colors, first, tap.index) for first in firsts))
        shares = _load(builder, weights, builder.mul(tap.index, outputs), i, kind=_FLOATS)
        builder.store(builder.fadd(builder.load(sums), builder.fmul(values, shares)), sums)
    terms = builder.fmul(builder.load(sums), _lanes(builder, [factor] * _LANES))
    _store(builder, builder.fadd(_load(builder, total, i, kind=_FLOATS), terms), total, i)


@_emits(types.void)
def _store_float(builder: ir.IRBuilder, *arguments: ir.Value) -> None:
    frame_bytes, place, value = arguments
    _store(builder, value, frame_bytes, builder.mul(place, _I64(4)))
