"""`evaluate`: the mean score of any policy. `envwire.trainer.evaluation` does the work."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from envwire.env_specs import EnvName
from envwire.factory import make
from envwire.trainer.evaluation.settings import EvalSettings
from envwire.trainer.evaluation.single_agent import (
    Evaluation,
    Policy,
    check_policy,
    evaluate_policy,
    random_policy,
)

__all__ = ["Evaluation", "evaluate"]  # Users' pickles look for both here: see `envwire.moved`.


def evaluate(
    policy: Policy | None,
    env: EnvName | Sequence[EnvName],
    games: int = 30,
    *,
    num_envs: int | None = None,
    seed: int = 0,
    video: str | os.PathLike[str] | None = None,
    max_steps: int = 100_000,
    **options: Any,
) -> Evaluation:
    """Play `games` whole games in `make(env, num_envs, seed=seed, **options)`.

    `policy(obs, info)` returns one action per env; None plays at random. `info` also has `first`,
    set where an episode begins, and for discrete actions `legal_mask`. `video` shows one game.
    """
    if policy is not None:
        check_policy(policy)
    settings = EvalSettings(
        games=games, num_envs=num_envs, seed=seed, video=video, max_steps=max_steps
    )
    return evaluate_policy(
        make,
        lambda pool: random_policy(pool, seed) if policy is None else policy,
        env,
        options,
        settings,
    )
