"""Takes single envs' results out of a pool's batches."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np

from envwire.client.stepping.results import Info
from envwire.protocol import spaces


def observation_of(space: gymnasium.Space[Any], batch: Any, row: int) -> Any:
    """Return one row of a batch, in arrays of its own."""
    return spaces.join(space, (leaf[row].copy() for leaf in spaces.split(space, batch)))


def infos_of(info: Info, count: int) -> list[Info]:
    """Undo Gymnasium's batching. What has no mask, as packed ids have none, is left out."""
    infos: list[Info] = [{} for _ in range(count)]
    for key, batch in info.items():
        if (mask := info.get(f"_{key}")) is None:
            continue
        if isinstance(batch, dict):
            values = infos_of(batch, count)
        else:
            values = batch.tolist() if batch.ndim == 1 else list(np.array(batch))
        for each, value, present in zip(infos, values, mask.tolist(), strict=True):
            if present:
                each[key] = value
    return infos
