"""Statistics: turns timed slices into figures with confidence intervals.

A rate is the total work divided by the total time, because a median of slices would hide rare costs
such as resets and recovery checkpoints. Each interval is a 95% bootstrap interval. The bootstrap
resamples whole rounds, so that slices which were timed together stay paired.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from envwire.bench.harness.slices import Slice

_RESAMPLES = 1000
SUMMARY = "over the games"  # The group that `Section.summarize` adds.


class Measurement(NamedTuple):
    """A measured value, with the bounds of its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def exact(cls, value: float) -> Measurement:
        """Return a count or a single reading, which has no interval."""
        return cls(value, value, value)

    def map(self, monotonic: Callable[[float], float]) -> Measurement:
        """Apply a monotonic function to the value and to both bounds."""
        low, high = sorted((monotonic(self.low), monotonic(self.high)))
        return Measurement(monotonic(self.value), low, high)


@dataclass(slots=True)
class Section:
    """The results of one section of the benchmark, as JSON data.

    Each figure has a `group`, a `case` and a `measure`. In the report these choose its table, row
    and column.
    """

    title: str
    figures: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    group: str = ""  # The group of the figures that are added next, such as a game.

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def add(self, case: str, measure: str, estimate: Measurement) -> None:
        place = {"group": self.group, "case": case, "measure": measure}
        self.figures.append(place | estimate._asdict())

    def summarize(self, case: str | None, measure: str) -> None:
        """If several games have this figure, add its lowest, median and highest value.

        The games are the groups, or with a `case` of None the cases.
        """
        values = [
            f["value"]
            for f in self.figures
            if f["measure"] == measure and case in (None, f["case"])
        ]
        if len(values) > 1:
            self.group = SUMMARY
            for name, pick in (("lowest", min), ("median", statistics.median), ("highest", max)):
                self.add(name, measure, Measurement.exact(pick(values)))

    def add_comparison(self, timings: dict[str, list[Slice]]) -> None:
        """Add each case's rate, and the ratio of the last case's rate to each of the others."""
        for name, slices in timings.items():
            self.add(name, "steps/s", rate(slices))
        *baselines, last = timings
        for baseline in baselines:
            self.add(last, f"x {baseline}", ratio(timings[last], timings[baseline]))


def rate(slices: Sequence[Slice]) -> Measurement:
    """Return the work done per second."""
    return _bootstrap(_rate, slices)


def duration(slices: Sequence[Slice], unit_s: float) -> Measurement:
    """Return the mean time of one step or call, in units of `unit_s` seconds."""
    return rate(slices).map(lambda per_second: 1 / unit_s / per_second)


def ratio(slices: Sequence[Slice], others: Sequence[Slice]) -> Measurement:
    """Return the rate of `slices` divided by the rate of `others`, from the same rounds."""
    return _bootstrap(lambda ours, theirs: _rate(ours) / _rate(theirs), slices, others)


def median_seconds(slices: Sequence[Slice]) -> Measurement:
    return _bootstrap(lambda rows: float(np.median(rows[:, 1])), slices)


def percentile_ms(durations: Sequence[Sequence[float]], percent: float) -> Measurement:
    """Return a percentile of the step times in ms. `durations` has a list of seconds per slice."""
    slices = [np.array(each) * 1000 for each in durations]

    def pooled(picks: np.ndarray) -> float:
        steps = np.sort(np.concatenate([slices[pick] for pick in picks]))
        return float(steps[math.ceil(len(steps) * percent / 100) - 1])

    return _interval(pooled, len(slices))


def _rate(rows: np.ndarray) -> float:
    done, seconds = rows.sum(axis=0)
    return float(done / seconds)


def _bootstrap(statistic: Callable[..., float], *series: Sequence[Slice]) -> Measurement:
    arrays = [np.array(each, np.float64) for each in series]
    return _interval(lambda picks: statistic(*(each[picks] for each in arrays)), len(series[0]))


def _interval(of_rounds: Callable[[np.ndarray], float], rounds: int) -> Measurement:
    """Bootstrap a statistic. `of_rounds` computes it from an array of round indices."""
    resamples = min(_RESAMPLES, 10 * rounds**2)  # Few rounds allow few distinct resamples.
    picks = np.random.default_rng(0).integers(rounds, size=(resamples, rounds))
    low, high = np.percentile([of_rounds(each) for each in picks], [2.5, 97.5]).tolist()
    return Measurement(of_rounds(np.arange(rounds)), low, high)
