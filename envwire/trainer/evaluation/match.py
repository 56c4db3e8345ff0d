"""A match: whole games between two players in a multi-agent env.

The first player is the one being evaluated. It has one seat in each env, and the second player
fills all other seats. Its seat differs between envs, so that it is evaluated from every seat.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from envwire.client.multi_agent.pool import MultiAgentPool
from envwire.client.multi_agent.results import AgentBatch
from envwire.client.preprocessing.presets import plays_atari
from envwire.protocol.errors import printable
from envwire.trainer.evaluation.rules import check_faults, game_quotas, random_legal_actions

# Takes the pool's batch, which has a row for each seat of each env, and the slice of rows that this
# player controls. Returns the actions for those rows.
Player = Callable[[AgentBatch, slice], np.ndarray]


@dataclass(frozen=True, slots=True, kw_only=True)
class SeatResult:
    """The evaluated player's results from one seat.

    A win is a higher score than every other seat's, and a draw is a tie for the highest. A game
    that is cut off counts only in `cut_off`, so `wins + draws + losses + cut_off` counts all games.
    """

    seat: str
    wins: int
    draws: int
    losses: int
    win_share: float  # Wins divided by all games, including those that were cut off.
    interval: tuple[float, float]  # Wilson's 95% interval of `win_share`.
    returns: list[float]  # Each game's score. For a game that was cut off, its score until then.
    cut_off: int  # Games that reached `max_steps`, or Atari's `max_episode_frames`.

    def __str__(self) -> str:
        low, high = self.interval
        return (
            f"As {printable(self.seat)}: won {self.wins}, drew {self.draws}, lost {self.losses}"
            + (f", {self.cut_off} cut off" if self.cut_off else "")
            + f"; {self.win_share:.1%} won, 95% interval {low:.1%} to {high:.1%}; "
            f"mean score {statistics.fmean(self.returns):.2f}"
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Match:
    """The result of a match: the opponent's description, and the results from each seat."""

    against: str
    seats: list[SeatResult]

    def __str__(self) -> str:
        return "\n".join([printable(f"Against {self.against}"), *map(str, self.seats)])


def match_policies(envs: int, seats: int) -> list[list[int]]:
    """Return the `policies` argument of `make_multi_agent`: for each env, each seat's policy.

    The number of envs is `envs`, rounded up to a multiple of `seats`. In env `e`, policy 0 (the
    evaluated player) has seat `e % seats`, and policy 1 has the other seats.
    """
    count = math.ceil(envs / seats) * seats
    return [[int(seat != env % seats) for seat in range(seats)] for env in range(count)]


def play_match(
    pool: MultiAgentPool,
    players: tuple[Player, Player],
    games: int,
    max_steps: int,
    watch: Callable[[], None] | None = None,
) -> list[SeatResult]:
    """Play `games` games from each seat, in a pool that was made with `match_policies`.

    A game is cut off after `max_steps` steps. `watch` is called for each observation of env 0's
    first game, to record a video.
    """
    count, seats, lineup = pool.num_envs, pool.num_seats, pool.lineup
    quotas = [quota for quota in game_quotas(games, count // seats) for _ in range(seats)]
    # For each env, its finished games as (the score of each seat, whether it was cut off).
    played: list[list[tuple[list[float], bool]]] = [[] for _ in quotas]
    running_scores = np.zeros((count, seats))
    steps, faults = np.zeros(count, np.int64), np.zeros(count, np.int64)
    # Only in Atari does a truncation mean that the game was cut off. Some other games, such as
    # rock paper scissors, always end by truncation, and such a game counts as finished.
    truncation_cuts_off = plays_atari(pool.config)
    batch = pool.reset()
    while any(len(of_env) < quota for of_env, quota in zip(played, quotas, strict=True)):
        if watch and not played[0]:
            watch()
        actions = [player(batch, lineup.rows(0, policy)) for policy, player in enumerate(players)]
        batch = pool.step(np.concatenate(actions))
        begun, faulted = batch.first[lineup.row[:, 0]], batch.error_code[lineup.row].any(axis=1)
        running_scores = np.where(begun[:, None], 0, running_scores + batch.reward[lineup.row])
        steps = np.where(begun, 0, steps + 1)
        cut = np.flatnonzero((steps >= max_steps) & batch.alive[lineup.row].any(axis=1))
        ended = [
            (game.env, list(game.returns), game.truncated and truncation_cuts_off)
            for game in batch.games
        ]
        ended += [(env, running_scores[env].tolist(), True) for env in cut.tolist()]
        faults += faulted  # A faulted game is played again.
        for env, returns, was_cut in ended:
            if watch and env == 0 and not played[0]:
                watch()
            if len(played[env]) < quotas[env]:
                played[env].append((returns, was_cut))
            faults[env] = 0
        check_faults(faults)
        if len(cut):
            batch, running_scores[cut], steps[cut] = pool.reset_indices(cut), 0, 0
    return [
        _result(str(name), seat, [game for of_env in played[seat::seats] for game in of_env])
        for seat, name in enumerate(pool.seat_names)
    ]


def random_player(pool: MultiAgentPool, seed: int) -> Player:
    random, space = np.random.default_rng(seed), pool.single_action_space
    space.seed(seed)

    def player(batch: AgentBatch, span: slice) -> np.ndarray:
        if batch.legal_mask is None:
            return np.stack([space.sample() for _ in batch.rows[span]])
        return random_legal_actions(batch.legal_mask[span], space, random)

    return player


def wilson_interval(wins: int, games: int) -> tuple[float, float]:
    """Return Wilson's 95% confidence interval of the probability of a win."""
    z = statistics.NormalDist().inv_cdf(0.975)
    middle, margin = wins + z**2 / 2, z * math.sqrt(wins * (games - wins) / games + z**2 / 4)
    scale = games + z**2
    return max((middle - margin) / scale, 0.0), min((middle + margin) / scale, 1.0)


def _result(name: str, seat: int, games: list[tuple[list[float], bool]]) -> SeatResult:
    returns = np.array([scores for scores, _ in games])
    finished = returns[[not cut for _, cut in games]]
    leads = finished[:, seat] - np.delete(finished, seat, axis=1).max(axis=1)
    wins, draws = int(np.sum(leads > 0)), int(np.sum(leads == 0))
    return SeatResult(
        seat=name,
        wins=wins,
        draws=draws,
        losses=len(finished) - wins - draws,
        win_share=wins / len(games),
        interval=wilson_interval(wins, len(games)),
        returns=returns[:, seat].tolist(),
        cut_off=len(games) - len(finished),
    )
