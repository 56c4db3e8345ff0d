"""Drives a pool at random, and keeps whole copies of all that it returns, in plain lists."""

import contextlib
import dataclasses

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate


@dataclasses.dataclass
class Played:
    env: int
    observations: list
    actions: list = dataclasses.field(default_factory=list)
    rewards: list = dataclasses.field(default_factory=list)
    terminations: list = dataclasses.field(default_factory=list)
    truncations: list = dataclasses.field(default_factory=list)
    is_over: bool = False  # It has ended, or been cut short.


class Driver:
    def __init__(self, pool, seed=0):
        self.pool, self.random = pool, np.random.default_rng(seed)
        self.episodes, self.current, self.sent, self.saved = [], {}, {}, []
        self.done = np.zeros(pool.num_envs, bool)
        pool.single_action_space.seed(seed)
        self.begin(range(pool.num_envs), pool.reset(seed=seed)[0])

    def rows(self, obs):
        return list(iterate(self.pool.observation_space, obs))

    def begin(self, envs, obs):
        """Begin an episode in these envs. `obs` has all envs."""
        rows = self.rows(obs)
        for env in envs:
            self.begin_one(env, rows[env])

    def begin_one(self, env, obs):
        self.cut(env)
        self.current[env], self.done[env] = Played(env, [obs]), False
        self.episodes.append(self.current[env])

    def cut(self, env):
        self.sent.pop(env, None)
        with contextlib.suppress(KeyError):
            self.current.pop(env).is_over = True

    def idle(self):
        return [env for env in range(self.pool.num_envs) if env not in self.sent]

    def some(self, envs):
        count = self.random.integers(1, len(envs) + 1)
        return self.random.permutation(envs)[:count].tolist()

    def actions(self, envs):
        space = self.pool.single_action_space
        actions = np.array([space.sample() for _ in envs])
        if isinstance(space, spaces.Box) and self.random.random() < 0.3:
            actions = actions.astype(np.float64) / 3
        self.sent.update(zip(envs, actions, strict=True))
        return actions

    def take(self, envs, results):
        obs, reward, terminated, truncated, info = results
        mode = self.pool.autoreset_mode
        for row, (env, seen) in enumerate(zip(envs, self.rows(obs), strict=True)):
            action, ended = self.sent.pop(env), terminated[row] or truncated[row]
            if self.done[env]:
                if mode is AutoresetMode.NEXT_STEP:
                    self.begin_one(env, seen)
                continue
            if not info["error_code"][row]:
                episode, at_once = self.current[env], ended and mode is AutoresetMode.SAME_STEP
                episode.observations.append(info["final_obs"][row] if at_once else seen)
                episode.actions.append(action)
                episode.rewards.append(reward[row])
                episode.terminations.append(terminated[row])
                episode.truncations.append(truncated[row])
            if ended:
                self.cut(env)
                self.done[env] = True
                if mode is AutoresetMode.SAME_STEP:
                    self.begin_one(env, seen)

    def step(self):
        if envs := self.idle():
            self.take(envs, self.pool.step(self.actions(envs), envs))
        if self.pool.autoreset_mode is AutoresetMode.DISABLED and self.random.random() < 0.5:
            self.reset_done()

    def reset_done(self):
        mask = self.done & ~np.isin(range(len(self.done)), list(self.sent))
        if mask.any() and not self.sent:
            self.begin(np.flatnonzero(mask).tolist(), self.pool.reset_done(mask)[0])

    def send(self):
        if self.idle():
            envs = self.some(self.idle())
            self.pool.send(self.actions(envs), envs)

    def receive(self):
        if envs := list(self.sent):
            self.take(envs, self.pool.recv(env_ids=envs))

    def reset(self):
        """Reset some envs, which discards their steps in flight."""
        envs = self.some(range(self.pool.num_envs))
        seeds = int(self.random.integers(99)) if self.random.random() < 0.5 else None
        self.begin(envs, self.pool.reset_indices(envs, seeds)[0])

    def clone(self):
        if envs := [env for env in self.idle() if not self.done[env]]:
            self.saved += self.pool.clone_state(envs[:1])

    def restore(self):
        if self.saved:
            envs = self.some(range(self.pool.num_envs))
            snapshot = self.saved[self.random.integers(len(self.saved))]
            self.begin(envs, self.pool.restore_state(snapshot, envs)[0])

    def play(self, calls, **chances):
        """Make these many calls. Each keyword is the chance of a method other than `step`."""
        names, weights = [*chances, "step"], [*chances.values(), 1 - sum(chances.values())]
        for name in self.random.choice(names, calls, p=weights):
            getattr(self, name)()
        self.receive()
        return self

    def with_steps(self):
        return sorted((each for each in self.episodes if each.actions), key=lambda each: each.env)


EVERYTHING = {"send": 0.1, "receive": 0.2, "reset": 0.01, "clone": 0.02, "restore": 0.01}
