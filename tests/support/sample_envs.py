"""Small Gymnasium envs. A private server imports this module through the tests' sys.path."""

import os
import struct
import time

import gymnasium
import numpy as np
from gymnasium import spaces

import envwire


class Nested(gymnasium.Env):
    """Uses every kind of space, and makes each result depend on each part of the action."""

    def __init__(self):
        self.observation_space = spaces.Dict(
            position=spaces.Box(-np.inf, np.inf, (2, 2), np.float64),
            inner=spaces.Dict(
                bits=spaces.MultiBinary(3),
                pair=spaces.Tuple([spaces.Discrete(9, start=-4), spaces.MultiDiscrete([4, 5])]),
            ),
        )
        self.action_space = spaces.Dict(
            push=spaces.Box(-1, 1, (2,), np.float32),
            rest=spaces.Tuple(
                [spaces.Discrete(3, start=-1), spaces.MultiBinary(3), spaces.MultiDiscrete([4, 5])]
            ),
        )
        self.scale = 1.0
        self.closed_marker = None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.normal(size=(2, 2)) + (options or {}).get("shift", 0)
        return self._observe(0, np.zeros(3, np.int8), np.zeros(2, np.int64)), {"fresh": True}

    def step(self, action):
        turn, bits, pair = action["rest"]
        self.position = self.position + action["push"] + self.np_random.normal()
        info = {"deep": {"sum": self.position.sum(), "row": self.position[0]}, "text": f"t{turn}"}
        ends = self.np_random.random(2) < 0.1
        reward = float(self.position[0, 0]) * self.scale
        return self._observe(turn, bits, pair), reward, bool(ends[0]), bool(ends[1]), info

    def _observe(self, turn, bits, pair):
        return {"position": self.position, "inner": {"bits": bits, "pair": (np.int64(turn), pair)}}

    def add(self, left, right=0):
        return (left + right, self.scale)

    def close(self):
        if self.closed_marker:
            open(self.closed_marker, "w").close()


class Walk(gymnasium.Env):
    """A random walk whose legal actions change at each step."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    render_mode = "rgb_array"
    action_metadata_size = 2

    def __init__(self, length=7, stride=1):
        self.observation_space = spaces.Box(-(10**9), 10**9, (2,), np.int32)
        self.action_space = spaces.Discrete(5)
        self.length, self.stride = length, stride
        self.place = self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = int(self.np_random.integers(100)), 0
        return self._observe(), {}

    def step(self, action):
        self.place += int(action) + int(self.np_random.integers(3))
        self.steps += 1
        return self._observe(), float(action), self.steps >= self.length, False, {}

    def _observe(self):
        return np.array([self.place * self.stride, -self.steps * self.stride], np.int32)

    def action_masks(self):
        return walk_mask(self.place)

    def action_metadata(self):
        return np.stack([np.arange(5), np.full(5, self.place)], axis=1)

    def render(self):
        return np.full((2, 2, 3), self.place % 256, np.uint8)


def walk_mask(place):
    return (np.arange(5) + np.asarray(place)[..., None]) % 3 != 0


class NativeWalk(Walk, envwire.CloneableEnv):
    """Counts the steps that it really computes, so that a test can tell a replay."""

    computed = 0

    def step(self, action):
        self.computed += 1
        return super().step(action)

    def clone_state(self):
        return struct.pack("<2q", self.place, self.steps)

    def restore_state(self, state):
        self.place, self.steps = struct.unpack("<2q", state)


class Wild(Walk):
    """Not deterministic."""

    def step(self, action):
        self.place += int.from_bytes(os.urandom(3), "little")
        return super().step(action)


class Wide(Walk):
    """Takes 80 KB of actions a step, so that its log is soon past the cap."""

    action_metadata_size = 0

    def __init__(self):
        super().__init__(length=10**6)
        self.action_space = spaces.Box(0, 1, (10_000,), np.float64)

    def step(self, action):
        return super().step(1)


class WideAndOpaque(Wide):
    def reset(self, *, seed=None, options=None):
        self.engine = (step for step in range(10))
        return super().reset(seed=seed)


class Brittle(Walk):
    """Raises at action 4, and cannot be made while the file `blocker` exists."""

    def __init__(self, blocker=""):
        if os.path.exists(blocker):
            raise OSError("the licence server is down")
        super().__init__(length=100)

    def step(self, action):
        if action == 4:
            raise ZeroDivisionError("the env's own bug")
        return super().step(action)


class Levels(Walk):
    level, weights = 0, np.zeros(2)

    def next_level(self):
        self.level += 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place += 1000 * self.level
        return self._observe(), {}

    def step(self, action):
        if self.weights.any():
            self.weights += 1
        return super().step(action + int(self.weights[0]))


class Bonus(gymnasium.Env):
    """Each step halves `bonus`, which outlives the three-step episodes. A reset hides it."""

    observation_space = spaces.Box(0, np.inf, (1,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self):
        self.bonus, self.extras = 0.0, []

    def grant(self, bonus):
        self.bonus = bonus

    def enqueue(self, extras):
        self.extras.extend(extras)

    def jump(self, steps):
        self.steps = steps

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1), {}

    def step(self, action):
        self.bonus /= 2
        self.steps += 1
        shown = self.bonus + (self.extras.pop(0) if self.extras else 0)
        return np.array([shown]), 0.0, self.steps >= 3, False, {}


class LateBonus(Bonus):
    """Shows nothing before an episode's last step, so that a replay's checksum cannot tell."""

    def step(self, action):
        obs, reward, terminated, *rest = super().step(action)
        return obs * terminated, reward, terminated, *rest


class NativeBonus(Bonus, envwire.CloneableEnv):
    def clone_state(self):
        return bytes([self.steps])

    def restore_state(self, state):
        self.steps = state[0]


class Tabular(Walk):
    """Has attributes and infos that are no plain data of the protocol's."""

    def __init__(self, walls=None):
        super().__init__()
        self.table, self.long = {(0, 1): 2}, [0] * 70_000

    def step(self, action):
        info = {"visits": self.table, "long": self.long, "thing": object(), "wide": 2**70}
        return *super().step(action)[:4], info


