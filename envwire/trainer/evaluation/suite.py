"""Scores over a suite of games, summed up as Agarwal et al. (2021) recommend."""

from __future__ import annotations

import dataclasses
import io
import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import rich.console
import rich.progress

from envwire.atari.games.suites import BASELINES, SUITES
from envwire.protocol.errors import UsageError
from envwire.system.extras import require
from envwire.system.files import write_atomically
from envwire.trainer.evaluation.settings import EvalSettings
from envwire.trainer.evaluation.single_agent import Evaluation

Player = Callable[[Any], Evaluation]  # Takes the env.
_RESAMPLES = 2000


@dataclass(frozen=True, slots=True)
class Estimate:
    """With a 95% bootstrap interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True, slots=True, kw_only=True)
class GameScore:
    score: Estimate  # The mean over its runs, each of which is the mean over its games.
    normalised: Estimate
    runs: list[Evaluation]


@dataclass(frozen=True, slots=True, kw_only=True)
class SuiteEvaluation:
    """`median`, `iqm` and `mean` are of human-normalised scores. `print` shows it as a table."""

    suite: str
    games: dict[str, GameScore]
    median: Estimate
    iqm: Estimate
    mean: Estimate

    def __str__(self) -> str:
        def line(name: str, score: str, share: Estimate) -> str:
            interval = f"{share.low:.3f} to {share.high:.3f}"
            return f"{name:<18}{score:>12}{share.value:>18.3f}{interval:>22}"

        lines = [f"{self.suite:<18}{'score':>12}{'human-normalised':>18}{'95% interval':>22}"]
        lines += [
            line(name, f"{x.score.value:,.1f}", x.normalised) for name, x in self.games.items()
        ]
        lines += ["", *(line(name, "", share) for name, share in self._summary().items())]
        if cut := sum(run.cut_off for each in self.games.values() for run in each.runs):
            lines.append(f"Games that were cut off, and count with their score so far: {cut}")
        return "\n".join(lines)

    def to_json(self) -> str:
        """Return all fields, down to each game's score."""
        return json.dumps(dataclasses.asdict(self))

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Write a PNG with the human-normalised scores and their intervals."""
        require("plot", "A plot", "matplotlib")
        from matplotlib.figure import Figure

        shares = {name: each.normalised for name, each in self.games.items()}
        shares = self._summary() | dict(sorted(shares.items(), key=lambda each: -each[1].value))
        value, low, high = np.array([dataclasses.astuple(each) for each in shares.values()]).T
        figure = Figure(figsize=(7, 1.2 + 0.2 * len(shares)), layout="constrained")
        axes, colors = figure.subplots(), ["#e6550d"] * 3 + ["#3182bd"] * len(self.games)
        axes.barh(list(shares), value, xerr=np.abs([value - low, high - value]), color=colors)
        axes.axvline(1, color="gray", linestyle=":")
        if np.abs(value).max() > 4:  # A few games would dwarf all others.
            axes.set_xscale("symlog", linthresh=1)
        axes.set(title=self.suite, xlabel="score: 0 is random, 1 human", ylim=(len(shares), -1))
        figure.savefig(image := io.BytesIO(), format="png", dpi=100)
        write_atomically(path, image.getvalue())

    def _summary(self) -> dict[str, Estimate]:
        return {"median": self.median, "IQM": self.iqm, "mean": self.mean}


def evaluate_suite(
    suite: str, players: Mapping[str, Sequence[Player]], settings: EvalSettings
) -> SuiteEvaluation:
    """`players` has, by game, what evaluates each of its runs."""
    if settings.video is not None:
        raise UsageError("A video shows one game. Name that game instead of a suite.")
    _check_runs(suite, players)
    screen = rich.console.Console(stderr=True)
    games = rich.progress.track(
        SUITES[suite], suite, console=screen, transient=True, disable=not screen.is_terminal
    )
    runs = {game: [play(game) for play in players[game]] for game in games}
    return summarize(suite, runs, settings.seed)


def _check_runs(suite: str, runs: Mapping[str, Collection[object]]) -> None:
    """Refuse what would let some games count for more than others."""
    if missing := [game for game in SUITES[suite] if not runs.get(game)]:
        raise UsageError(f"{suite} needs a policy for {', '.join(missing)} too. Add them.")
    counts = {len(runs[game]): game for game in SUITES[suite]}
    if len(counts) > 1:
        told = ", and ".join(f"{game} has {count}" for count, game in counts.items())
        raise UsageError(f"All games need the same number of runs, but {told}. Even them out.")


def summarize(suite: str, runs: Mapping[str, Sequence[Evaluation]], seed: int) -> SuiteEvaluation:
    """The bootstrap draws each game's runs anew; where there is only one, its games."""
    random, games, shares = np.random.default_rng(seed), {}, []
    for game, own in runs.items():
        scores, baseline = _with_resamples(own, random), BASELINES[game]
        shares.append(share := (scores - baseline.random) / (baseline.human - baseline.random))
        raw, normalised = _estimate(scores.mean(1)), _estimate(share.mean(1))
        games[game] = GameScore(score=raw, normalised=normalised, runs=list(own))
    table = np.stack(shares, axis=1)  # (samples, games, runs)
    pooled = np.sort(table.reshape(len(table), -1), axis=1)
    quarter = pooled.shape[1] // 4
    return SuiteEvaluation(
        suite=suite,
        games=games,
        median=_estimate(np.median(table.mean(2), axis=1)),
        iqm=_estimate(pooled[:, quarter : pooled.shape[1] - quarter].mean(1)),
        mean=_estimate(pooled.mean(1)),
    )


def _with_resamples(runs: Sequence[Evaluation], random: np.random.Generator) -> np.ndarray:
    """Return the runs' scores as they are, and below them a row for each resample."""
    means = np.array([run.mean for run in runs])
    if len(runs) > 1:
        return np.vstack([means, random.choice(means, (_RESAMPLES, len(means)))])
    returns = np.array(runs[0].returns)
    drawn = [[random.choice(returns, len(returns)).mean()] for _ in range(_RESAMPLES)]
    return np.vstack([means, drawn])


def _estimate(samples: np.ndarray) -> Estimate:
    return Estimate(float(samples[0]), *np.percentile(samples[1:], [2.5, 97.5]).tolist())
