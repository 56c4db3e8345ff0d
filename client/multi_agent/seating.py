"""Who sits where in each game, with which version, and how each seat is faring.

All of it is in the pool's env state, so snapshots hold it, and any reset begins a game by the same
rules: the caller's, an automatic one, a swap's or the one after a fault.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from envwire.client.multi_agent.lineup import Lineup, read_policies
from envwire.client.multi_agent.results import Game
from envwire.client.multi_agent.versions import Versions
from envwire.client.preprocessing.presets import AtariSettings
from envwire.client.preprocessing.scores import Scores
from envwire.client.state import rng
from envwire.client.state.env_state import UNSTARTED, EnvState, Index
from envwire.client.state.settings import PoolSettings
from envwire.client.state.snapshot import Snapshot
from envwire.protocol import checks
from envwire.protocol.errors import SnapshotError, UsageError

_SHUFFLE = np.uint64(0x5EA7 << 48)  # Keeps the shuffles apart from the sticky actions of a seed.


class Seating(Scores):
    """An *agent* is an env's n-th entry in `policies`. It keeps its row, and takes seats."""

    def __init__(self, policies: Any, groups: int, shuffle: bool, versions: Any) -> None:
        self._given, self._groups, self._first_versions = policies, groups, versions
        self.shuffle = checks.flag("shuffle_seats", shuffle)
        self.finished: dict[int, Game] = {}  # By env, until they are reported.

    def check(self, settings: PoolSettings, atari: AtariSettings | None) -> None:
        """Refuse all that can be refused before a worker starts."""
        self._groups = checks.integer("groups", self._groups, 1, settings.num_envs)
        if self._given is not None:
            self._given = read_policies(self._given, settings.num_envs)
        count = 1 if self._given is None else int(self._given.max()) + 1
        self.versions = Versions(self._first_versions, count)
        self._clips = atari is not None and atari.reward_clip
        if settings.autoreset_mode is AutoresetMode.SAME_STEP:
            raise UsageError(
                "A row's seat and version may change at a reset, which so needs a step of its "
                "own. Use autoreset_mode='NextStep' or 'Disabled'."
            )
        if atari is not None and atari.life_loss != "ignore":
            raise UsageError(
                "With several players, the game says when a seat is out. Pass life_loss='ignore'."
            )
        if atari is not None and (atari.mode, atari.difficulty) != (None, None):
            raise UsageError(
                "PettingZoo sets the mode and difficulty. Choose a variant with the game's own "
                "options, such as game_version or num_players."
            )

    def attach(
        self, state: EnvState, latest: dict[str, np.ndarray], name: str, seat_names: list[str]
    ) -> None:
        """Take the seats of envs that have started. `latest` are their rows' fields."""
        shape = (len(seat_names),)
        policies = np.zeros((state.count, *shape), int) if self._given is None else self._given
        if policies.shape[1:] != shape:
            raise UsageError(
                f"{name} has {shape[0]} seats, and policies fills {policies.shape[1]}. Give each "
                "env one id for each seat."
            )
        self._state, self.names, self.policies = state, seat_names, policies
        self._latest, self._slots = latest, np.arange(state.count)
        # By agent.
        self.seat = state.add("seat", shape)
        self.version = state.add("version", shape)
        self._policy = state.add("policy", shape)  # So that a snapshot can tell.
        # By seat.
        self.reward = state.add("seat_reward", shape)
        self._returns = state.add("seat_return", shape)
        self.terminated = state.add("seat_terminated", shape)
        self.truncated = state.add("seat_truncated", shape)
        self.alive = state.add("alive", shape)
        self.acting = state.add("acting", shape)
        self.acted = state.add("acted", shape)
        # By env.
        self.first = state.add("first")
        self._mixed = state.add("mixed")  # Others began this game; it does not count.
        self.seat[:], self._policy[:] = range(shape[0]), policies
        self.version[:] = self.versions.newest[policies]
        self.lineup = Lineup(policies, self._groups, self.seat)

    def after_step(self, at: Index) -> None:
        state, latest = self._state, self._latest
        raw, alive = latest["reward"][at], latest["alive"][at]
        self.reward[at] = np.sign(raw) if self._clips else raw
        self._returns[at] += raw
        self.terminated[at], self.truncated[at] = latest["terminated"][at], latest["truncated"][at]
        self.acted[at], self.first[at] = self.acting[at], False
        self.alive[at], self.acting[at] = alive, latest["acting"][at]
        state.terminated[at] = over = ~alive.any(axis=1)
        for env in self._slots[at][over & ~self._mixed[at]].tolist():
            agents = self.seat[env].argsort()
            self.finished[env] = Game(
                env=env,
                policies=tuple(self.policies[env, agents].tolist()),
                versions=tuple(self.version[env, agents].tolist()),
                returns=tuple(self._returns[env].tolist()),
                length=int(state.steps[env]) + 1,
                truncated=bool((self.truncated[env] & ~self.terminated[env]).any()),
            )

    def after_reset(self, at: np.ndarray) -> None:
        latest = self._latest
        self.after_idle(at)
        self._returns[at], self._mixed[at], self.first[at] = 0, False, True
        self.alive[at], self.acting[at] = latest["alive"][at], latest["acting"][at]
        self.seat[at] = self._shuffled(at) if self.shuffle else range(len(self.names))
        self.version[at] = self.versions.newest[self.policies[at]]
        if self.versions.old:
            self.advance()

    def after_fault(self, at: np.ndarray) -> None:
        # A fault between games has no seat to cut, and must still be seen to end something.
        cut = self.alive[at] | ~self.alive[at].any(axis=1, keepdims=True)
        self.after_idle(at)
        self.truncated[at] = cut
        self.alive[at] = self.acting[at] = self.first[at] = False
        if "mask" in (arrays := self._state.arrays):
            arrays["mask"][at], arrays["illegal"][at] = True, False

    def after_idle(self, at: Index) -> None:
        self.reward[at] = 0
        self.terminated[at] = self.truncated[at] = self.acted[at] = False

    def _shuffled(self, at: Index) -> np.ndarray:
        """Draw an order for each round of games and rotate it, so that all get each seat once."""
        state, seats = self._state, len(self.names)
        rounds, turns = np.divmod(state.episode[at] + 1, seats)
        starts = rng.from_seeds(state.seed[at] ^ _SHUFFLE) + rounds.astype(np.uint64)
        order = rng.peek(rng.from_seeds(starts), seats).argsort(axis=1)
        return (order + turns[:, None]) % seats  # type: ignore[no-any-return]

    def advance(self) -> None:
        """Move the swaps at episode end on. An env whose game is lost holds no version back."""
        state = self._state
        unseated = (state.phase == UNSTARTED) | (state.error_code != 0)
        self.versions.advance(self.policies[~unseated], self.version[~unseated])
        self.version[unseated] = self.versions.newest[self.policies[unseated]]

    def check_snapshot(self, env: int, snapshot: Snapshot, strict: bool) -> None:
        """Refuse a game that others began. The core checks everything else."""
        saved, state = snapshot._record, self._state
        if not all(state.fits(name, saved.get(name)) for name in ("seat", "policy", "version")):
            return
        if sorted(saved["seat"].tolist()) != list(range(len(self.names))):
            raise SnapshotError("The snapshot is damaged: its seats do not fit. Use another copy.")
        if strict and not self._may_play(env, saved["policy"], saved["version"]):
            raise SnapshotError(
                f"The snapshot's game has the policies {saved['policy'].tolist()} at the versions "
                f"{saved['version'].tolist()}, and env {env} has {self.policies[env].tolist()} at "
                f"{[self.versions.serving(policy) for policy in self.policies[env].tolist()]}. "
                "Pass strict=False to let these play on, in a game that is not reported."
            )

    def after_restore(self) -> None:
        """Hand over the games of players who are not here."""
        for env in range(self._state.count):
            if not self._may_play(env, self._policy[env], self.version[env]):
                self._policy[env], self._mixed[env] = self.policies[env], True
                self.version[env] = self.versions.newest[self.policies[env]]
        self.advance()

    def _may_play(self, env: int, policies: np.ndarray, versions: np.ndarray) -> bool:
        return policies.tolist() == self.policies[env].tolist() and all(
            version in self.versions.serving(policy)
            for policy, version in zip(policies.tolist(), versions.tolist(), strict=True)
        )