gymnasium.register("LateBonus-v0", LateBonus)
gymnasium.register("Tabular-v0", Tabular)
gymnasium.register("Wild-v0", Wild)


class Unseeded(Walk):
    """Deterministic, and never touches np_random."""

    def reset(self, *, seed=None, options=None):
        self.place = self.steps = 0
        return self._observe(), {}

    def step(self, action):
        self.steps += 1
        return self._observe(), 0.0, self.steps >= self.length, False, {}


class Legacy(Unseeded):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.np_random = np.random.RandomState(seed % 2**32)
        self.place, self.steps = self.np_random.randint(1000), 0
        return self._observe(), {}


class Slow(Walk):
    def step(self, action):
        time.sleep(0.015)
        return super().step(action)


class Echo(gymnasium.Env):
    """Takes and returns text."""

    observation_space = action_space = spaces.Text(9, min_length=0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return "", {}

    def step(self, action):
        return action, 0.0, False, False, {}


class Chatty(Echo):
    """Shows texts of changing lengths."""

    observation_space, action_space = spaces.Text(3000, min_length=0), spaces.Discrete(2)

    def step(self, action):
        length = self.np_random.choice([0, 3, 40, 2500])
        return "ab"[action] * length, 0.0, self.np_random.random() < 0.1, False, {}


INFO_KINDS = {
    "none": lambda n: {},
    "numbers": lambda n: {
        "x": n / 3,
        "n": n,
        "odd": n % 2 == 1,
        "f": np.float32(n),
        "u": np.uint8(n),
    },
    "arrays": lambda n: {"x": np.float64(n), "v": np.full((2, 3), n, "i2"), "z": np.array(n)},
    "other types": lambda n: {"n": n / 2, "v": np.full((2, 3), n / 2), "flag": np.bool_(n % 2)},
    "nested": lambda n: {"x": 1.5, "episode": {"r": n / 7, "l": n}, "name": f"level {n}"},
    "large": lambda n: {"map": np.full(900, n), "x": 0.5},
}


class Informative(gymnasium.Env):
    """Returns infos of these `INFO_KINDS`, and changes the kind now and then."""

    observation_space = action_space = spaces.Discrete(2)

    def __init__(self, kinds):
        self.kinds = kinds

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.kind = self.np_random.choice(self.kinds)
        return 0, INFO_KINDS[self.kind](0) if seed is None else {}

    def step(self, action):
        number = int(self.np_random.integers(100))
        return 0, 0.0, number < 15, False, INFO_KINDS[self.kind](number)
