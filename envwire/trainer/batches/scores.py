"""Whole-game scores, for any pool whose autoreset mode is NextStep."""

from __future__ import annotations

from typing import Any

import numpy as np

from envwire.client.pool import Pool
from envwire.client.preprocessing.presets import plays_atari


class Scores:
    """Follows each env's episodes. An Atari pool keeps the scores itself, unclipped."""

    def __init__(self, pool: Pool) -> None:
        self._atari = plays_atari(pool.config)
        self.returns = np.zeros(pool.num_envs)
        self.lengths = np.zeros(pool.num_envs, np.int64)
        self.ended = np.zeros(pool.num_envs, np.bool_)  # The next step is a reset.

    def clear(self, at: Any = slice(None)) -> None:
        self.returns[at], self.lengths[at], self.ended[at] = 0, 0, False

    def unclipped(self, reward: np.ndarray, info: dict[str, Any]) -> np.ndarray:
        """Return a step's reward as it counts in the score."""
        return np.asarray(info.get("raw_reward", reward)) if self._atari else reward

    def add(
        self, at: Any, reward: np.ndarray, ended: np.ndarray, info: dict[str, Any]
    ) -> dict[str, np.ndarray]:
        """Take one step of the envs `at`. A game that a fault cuts short has no score."""
        first, healthy = self.ended[at].copy(), info["error_code"] == 0
        self.ended[at] = ended
        if not self._atari:
            self.returns[at] = returns = np.where(first, 0, self.returns[at] + reward)
            self.lengths[at] = lengths = np.where(first, 0, self.lengths[at] + 1)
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
