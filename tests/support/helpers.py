"""Playing pools and comparing what they return."""

import hashlib
import os
import re
import time
from pathlib import Path

import numpy as np

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parents[1]
# `envwire/` has links to the other four, which `rglob` does not follow.
SOURCE_FILES = [
    path
    for name in ("envwire", "client", "protocol", "server", "workers")
    for path in (ROOT / name).rglob("*.py")
]
FIXTURES = ROOT / "tests" / "fixtures"


def random_actions(pool, steps, seed=0):
    rng = np.random.default_rng(seed)
    return rng.integers(pool.single_action_space.n, size=(steps, pool.num_envs))


def play(pool, actions):
    return [pool.step(each) for each in actions]


def assert_same(ours, theirs, path="result"):
    """Require equal structure, dtypes and values."""
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), path
        for key in theirs:
            assert_same(ours[key], theirs[key], f"{path}[{key!r}]")
    elif isinstance(theirs, list | tuple) or getattr(theirs, "dtype", None) == np.dtype(object):
        assert len(ours) == len(theirs), path
        for index, (left, right) in enumerate(zip(ours, theirs, strict=True)):
            assert_same(left, right, f"{path}[{index}]")
    elif theirs is None:
        assert ours is None, path
    else:
        assert np.asarray(ours).dtype == np.asarray(theirs).dtype, path
        assert np.array_equal(ours, theirs), f"{path}: {ours!r:.300} != {theirs!r:.300}"


def digest(value, into=None):
    into = into or hashlib.sha256()
    if isinstance(value, dict):
        digest([part for key in sorted(value) for part in (key, value[key])], into)
    elif isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object):
        for item in value:
            digest(item, into)
    else:
        into.update(b"none" if value is None else np.asarray(value).tobytes())
    return into.hexdigest()


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


ALL_GAMES = os.environ.get("ENVWIRE_ALL_GAMES") == "1"
