"""A small env that implements `clone_state` and `restore_state` itself.

The stored pickles name `count_reset` and the other three functions, so do not rename them.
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
    """Return a class that cloudpickle stores by value, like a class defined in a notebook.

    Its methods are stored by name, because their bytecode would fit only one version of Python.
    """

    class Counter(envwire.CloneableEnv):
        observation_space = gymnasium.spaces.Discrete(30)
        action_space = gymnasium.spaces.Discrete(2)
        reset, step = count_reset, count_step
        clone_state, restore_state = count_clone, count_restore

    return Counter


def make_counter():
    """Return an env whose `origin` is the path from which its process imported envwire."""
    env = counter_class()()
    env.origin = envwire.__file__
    return env
