"""The pool of past versions: who is in it, how the learner fares against each, whom to draw."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

FIRST_ELO = 1000.0
_ELO_STEP = 4.0  # Small, since games are plenty: the rating of a steady player wanders by some 20.
_RECENT_GAMES = 100
_LEAST_WEIGHT = 0.01  # A beaten version still comes up, so that the learner does not forget it.


@dataclass(slots=True, kw_only=True)
class Opponent:
    """A frozen version. The results are the learner's against it."""

    version: int
    frozen_at: int  # In env steps.
    elo: float  # The learner's when it was frozen. Its play never changes, so neither does this.
    wins: int = 0
    draws: int = 0
    losses: int = 0
    recent_win_rate: float = 0.5  # It begins as the learner's equal. A draw is half a win.

    @property
    def games(self) -> int:
        return self.wins + self.draws + self.losses


class Opponents:
    """The newest `size` versions can be drawn. An older one stays only while it still plays."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.learner_elo = FIRST_ELO
        self.members: dict[int, Opponent] = {}  # Oldest first. The learner is version 0.
        self.weights: dict[int, dict[str, np.ndarray]] = {}

    def add(self, weights: dict[str, np.ndarray], steps: int) -> int:
        version = max(self.members, default=0) + 1
        self.members[version] = Opponent(version=version, frozen_at=steps, elo=self.learner_elo)
        self.weights[version] = weights
        return version

    def prune(self, playing: Collection[int]) -> None:
        for version in list(self.members)[: -self.size]:
            if version not in playing:
                del self.members[version], self.weights[version]

    def chances(self, sampling: str) -> dict[int, float]:
        """Weighted by win rate, this is AlphaStar's rule: the square of the learner's loss rate."""
        newest = list(self.members.values())[-self.size :]
        weights = np.ones(len(newest))
        if sampling == "win-rate":
            weights = np.array([(1 - each.recent_win_rate) ** 2 + _LEAST_WEIGHT for each in newest])
        versions = [each.version for each in newest]
        return dict(zip(versions, (weights / weights.sum()).tolist(), strict=True))

    def draw(self, sampling: str, random: np.random.Generator) -> int:
        chances = self.chances(sampling)
        return int(random.choice(list(chances), p=list(chances.values())))

    def record(self, version: int, score: float, their_score: float) -> float:
        """Count a game between a seat of the learner and one of `version`. Return the points."""
        opponent = self.members[version]
        opponent.wins += score > their_score
        opponent.draws += score == their_score
        opponent.losses += score < their_score
        points = 0.5 if score == their_score else float(score > their_score)
        # A plain mean at first, with the even start as one game; later a moving one.
        memory = min(opponent.games + 1, _RECENT_GAMES)
        opponent.recent_win_rate += (points - opponent.recent_win_rate) / memory
        self.learner_elo += _ELO_STEP * (points - expected_points(self.learner_elo, opponent.elo))
        return points


def expected_points(elo: float, their_elo: float) -> float:
    return float(1 / (1 + 10 ** ((their_elo - elo) / 400)))
