"""Extracts single envs' observations and infos from a pool's batched results."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from envwire.client.pool import Pool
from envwire.client.stepping.results import ENVS_OWN, Info
from envwire.protocol import spaces


def observation_at(space: gymnasium.Space[Any], batch: Any, row: int) -> Any:
    """Return a copy of the observation in one row of a batch."""
    return spaces.join(space, (copy.deepcopy(leaf[row]) for leaf in spaces.split(space, batch)))


@contextlib.contextmanager
def unbatched_infos(pool: Pool) -> Iterator[None]:
    """Within the block, the pool passes on each env's own info dict without batching it.

    Gymnasium's batching changes the types of values, and cannot hold every key. `split_infos`
    merges the untouched dicts back in.
    """
    pool._output.keeps_infos_apart = True
    try:
        yield
    finally:
        pool._output.keeps_infos_apart = False


def split_infos(info: Info, count: int) -> list[Info]:
    """Split a batched info into one dict per env.

    In Gymnasium's batched format, `info["_key"]` is a mask of the envs that have `key`. Entries
    without such a mask, such as packed legal action ids, are left out.
    """
    infos: list[Info] = [{} for _ in range(count)]
    for key, batch in info.items():
        if (mask := info.get(f"_{key}")) is None:
            continue
        if isinstance(batch, dict):
            values = split_infos(batch, count)
        else:
            values = batch.tolist() if batch.ndim == 1 else list(np.array(batch))
        for each, value, present in zip(infos, values, mask.tolist(), strict=True):
            if present:
                each[key] = value
    for each, own in zip(infos, info.get(ENVS_OWN, ()), strict=False):
        each.update(own)
    return infos
