"""The back end and the base class for multi-agent envs other than Atari games."""

from __future__ import annotations

import abc
import re
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from envwire.protocol import checks, limits, ragged, rows, spaces
from envwire.workers.backends.base import Info
from envwire.workers.backends.gym.backend import GymBackend
from envwire.workers.backends.gym.row_writing import ObservationWriter


@dataclass(slots=True, kw_only=True)
class Turn:
    """The outcome of a reset or a step.

    The collections hold seat indices, and the dicts are keyed by seat index. A seat that has no
    entry in `obs` keeps its last observation.
    """

    alive: Collection[int]  # Still in the game. The episode ends when there are none.
    acting: Collection[int]  # The seats whose actions the next step plays.
    obs: dict[int, Any] = field(default_factory=dict)
    rewards: dict[int, float] = field(default_factory=dict)
    terminated: Collection[int] = ()
    truncated: Collection[int] = ()
    infos: dict[int, Info] = field(default_factory=dict)
    masks: dict[int, Any] = field(default_factory=dict)  # Legal actions; by default, all.


class MultiAgentEnv(gymnasium.Env[Any, Any], abc.ABC):
    """The base class of multi-agent envs. Its spaces are those of a single seat.

    It subclasses `gymnasium.Env` so that `GymBackend`'s seeding, snapshots and replays work for it
    too. Subclasses implement `begin` and `play`.
    """

    turn_based: bool
    wrapped: Any = None  # The other library's env that this adapts. Snapshots save its state.

    def __init__(
        self, name: str, settings: dict[str, Any], seat_names: list[str], turn_based: bool
    ) -> None:
        checks.integer("An env's number of seats", len(seat_names), 1, limits.MAX_SEATS)
        self.spec = EnvSpec(re.sub(r"[^\w.-]", "_", name), kwargs=settings)
        self.seat_names, self.turn_based = seat_names, turn_based
        self.ended: set[int] = set()  # Seats whose end was already reported. Subclasses update it.

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Turn, Info]:
        super().reset(seed=seed)
        turn = self.begin(seed, options)
        return turn, {"seats": list(turn.infos.items())} if turn.infos else {}

    @abc.abstractmethod
    def begin(self, seed: int | None, options: dict[str, Any] | None) -> Turn:
        """Start a game. If there is no seed, all randomness must come from `np_random`."""

    @abc.abstractmethod
    def play(self, actions: dict[int, Any]) -> Turn:
        """Play one action for each acting seat."""


class MultiAgentBackend(GymBackend):
    """Runs a MultiAgentEnv, and writes every seat's results to one row.

    An action has one array per leaf of the space, with the seat as its first axis. The entries of
    seats that are not acting are ignored.
    """

    def __init__(
        self,
        env: MultiAgentEnv,
        illegal_action: str,
        max_steps: int | None = None,
        may_set: Callable[[str], bool] = lambda _: False,
    ) -> None:
        assert env.spec is not None
        env.spec.kwargs.update(seats=env.seat_names, max_episode_steps=max_steps)
        ragged.refuse(env.action_space, "A multi-agent pool")
        self._game, self._max_steps, self._steps = env, max_steps, 0
        super().__init__(env, "", illegal_action, may_set)
        # Another library's env may have state that a snapshot cannot save.
        self.seat_names, self.needs_standby = env.seat_names, env.wrapped is not None
        self.description.metadata["turn_based"] = env.turn_based

    def _stateful_env(self) -> Any:
        return self._game if self._game.wrapped is None else self._game.wrapped

    def _logged_space(self) -> spaces.Space:
        return spaces.seated(self.action_space, len(self._game.seat_names))

    def bind(self, rows_: rows.Rows, index: int) -> None:
        super().bind(rows_, index)
        row, names = self._row, rows.observation_names(self.observation_space)
        self._writers = [
            ObservationWriter(self.observation_space, [row[name][seat, ...] for name in names])
            for seat in range(len(row["alive"]))
        ]
        self._mask = row.get("mask")

    def allows(self, action: tuple[Any, ...]) -> bool:
        return not self._illegal(action)

    def _illegal(self, parts: tuple[Any, ...]) -> list[int]:
        """Return the seats whose action the mask forbids."""
        if self._mask is None:
            return []
        chosen = enumerate(parts[0].tolist())
        return [seat for seat, each in chosen if not self._mask[seat, each - self._first_action]]

    def begin(self, seed: int | None, options: dict[str, Any] | None) -> Info:
        self._steps = 0
        return super().begin(seed, options)

    def step(self, action: tuple[Any, ...]) -> Info | None:
        row = self._row
        self.log.step(action)
        self._steps += 1
        if self._illegal_action != "allow" and self._mask is not None:
            illegal = self._illegal(action)
            row["illegal"][:] = False
            row["illegal"][illegal] = True
            # An illegal action ends the game, unless the first legal action can replace it.
            if illegal and not (self._illegal_action == "replace" and self._mask.any(1).all()):
                alive = np.flatnonzero(row["alive"]).tolist()
                return self._finish_turn(Turn(alive=(), acting=(), terminated=alive))
            if illegal:
                action = (action[0].copy(),)
                action[0][illegal] = self._mask[illegal].argmax(1) + self._first_action
        acting = [seat for seat, acts in enumerate(row["acting"].tolist()) if acts]
        space = self.action_space
        by_seat = {seat: spaces.join(space, (part[seat] for part in action)) for seat in acting}
        turn = self._game.play(by_seat)
        if self._max_steps is not None and self._steps >= self._max_steps:
            turn.truncated, turn.alive, turn.acting = [*turn.truncated, *turn.alive], (), ()
        return self._finish_turn(turn)

    def _finish_turn(self, turn: Turn) -> Info | None:
        """Write a step's outcome to the row, and return its info."""
        playing = (seat for seat, was in enumerate(self._row["alive"].tolist()) if was)
        # A seat that has left the game without either flag counts as terminated.
        turn.terminated = [
            seat
            for seat in playing
            if seat in turn.terminated or not (seat in turn.alive or seat in turn.truncated)
        ]
        self._observe(turn, {})
        self._finish(0.0, False, False)
        return {"seats": list(turn.infos.items())} if turn.infos else None

    def _observe(self, obs: Any, info: Info) -> None:
        row, turn = self._row, obs
        for seat, seat_obs in turn.obs.items():
            self._writers[seat].write(seat_obs)
        seats = range(len(self._writers))
        row["reward"][:] = [turn.rewards.get(seat, 0.0) for seat in seats]
        for name in ("terminated", "truncated", "alive", "acting"):
            among = getattr(turn, name)
            row[name][:] = [seat in among for seat in seats]
        if self._mask is not None:
            self._mask[:] = True
            for seat in turn.acting:
                if (mask := turn.masks.get(seat)) is not None:
                    self._mask[seat] = np.reshape(mask, self._mask.shape[1:])

    def _finish(self, reward: Any, terminated: bool, truncated: bool) -> None:
        """Write the checksum. The arguments are unused: `_observe` wrote each seat's values."""
        self._row["check"][()] = zlib.crc32(self._raw.data)
        self.running = True in self._row["alive"].tolist()

    def save_progress(self) -> dict[str, Any]:
        return super().save_progress() | {"steps": self._steps, "ended": sorted(self._game.ended)}

    def load_progress(self, saved: dict[str, Any]) -> None:
        super().load_progress(saved)
        self._steps, self._game.ended = int(saved["steps"]), set(saved["ended"])
