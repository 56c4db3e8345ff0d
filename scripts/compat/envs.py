"""An env that saves itself. Importing this module registers it as Counter-v0.

The stored pickles name `count_reset` and the other three functions, so keep them here.
"""

import struct

import gymnasium

import envwire


def count_reset(self, *, seed=None, options=None):
    gymnasium.Env.reset(self, seed=seed)
    self.count = int(self.np_random.integers(10))
    return self.count, {}


def count_step(self, action):
    self.count += int(action) + int(self.np_random.integers(3))
    return self.count, float(action), self.count >= 20, False, {"count": self.count}


def count_clone(self):
    return struct.pack("<i", self.count)


def count_restore(self, state):
    (self.count,) = struct.unpack("<i", state)


def counter_class():
    """Return a class that cloudpickle stores whole, as it does one from a notebook.

    Its methods are stored by name, because their bytecode would fit only one version of Python.
    """

    class Counter(envwire.CloneableEnv):
        observation_space = gymnasium.spaces.Discrete(30)
        action_space = gymnasium.spaces.Discrete(2)
        reset, step = count_reset, count_step
        clone_state, restore_state = count_clone, count_restore

    return Counter


def _make_counter():
    env = counter_class()()
    env.origin = envwire.__file__  # Tells a client which envwire its worker runs.
    return env


gymnasium.register("Counter-v0", _make_counter)
