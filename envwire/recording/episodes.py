"""What a recording returns of an episode, and how its entries divide into episodes."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from envwire.recording import blocks
from envwire.recording.entries import Entries


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class EpisodeSummary:
    """What a recording knows of an episode without playing it.

    Attributes:
        index: The episode's place in the recording, which sorts by env name, env and time.
        env: The index of its env in the pool.
        name: That env's name.
        length: The number of steps.
        score: The return: the sum of the unclipped rewards. With several players, one for each
            seat.
        finished: Whether the env ended it. Otherwise a reset, a restore, a fault or the end of the
            recording has cut it short.
        continues_game: Whether it went on with the previous episode's game, after a lost life.
        from_seed: Whether actions alone led from a seeded reset of an Atari game to its end. If
            not, its score rests on a stored state, such as that of a restore or a RAM edit.
    """

    index: int
    env: int
    name: str
    length: int
    score: Any
    finished: bool
    continues_game: bool
    from_seed: bool


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Episode:
    """An episode, or a part of one, that has been played again and checked.

    With several players, each array has the seat as its second axis, except for the observations
    of an Atari game, which all seats share.

    Attributes:
        summary: The whole episode's summary.
        observations: One more than the steps. Stacks of frames are read-only views that overlap, so
            that each frame takes memory once.
        actions: The actions that were given, before any sticky actions.
        rewards: float64. They are clipped if the setting `reward_clip` says so.
        terminations: bool.
        truncations: bool. It is also true at the last step of an episode that was cut short.
    """

    summary: EpisodeSummary
    observations: Any
    actions: Any
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray


def find_episodes(entries: Entries) -> tuple[list[EpisodeSummary], list[range]]:
    """Return each episode that has a step, and its entries, from its first observation on."""
    flags, names = entries.flags, entries.settings["envs"]
    firsts = np.flatnonzero(flags & blocks.KIND != blocks.STEP)
    stops, envs = (
        np.append(firsts[1:], len(flags)),
        entries.bounds.searchsorted(firsts, "right") - 1,
    )
    scores = np.add.reduceat(entries.results["rewards"], firsts) if len(firsts) else firsts
    kinds = {entry: s.kind for entry, s in entries.starts.items() if s.kind != blocks.KEYFRAME}
    starts, ranks = np.fromiter(kinds, np.int64), {name: names.index(name) for name in set(names)}
    found = [number for number in range(len(firsts)) if stops[number] - firsts[number] > 1]
    found.sort(key=lambda number: ranks[names[envs[number]]])
    spans, summaries = [range(firsts[number], stops[number]) for number in found], []
    for index, (number, span) in enumerate(zip(found, spans, strict=True)):
        latest = starts[starts.searchsorted(span.stop) - 1]
        summary = EpisodeSummary(
            index=index,
            env=int(envs[number]),
            name=names[envs[number]],
            length=len(span) - 1,
            score=tuple(scores[number].tolist()) if scores.ndim > 1 else float(scores[number]),
            finished=bool(flags[span[-1]] & blocks.ENDED),
            continues_game=bool(flags[span[0]] & blocks.SAME_GAME),
            from_seed=kinds[latest] == blocks.SEED,
        )
        summaries.append(summary)
    return summaries, spans
