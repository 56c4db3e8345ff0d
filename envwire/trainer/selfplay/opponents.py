"""The past versions of the agent: their weights, their Elo ratings, and how they are sampled."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

INITIAL_ELO = 1000.0
# Elo's K-factor. It is small because there are many games. The rating of a player of constant
# strength then varies by about 20.
_ELO_K = 4.0
_RECENT_GAMES = 100  # The window of `recent_win_rate`.
# Added to each version's weight in win-rate sampling, so that the learner still meets versions that
# it always beats, and does not forget how to beat them.
_MIN_WEIGHT = 0.01


@dataclass(slots=True, kw_only=True)
class Opponent:
    """A frozen past version. Wins, draws, losses and win rate are from the learner's side."""

    version: int
    frozen_at: int  # In env steps.
    elo: float  # The learner's rating when this version was frozen. It never changes.
    wins: int = 0
    draws: int = 0
    losses: int = 0
    recent_win_rate: float = 0.5  # A draw counts as half a win.

    @property
    def games(self) -> int:
        return self.wins + self.draws + self.losses


class Opponents:
    """The past versions of the agent.

    Only the newest `size` versions can be sampled. An older version is kept while it still plays.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.learner_elo = INITIAL_ELO
        # By version number, oldest first. The numbers start at 1, since 0 stands for the learner.
        self.members: dict[int, Opponent] = {}
        self.weights: dict[int, dict[str, np.ndarray]] = {}

    def add(self, weights: dict[str, np.ndarray], steps: int) -> int:
        """Add a version that was frozen after `steps` env steps, and return its number."""
        version = max(self.members, default=0) + 1
        self.members[version] = Opponent(version=version, frozen_at=steps, elo=self.learner_elo)
        self.weights[version] = weights
        return version

    def prune(self, playing: Collection[int]) -> None:
        """Drop the versions that are neither among the newest `size` nor `playing`."""
        for version in list(self.members)[: -self.size]:
            if version not in playing:
                del self.members[version], self.weights[version]

    def probabilities(self, sampling: str) -> dict[int, float]:
        """Return the probability of sampling each version.

        "win-rate" is AlphaStar's rule: a version's weight is the square of the learner's loss rate.
        """
        newest = list(self.members.values())[-self.size :]
        weights = np.ones(len(newest))
        if sampling == "win-rate":
            weights = np.array([(1 - each.recent_win_rate) ** 2 + _MIN_WEIGHT for each in newest])
        versions = [each.version for each in newest]
        return dict(zip(versions, (weights / weights.sum()).tolist(), strict=True))

    def draw(self, sampling: str, random: np.random.Generator) -> int:
        probabilities = self.probabilities(sampling)
        return int(random.choice(list(probabilities), p=list(probabilities.values())))

    def record(self, version: int, score: float, their_score: float) -> float:
        """Record a game against `version`. Return the learner's points: 1, 0.5 or 0."""
        opponent = self.members[version]
        opponent.wins += score > their_score
        opponent.draws += score == their_score
        opponent.losses += score < their_score
        points = 0.5 if score == their_score else float(score > their_score)
        # Until the window is full, this is a plain mean that counts the initial 0.5 as one game.
        # After that it is an exponential moving average.
        window = min(opponent.games + 1, _RECENT_GAMES)
        opponent.recent_win_rate += (points - opponent.recent_win_rate) / window
        self.learner_elo += _ELO_K * (points - expected_points(self.learner_elo, opponent.elo))
        return points


def expected_points(elo: float, their_elo: float) -> float:
    return float(1 / (1 + 10 ** ((their_elo - elo) / 400)))
