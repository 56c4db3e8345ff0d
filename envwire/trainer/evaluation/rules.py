"""Helpers that single-agent evaluation and matches share."""

from __future__ import annotations

import numpy as np

from envwire.protocol import spaces
from envwire.protocol.errors import WorkerError

_MAX_FAULTS_IN_A_ROW = 10


def game_quotas(games: int, envs: int) -> list[int]:
    """Return how many games each env must play.

    The numbers are fixed in advance, because taking the first games to finish favours short ones.
    """
    return [len(range(env, games, envs)) for env in range(envs)]


def check_faults(faults: np.ndarray) -> None:
    """Raise if an env keeps faulting. `faults` counts each env's consecutive faulted games."""
    if faults.max() > _MAX_FAULTS_IN_A_ROW:
        raise WorkerError(
            f"Env {faults.argmax()} faulted in {faults.max()} games in a row, so its scores "
            "would never come. The warnings above say why.",
            envs=[int(faults.argmax())],
        )


def random_legal_actions(
    mask: np.ndarray, space: spaces.Space, random: np.random.Generator
) -> np.ndarray:
    """Pick uniformly among the legal actions of each row of `mask`."""
    return np.asarray((random.random(mask.shape) + mask).argmax(1) + getattr(space, "start", 0))
