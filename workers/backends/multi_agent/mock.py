"""A scripted multi-agent env for tests. docs/testing.md lists its options."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np

from envwire.protocol import checks, limits
from envwire.protocol.errors import SnapshotError, UsageError
from envwire.protocol.messages import EnvSpec
from envwire.workers.backends import names
from envwire.workers.backends.base import CloneableEnv
from envwire.workers.backends.mock import FaultScript, as_list
from envwire.workers.backends.multi_agent.backend import MultiAgentEnv, Turn

_DEFAULTS: dict[str, Any] = {
    "seats": 3,
    "turn_based": False,
    "episode_length": 10,
    "drop_at": None,
    "rewards": 1.0,
    "num_actions": 6,
    "echo": False,
}
_NEVER = 2**62
# Indices into `_state`. From _ACTIONS on, it has each seat's last action.
_INDEX, _GAMES, _STEPS, _MOVER, _ACTIONS = range(5)


class MultiAgentMock(MultiAgentEnv, CloneableEnv):
    """The multi-agent mock.

    A seat observes five numbers: the env's index in the pool, the games since the last seed, the
    steps of this game, the seat's own index, and its last action.
    """

    def __init__(self, spec: EnvSpec, generation: int) -> None:
        known = [*_DEFAULTS, *names.MOCK_FAULT_OPTIONS]
        checks.keywords("The multi-agent mock", spec.options, known)
        script = {name: spec.options.get(name, default) for name, default in _DEFAULTS.items()}
        seats = checks.integer("seats", script["seats"], 1, limits.MAX_SEATS)
        turn_based = checks.flag("turn_based", script["turn_based"])
        super().__init__("mock", script, [f"seat_{seat}" for seat in range(seats)], turn_based)
        self._lengths = [
            checks.integer("episode_length", length, 1, _NEVER)
            for length in as_list("episode_length", script["episode_length"])
        ]
        self._drops = [
            _NEVER if step is None else checks.integer("drop_at", step, 1, _NEVER)
            for step in _per_seat("drop_at", script["drop_at"], seats)
        ]
        self._rewards = [
            checks.number("rewards", reward, -1e30, 1e30)
            for reward in _per_seat("rewards", script["rewards"], seats)
        ]
        self._echo = checks.flag("echo", script["echo"])
        self.observation_space = gymnasium.spaces.Box(-1, _NEVER, (5,), np.int64)
        count = checks.integer("num_actions", script["num_actions"], 1, limits.MAX_MASKED_ACTIONS)
        self.action_space = gymnasium.spaces.Discrete(count)
        self._index, self._faults = spec.index, FaultScript(spec, generation)
        self._state = [spec.index, -1, 0, 0] + [-1] * seats

    def begin(self, seed: int | None, options: dict[str, Any] | None) -> Turn:
        self._faults.trigger("reset", 0)
        state, seats = self._state, range(len(self._drops))
        index, games = (state[_INDEX], state[_GAMES] + 1) if seed is None else (self._index, 0)
        self._state = [index, games, 0, 0] + [-1] * len(seats)
        return self._turn(list(seats), list(seats))

    def play(self, actions: dict[int, Any]) -> Turn:
        state = self._state
        self._faults.trigger("step", state[_STEPS])
        played = [seat for seat, drop in enumerate(self._drops) if state[_STEPS] < drop]
        state[_STEPS] += 1
        for seat, action in actions.items():
            state[_ACTIONS + seat] = int(action)
        over = state[_STEPS] >= self._lengths[state[_INDEX] % len(self._lengths)]
        alive = [seat for seat in played if not over and state[_STEPS] < self._drops[seat]]
        state[_MOVER] = min(alive, key=lambda seat: (seat <= state[_MOVER], seat), default=0)
        turn = self._turn(played, alive)
        turn.terminated = [seat for seat in played if seat not in alive]
        turn.rewards = actions if self._echo else {seat: self._rewards[seat] for seat in played}
        return turn

    def _turn(self, seeing: list[int], alive: list[int]) -> Turn:
        state = self._state
        return Turn(
            alive=alive,
            acting=[state[_MOVER]] if self.turn_based and alive else alive,
            obs={s: np.array([*state[:_MOVER], s, state[_ACTIONS + s]]) for s in seeing},
        )

    def clone_state(self) -> bytes:
        self._faults.trigger("clone", 0)
        return np.array(self._state, "<i8").tobytes()

    def restore_state(self, state: bytes) -> None:
        self._faults.trigger("restore", 0)
        if len(state) != 8 * len(self._state):
            raise SnapshotError("This is no state of this mock. Use what CloneState returned.")
        self._state = np.frombuffer(state, "<i8").tolist()

    def render(self) -> None:
        return None


def _per_seat(name: str, value: Any, seats: int) -> list[Any]:
    listed = as_list(name, value)
    if len(listed) not in (1, seats):
        raise UsageError(
            f"{name} has {len(listed)} values for {seats} seats. Give one, or one each."
        )
    return listed * (seats // len(listed))
