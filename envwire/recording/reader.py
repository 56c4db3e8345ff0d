"""`open_recording`, and the `Recording` that it returns."""

from __future__ import annotations

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from envwire.protocol import checks, limits, spaces
from envwire.protocol.errors import UsageError
from envwire.protocol.messages import EMULATORS
from envwire.recording import blocks
from envwire.recording.entries import Entries
from envwire.recording.episodes import Episode, find_episodes
from envwire.recording.playback import Playback
from envwire.recording.shuffled import ShuffledStream
from envwire.recording.stacks import Frames


def open_recording(
    path: str | os.PathLike[str],
    *,
    emulator: str = "console",
    env: Any = None,
    rom_dir: str | os.PathLike[str] | None = None,
    **observation: Any,
) -> Recording:
    """Load a file that `make(record=...)` has written, or is still writing. Nothing is played yet.

    Args:
        path: The file.
        emulator: `"console"` or `"ale"`, whichever it was recorded on.
        env: The env to play it on, as for `make`, if the stored name does not find it. A patched
            ROM needs its path here.
        rom_dir: A folder in which to look for games by name, instead of ale-py's ROMs.
        **observation: For Atari games, new values for `obs_type`, `screen_size`, `screen_rows`,
            `grayscale`, `gray`, `resize`, `obs_dtype`, `max_pool`, `frame_stack`, `stack_padding`
            and `reward_clip`.

    Returns:
        The recording. It holds no file or process open.

    Raises:
        SnapshotError: The file is damaged, or is no recording.
        UsageError: The file cannot be read, or a keyword is invalid.

    Examples:
        >>> import envwire, os, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     with envwire.make("pong", record=os.path.join(folder, "run")) as pool:
        ...         obs, info = pool.reset()
        ...         for _ in range(10):
        ...             results = pool.step([0])
        ...     recording = envwire.open_recording(os.path.join(folder, "run"), obs_type="ram")
        >>> [episode.observations.shape for episode in recording.episodes()]
        [(11, 4, 128)]
    """
    checks.choice("emulator", emulator, EMULATORS)
    return Recording(Playback(Entries(path), env, rom_dir, emulator, observation))


