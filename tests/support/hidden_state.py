"""Envs that keep state across episodes, in each place where Python lets them."""

import collections
import dataclasses
import datetime
import enum
import functools
import itertools
import random
import threading
import types

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.toy_text import frozen_lake

MODULE_STATE = {"count": 0}
module_count = 0


@dataclasses.dataclass(slots=True)
class Record:
    value: int


Doors = enum.Flag("Doors", "A B C")


class Counter:
    total = 0

    def __init__(self):
        self.inner = types.SimpleNamespace(count=0)

    def advance(self, by):
        self.inner.count += by
        return self.inner.count


# Each takes the env as it is made, and returns a function that moves the state on and shows it.


def attribute(env):
    env.count = 0

    def advance(by):
        env.count += by
        return env.count

    return advance


def late_attribute(env):
    def advance(by):
        env.late = getattr(env, "late", 0) + by
        return env.late

    return advance


def nested_object(env):
    return Counter().advance


def closure(env):
    count = 0

    def advance(by):
        nonlocal count
        count += by
        return count

    return advance


def default_argument(env):
    def advance(by, seen=[]):  # noqa: B006
        seen.append(by)
        return sum(seen)

    return advance


def partial(env):
    return functools.partial(Counter.advance, Counter())


def class_attribute(env):
    def advance(by):
        Counter.total += by
        return Counter.total

    return advance


def module_variable(env):
    def advance(by):
        global module_count
        module_count += by
        MODULE_STATE["count"] += module_count
        return MODULE_STATE["count"]

    return advance


def growing_objects(env):
    env.records = collections.deque(maxlen=5)
    env.by_value = collections.defaultdict(list)

    def advance(by):
        env.records.append(record := Record(by))
        env.by_value[by].append(record)
        env.records[0].value += 1  # Which `by_value` sees too.
        return sum(each.value for same in env.by_value.values() for each in same)

    return advance


def array_view(env):
    env.grid = np.zeros((3, 4), np.int64)
    env.row = env.grid[0]

    def advance(by):
        env.row += by
        env.row = env.grid[int(env.grid.sum()) % 3]
        return int(env.grid[:, 0] @ [1, 10, 100])

    return advance


def part_of_a_table(env):
    env.table = [[number] * 40 for number in range(1000, 1400)]  # Large enough to be a constant.
    env.line = env.table[0]

    def advance(by):
        env.line = env.table[(env.line[0] + by) % 400]
        return env.line[0]

    return advance


def clock(env):
    env.now, env.serials = datetime.datetime(2000, 1, 1), itertools.count()

    def advance(by):
        env.now += datetime.timedelta(hours=by)
        return env.now.hour + next(env.serials)

    return advance


def flags(env):
    env.open = Doors(0)

    def advance(by):
        env.open ^= Doors(by * 2 + 1)
        return env.open.value

    return advance


def library_table(env):
    env.lake, env.turn = frozen_lake.MAPS["4x4"], 0

    def advance(by):
        env.turn += by
        before, env.lake = env.lake, frozen_lake.MAPS["8x8" if env.turn % 3 else "4x4"]
        return len(before) * 10 + len(env.lake)

    return advance


def own_generator(env):
    generators = [np.random.default_rng(1), np.random.RandomState(2), random.Random(3)]
    return lambda by: int(sum(each.random() for each in generators) * 1000)


def spawned_generator(env):
    parent = np.random.default_rng(1)
    return lambda by: int(parent.spawn(1)[0].integers(1000))


def numpy_global(env):
    np.random.seed(4)
    return lambda by: int(np.random.randint(1000))


def python_global(env):
    random.seed(5)
    return lambda by: random.randrange(1000)


def generator_function(env):
    def totals():
        total = 0
        while True:
            total += yield total

    env.totals = totals()
    next(env.totals)
    return lambda by: env.totals.send(by)


def iterator(env):
    env.numbers = iter(range(10**9))
    return lambda by: next(env.numbers)


SHARED = [class_attribute, module_variable, numpy_global, python_global]
PLAIN = [attribute, late_attribute, nested_object, closure, default_argument, partial, *SHARED]
PLAIN += [growing_objects, array_view, part_of_a_table, clock, own_generator, spawned_generator]
PLAIN += [flags, library_table]
OPAQUE = [generator_function, iterator]


class Hidden(gymnasium.Env):
    """Its hidden state moves at each step or each reset, and shows from episode `shows_from` on."""

    observation_space = spaces.Box(0, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(3)

    def __init__(self, places, moves_at="step", shows_from=0, thread=False):
        self.advances = [place(self) for place in places]
        self.moves_at, self.shows_from = moves_at, shows_from
        self.episodes = self.secret = 0
        if thread:  # Then its worker cannot leave a standby.
            threading.Thread(target=threading.Event().wait, daemon=True).start()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes += 1
        self.left = int(self.np_random.integers(2, 7))
        return self._observe("reset", 1), {}

    def step(self, action):
        self.left -= 1
        return self._observe("step", int(action) + 1), float(action), self.left == 0, False, {}

    def _observe(self, event, by):
        if event == self.moves_at:
            self.secret = sum(advance(by) for advance in self.advances)
        return np.array([self.left, self.secret * (self.episodes > self.shows_from)], np.float64)


gymnasium.register("Opaque-v0", lambda: Hidden([generator_function]))
gymnasium.register("Counting-v0", lambda: Hidden([attribute]))
gymnasium.register(
    "Stored-v0",
    lambda: Hidden(
        [
            attribute,
            nested_object,
            closure,
            module_variable,
            growing_objects,
            array_view,
            part_of_a_table,
            clock,
        ]
    ),
)
