"""Plays spans of a recording's entries again, many at a time, and checks the results."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from gymnasium import spaces as gym_spaces

from envwire.client.preprocessing.action_sets import CODES
from envwire.client.state.selection import Selection
from envwire.client.state.snapshot import Snapshot
from envwire.client.stepping.core import PoolCore, ResetPlan
from envwire.protocol.actions import ActionFormat
from envwire.protocol.errors import SnapshotError
from envwire.recording import blocks
from envwire.recording.entries import Entries
from envwire.recording.recorder import results_of
from envwire.recording.stacks import Frames, Stacking

MEMORY_BYTES = 512 << 20  # No further span is begun while the unreturned frames take this much.
_BURST = 16  # The most steps whose results are collected before they are checked and stored.


@dataclasses.dataclass
class _Job:
    """A span that one of the pool's envs is playing."""

    stop: int
    frames: Frames | None
    done: bool = False


class Replayer:
    """Plays entries of one game on a pool of that game, with autoreset and no frame stack.

    Args:
        core: The new pool.
        entries: The recording.
        stacking: How to arrange the frames, or None to keep none.
        renders: Whether to keep what `render` returns, instead of the observations.
    """

    def __init__(
        self, core: PoolCore, entries: Entries, stacking: Stacking | None, renders: bool = False
    ) -> None:
        self._core, self._entries, self._stacking, self._renders = core, entries, stacking, renders
        space = core.pipeline.actions.space
        if entries.atari is not None and not entries.atari.continuous:
            space = gym_spaces.Discrete(CODES)  # A pool of several games takes more actions.
        self._format = ActionFormat(space)
        self._starts = np.fromiter(entries.starts, np.int64)
        needed = [entry for entry, each in entries.starts.items() if each.kind != blocks.KEYFRAME]
        self._needed_starts = np.array([*needed, len(entries.flags)])
        self._jobs: dict[int, _Job] = {}  # By the env of the pool that plays it.
        # For each of those envs: its next entry, and the entry before which it must pause.
        self._next, self._pause = np.zeros((2, core.count), np.int64)
        core.reset(ResetPlan(core.all, [0] * core.count))
        core.guard.close()
        self._untouched = core.clone([0])[0]  # Restoring it undoes what an earlier span has held.
        self._results = results_of(core) | {"phase": core.state.phase}
        shown = self._shown(core.all) if stacking else []
        # A burst's frames go to their spans while the workers play the next, so there are two.
        self._burst, self._last_burst = (
            [np.empty((_BURST, *leaf.shape), leaf.dtype) for leaf in shown] for _ in range(2)
        )
        self._copies = collections.deque[tuple[Frames, int, list[np.ndarray]]]()
        self._seen = {n: np.empty((_BURST, *a.shape), a.dtype) for n, a in self._results.items()}

    def play(
        self, spans: Sequence[range], progress: Callable[[int], object] = int
    ) -> Iterator[Frames | None]:
        """Yield the frames of each span in order. Raise SnapshotError if a result differs.

        `progress` is called with the number of entries that have just been played.
        """
        waiting, begun = collections.deque(spans), collections.deque[_Job]()
        free, held = list(range(self._core.count))[::-1], 0
        while waiting or begun:
            while waiting and free and held < MEMORY_BYTES:
                begun.append(job := self._assign(free.pop(), waiting.popleft()))
                held += job.frames.nbytes if job.frames else 0
            at = np.array(sorted(self._jobs))
            if len(paused := at[self._next[at] == self._pause[at]]):
                progress(self._apply_starts(paused))
            else:
                progress(self._play_burst(at))
            for env in at[self._next[at] == self._pause[at]].tolist():
                if self._next[env] == self._jobs[env].stop:
                    self._jobs.pop(env).done = True
                    free.append(env)
            while begun and begun[0].done:
                self._copy_frames()
                frames = begun.popleft().frames
                held -= frames.nbytes if frames else 0
                yield frames

    def _assign(self, env: int, span: range) -> _Job:
        example = [burst[0, 0] for burst in self._burst]
        frames = Frames(self._stacking, span, example) if self._stacking else None
        first = frames.first if frames else span.start
        start = self._starts[self._starts.searchsorted(first, "right") - 1]
        self._next[env] = self._pause[env] = start
        job = self._jobs[env] = _Job(span.stop, frames)
        return job

    def _apply_starts(self, at: np.ndarray) -> int:
        """Give these envs their start's state or seed. Return how many entries that plays."""
        core, entries = self._core, self._entries
        starts, env = [entries.starts[entry] for entry in self._next[at]], core.engine.envs[0]
        # Without settings, an Atari snapshot counts as foreign, and its frames are not needed.
        settings = {} if entries.atari else core.pipeline.settings[0]
        snapshots = [
            Snapshot(env.name, env.identity, settings, start.record, start.state)
            if start.seed is None
            else self._untouched
            for start in starts
        ]
        core.restore(core.plan_restore(snapshots, at, None, strict=False))
        core.guard.close()
        for slot, start in zip(at, starts, strict=True):
            if "strength" in start.record:  # A foreign snapshot's is not restored.
                core.state.arrays["strength"][slot] = start.record["strength"]
        if seeds := [start.seed for start in starts if start.seed is not None]:
            seeded = at[[start.seed is not None for start in starts]]
            core.reset(core.plan_reset_indices(seeded, seeds))
            core.guard.close()
        following = self._needed_starts[self._needed_starts.searchsorted(self._next[at], "right")]
        self._pause[at] = np.minimum(following, [self._jobs[slot].stop for slot in at.tolist()])
        begin = at[[start.kind in (blocks.SEED, blocks.RESTORED) for start in starts]]
        if len(begin):
            self._collect(0, chosen := core.select(begin))
            self._keep(1, chosen)
        return len(begin)

    def _play_burst(self, at: np.ndarray) -> int:
        """Play a few entries of these envs, none of which is paused. Return how many in all."""
        core, entries = self._core, self._entries
        steps = min(_BURST, (self._pause[at] - self._next[at]).min())
        rows = self._next[at] + np.arange(steps)[:, None]
        dtypes = [leaf.dtype for leaf in entries.actions]
        if entries.action_types is not None:  # A step takes each leaf in one dtype for all envs.
            types = entries.action_types[rows]
            alike = (types == types[0, 0]).all(axis=2)
            steps = np.logical_and.accumulate(alike[:, alike[0]].all(axis=1)).sum()
            at, rows = at[alike[0]], rows[:steps, alike[0]]
            dtypes = [np.dtype(chr(code or ord("d"))) for code in types[0, 0]]
        actions = [leaf[rows].astype(t) for leaf, t in zip(entries.actions, dtypes, strict=True)]
        actions = self._checked(actions, entries.flags[rows] & blocks.KIND == blocks.STEP)
        chosen = core.select(at)
        for step in range(steps):
            core.episodes.begin(chosen, [leaf[step] for leaf in actions])
            self._copy_frames(1 + len(self._copies) // (steps - step))
            core.episodes.finish(chosen)
            core.guard.close()
            self._collect(step, chosen)
        self._keep(steps, chosen)
        return int(rows.size)

    def _checked(self, actions: list[np.ndarray], stepped: np.ndarray) -> list[np.ndarray]:
        """Return the actions in the dtypes that the envs take. Raise for those of no env."""
        seats = self._entries.results["rewards"].shape[1:]
        real = self._format.check([leaf[stepped] for leaf in actions], (stepped.sum(), *seats))
        return [leaf.astype(each.dtype) for leaf, each in zip(actions, real, strict=True)]

    def _shown(self, chosen: Selection) -> list[np.ndarray]:
        """Return these envs' newest frames, by leaf. They may be views."""
        core = self._core
        if self._renders:
            return [np.stack(core.render(chosen.ascending))]
        if self._entries.atari is not None:
            return [core.state.arrays["frames"][chosen.at, 0]]
        return core.pipeline.observations.frame(chosen.ascending)

    def _collect(self, step: int, chosen: Selection) -> None:
        for name, result in self._results.items():
            self._seen[name][step, : chosen.count] = result[chosen.at]
        shown = self._shown(chosen) if self._stacking else []
        for burst, leaf in zip(self._burst, shown, strict=True):
            burst[step, : chosen.count] = leaf

    def _keep(self, steps: int, chosen: Selection) -> None:
        """Check what `_collect` has gathered in these many steps, and hand the frames out."""
        entries, firsts = self._entries, self._next[chosen.ascending]
        flags = entries.flags[rows := firsts + np.arange(steps)[:, None]]
        stepped, checked = flags & blocks.KIND == blocks.STEP, flags & blocks.CHECKED != 0
        for name, stored in entries.results.items():
            known = {"checks": checked, "phase": flags > 0}.get(name, stepped)
            ours, theirs = self._seen[name][:steps, : chosen.count][known], stored[rows[known]]
            if ours.tobytes() != theirs.tobytes():
                index = next(i for i, a in enumerate(ours) if a.tobytes() != theirs[i].tobytes())
                env = entries.env_of(entry := rows[known][index])
                raise SnapshotError(
                    f"{entries.name} does not replay: at entry {entry - entries.bounds[env]:,} of "
                    f"env {env}, `{name}` is {ours[index]} here and {theirs[index]} in the file. "
                    f"It was altered, or needs the versions {entries.settings['versions']}."
                )
        self._copy_frames()
        for column, (env, first) in enumerate(zip(chosen.slots, firsts.tolist(), strict=True)):
            if frames := self._jobs[env].frames:
                self._copies.append((frames, first, [leaf[:steps, column] for leaf in self._burst]))
        self._burst, self._last_burst = self._last_burst, self._burst
        self._next[chosen.ascending] += steps

    def _copy_frames(self, most: float = math.inf) -> None:
        for _ in range(int(min(most, len(self._copies)))):
            frames, first, leaves = self._copies.popleft()
            frames.put(first, leaves)
