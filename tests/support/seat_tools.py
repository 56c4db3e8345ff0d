"""What the tests of multi-agent pools share."""

import contextlib
import dataclasses

import numpy as np
import pytest

from envwire.multi_agent import make_multi_agent
from envwire.protocol import spaces

ENV, GAME, STEPS, SEAT, ACTION = range(5)  # The mock's observation.


@pytest.fixture
def seated(ipc):
    """`make_multi_agent` on the warm daemon, with few workers, closed after the test."""
    usual = {"address": ipc, "envs_per_worker": 64, "seed": 0}
    with contextlib.ExitStack() as pools:
        yield lambda *args, **kwargs: pools.enter_context(make_multi_agent(*args, **usual | kwargs))


def legal_actions(batch, random):
    return (random.random(batch.legal_mask.shape) * batch.legal_mask).argmax(axis=1)


def plain(pool, batch, at=slice(None)):
    """Return a batch's arrays, or some of their rows, as data that `==` compares."""
    arrays = {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    arrays |= dict(enumerate(spaces.split(pool.single_observation_space, arrays.pop("obs"))))
    return {k: v[at].tobytes() for k, v in arrays.items() if isinstance(v, np.ndarray)}


def play(pool, batch, steps, seed=0):
    """Play legal actions from `batch` on. Return all that was seen, and the last batch."""
    random, seen = np.random.default_rng(seed), []
    for _ in range(steps):
        batch = pool.step(legal_actions(batch, random))
        seen.append((plain(pool, batch), batch.games))
    return seen, batch
