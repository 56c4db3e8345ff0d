"""Takes single envs' results out of a pool's batches."""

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
    """Return one row of a batch, in arrays of its own."""
    return spaces.join(space, (copy.deepcopy(leaf[row]) for leaf in spaces.split(space, batch)))


@contextlib.contextmanager
def unbatched_infos(pool: Pool) -> Iterator[None]:
    """Within the block, the pool passes on each env's own info dict without batching it."""
    pool._output.keeps_infos_apart = True
    try:
        yield
    finally:
        pool._output.keeps_infos_apart = False


def split_infos(info: Info, count: int) -> list[Info]:
    """Undo Gymnasium's batching. What has no mask, as packed ids have none, is left out."""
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
