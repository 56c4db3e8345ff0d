"""Adapts PettingZoo's two APIs, Parallel and AEC (turn-based), to MultiAgentEnv."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from envwire.protocol.errors import UsageError
from envwire.workers.backends.multi_agent.backend import MultiAgentEnv, Turn


class _PettingZooAdapter(MultiAgentEnv):
    """What both adapters share. Seat i is `possible_agents[i]`."""

    def __init__(self, env: Any, name: str, settings: dict[str, Any]) -> None:
        agents = list(getattr(env, "possible_agents", ()))
        if not agents:
            raise UsageError(f"{name} has no possible_agents. List all that can ever take part.")
        super().__init__(name, settings, [str(agent) for agent in agents], self.turn_based)
        both = [(env.observation_space(agent), env.action_space(agent)) for agent in agents]
        if any(each != both[0] for each in both):
            raise UsageError(
                f"The agents of {name} differ in their spaces, and share one batch here. Pad "
                "them to one space in a callable that makes the env."
            )
        self.observation_space, self.action_space = both[0]
        self.render_mode = getattr(env, "render_mode", None)
        self.metadata = {"render_fps": getattr(env, "metadata", {}).get("render_fps")}
        self._env = self.wrapped = env
        self._agents = agents
        self._seats = {agent: seat for seat, agent in enumerate(agents)}

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        self.ended.clear()
        if seed is None:  # Most PettingZoo envs would otherwise seed from the OS.
            seed = int(self.np_random.integers(2**31))
        return self._env.reset(seed=seed, options=options)

    def _note(self, turn: Turn, agent: Any, obs: Any, info: Any) -> None:
        """Record an agent's observation, info and action mask in `turn`."""
        seat = self._seats[agent]
        if obs is not None:
            turn.obs[seat] = obs
        if info:
            turn.infos[seat] = dict(info)
        for holder in (obs, info):
            if isinstance(holder, Mapping) and "action_mask" in holder:
                turn.masks[seat] = holder["action_mask"]

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        self._env.close()


class ParallelEnvAdapter(_PettingZooAdapter):
    """For a ParallelEnv, in which all live agents act in each step."""

    turn_based = False

    def begin(self, seed: int | None, options: dict[str, Any] | None) -> Turn:
        obs, infos = self._reset(seed, options)
        return self._turn(obs, {}, {}, {}, infos)

    def play(self, actions: dict[int, Any]) -> Turn:
        return self._turn(*self._env.step({self._agents[s]: a for s, a in actions.items()}))

    def _turn(self, obs: Any, rewards: Any, terminated: Any, truncated: Any, infos: Any) -> Turn:
        playing = {a: seat for a, seat in self._seats.items() if seat not in self.ended}
        self.ended.update(s for a, s in playing.items() if terminated.get(a) or truncated.get(a))
        alive = [self._seats[agent] for agent in self._env.agents]
        alive = [seat for seat in alive if seat not in self.ended]
        turn = Turn(
            alive=alive,
            acting=alive,
            rewards={seat: rewards[a] for a, seat in self._seats.items() if a in rewards},
            terminated=[seat for agent, seat in playing.items() if terminated.get(agent)],
            truncated=[seat for agent, seat in playing.items() if truncated.get(agent)],
        )
        for agent in playing:
            self._note(turn, agent, obs.get(agent), infos.get(agent))
        return turn


class AECEnvAdapter(_PettingZooAdapter):
    """For an AECEnv. One step is one agent's move.

    PettingZoo also expects a `step(None)` for each agent that is done. This adapter makes those
    calls itself.
    """

    turn_based = True

    def begin(self, seed: int | None, options: dict[str, Any] | None) -> Turn:
        self._reset(seed, options)
        return self._turn()

    def play(self, actions: dict[int, Any]) -> Turn:
        (action,) = actions.values()
        self._env.step(action)
        return self._turn()

    def _turn(self) -> Turn:
        env, seats = self._env, self._seats  # Each read of `env.x` goes through all its wrappers.
        terminated_seats: list[int] = []
        truncated_seats: list[int] = []
        turn = Turn(alive=(), acting=(), terminated=terminated_seats, truncated=truncated_seats)
        for _ in range(len(seats) + 1):
            # `rewards` has the latest step's reward for every agent, including those that wait.
            for agent, reward in env.rewards.items():
                turn.rewards[seats[agent]] = turn.rewards.get(seats[agent], 0.0) + reward
            terminated, truncated, infos = env.terminations, env.truncations, env.infos
            alive = []
            for agent in env.agents:
                if not (terminated[agent] or truncated[agent]):
                    alive.append(agent)
                elif seats[agent] not in self.ended:
                    self.ended.add(seats[agent])
                    terminated_seats += [seats[agent]] * bool(terminated[agent])
                    truncated_seats += [seats[agent]] * bool(truncated[agent])
                    self._note(turn, agent, env.observe(agent), infos.get(agent))
            if not alive:
                return turn
            if (mover := env.agent_selection) in alive:
                for agent in alive:
                    self._note(turn, agent, env.observe(agent), infos.get(agent))
                turn.alive, turn.acting = [seats[agent] for agent in alive], [seats[mover]]
                return turn
            env.step(None)
        raise RuntimeError(
            "The env keeps selecting agents that are done. Its step() must call _was_dead_step()."
        )
