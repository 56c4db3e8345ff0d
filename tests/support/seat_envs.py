"""PettingZoo envs whose rewards, drop-outs and chance the classic games lack."""

import gymnasium
import numpy as np
import pettingzoo


class Raffle(pettingzoo.AECEnv):
    """Each move pays everybody something random, and may put any other player out."""

    def __init__(self, sizes=(3, 3, 3)):
        self.metadata, self.possible_agents = {"name": "a raffle"}, ["a", "b", "c"]
        self._sizes = dict(zip(self.possible_agents, sizes, strict=True))

    def observation_space(self, agent):
        return gymnasium.spaces.Box(0, 99, (2,), np.int64)

    def action_space(self, agent):
        return gymnasium.spaces.Discrete(self._sizes[agent])

    def observe(self, agent):
        return np.array([self._moves, ord(agent) - ord("a")])

    def reset(self, seed=None, options=None):
        self._random, self._moves = np.random.default_rng(seed), 0
        self.agents, self.agent_selection = self.possible_agents.copy(), "a"
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            return self._was_dead_step(action)
        self._moves += 1
        self._cumulative_rewards[mover] = 0
        self.rewards = {agent: int(self._random.integers(9)) + action for agent in self.agents}
        self.infos = {agent: {"mover": mover} for agent in self.agents}
        self._accumulate_rewards()
        others = [agent for agent in self.agents if agent != mover]
        if others and self._random.random() < 0.2:
            self.terminations[others.pop()] = True
        if self._moves == 12:
            self.truncations = {agent: not out for agent, out in self.terminations.items()}
        self.agent_selection = str(self._random.choice([mover, *others]))
        return self._deads_step_first()


class Relay(pettingzoo.ParallelEnv):
    """Runner 0 vanishes after two steps, when runner 1 joins for three. Actions are nested."""

    def __init__(self):
        self.metadata, self.possible_agents = {}, [0, 1]

    def observation_space(self, agent):
        return gymnasium.spaces.Box(-9, 9, (2,), np.float32)

    def action_space(self, agent):
        pace, lane = gymnasium.spaces.Box(-1, 1, (2,)), gymnasium.spaces.Discrete(3, start=1)
        return gymnasium.spaces.Dict({"pace": pace, "lane": lane})

    def reset(self, seed=None, options=None):
        self.agents, self._steps = [0], 0
        return {0: np.zeros(2, np.float32)}, {0: {}}

    def step(self, actions):
        ((runner, action),) = actions.items()
        self._steps += 1
        self.agents = [0] if self._steps < 2 else [1] if self._steps < 5 else []
        obs = dict.fromkeys([runner, *self.agents], action["pace"])
        return obs, {runner: action["lane"]}, {}, {1: self._steps == 5}, {}


pettingzoo.register("aec", "raffle-v0", entry_point=Raffle)
pettingzoo.register("parallel", "relay-v0", entry_point=Relay)
