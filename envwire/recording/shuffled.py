"""`ShuffledStream`: a recording's transitions or sequences in a random order."""

from __future__ import annotations

import itertools
import secrets
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from envwire.protocol import spaces
from envwire.recording.episodes import Episode
from envwire.recording.playback import Playback
from envwire.recording.replayer import MEMORY_BYTES
from envwire.recording.stacks import Frames


class ShuffledStream:
    """What `Recording.shuffled` returns. `len(stream)` is the number of items in one pass.

    Args:
        playback: Plays the recording.
        spans: The entries of each episode.
        episode: Returns a part of the episode of an index, given its entries and their frames.
        length: The steps of a sequence, or None for transitions.
        seed: The seed of the order, or None.
    """

    def __init__(
        self,
        playback: Playback,
        spans: list[range],
        episode: Callable[[int, range, list[Frames]], Episode],
        length: int | None,
        seed: int | None,
    ) -> None:
        self._playback, self._episode, self._length = playback, episode, length
        self._seed, self._passes = secrets.randbits(63) if seed is None else seed, 0
        # A row for each item: its episode, its first entry, and the entry after its last.
        items, steps = [np.zeros((0, 3), np.int64)], length or 1
        for index, span in enumerate(spans):
            firsts = np.arange(span.start, span.stop - 1, steps)
            stops = np.minimum(firsts + steps + 1, span.stop)
            items.append(np.stack([np.full_like(firsts, index), firsts, stops], axis=1))
        self._items = np.concatenate(items)
        pieces = playback.cuts.searchsorted(self._items[:, 1], "right")
        self._edges = np.append(np.flatnonzero(np.diff(pieces, prepend=-1)), len(pieces))
        if data := sys.modules.get("torch.utils.data"):
            data.IterableDataset.register(ShuffledStream)

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        data = sys.modules.get("torch.utils.data")
        worker = data.get_worker_info() if data else None
        # A DataLoader's workers get a new copy of this object for each pass, and a new base seed.
        self._passes += 1
        random = np.random.default_rng(
            [self._seed, self._passes, worker.seed - worker.id if worker else 0]
        )
        groups = [self._items[start:stop] for start, stop in itertools.pairwise(self._edges)]
        order = random.permutation(len(groups))[
            slice(worker.id, None, worker.num_workers) if worker else ...
        ]
        return self._shuffled([groups[index] for index in order], random)

    def _shuffled(
        self, groups: list[np.ndarray], random: np.random.Generator
    ) -> Iterator[dict[str, Any]]:
        """Yield all items of these groups, each of which is played in one go."""
        spans = [range(group[0, 1], group[-1, 2]) for group in groups]
        held: list[tuple[np.ndarray, Frames]] = []
        for group, frames in zip(groups, self._playback.frames(spans), strict=True):
            held.append((group, frames))
            if group is groups[-1] or sum(each.nbytes for _, each in held) >= MEMORY_BYTES:
                owners = np.repeat(np.arange(len(held)), [len(items) for items, _ in held])
                rows = np.column_stack([owners, np.concatenate([items for items, _ in held])])
                for owner, index, first, stop in random.permutation(rows).tolist():
                    yield self._item(self._episode(index, range(first, stop), [held[owner][1]]))
                held.clear()

    def _item(self, part: Episode) -> dict[str, Any]:
        def shaped(array: np.ndarray) -> Any:
            if self._length is None:
                return array[0].copy()
            padded = np.zeros((self._length, *array.shape[1:]), array.dtype)
            padded[: len(array)] = array
            return padded

        def nested(space: spaces.Space, value: Any, steps: slice) -> Any:
            return spaces.join(space, (shaped(leaf[steps]) for leaf in spaces.split(space, value)))

        observation_space, action_space = self._playback.spaces
        item = {
            "obs": nested(observation_space, part.observations, slice(-1)),
            "actions": nested(action_space, part.actions, slice(None)),
            "rewards": shaped(part.rewards),
            "next_obs": nested(observation_space, part.observations, slice(1, None)),
            "terminations": shaped(part.terminations),
            "truncations": shaped(part.truncations),
        }
        if self._length is not None:
            item["mask"] = np.arange(self._length) < len(part.rewards)
        return item
