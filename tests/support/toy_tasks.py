"""Tiny envs, each of which can be solved only if one part of the trainer works."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Toy(gymnasium.Env):
    """Each step draws a new `target` from 0 to 2, and pays for naming the one that was shown."""

    length = 10
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show(), self.info()

    def step(self, action):
        reward = self.pay(action)
        self.steps += 1
        return self.show(), reward, self.steps == self.length, False, self.info()

    def show(self):
        self.target = int(self.np_random.integers(3))
        return self.observe()

    def pay(self, action):
        return float(action == self.target)

    def info(self):
        return {}


class Spot(Toy):
    """The target is where a square lies in a color image."""

    observation_space = spaces.Box(0, 255, (36, 36, 3), np.uint8)

    def observe(self):
        image, top = np.zeros((36, 36, 3), np.uint8), self.np_random.integers(28)
        image[top : top + 8, 12 * self.target : 12 * self.target + 8] = 255
        return image


class Recall(Toy):
    """The target is shown once, and asked for three steps later. Guessing scores 1/3."""

    length = 4
    observation_space = spaces.Discrete(4)

    def show(self):
        return 3 if self.steps else super().show()

    def observe(self):
        return self.target

    def pay(self, action):
        return super().pay(action) * (self.steps == self.length - 1)


class Masked(Toy):
    """Nested observations, actions that start at 5, and one of them illegal at any time."""

    observation_space = spaces.Dict(
        {"noise": spaces.Box(0, 1, (2,)), "target": spaces.MultiDiscrete([3, 2], start=[7, 0])}
    )
    action_space = spaces.Discrete(3, start=5)

    def observe(self):
        return {"noise": self.np_random.random(2, np.float32), "target": [self.target + 7, 1]}

    def info(self):
        return {"action_mask": np.arange(3) != (self.target + 1) % 3}

    def pay(self, action):
        assert self.info()["action_mask"][action - 5], "an illegal action was played"
        return super().pay(action - 5)


class Aim(Toy):
    """The action has to hit a real number."""

    observation_space = action_space = spaces.Box(-1, 1, (1,))

    def observe(self):
        return np.array([(self.target - 1) * 0.7], np.float32)

    def pay(self, action):
        assert action in self.action_space, "an action was out of bounds"
        return 1 - abs(float(action[0] - self.observe()[0]))


class Count(Toy):
    """Shows and pays its step count. Ends by termination, truncation and a fault in turn."""

    observation_space = spaces.Box(0, 9, (1,))
    episodes = 0

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        return super().reset(seed=seed)

    def observe(self):
        return np.array([self.steps], np.float32)

    def step(self, action):
        self.steps += 1
        ending = self.episodes % 3 if self.steps == 2 else None
        assert ending != 0, "scripted fault"
        return self.observe(), self.steps, ending == 1, ending == 2, {}


class Drifting(Aim):
    """Cannot be replayed: it has randomness of its own."""

    def observe(self):
        return np.random.default_rng().random(1, np.float32)


class Poisoned(Aim):
    def pay(self, action):
        return np.nan


for toy in (Spot, Recall, Masked, Aim, Count, Drifting, Poisoned):
    gymnasium.register(f"{toy.__name__}-v0", f"toy_tasks:{toy.__name__}", disable_env_checker=True)
