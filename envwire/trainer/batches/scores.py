"""Tracks the scores of whole games, for any pool whose autoreset mode is NextStep."""

from __future__ import annotations

from typing import Any

import numpy as np

from envwire.client.pool import Pool
from envwire.client.preprocessing.presets import plays_atari


class ScoreTracker:
    """Sums each env's rewards and steps until its episode ends.

    For Atari envs it passes on the pool's own `info["game"]`, which is unclipped and covers all
    lives, even if rewards are clipped or a lost life ends the episode.
    """

    def __init__(self, pool: Pool) -> None:
        self._atari = plays_atari(pool.config)
        self.returns = np.zeros(pool.num_envs)
        self.lengths = np.zeros(pool.num_envs, np.int64)
        self.ended = np.zeros(pool.num_envs, np.bool_)  # The env's next step is an autoreset.

    def clear(self, envs: Any = slice(None)) -> None:
        self.returns[envs], self.lengths[envs], self.ended[envs] = 0, 0, False

    def unclipped(self, reward: np.ndarray, info: dict[str, Any]) -> np.ndarray:
        """Return a step's rewards before any clipping."""
        return np.asarray(info.get("raw_reward", reward)) if self._atari else reward

    def add(
        self, envs: Any, reward: np.ndarray, ended: np.ndarray, info: dict[str, Any]
    ) -> dict[str, np.ndarray]:
        """Record one step of `envs`, and return the fields of `BatchData` that follow from it.

        A game that a fault truncates is not reported as ended, and has no score.
        """
        first, healthy = self.ended[envs].copy(), info["error_code"] == 0
        self.ended[envs] = ended
        if not self._atari:
            self.returns[envs] = returns = np.where(first, 0, self.returns[envs] + reward)
            self.lengths[envs] = lengths = np.where(first, 0, self.lengths[envs] + 1)
            over = ended & healthy
            returns, lengths = np.where(over, returns, 0), np.where(over, lengths, 0)
        elif "game" in info:
            over, game = info["_game"], info["game"]
            returns, lengths = np.where(over, game["r"], 0), np.where(over, game["l"], 0)
        else:
            count = len(first)
            over, returns = np.zeros(count, np.bool_), np.zeros(count)
            lengths = np.zeros(count, np.int64)
        return {
            "first": first,
            "valid": healthy & ~first,
            "game_ended": over,
            "game_return": returns,
            "game_length": lengths,
        }
