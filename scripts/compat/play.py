"""Helpers for the checks: seeded random play, and running an `envwire` command."""

import contextlib
import io
import runpy
import sys
from unittest import mock

import numpy as np


def random_actions(pool, steps):
    space, random = pool.single_action_space, np.random.default_rng(0)
    if hasattr(space, "n"):
        return random.integers(space.n, size=(steps, pool.num_envs))
    shape = (steps, pool.num_envs, *space.shape)
    return random.uniform(space.low, space.high, shape).astype(space.dtype)


def play(pool, steps):
    return [pool.step(actions) for actions in random_actions(pool, steps)]


def play_multi_agent(pool, batch, steps):
    """Play random legal moves, starting at `batch`. Return `batch` and all later batches."""
    batches, random = [batch], np.random.default_rng(0)
    for _ in range(steps):
        legal = batches[-1].legal_mask
        batches.append(pool.step((random.uniform(1, 2, legal.shape) * legal).argmax(axis=1)))
    return batches


def command(*words):
    """Return the output of `envwire WORDS`. It runs in this process, so torch is imported once."""
    with (
        mock.patch.object(sys, "argv", ["envwire", *map(str, words)]),
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.redirect_stderr(io.StringIO()) as errors,
    ):
        try:
            runpy.run_module("envwire", run_name="__main__")
        except SystemExit as end:
            if end.code:
                raise RuntimeError(f"{sys.argv} failed: {errors.getvalue()}") from None
    return output.getvalue()
