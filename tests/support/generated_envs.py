"""Envs over any spaces, whose results all depend on the seed and on what they were given."""

import copy
import os
import time
import zlib

import gymnasium
import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

DTYPES = st.sampled_from([np.float32, np.float64, np.uint8, np.int32, np.int64])
SHAPES = st.sampled_from([(1,), (3,), (2, 2)])
ARRAYS = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-2, 2)),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 3, (2, 2)])),
    st.builds(spaces.MultiDiscrete, st.sampled_from([[2], [3, 4]])),
    st.builds(lambda shape, dtype: spaces.Box(0, 9, shape, dtype), SHAPES, DTYPES),
)
RAGGED = st.one_of(
    st.builds(spaces.Text, st.integers(1, 9), charset=st.sampled_from(["ab c", "ä漢😀"])),
    st.builds(spaces.Sequence, ARRAYS, stack=st.booleans()),
    st.builds(
        spaces.Graph, st.just(spaces.Box(0, 1, (2,))), st.none() | st.just(spaces.Discrete(3))
    ),
    st.builds(spaces.OneOf, st.lists(ARRAYS, min_size=1, max_size=2)),
    st.just(spaces.Sequence(spaces.Graph(spaces.Discrete(2), None))),
)


def dicts(parts):
    named = st.dictionaries(st.sampled_from("zam"), parts, min_size=1)
    return st.builds(spaces.Dict, named, sort_keys=st.booleans())


def nested(leaves):
    def branches(parts):
        return dicts(parts) | st.builds(spaces.Tuple, st.lists(parts, min_size=1, max_size=2))

    return st.recursive(leaves, branches, max_leaves=4)


INFO_VALUES = [0, 3, 0.5, False, True, np.float32(2.5), np.int8(7), "text", None, b"x", (1, "a")]
INFO_VALUES += [[1, [2]], np.arange(3), np.array([{"a": 1}, None]), {"deep": {"er": 1.5}}]


def fingerprint(value):
    """A number that tells values apart, and floats of different widths, but not 1 from 1.0."""
    if isinstance(value, dict):
        return fingerprint(tuple(value[key] for key in sorted(value)))
    if isinstance(value, str | None):
        return zlib.crc32(repr(value).encode())
    if isinstance(value, tuple):
        return zlib.crc32(repr([*map(fingerprint, value)]).encode())
    return zlib.crc32(np.asarray(value, np.float64).tobytes())


class Generated(gymnasium.Env):
    """`infos` has, for each key, the values that it draws from."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 7, "author": ("a", 1)}  # noqa: RUF012

    def __init__(self, observation_space, action_space, infos=None, seed=None, render_mode=None):
        self.observation_space, self.action_space = observation_space, action_space
        self.infos, self.render_mode, self.gain = infos or {}, render_mode, 1.0
        self._drawn = copy.deepcopy(observation_space)
        if seed is not None:
            self.reset(seed=seed)
            self.action_space.seed(seed)
            self.observation_space.seed(seed + 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe((options or {}).get("shift", 0)), self._info()

    def step(self, action):
        ends = self.np_random.random(2) < 0.15
        reward = self.gain * (mark := fingerprint(action)) % 1000
        return self._observe(mark), reward, bool(ends[0]), bool(ends[1]), self._info()

    def _observe(self, mark):
        self._drawn.seed(int(self.np_random.integers(2**30)) + mark)
        return self._drawn.sample()

    def _info(self):
        drawn = {key: each[self.np_random.integers(len(each))] for key, each in self.infos.items()}
        return {key: value for key, value in drawn.items() if self.np_random.random() < 0.7}

    def render(self):
        return np.full((2, 2, 3), self.gain, np.uint8)

    def echo(self, *arguments, **keywords):
        return arguments, keywords


class Goal(gymnasium.Env):
    """For hindsight experience replay."""

    def __init__(self):
        box = spaces.Box(0, 9, (1,), np.float32)
        self.observation_space = spaces.Dict(observation=box, achieved_goal=box, desired_goal=box)
        self.action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.steps = 0
        return self._observe(), {}

    def step(self, action):
        self.place, self.steps = self.place + int(action), self.steps + 1
        return self._observe(), 0.0, False, self.steps == 5, {"bonus": 0.5}

    def _observe(self):
        place = np.full(1, self.place, np.float32)
        return {"observation": place, "achieved_goal": place, "desired_goal": place * 0 + 3}

    def compute_reward(self, achieved, desired, infos):
        assert infos.dtype == object
        return (achieved == desired)[:, 0] + np.array([info["bonus"] for info in infos])


class Mission(spaces.Space):
    def contains(self, x):
        return isinstance(x, str)

    def __eq__(self, other):
        return isinstance(other, Mission)


class Worded(gymnasium.Env):
    """Says a word for each step, and seeds as envs written for Gym do."""

    observation_space = spaces.Dict(mission=Mission(), steps=spaces.Discrete(9))
    action_space = spaces.Discrete(2)

    def __init__(self, word="go ", fail_at=None):
        self.word, self.fail_at = word, fail_at

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.RandomState(seed)
        self.steps = 0
        return {"mission": "", "steps": 0}, {}

    def step(self, action):
        self.steps += 1
        assert self.steps != self.fail_at
        return (
            {"mission": self.word * self.steps, "steps": self.steps},
            0,
            self.steps == 8,
            False,
            {},
        )


class Saver(Goal):
    """Takes its time to write a file when it is closed."""

    def __init__(self, folder, seconds):
        super().__init__()
        self.folder, self.seconds = folder, seconds

    def close(self):
        time.sleep(self.seconds)
        with open(f"{self.folder}/{time.monotonic_ns()}", "w") as file:
            file.write("saved")


class Crasher(Goal):
    def close(self):
        os._exit(1)


class Talker(Goal):
    def close(self):
        print("Goodbye")
