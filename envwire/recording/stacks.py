"""Lays out replayed frames so that each observation is a window of consecutive frames."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from envwire.client.preprocessing.presets import AtariSettings
from envwire.recording import blocks
from envwire.recording.entries import Entries

# The settings that decide what one frame is.
FRAME_SETTINGS = (
    *("obs_type", "screen_size", "screen_rows", "grayscale", "gray", "resize", "obs_dtype"),
    "max_pool",
)


class Stacking:
    """The rules by which a recording's frames make observations, under the Atari settings `atari`.

    Attributes:
        depth: The number of frames in an observation.
        clears: For each entry, whether its stack holds no frame of an earlier entry.
    """

    def __init__(self, entries: Entries, atari: AtariSettings | None) -> None:
        self._entries, self._atari = entries, atari
        self.depth = atari.frame_stack if atari else 1
        self.clears = entries.flags & blocks.KIND != blocks.STEP
        if atari and atari.life_loss == "resume":
            self.clears &= entries.flags & blocks.SAME_GAME == 0

    def pad(self, entry: int, stack: np.ndarray) -> None:
        """Complete the stack of an entry that clears it. Its last frame is already there."""
        known, start, recorded = stack[-1:], self._entries.starts.get(entry), self._entries.atari
        alike = (getattr(self._atari, name) == getattr(recorded, name) for name in FRAME_SETTINGS)
        if start and "frames" in start.record and all(alike):
            ring, pushes = start.record["frames"], int(start.record["pushes"])
            known = np.roll(ring, -pushes, axis=0)[-min(pushes + 1, self.depth) :]
        stack[-len(known) :] = known
        stack[: -len(known)] = (
            0 if self._atari and self._atari.stack_padding == "zero" else known[0]
        )

    def observations(self, frames: np.ndarray) -> np.ndarray:
        """Return a view of all stacks of consecutive frames. It is read-only if they overlap."""
        if self._atari is None:
            return frames
        stacks = sliding_window_view(frames, self.depth, axis=0, writeable=self.depth == 1)
        return np.moveaxis(stacks, -1, 1)


class Frames:
    """The frames that the observations of a span of entries need, padding included.

    Attributes:
        span: The entries.
        first: The first entry whose frame is needed.
        leaves: The frames, as an array for each leaf of the observation.
    """

    def __init__(self, stacking: Stacking, span: range, example: list[np.ndarray]) -> None:
        self._stacking, self.span, self.first = stacking, span, span.start
        while span.start - self.first < stacking.depth - 1 and not stacking.clears[self.first]:
            self.first -= 1
        clears = stacking.clears[self.first : span.stop]
        # The place of each entry's frame in `leaves`.
        self._places = (1 + (stacking.depth - 1) * clears).cumsum() - 1
        self._unpadded = (self.first + np.flatnonzero(clears))[::-1].tolist()
        self.leaves = [np.empty((self._places[-1] + 1, *x.shape), x.dtype) for x in example]
        self.nbytes = sum(leaf.nbytes for leaf in self.leaves)

    def put(self, entry: int, frames: list[np.ndarray]) -> None:
        """Store the frames of consecutive entries, from `entry` on. Ignore those before `first`."""
        stop, skipped = entry + len(frames[0]), max(self.first - entry, 0)
        if stop > self.first:
            places = self._places[entry + skipped - self.first : stop - self.first]
            for leaf, new in zip(self.leaves, frames, strict=True):
                leaf[places] = new[skipped:]
        while self._unpadded and (cleared := self._unpadded[-1]) < stop:
            self._stacking.pad(self._unpadded.pop(), self.of(range(cleared, cleared + 1))[0])

    def of(self, entries: range, whole_stack: bool = True) -> list[np.ndarray]:
        """Return views of the frames of these entries of one episode.

        With `whole_stack`, they begin with the older frames of the first entry's stack.
        """
        start = self._places[entries.start - self.first]
        older = self._stacking.depth - 1 if whole_stack else 0
        return [leaf[start - older : start + len(entries)] for leaf in self.leaves]
