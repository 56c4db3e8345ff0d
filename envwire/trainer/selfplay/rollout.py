"""Plays every policy of a multi-agent pool, swaps versions, and keeps the learner's decisions."""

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
from envwire.trainer.selfplay.decisions import Decisions
from envwire.trainer.selfplay.inputs import Inputs

LEARNER = 0  # Its policy id, and its version.
_MOST_STEPS_PER_DECISION = 100  # A rollout ends even if the learner's turn never comes.


class SeatRollout:
    """`networks` holds every version that the pool serves. Its owner keeps it so."""

    def __init__(self, pool: MultiAgentPool, networks: Mapping[int, Agent], steps: int) -> None:
        self._pool, self._lineup, self._networks, self._steps = pool, pool.lineup, networks, steps
        self.inputs = Inputs(pool, networks[LEARNER])
        self.stopwatch = Stopwatch()
        self.finished: list[Game] = []  # For the owner to empty.
        self.games: list[tuple[float, int]] = []  # The learner's scores against other policies.
        self.faults = self.env_steps = 0

        self._groups = range(self._lineup.groups)
        self._learning = [self._lineup.rows(group, LEARNER) for group in self._groups]
        ends = np.cumsum([0, *(at.stop - at.start for at in self._learning)]).tolist()
        self._columns = list(map(slice, ends, ends[1:]))  # Each group's rows among the learner's.
        with torch.no_grad():
            like = self.inputs.decide(slice(0, 1), networks, np.zeros(1, np.bool_), None)
        self.decisions = Decisions(steps, ends[-1], like)

    def collect(self, generator: torch.Generator) -> None:
        """Play until some row of the learner has a whole rollout. Nothing stays in flight."""
        self.games, self.faults, self.env_steps = [], 0, 0
        # The order is fixed, so runs repeat. While one group is served, the others are stepping.
        for step in range(self._steps * _MOST_STEPS_PER_DECISION):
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
        """Hand over the rollout, once."""
        return self.decisions.drain()

    def receive(self, group: int) -> None:
        with self.stopwatch.timing("waiting"):
            batch = self._pool.recv(group)
        with self.stopwatch.timing("copying"):
            self._take(batch)

    @torch.no_grad()
    def act(self, group: int, generator: torch.Generator) -> None:
        inputs = self.inputs
        with self.stopwatch.timing("acting"):
            slices = (self._lineup.rows(group, p) for p in range(self._lineup.num_policies))
            served = [
                (at, inputs.decide(at, self._networks, inputs.acting[at], generator))
                for at in slices
                if at.stop > at.start
            ]
            actions = torch.cat([entries.actions for _, entries in served])
            self._pool.send(self._networks[LEARNER].head.for_env(actions), group)
            for at, entries in served:
                news = inputs.take_news(at, np.ones_like(inputs.acting[at]))
                if at == self._learning[group]:
                    self.decisions.add(self._columns[group], entries, inputs.acting[at], news)

    @torch.no_grad()
    def swap(self, policy: int, version: int, when: str) -> Swap:
        """Swap in the pool. Groups may be in flight, and are received as usual afterwards."""
        swap = self._pool.swap(policy, version, when=when)
        if not len(swap.rows):
            return swap
        self._take(swap.final)
        cut = np.isin(np.arange(self._lineup.num_rows), swap.rows)
        # The value of the last observation needs the memory, so this comes before the clearing.
        for at, columns in zip(self._learning, self._columns, strict=True):
            if cut[at].any():
                nobody = np.zeros_like(cut[at])
                entries = self.inputs.decide(at, self._networks, nobody, None)
                self.decisions.add(columns, entries, nobody, self.inputs.take_news(at, cut[at]))
        self.inputs.load(swap.fresh)
        return swap

    def catch_up(self) -> None:
        """Take the batches that follow a reset or a restore."""
        for group in self._groups:
            self.receive(group)

    def carried(self) -> dict[str, dict[str, Tensor]]:
        """Return views of what the next rollout needs and restored envs do not tell, by entry."""
        return {
            keys.INPUTS: keys.INPUTS_KEYS.to_stored(self.inputs.carried()),
            keys.DECISIONS: keys.DECISIONS_KEYS.to_stored(self.decisions.carried()),
        }

    def _take(self, batch: AgentBatch) -> None:
        self.inputs.load(batch)
        if batch.error_code.any():
            self.faults += len(np.unique(self._lineup.env[batch.rows[batch.error_code != 0]]))
        self.finished += batch.games
        for game in batch.games:
            if any(game.policies) and LEARNER in game.policies:
                self.games.append((game.returns[game.policies.index(LEARNER)], game.length))