class Recording:
    """A recorded run. `len(recording)` is its number of episodes.

    The methods that play start a pool of their own, on all cores. They compare its rewards, flags
    and checksums with the file's, and raise `SnapshotError` at a difference.

    Attributes:
        summaries: An `EpisodeSummary` for each episode.
        steps: The number of steps in all episodes.
        complete: Whether the pool was closed. If not, its last seconds may be missing.
        settings: The envs' names and identities, their settings, and the versions of the software.
    """

    def __init__(self, playback: Playback) -> None:
        self._playback, self._entries = playback, playback.entries
        self.summaries, self._spans = find_episodes(self._entries)
        self.steps = sum(summary.length for summary in self.summaries)
        self.complete, self.settings = self._entries.complete, self._entries.settings

    def __len__(self) -> int:
        return len(self.summaries)

    def __repr__(self) -> str:
        return f"Recording({self._entries.name}, episodes={len(self)}, steps={self.steps})"

    def episodes(self, indices: Iterable[int] | None = None) -> Iterator[Episode]:
        """Play episodes again, and yield them in order.

        Args:
            indices: Their indices in `summaries`. By default all.

        Raises:
            UsageError: There is no such episode.
        """
        chosen = range(len(self)) if indices is None else [*map(self._index, indices)]
        return self._play([(index, self._spans[index]) for index in chosen])

    def episode(self, index: int, start: int = 0, stop: int | None = None) -> Episode:
        """Play one episode, or a part of it, from the nearest stored state.

        Args:
            index: Its index in `summaries`.
            start: The first step.
            stop: The step after the last. By default the episode's length.

        Returns:
            These steps, with the observations from before `start` to after the last.

        Raises:
            UsageError: There is no such episode or step.
        """
        span = self._spans[index := self._index(index)]
        stop = len(span) - 1 if stop is None else checks.integer("stop", stop, 0, len(span) - 1)
        (episode,) = self._play([(index, span[checks.integer("start", start, 0, stop) : stop + 1])])
        return episode

    def shuffled(self, length: int | None = None, seed: int | None = None) -> ShuffledStream:
        """Return an iterable that yields every transition once, in a new random order each time.

        It plays stretches of about 1,000 steps from all over the recording, 512 MB at a time, and
        shuffles those together. If torch has been imported, it is an `IterableDataset`, and a
        `DataLoader`'s workers divide it among themselves.

        Args:
            length: Yield sequences of this many steps, into which each episode is divided.
            seed: The seed of the order. Random by default.

        Returns:
            An iterable of dicts with `obs`, `actions`, `rewards`, `next_obs`, `terminations` and
            `truncations`. A sequence has the step as its first axis, and also a `mask`, which is
            false in the zeros that follow its episode's end.

        Raises:
            UsageError: An argument is out of range.
        """
        length = length if length is None else checks.count("length", length, 1, 1 << 16)
        seed = seed if seed is None else checks.integer("seed", seed, 0, limits.MAX_SEED)
        return ShuffledStream(self._playback, self._spans, self._episode, length, seed)

    def verify(self, progress: Callable[[int], object] = int) -> None:
        """Play everything again from its seeds and restores, and so check every score.

        Args:
            progress: Is called with each number of steps and resets that have been played.

        Raises:
            SnapshotError: The recording does not replay.
        """
        self._playback.check(progress)

    def _index(self, index: int) -> int:
        if not len(self):
            raise UsageError(f"{self._entries.name} has no episode.")
        return checks.integer("The episode", index, -len(self), len(self) - 1) % len(self)

    def _play(self, wanted: list[tuple[int, range]]) -> Iterator[Episode]:
        """Yield the episode for each index, limited to a span of its entries."""
        runs: list[list[tuple[int, range]]] = []  # Neighbours, which are played in one go.
        for index, span in wanted:
            last = runs[-1][-1][1] if runs else span
            if not (span.start == last.stop and span.start not in self._entries.bounds):
                runs.append([])
            runs[-1].append((index, span))
        pieces = [self._playback.pieces(range(run[0][1].start, run[-1][1].stop)) for run in runs]
        played = self._playback.frames([piece for some in pieces for piece in some])
        try:
            for run in runs:
                held = collections.deque([next(played)])
                for index, span in run:
                    while held[-1].span.stop < span.stop:
                        held.append(next(played))
                    while held[0].span.stop <= span.start:
                        held.popleft()
                    yield self._episode(index, span, held)
        finally:
            played.close()

    def _episode(self, index: int, span: range, held: Iterable[Frames]) -> Episode:
        """Put an episode's span together, from the frames of the pieces that it overlaps."""
        entries, playback, parts = self._entries, self._playback, list[Any]()
        for frames in held:
            shared = range(max(span.start, frames.span.start), min(span.stop, frames.span.stop))
            parts.append(frames.of(shared, whole_stack=not parts))
        leaves = map(playback.stacking.observations, map(np.concatenate, zip(*parts, strict=True)))
        steps, (observation_space, action_space) = slice(span.start + 1, span.stop), playback.spaces
        rewards, terminations, truncations = (
            entries.results[name][steps].copy() for name in ("rewards", "terminated", "truncated")
        )
        if span.stop == self._spans[index].stop and not entries.flags[span[-1]] & blocks.ENDED:
            truncations[-1:] |= ~terminations.any(axis=0)
        each_leaf = zip(
            entries.actions, entries.action_dtypes, spaces.leaves(action_space), strict=True
        )
        actions = (a[steps].astype(leaf.dtype if t is None else t) for a, t, leaf in each_leaf)
        return Episode(
            summary=self.summaries[index],
            observations=spaces.join(observation_space, leaves),
            actions=spaces.join(action_space, actions),
            rewards=np.sign(rewards) if playback.atari and playback.atari.reward_clip else rewards,
            terminations=terminations,
            truncations=truncations,
        )
