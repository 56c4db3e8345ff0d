"""Tracks each multi-agent game: who has which seat, with which version, and each seat's results.

All of this is in the pool's `EnvState`, so snapshots hold it. Every reset begins a game by the same
rules, whether the caller, autoreset, a swap or a fault caused it.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from envwire.client.multi_agent.lineup import Lineup, read_policies
from envwire.client.multi_agent.results import Game
from envwire.client.multi_agent.versions import PolicyVersions
from envwire.client.preprocessing.presets import AtariSettings
from envwire.client.preprocessing.scores import Scores
from envwire.client.state import rng
from envwire.client.state.env_state import UNSTARTED, Arrays, EnvState, Index
from envwire.client.state.settings import PoolSettings
from envwire.client.state.snapshot import Snapshot
from envwire.protocol import checks
from envwire.protocol.errors import SnapshotError, UsageError

# Mixed into a seed, so that shuffles are independent of that seed's sticky actions.
_SHUFFLE = np.uint64(0x5EA7 << 48)


class Seating(Scores):
    """The `Scores` part of a multi-agent pool's pipeline.

    An *agent* is one entry in an env's list of `policies`. It keeps its policy and its row in the
    batch. A *seat* is a player's place in the game. With `shuffle`, agents change seats between
    games.

    Set-up has three stages: the constructor takes the user's arguments, `check` validates them once
    the settings are known, and `attach` adds the arrays once the workers have named the seats.
    """

    def __init__(self, policies: Any, groups: int, shuffle: bool, versions: Any) -> None:
        self._requested_policies, self._groups, self._first_versions = policies, groups, versions
        self.shuffle = checks.flag("shuffle_seats", shuffle)
        self.finished: dict[int, Game] = {}  # Finished games by env, until the pool reports them.

    def check(self, settings: PoolSettings, atari: AtariSettings | None) -> None:
        """Validate the arguments as far as is possible before any worker has started."""
        self._groups = checks.integer("groups", self._groups, 1, settings.num_envs)
        if self._requested_policies is not None:
            self._requested_policies = read_policies(self._requested_policies, settings.num_envs)
        count = 1 if self._requested_policies is None else int(self._requested_policies.max()) + 1
        self.versions = PolicyVersions(self._first_versions, count)
        self._clips = atari is not None and atari.reward_clip
        if settings.autoreset_mode is AutoresetMode.SAME_STEP:
            raise UsageError(
                "A row's seat and version may change at a reset, so a reset needs a step of its "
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

    def attach(self, state: EnvState, latest: Arrays, name: str, seat_names: list[str]) -> None:
        """Add the arrays to `state`. `latest` has the fields of the workers' latest rows."""
        shape = (len(seat_names),)
        if (policies := self._requested_policies) is None:
            policies = np.zeros((state.count, *shape), int)
        if policies.shape[1:] != shape:
            raise UsageError(
                f"{name} has {shape[0]} seats, and policies fills {policies.shape[1]}. Give each "
                "env one id for each seat."
            )
        self._state, self.names, self.policies = state, seat_names, policies
        self._latest, self._slots = latest, np.arange(state.count)
        # Shaped (envs, agents).
        self.seat = state.add("seat", shape)
        self.version = state.add("version", shape)
        # Stored so that a restore can check the policies.
        self._policy = state.add("policy", shape)
        # Shaped (envs, seats).
        self.reward = state.add("seat_reward", shape)
        self._returns = state.add("seat_return", shape)
        self.terminated = state.add("seat_terminated", shape)
        self.truncated = state.add("seat_truncated", shape)
        self.alive = state.add("alive", shape)
        self.acting = state.add("acting", shape)
        self.acted = state.add("acted", shape)
        # Shaped (envs,).
        self.first = state.add("first")
        # Set if a restore gave the game to other policies or versions than those that began it.
        # Such a game is left out of `finished`.
        self._handed_over = state.add("mixed")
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
        for env in self._slots[at][over & ~self._handed_over[at]].tolist():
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
        self._returns[at], self._handed_over[at], self.first[at] = 0, False, True
        self.alive[at], self.acting[at] = latest["alive"][at], latest["acting"][at]
        self.seat[at] = self._shuffled(at) if self.shuffle else range(len(self.names))
        self.version[at] = self.versions.newest[self.policies[at]]
        if self.versions.old:
            self.advance()

    def after_fault(self, at: np.ndarray) -> None:
        # Truncate the seats that are alive. Between games no seat is alive: then truncate all
        # seats, so that the caller still sees the fault.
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
        """Return each agent's seat for the next game, shaped `(envs, agents)`.

        With n seats, a random order is drawn for each round of n games, and rotated by one in each
        game. So each agent has each seat once per round.
        """
        state, seats = self._state, len(self.names)
        rounds, turns = np.divmod(state.episode[at] + 1, seats)
        starts = rng.from_seeds(state.seed[at] ^ _SHUFFLE) + rounds.astype(np.uint64)
        order = rng.peek(rng.from_seeds(starts), seats).argsort(axis=1)
        return (order + turns[:, None]) % seats  # type: ignore[no-any-return]

    def advance(self) -> None:
        """Update the gradual swaps (`when="episode_end"`) from the versions that are playing.

        Envs that were never reset, or that have faulted, switch to the newest version at once.
        """
        state = self._state
        no_game = (state.phase == UNSTARTED) | (state.error_code != 0)
        self.versions.advance(self.policies[~no_game], self.version[~no_game])
        self.version[no_game] = self.versions.newest[self.policies[no_game]]

    def check_snapshot(self, env: int, snapshot: Snapshot, strict: bool) -> None:
        """Refuse a snapshot with invalid seats or, if `strict`, of other policies or versions.

        `Cloning.check` has checked the rest.
        """
        saved, state = snapshot._record, self._state
        if not all(state.fits(name, saved.get(name)) for name in ("seat", "policy", "version")):
            return
        if sorted(saved["seat"].tolist()) != list(range(len(self.names))):
            raise SnapshotError("The snapshot is damaged: its seats do not fit. Use another copy.")
        if strict and not self._has_these_players(env, saved["policy"], saved["version"]):
            raise SnapshotError(
                f"The snapshot's game has the policies {saved['policy'].tolist()} at the versions "
                f"{saved['version'].tolist()}, and env {env} has {self.policies[env].tolist()} at "
                f"{[self.versions.serving(policy) for policy in self.policies[env].tolist()]}. "
                "Pass strict=False to let these play on, in a game that is not reported."
            )

    def after_restore(self) -> None:
        """Hand each game that other policies or versions began to the env's current ones."""
        for env in range(self._state.count):
            if not self._has_these_players(env, self._policy[env], self.version[env]):
                self._policy[env], self._handed_over[env] = self.policies[env], True
                self.version[env] = self.versions.newest[self.policies[env]]
        self.advance()

    def _has_these_players(self, env: int, policies: np.ndarray, versions: np.ndarray) -> bool:
        return policies.tolist() == self.policies[env].tolist() and all(
            version in self.versions.serving(policy)
            for policy, version in zip(policies.tolist(), versions.tolist(), strict=True)
        )
