"""weiss-sim's card game with an agent in each of its two seats."""

from __future__ import annotations

from typing import Any

from envwire.workers.backends import names
from envwire.workers.backends.multi_agent.backend import MultiAgentEnv, Turn
from envwire.workers.backends.weiss import WeissEnv

_BOTH = (0, 1)


class MultiAgentWeiss(MultiAgentEnv):
    """Both seats of a WeissEnv.

    weiss-sim gives an observation only to the seat that moves next. The other seat keeps its last
    observation.
    """

    def __init__(self, game: WeissEnv) -> None:
        assert game.spec is not None
        super().__init__(names.WEISS, game.spec.kwargs, ["seat_0", "seat_1"], turn_based=True)
        self.observation_space, self.action_space = game.observation_space, game.action_space
        self.render_mode, self._game = game.render_mode, game

    def begin(self, seed: int | None, options: dict[str, Any] | None) -> Turn:
        self._game.np_random = self.np_random
        return self._turn(*self._game.reset(seed=seed))

    def play(self, actions: dict[int, Any]) -> Turn:
        ((mover, action),) = actions.items()
        obs, reward, terminated, truncated, info = self._game.step(action)
        turn = self._turn(obs, info)
        # weiss-sim's reward is for the seat that moved. The game is zero-sum, so the other seat
        # gets the negative, except that a truncated game gives both the same reward.
        turn.rewards = {mover: reward, 1 - mover: reward if truncated else 0.0 - reward}
        if terminated or truncated:
            turn.alive = turn.acting = ()
            turn.terminated, turn.truncated = _BOTH * terminated, _BOTH * truncated
        return turn

    def _turn(self, obs: Any, info: dict[str, Any]) -> Turn:
        seat = self._game.seat
        return Turn(
            alive=_BOTH,
            acting=[seat],
            obs={seat: obs},
            masks={seat: self._game.action_masks()},
            infos={seat: info} if info else {},
        )

    def render(self) -> Any:
        return self._game.render()
