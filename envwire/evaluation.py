"""`evaluate`: the mean score of any policy. `envwire.trainer.evaluation` does the work."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from envwire.atari.games.suites import SUITES, suite_name
from envwire.client.pool import Pool
from envwire.client.preprocessing.presets import PRESETS
from envwire.env_specs import EnvName
from envwire.factory import make
from envwire.protocol.errors import UsageTypeError
from envwire.trainer.evaluation.settings import EvalSettings
from envwire.trainer.evaluation.single_agent import (
    Evaluation,
    Policy,
    check_policy,
    evaluate_policy,
    random_policy,
)
from envwire.trainer.evaluation.suite import Player, evaluate_suite
from envwire.workers.backends import names

__all__ = ["Evaluation", "evaluate"]  # Users' pickles look for both here: see `envwire.moved`.


Policies = Policy | Mapping[str, Policy | Sequence[Policy] | None] | None


def evaluate(
    policy: Policies,
    env: EnvName | Sequence[EnvName] | None = None,
    games: int = 30,
    *,
    suite: str | None = None,
    num_envs: int | None = None,
    seed: int = 0,
    video: str | os.PathLike[str] | None = None,
    max_steps: int = 100_000,
    **options: Any,
) -> Any:
    """Play `games` whole games in `make(env, num_envs, seed=seed, **options)`, for an `Evaluation`.

    `policy(obs, info)` returns one action per env; None plays at random. `info` also has `first`,
    set where an episode begins, and for discrete actions `legal_mask`. `video` shows one game.

    With a `suite` in place of `env`, each of its games is played so, for a `SuiteEvaluation`. Then
    `policy` may be a dict by game, of policies or of lists with one for each training run.
    """
    settings = EvalSettings(
        games=games, num_envs=num_envs, seed=seed, video=video, max_steps=max_steps
    )
    if (env is None) == (suite is None):
        raise UsageTypeError("Pass either an env, such as 'pong', or a suite, such as 'atari5'.")
    if suite is None:
        return _player(policy, options, settings)(env)
    suite = suite_name(suite)
    options = {"preset": suite} | options if suite in PRESETS else options
    by_game = policy if isinstance(policy, Mapping) else dict.fromkeys(SUITES[suite], policy)
    players = {
        names.resolve(game).name: [
            _player(run, options, settings)
            for run in (own if isinstance(own, list | tuple) else [own])
        ]
        for game, own in by_game.items()
    }
    return evaluate_suite(suite, players, settings)


def _player(policy: Any, options: dict[str, Any], settings: EvalSettings) -> Player:
    if policy is not None:
        check_policy(policy)

    def policy_for(pool: Pool) -> Policy:
        return random_policy(pool, settings.seed) if policy is None else policy

    return lambda env: evaluate_policy(make, policy_for, env, options, settings)
