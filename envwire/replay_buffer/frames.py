"""Stores each env's frames in order, compressed without loss.

A frame is the bytes that a step adds to an observation. It is stored as a delta to the env's
previous frame: a bitmap with a bit for each 8-byte word, and then the words that have changed. So
that a frame can be read without all earlier ones, an env's frames are divided into "chunks". A
chunk's first delta is to a frame of zeros.
"""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_int64, c_void_p
from types import ModuleType

import numpy as np

from envwire.native.settings import fallback_reason
from envwire.steppath.mailbox import bitmap_bytes

_FREE = np.zeros(1, np.uint64)  # The words of an unused chunk.


class Chunk(ctypes.Structure):
    """Where a chunk's words are, how many it has, and the index of the env's next chunk."""

    _fields_ = tuple((name, c_int64) for name in ("words", "size", "following"))


class Layout(ctypes.Structure):
    """What `frame_code` knows of a `FrameStore`. Sizes are in words, except `frame_bytes`."""

    _fields_ = (
        ("chunks", POINTER(Chunk)),
        *((name, c_int64) for name in ("chunk_frames", "frame_bytes", "width", "bitmap_words")),
        ("latest", c_void_p),  # Each env's latest frame.
        ("scratch", c_void_p),  # Room for as many words as a bitmap has bits.
    )


