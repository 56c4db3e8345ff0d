"""From slices to figures, each with its uncertainty and perhaps a target.

A rate is all the work over all the time. A median of slices would hide rare costs such as resets
and checkpoints. Intervals hold 95% of a bootstrap over rounds, which keeps a round's slices paired.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from envwire.bench.slices import Slice

_RESAMPLES = 1000


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def map(self, monotonic: Callable[[float], float]) -> Estimate:
        low, high = sorted((monotonic(self.low), monotonic(self.high)))
        return Estimate(monotonic(self.value), low, high)


class Target(NamedTuple):
    side: Literal["at least", "at most"]
    bound: float

    def met_by(self, value: float) -> bool:
        return value >= self.bound if self.side == "at least" else value <= self.bound


@dataclass(slots=True)
class Section:
    """A table, as JSON data: each figure has a case for its row and a measure for its column."""

    title: str
    figures: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(
        self, case: str, measure: str, estimate: Estimate, target: Target | None = None
    ) -> None:
        figure: dict[str, Any] = {"case": case, "measure": measure, **estimate._asdict()}
        if target is not None:
            figure["target"] = target._asdict() | {
                "met": target.met_by(estimate.value),
                "within_noise": target.met_by(estimate.low) != target.met_by(estimate.high),
            }
        self.figures.append(figure)


def rate(slices: Sequence[Slice]) -> Estimate:
    return _bootstrap(_rate, slices)


def milliseconds(slices: Sequence[Slice]) -> Estimate:
    """Return the mean time of one call."""
    return rate(slices).map(lambda per_second: 1000 / per_second)


def ratio(slices: Sequence[Slice], others: Sequence[Slice]) -> Estimate:
    """Return how many times faster `slices` went than the `others` of the same rounds."""
    return _bootstrap(lambda ours, theirs: _rate(ours) / _rate(theirs), slices, others)


def median_seconds(slices: Sequence[Slice]) -> Estimate:
    return _bootstrap(lambda rows: float(np.median(rows[:, 1])), slices)


def _rate(rows: np.ndarray) -> float:
    done, seconds = rows.sum(axis=0)
    return float(done / seconds)


def _bootstrap(statistic: Callable[..., float], *series: Sequence[Slice]) -> Estimate:
    arrays, rounds = [np.array(each, np.float64) for each in series], len(series[0])
    random = np.random.default_rng(0)
    picks = (random.integers(rounds, size=rounds) for _ in range(_RESAMPLES))
    resampled = [statistic(*(array[pick] for array in arrays)) for pick in picks]
    low, high = np.percentile(resampled, [2.5, 97.5]).tolist()
    return Estimate(statistic(*arrays), low, high)
