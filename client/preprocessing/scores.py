"""Computes rewards and end-of-episode flags from the workers' rows.

A "game" lasts until the Atari game is over. An "episode" is what the agent sees, and the setting
`life_loss` can end it at each lost life. Multi-agent envs use the subclass `Seating`.
"""

from __future__ import annotations

import abc

import numpy as np

from envwire.client.preprocessing.presets import AtariSettings
from envwire.client.state.env_state import Arrays, EnvState, Index, any_set

# For each `life_loss`, the fewest lives that must remain for a lost life to end the episode. It is
# 1 where the game is to continue, because some games show zero lives for a while before they end.
_LIFE_LOSS_FLOORS = {"ignore": None, "restart": 0, "continue": 1, "resume": 1, "stop": 1}


class Scores(abc.ABC):
    """The part of the pipeline that keeps rewards, flags and scores. `at` selects the envs."""

    life_loss_floor: int | None = None  # See `_LIFE_LOSS_FLOORS`. None: lost lives are ignored.

    @abc.abstractmethod
    def after_step(self, at: Index) -> None:
        """Set the env state's `reward`, `terminated` and `truncated`."""

    def decide_continuing_games(self, at: np.ndarray, resume: np.ndarray) -> np.ndarray:
        """Return which envs continue their game at this reset, of those where `resume` is set."""
        return np.zeros(len(at), np.bool_)

    def after_reset(self, at: np.ndarray) -> np.ndarray | None:
        """Start new episodes. Return which envs continued their game, or None if none can."""
        return None

    def after_idle(self, at: np.ndarray) -> None:  # noqa: B027
        """Update envs that were asked to step, but played nothing."""

    def after_fault(self, at: np.ndarray) -> None:
        """Update envs whose episode a fault has ended."""
        self.after_idle(at)

    def transition_info(self) -> dict[str, np.ndarray]:
        """Return the `info` entries about the latest step, as whole-pool arrays."""
        return {}

    def state_info(self) -> dict[str, np.ndarray]:
        """Return the `info` entries about the current observation, as whole-pool arrays."""
        return {}

    def pop_finished_games(self, at: Index) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """Return `(finished, returns, lengths)` for these envs, or None if no game finished.

        Each finished game is returned only once.
        """
        return None


class PlainScores(Scores):
    """Passes on the env's own reward and flags."""

    def __init__(self, state: EnvState, latest: Arrays, illegal_action: str) -> None:
        self._state, self._latest = state, latest
        self._reports_illegal = illegal_action in ("replace", "terminate") and "illegal" in latest

    def after_step(self, at: Index) -> None:
        state, latest = self._state, self._latest
        state.reward[at] = latest["reward"][at]
        state.terminated[at] = latest["terminated"][at]
        state.truncated[at] = latest["truncated"][at]

    def transition_info(self) -> dict[str, np.ndarray]:
        return {"illegal_action": self._state.arrays["illegal"]} if self._reports_illegal else {}


class AtariScores(Scores):
    """Clips rewards, ends episodes at lost lives, and sums the unclipped score of each game."""

    def __init__(self, state: EnvState, latest: Arrays, atari: AtariSettings) -> None:
        self._state, self._latest, self._atari = state, latest, atari
        self._slots = np.arange(state.count)
        self.life_loss_floor = _LIFE_LOSS_FLOORS[atari.life_loss]
        self._lives = state.add("lives")
        self._frame_number = state.add("frame_number")
        self._raw_reward = state.add("raw_reward")
        self._game_over = state.add("game_over")
        self._resumable = state.add("resumable")  # The episode has ended, but the game can go on.
        self._game_return = state.add("game_return")
        self._game_length = state.add("game_length")
        # The finished games that `pop_finished_games` has not yet returned.
        self.ended = np.zeros(state.count, np.bool_)
        self.ended_return = np.zeros(state.count, np.float64)
        self.ended_length = np.zeros(state.count, np.int64)

    def after_step(self, at: Index) -> None:
        state, latest, atari = self._state, self._latest, self._atari
        raw, lives = latest["reward"][at], latest["lives"][at]
        over, truncated = latest["terminated"][at], latest["truncated"][at]
        terminated = over
        game_ends = over | truncated
        if self.life_loss_floor is not None:
            life_lost = (lives < self._lives[at]) & (lives >= self.life_loss_floor)
            terminated = over | life_lost
            if not atari.restarts_at_life:
                self._resumable[at] = life_lost & ~game_ends
            else:
                game_ends |= life_lost
        state.reward[at] = np.sign(raw) if atari.reward_clip else raw
        state.terminated[at], state.truncated[at] = terminated, truncated
        self._raw_reward[at], self._game_over[at] = raw, over
        self._lives[at], self._frame_number[at] = lives, latest["frame_number"][at]
        self._game_return[at] += raw
        self._game_length[at] += 1
        if np.count_nonzero(game_ends):
            self._end_games(self._slots[at][game_ends])

    def decide_continuing_games(self, at: np.ndarray, resume: np.ndarray) -> np.ndarray:
        self._resumable[at] = continuing = self._resumable[at] & resume
        return continuing  # type: ignore[no-any-return]

    def after_reset(self, at: np.ndarray) -> np.ndarray:
        latest, continued = self._latest, self._resumable[at]
        # In a reset's row, "terminated" means that the game ended during the reset's no-op and FIRE
        # frames, and was restarted.
        gained, restarted = latest["reward"][at], latest["terminated"][at]
        self._game_return[at[continued]] += gained[continued]
        self._end_games(at[continued & restarted])
        new: np.ndarray = ~continued | restarted
        self._game_return[at[new]] = np.where(restarted, 0, gained)[new]
        self._game_length[at[new]] = 0
        self._lives[at], self._frame_number[at] = latest["lives"][at], latest["frame_number"][at]
        self._forget_episode(at)
        return ~new

    def after_idle(self, at: np.ndarray) -> None:
        self._raw_reward[at] = 0

    def after_fault(self, at: np.ndarray) -> None:
        self._forget_episode(at)

    def transition_info(self) -> dict[str, np.ndarray]:
        return {"raw_reward": self._raw_reward, "game_over": self._game_over}

    def state_info(self) -> dict[str, np.ndarray]:
        return {"lives": self._lives, "frame_number": self._frame_number}

    def pop_finished_games(self, at: Index) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        if not any_set(self.ended[at]):
            return None
        ended = self.ended[at].copy()
        self.ended[at] = False
        return ended, np.where(ended, self.ended_return[at], 0), self.ended_length[at] * ended

    def _forget_episode(self, at: np.ndarray) -> None:
        self._raw_reward[at] = 0
        self._resumable[at] = self._game_over[at] = False

    def _end_games(self, slots: np.ndarray) -> None:
        self.ended[slots] = True
        self.ended_return[slots] = self._game_return[slots]
        self.ended_length[slots] = self._game_length[slots]
