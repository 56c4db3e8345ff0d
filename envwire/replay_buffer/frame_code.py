"""Generates the code that encodes and decodes a `FrameStore`'s frames. Importing this loads it.

Chunks may come from a file, so the decoder stays within each chunk, whatever its words are.
"""

from __future__ import annotations

from ctypes import c_int64

import numpy as np

from envwire.native import library, sources
from envwire.native.codegen import jump_if, loop, repeat, when
from envwire.native.memory import Array, Variables, View, memcpy, memset, prefetch
from envwire.native.values import Int, Value, maximum, minimum, select
from envwire.replay_buffer.frames import Layout
from envwire.steppath.shared_code import encode_delta


def _append(store: View, envs: Value, chunks: Value, frames: Value, count: Value) -> None:
    size = 8 * store.width
    with loop(0, count) as index:
        chunk = store.chunks[Array(chunks, c_int64)[index]]
        latest = store.latest.offset(Array(envs, c_int64)[index] * size)
        end = chunk.words.to_pointer().offset(8 * chunk.size)
        chunk.size += encode_delta(frames.offset(index * size), latest, size, end) >> 3


def _read(
    store: View,
    places: Value,
    distances: Value,
    groups: Value,
    count: Value,
    each: Value,
    out: Value,
) -> None:
    """See `FrameStore.read`. `places` has the chunks, and then the offsets."""
    wanted, size = Array(distances, c_int64), store.frame_bytes
    with loop(0, count) as sample:
        span = Variables(first=1 << 62, last=-1)
        with loop(0, groups) as group, loop(0, each) as place:
            at = (group * count + sample) * each + place
            span.first = minimum(span.first, select(wanted[at] < 0, span.first, wanted[at]))
            span.last = maximum(span.last, wanted[at])
            with when(wanted[at] < 0):
                memset(out.offset(at * size), 0, size)
        cursor = Variables(chunk=Array(places, c_int64)[sample], word=0, frames=0)
        with loop(0 - Array(places, c_int64)[count + sample], span.last + 1) as frame:
            with when(cursor.frames == store.chunk_frames):
                cursor.chunk, cursor.frames = store.chunks[cursor.chunk].following, 0
            with when(cursor.frames == 0):
                memset(store.scratch, 0, 8 * store.width)
                cursor.word = 0
            cursor.word = _apply_delta(store, store.chunks[cursor.chunk], cursor.word)
            cursor.frames += 1
            with when(frame >= span.first), loop(0, groups) as group, loop(0, each) as place:
                at = (group * count + sample) * each + place
                with when(wanted[at] == frame):
                    memcpy(out.offset(at * size), store.scratch, size)


def _apply_delta(store: View, chunk: View, start: Value) -> Int:
    """Apply the delta at word `start` of a chunk to the scratch frame. Return where it ends."""
    words, frame = Array(chunk.words.to_pointer(), c_int64), Array(store.scratch, c_int64)
    last, local = maximum(chunk.size - 1, 0), Variables(word=start + store.bitmap_words, bits=0)
    with loop(0, store.bitmap_words) as part:
        local.bits = words[minimum(start + part, last)]
        prefetch(words.at(local.word + 256))
        with repeat() as done:
            jump_if(local.bits == 0, done)
            frame[64 * part + local.bits.trailing_zeros()] = words[minimum(local.word, last)]
            local.word += 1
            local.bits &= local.bits - 1
    return local.word


append, read = library.load(
    "frames",
    sources.fingerprint(__name__),
    {
        _append: (Layout, np.ndarray, np.ndarray, np.ndarray, int),
        _read: (Layout, np.ndarray, np.ndarray, int, int, int, np.ndarray),
    },
)