class FrameStore:
    """The frames of all envs of a pool. A frame is addressed by a chunk, and an offset from there.

    Attributes:
        chunks: A `Chunk` record for each index.
        words: Each chunk's content. An env's newest chunk has room for more than it holds.
        newest: The index of each env's newest chunk, which is never full.
        filled: The number of frames in that chunk.
        oldest: The index of each env's oldest chunk.
    """

    def __init__(self, envs: int, frame_bytes: int, chunk_frames: int) -> None:
        self.frame_bytes, self.chunk_frames = frame_bytes, chunk_frames
        self.width, self._bitmap_words = -(-frame_bytes // 8), bitmap_bytes(frame_bytes) // 8
        # The encoder reads a little past the last frame.
        self._latest = np.zeros((envs + 8, self.width), np.uint64)
        self._new = np.zeros_like(self._latest)
        self._scratch = np.zeros(64 * self._bitmap_words, np.uint64)
        self._layout = Layout(None, self.chunk_frames, frame_bytes, self.width, self._bitmap_words)
        self._layout.latest, self._layout.scratch = (
            self._latest.ctypes.data,
            self._scratch.ctypes.data,
        )
        self._address = ctypes.addressof(self._layout)
        self._code: ModuleType | None = None
        if not fallback_reason():
            from envwire.replay_buffer import frame_code

            self._code = frame_code
        self.words: list[np.ndarray] = []
        self._unused: list[int] = []
        self._use_table(np.zeros(0, np.dtype(Chunk)))
        # Only the pages of this array that deltas reach take memory.
        self._open = np.empty(
            (envs, self.chunk_frames * (self.width + self._bitmap_words)), np.uint64
        )
        self.newest = np.array([self._new_chunk(env) for env in range(envs)])
        self.oldest, self._before_newest = self.newest.copy(), self.newest.copy()
        self.filled = np.zeros(envs, np.int64)

    def append(self, envs: np.ndarray, frames: np.ndarray) -> None:
        """Add a frame for each of these distinct int64 envs, from uint8 (envs, frame_bytes)."""
        self._new.view(np.uint8)[: len(envs), : self.frame_bytes] = frames
        chunks = self.newest[envs]
        if self._code is not None:
            self._code.append(self._address, envs, chunks, self._new, len(envs))
        else:
            for env, chunk, frame in zip(envs, chunks, self._new, strict=False):
                self._append_in_numpy(self._latest[env], chunk, frame)
        self.filled[envs] += 1
        for env in envs[self.filled[envs] == self.chunk_frames].tolist():
            self._close_chunk(env)

    def place_of(self, envs: np.ndarray, back: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the chunk and offset of the frames that lie `back` before these envs' latest."""
        offsets = self.filled[envs] - 1 - back
        chunks = np.where(offsets < 0, self._before_newest[envs], self.newest[envs])
        return chunks, offsets % self.chunk_frames

    def read(self, chunks: np.ndarray, offsets: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """Decode frames, as uint8 (groups, n, k, frame_bytes).

        Args:
            chunks: (n,): the chunk of each sample's oldest frame.
            offsets: (n,): that frame's offset.
            distances: int64 (groups, n, k): the frames to read, counted from that one on. They may
                lie in later chunks. A negative distance gives zeros.
        """
        out = np.empty((*distances.shape, self.frame_bytes), np.uint8)
        if self._code is not None:
            places = np.array([chunks, offsets], np.int64)
            self._code.read(self._address, places, distances, *distances.shape, out)
            return out
        for index, (chunk, offset) in enumerate(
            zip(chunks.tolist(), offsets.tolist(), strict=True)
        ):
            wanted = distances[:, index]
            frames = self._decode_in_numpy(chunk, offset + wanted.max() + 1)
            out[:, index] = frames[np.where(wanted < 0, -1, offset + wanted), : self.frame_bytes]
        return out

    def forget_before(self, envs: np.ndarray, chunks: np.ndarray) -> None:
        """Free each env's chunks up to, but not including, its entry in `chunks`."""
        later = self.oldest[envs] != chunks
        for env, kept in zip(envs[later].tolist(), chunks[later].tolist(), strict=True):
            while (chunk := int(self.oldest[env])) not in (kept, self.newest[env]):
                self.oldest[env] = self.chunks["following"][chunk]
                self._set_chunk(chunk, _FREE, 0)
                self._unused.append(chunk)

    def _close_chunk(self, env: int) -> None:
        """Move an env's newest chunk to an array of its exact size, and begin the next."""
        chunk = self._before_newest[env] = self.newest[env]
        size = self.chunks["size"][chunk]
        self._set_chunk(chunk, self.words[chunk][: max(size, 1)].copy(), size)
        self.newest[env] = following = self._new_chunk(env)
        self.chunks["following"][chunk] = following
        self._latest[env] = self.filled[env] = 0

    def load(
        self,
        contents: list[np.ndarray],
        following: np.ndarray,
        oldest: np.ndarray,
        newest: np.ndarray,
    ) -> None:
        """Replace all chunks by saved ones. Each env's later frames go to a new chunk."""
        self.words = [_FREE] * len(contents)
        self._use_table(np.zeros(len(contents), np.dtype(Chunk)))
        for chunk, words in enumerate(contents):
            self._set_chunk(chunk, words if len(words) else _FREE, len(words))
        self.chunks["following"], self.oldest[:], self.newest[:] = following, oldest, newest
        in_use = set(newest.tolist())
        for chunk in oldest.tolist():
            while chunk not in in_use:
                in_use.add(chunk)
                chunk = int(following[chunk])
        self._unused = sorted(set(range(len(contents))) - in_use)
        for env in range(len(newest)):
            self._close_chunk(env)

    @property
    def nbytes(self) -> int:
        return 8 * int(self.chunks["size"].sum()) + self.chunks.nbytes + 2 * self._latest.nbytes

    def _new_chunk(self, env: int) -> int:
        if not self._unused:
            count = len(self.words)
            added = np.full(count + 64, np.array((_FREE.ctypes.data, 0, 0), self.chunks.dtype))
            self._use_table(np.concatenate([self.chunks, added]))
            self.words += [_FREE] * len(added)
            self._unused += reversed(range(count, len(self.words)))
        self._set_chunk(chunk := self._unused.pop(), self._open[env], 0)
        self.chunks["following"][chunk] = chunk
        return chunk

    def _use_table(self, chunks: np.ndarray) -> None:
        self._layout.chunks, self.chunks = chunks.ctypes.data_as(POINTER(Chunk)), chunks

    def _set_chunk(self, chunk: int, words: np.ndarray, size: int) -> None:
        self.chunks[chunk], self.words[chunk] = (
            (words.ctypes.data, size, self.chunks["following"][chunk]),
            words,
        )

    def _append_in_numpy(self, latest: np.ndarray, chunk: int, frame: np.ndarray) -> None:
        differ = np.resize(frame != latest, len(self._scratch))
        differ[self.width :] = False
        bitmap = np.packbits(differ, bitorder="little").view(np.uint64)
        delta, start = np.append(bitmap, frame[frame != latest]), self.chunks["size"][chunk]
        self.words[chunk][start : start + len(delta)], latest[:] = delta, frame
        self.chunks["size"][chunk] += len(delta)

    def _decode_in_numpy(self, chunk: int, count: int) -> np.ndarray:
        """Return `count` frames from the start of a chunk as uint8, and then one of zeros."""
        frames, at = np.zeros((count + 1, len(self._scratch)), np.uint64), 0
        for index, frame in enumerate(frames[:count]):
            if index % self.chunk_frames:
                frame[:] = frames[index - 1]
            elif index:
                chunk, at = self.chunks["following"][chunk], 0
            words, start = self.words[chunk], at + self._bitmap_words
            differ = np.unpackbits(words[at:start].view(np.uint8), bitorder="little").nonzero()[0]
            frame[differ] = words[start : (at := start + len(differ))]
        return frames.view(np.uint8)
