"""Collects self-play rollouts: acts for every policy, and records the learner's decisions."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from envwire.client.multi_agent.pool import MultiAgentPool
from envwire.client.multi_agent.results import AgentBatch, Game, Swap
from envwire.trainer.networks.agent import Agent
from envwire.trainer.ppo.experience import Experience
from envwire.trainer.ppo.rollout import Stopwatch
from envwire.trainer.runs import checkpoint_keys as keys
from envwire.trainer.selfplay.decisions import DecisionBuffer
from envwire.trainer.selfplay.inputs import NetworkInputs

LEARNER = 0  # The learner's policy id, and also its version number.
# A rollout ends once each env has taken `steps` times this many steps, even if the learner's turn
# never comes.
_MAX_STEPS_PER_DECISION = 100


class SelfPlayRollout:
    """Steps a multi-agent pool.

    `networks` maps version numbers to networks. The caller must update it, so that it holds every
    version that is playing.
    """

    def __init__(self, pool: MultiAgentPool, networks: Mapping[int, Agent], steps: int) -> None:
        self._pool, self._lineup, self._networks, self._steps = pool, pool.lineup, networks, steps
        self.inputs = NetworkInputs(pool, networks[LEARNER])
        self.stopwatch = Stopwatch()
        # Games that have ended. The learner rates them and clears this list.
        self.finished: list[Game] = []
        # The learner's score and the length of each game against a past version, in the last
        # rollout.
        self.games: list[tuple[float, int]] = []
        self.faults = self.env_steps = 0

        self._groups = range(self._lineup.groups)
        # For each group, the learner's rows in the pool, and the same rows in `decisions`.
        self._learner_rows = [self._lineup.rows(group, LEARNER) for group in self._groups]
        ends = np.cumsum([0, *(at.stop - at.start for at in self._learner_rows)]).tolist()
        self._buffer_rows = list(map(slice, ends, ends[1:]))
        with torch.no_grad():
            like = self.inputs.decide(slice(0, 1), networks, np.zeros(1, np.bool_), None)
        self.decisions = DecisionBuffer(steps, ends[-1], like)

    def collect(self, generator: torch.Generator) -> None:
        """Play until one of the learner's rows is full. No step is in flight afterwards."""
        self.games, self.faults, self.env_steps = [], 0, 0
        # Groups take turns in a fixed order, so runs are reproducible. While one group's actions
        # are computed, the other groups are stepping.
        for step in range(self._steps * _MAX_STEPS_PER_DECISION):
            for group in self._groups:
                if step:
                    self.receive(group)
                self.act(group, generator)
            self.env_steps += self._pool.num_envs
            if self.decisions.full:
                break
        for group in self._groups:
            self.receive(group)

    def experience(self) -> Experience:
        """Return the rollout, and remove it from the buffer."""
        return self.decisions.drain()

    def receive(self, group: int) -> None:
        with self.stopwatch.timing("waiting"):
            batch = self._pool.recv(group)
        with self.stopwatch.timing("copying"):
            self._record_batch(batch)

    @torch.no_grad()
    def act(self, group: int, generator: torch.Generator) -> None:
        """Choose and send the actions of all policies in a group, and record the learner's."""
        inputs = self.inputs
        with self.stopwatch.timing("acting"):
            slices = (self._lineup.rows(group, p) for p in range(self._lineup.num_policies))
            decided = [
                (at, inputs.decide(at, self._networks, inputs.acting[at], generator))
                for at in slices
                if at.stop > at.start
            ]
            actions = torch.cat([step.actions for _, step in decided])
            self._pool.send(self._networks[LEARNER].head.for_env(actions), group)
            for at, step in decided:
                outcomes = inputs.take_outcomes(at, np.ones_like(inputs.acting[at]))
                if at == self._learner_rows[group]:
                    self.decisions.add(self._buffer_rows[group], step, inputs.acting[at], outcomes)

    @torch.no_grad()
    def swap(self, policy: int, version: int, when: str) -> Swap:
        """Call the pool's `swap`, and record the games that it cuts short as truncated.

        Groups may be in flight, and are received as usual afterwards.
        """
        swap = self._pool.swap(policy, version, when=when)
        if not len(swap.rows):
            return swap
        self._record_batch(swap.final)
        cut = np.isin(np.arange(self._lineup.num_rows), swap.rows)
        # Compute the value of each last observation now. Loading the new games clears the LSTM
        # state that this needs.
        for at, buffer_rows in zip(self._learner_rows, self._buffer_rows, strict=True):
            if cut[at].any():
                none_acting = np.zeros_like(cut[at])
                step = self.inputs.decide(at, self._networks, none_acting, None)
                outcomes = self.inputs.take_outcomes(at, cut[at])
                self.decisions.add(buffer_rows, step, none_acting, outcomes)
        self.inputs.load(swap.fresh)
        return swap

    def take_initial_batches(self) -> None:
        """Take the batch that each group delivers after a reset or a restore."""
        for group in self._groups:
            self.receive(group)

    def carried_state(self) -> dict[str, dict[str, Tensor]]:
        """Return views of the state that passes between rollouts, by its prefix in a checkpoint."""
        return {
            keys.INPUTS: self.inputs.carried_state(),
            keys.DECISIONS: self.decisions.carried_state(),
        }

    def _record_batch(self, batch: AgentBatch) -> None:
        self.inputs.load(batch)
        if batch.error_code.any():
            self.faults += len(np.unique(self._lineup.env[batch.rows[batch.error_code != 0]]))
        self.finished += batch.games
        for game in batch.games:
            if any(game.policies) and LEARNER in game.policies:
                self.games.append((game.returns[game.policies.index(LEARNER)], game.length))
