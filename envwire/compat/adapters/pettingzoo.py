"""Wraps a multi-agent pool of one env in PettingZoo's parallel interface."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from pettingzoo import ParallelEnv

from envwire.client.multi_agent.pool import MultiAgentPool
from envwire.client.multi_agent.results import AgentBatch
from envwire.client.preprocessing.presets import plays_atari
from envwire.protocol import spaces
from envwire.protocol.errors import NeedsResetError, UsageError, UsageTypeError

ByAgent = dict[str, Any]


class ParallelView(ParallelEnv):  # type: ignore[misc]
    """A `ParallelEnv` whose agents are the seats of the one env in `pool`.

    In a turn-based game, a step is one move. Each agent's info then names the `active_agent`, and
    only that agent needs an action. Closing this env closes the pool.
    """

    def __init__(self, pool: MultiAgentPool) -> None:
        self.pool, self.render_mode = pool, pool.render_mode
        self.possible_agents = list(pool.seat_names)
        self.agents: list[str] = []
        config = pool.config
        self._is_atari = plays_atari(config)
        self.metadata = {
            "name": config["envs"][0],
            "render_modes": [pool.render_mode] if pool.render_mode else [],
            "render_fps": config["render_fps"],
        }
        # Copies, so that each agent's space has a random stream of its own.
        self.observation_spaces, self.action_spaces = (
            {agent: copy.deepcopy(space) for agent in self.possible_agents}
            for space in (pool.single_observation_space, pool.single_action_space)
        )
        self._acting: list[str] = []
        # The pool needs an action for every seat, and ignores those of seats that are not acting.
        self._filler_action = copy.deepcopy(pool.single_action_space).sample()

    def observation_space(self, agent: str) -> spaces.Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space:
        return self.action_spaces[agent]

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[ByAgent, ByAgent]:
        if self._is_atari:
            options = None  # PettingZoo's Atari games accept any options, and ignore them.
        self.agents = []
        obs, *_, infos = self._split(self.pool.reset(seed=seed, options=options))
        return obs, infos

    def step(self, actions: Mapping[str, Any]) -> tuple[ByAgent, ...]:
        if not self.agents:
            raise NeedsResetError("No game is under way. Call reset() first.")
        if not isinstance(actions, Mapping):
            raise UsageTypeError(f"actions must be a dict by agent, not {actions!r:.80}.")
        for agent in actions.keys() - set(self.possible_agents):
            raise UsageError(f"There is no agent {agent!r:.80}, only {self.possible_agents}.")
        for agent in set(self._acting) - actions.keys():
            raise UsageError(f"{agent} has no action. Give one to each of {self._acting}.")
        space = self.pool.single_action_space
        chosen = [
            actions[a] if a in self._acting else self._filler_action for a in self.possible_agents
        ]
        try:
            parts = zip(*(spaces.split(space, action) for action in chosen), strict=True)
            batched = spaces.join(space, map(np.stack, parts))
        except (TypeError, ValueError, LookupError) as error:
            raise UsageTypeError(f"Each action must be of {space} ({error!r:.200}).") from None
        return self._split(self.pool.step(batched))

    def _split(self, batch: AgentBatch) -> tuple[ByAgent, ...]:
        """Convert a batch to PettingZoo's five dicts by agent, and update `agents`.

        An agent appears in the dicts up to and including the step in which it leaves the game.
        """
        space, named = self.pool.single_observation_space, list(enumerate(self.possible_agents))
        reported = [
            (seat, agent) for seat, agent in named if batch.alive[seat] or agent in self.agents
        ]
        self.agents = [agent for seat, agent in named if batch.alive[seat]]
        self._acting = [agent for seat, agent in named if batch.acting[seat]]
        leaves = spaces.split(space, batch.obs)
        obs = {a: spaces.join(space, (leaf[seat] for leaf in leaves)) for seat, a in reported}
        infos = {agent: batch.infos.get(seat, {}) for seat, agent in reported}
        for seat, agent in reported:
            if self.pool.turn_based:
                infos[agent]["active_agent"] = self._acting[0] if self._acting else None
                if batch.legal_mask is not None:
                    infos[agent]["action_mask"] = batch.legal_mask[seat].astype(np.int8)
            if batch.error_code[seat]:
                infos[agent]["error_code"] = int(batch.error_code[seat])
        rewards, terminated, truncated = (
            {agent: values[seat].item() for seat, agent in reported}
            for values in (batch.reward, batch.terminated, batch.truncated)
        )
        return obs, rewards, terminated, truncated, infos

    def render(self) -> Any:
        return self.pool.render()[0]

    def close(self) -> None:
        self.pool.close()
