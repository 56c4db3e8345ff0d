"""The rules that hold for one agent and in a match alike."""

from __future__ import annotations

import numpy as np

from envwire.protocol import spaces
from envwire.protocol.errors import WorkerError

_MAX_FAULTS_IN_A_ROW = 10


def game_quotas(games: int, envs: int) -> list[int]:
    """Share the games out beforehand: taking the first to finish would favour short ones."""
    return [len(range(env, games, envs)) for env in range(envs)]


def check_faults(faults: np.ndarray) -> None:
    """Give up on an evaluation. `faults` counts each env's games in a row that have faulted."""
    if faults.max() > _MAX_FAULTS_IN_A_ROW:
        raise WorkerError(
            f"Env {faults.argmax()} faulted in {faults.max()} games in a row, so its scores "
            "would never come. The warnings above say why.",
            envs=[int(faults.argmax())],
        )


def random_legal_actions(
    mask: np.ndarray, space: spaces.Space, random: np.random.Generator
) -> np.ndarray:
    """Pick evenly among the legal actions of each row of `mask`."""
    return np.asarray((random.random(mask.shape) + mask).argmax(1) + getattr(space, "start", 0))
