"""Evaluates over a suite of Atari games, and aggregates as Agarwal et al. (2021) recommend.

A "run" here is one trained policy. Each Atari game has one or more runs, and each run is evaluated
over several episodes.
"""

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

Evaluator = Callable[[Any], Evaluation]  # Evaluates one run in the env that it is given.
_RESAMPLES = 2000


@dataclass(frozen=True, slots=True)
class Estimate:
    """A statistic's `value`, and its 95% bootstrap confidence interval from `low` to `high`."""

    value: float
    low: float
    high: float


@dataclass(frozen=True, slots=True, kw_only=True)
class GameScore:
    """The results in one Atari game of a suite."""

    score: Estimate  # The mean over the runs of each run's mean score.
    normalised: Estimate  # The same score, on a scale where random play is 0 and a human is 1.
    runs: list[Evaluation]


@dataclass(frozen=True, slots=True, kw_only=True)
class SuiteEvaluation:
    """The result of `envwire.evaluate` over a suite. `print` shows it as a table.

    The three aggregates are of human-normalised scores: 0 is random play and 1 is a human. Each is
    an `Estimate`, with a `value` and a 95% bootstrap interval from `low` to `high`.

    Attributes:
        suite: The suite's name.
        games: For each game's name, its raw `score` and its `normalised` score as `Estimate`s, and
            `runs`, the `Evaluation` of each policy.
        median: The median over the games of each game's mean over its runs.
        iqm: The interquartile mean: the mean of the middle half of all runs' scores.
        mean: The mean of all runs' scores.
    """

    suite: str
    games: dict[str, GameScore]
    median: Estimate
    iqm: Estimate
    mean: Estimate

    def __str__(self) -> str:
        def line(name: str, score: str, relative: Estimate) -> str:
            interval = f"{relative.low:.3f} to {relative.high:.3f}"
            return f"{name:<18}{score:>12}{relative.value:>18.3f}{interval:>22}"

        lines = [f"{self.suite:<18}{'score':>12}{'human-normalised':>18}{'95% interval':>22}"]
        lines += [
            line(name, f"{x.score.value:,.1f}", x.normalised) for name, x in self.games.items()
        ]
        lines += ["", *(line(name, "", relative) for name, relative in self._summary().items())]
        if cut := sum(run.cut_off for each in self.games.values() for run in each.runs):
            lines.append(f"Games that were cut off, and count with their score so far: {cut}")
        return "\n".join(lines)

    def to_json(self) -> str:
        """Serialize the result.

        Returns:
            A JSON object with all attributes, down to the score of each episode.
        """
        return json.dumps(dataclasses.asdict(self))

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the human-normalised scores and their intervals as a bar chart.

        Args:
            path: The PNG file to write.

        Raises:
            UsageError: The `plot` extra is not installed, or the file cannot be written.
        """
        require("plot", "A plot", "matplotlib")
        from matplotlib.figure import Figure

        by_score = sorted(self.games.items(), key=lambda each: -each[1].normalised.value)
        relatives = self._summary() | {name: each.normalised for name, each in by_score}
        value, low, high = np.array([dataclasses.astuple(each) for each in relatives.values()]).T
        figure = Figure(figsize=(7, 1.2 + 0.2 * len(relatives)), layout="constrained")
        axes, colors = figure.subplots(), ["#e6550d"] * 3 + ["#3182bd"] * len(self.games)
        axes.barh(list(relatives), value, xerr=np.abs([value - low, high - value]), color=colors)
        axes.axvline(1, color="gray", linestyle=":")
        if np.abs(value).max() > 4:  # A few games would dwarf all others.
            axes.set_xscale("symlog", linthresh=1)
        axes.set(title=self.suite, xlabel="score: 0 is random, 1 human", ylim=(len(relatives), -1))
        figure.savefig(image := io.BytesIO(), format="png", dpi=100)
        write_atomically(path, image.getvalue())

    def _summary(self) -> dict[str, Estimate]:
        return {"median": self.median, "IQM": self.iqm, "mean": self.mean}


def evaluate_suite(
    suite: str, evaluators: Mapping[str, Sequence[Evaluator]], settings: EvalSettings
) -> SuiteEvaluation:
    """Evaluate every run of every game. `evaluators` has one function per run, by game."""
    if settings.video is not None:
        raise UsageError("A video shows one game. Name that game instead of a suite.")
    _check_runs(suite, evaluators)
    stderr = rich.console.Console(stderr=True)
    games = rich.progress.track(
        SUITES[suite], suite, console=stderr, transient=True, disable=not stderr.is_terminal
    )
    runs = {game: [play(game) for play in evaluators[game]] for game in games}
    return summarize(suite, runs, settings.seed)


def _check_runs(suite: str, runs: Mapping[str, Collection[object]]) -> None:
    """Raise unless every game has the same number of runs, so that all games weigh the same."""
    if missing := [game for game in SUITES[suite] if not runs.get(game)]:
        raise UsageError(f"{suite} needs a policy for {', '.join(missing)} too. Add them.")
    counts = {len(runs[game]): game for game in SUITES[suite]}
    if len(counts) > 1:
        listed = ", and ".join(f"{game} has {count}" for count, game in counts.items())
        raise UsageError(f"All games need the same number of runs, but {listed}. Even them out.")


def summarize(suite: str, runs: Mapping[str, Sequence[Evaluation]], seed: int) -> SuiteEvaluation:
    """Aggregate the evaluations, with intervals from a stratified bootstrap.

    Each game's runs are resampled. If a game has a single run, its episodes are resampled instead.
    """
    random, games, relatives = np.random.default_rng(seed), {}, []
    for game, game_runs in runs.items():
        scores, baseline = _with_resamples(game_runs, random), BASELINES[game]
        relative = (scores - baseline.random) / (baseline.human - baseline.random)
        relatives.append(relative)
        raw, normalised = _estimate(scores.mean(1)), _estimate(relative.mean(1))
        games[game] = GameScore(score=raw, normalised=normalised, runs=list(game_runs))
    table = np.stack(relatives, axis=1)  # (1 + resamples, games, runs)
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
    """Return the runs' mean scores in row 0, and one bootstrap resample in each further row."""
    means = np.array([run.mean for run in runs])
    if len(runs) > 1:
        return np.vstack([means, random.choice(means, (_RESAMPLES, len(means)))])
    returns = np.array(runs[0].returns)
    drawn = [[random.choice(returns, len(returns)).mean()] for _ in range(_RESAMPLES)]
    return np.vstack([means, drawn])


def _estimate(samples: np.ndarray) -> Estimate:
    """`samples[0]` is the statistic of the real data, and the rest are those of the resamples."""
    return Estimate(float(samples[0]), *np.percentile(samples[1:], [2.5, 97.5]).tolist())
