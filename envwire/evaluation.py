"""The public `evaluate` function. The implementation is in `envwire.trainer.evaluation`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, overload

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
from envwire.trainer.evaluation.suite import Evaluator, SuiteEvaluation, evaluate_suite
from envwire.workers.backends import names

__all__ = ["Evaluation", "evaluate"]  # Users' pickles import both from here: see `envwire.moved`.


Policies = Policy | Mapping[str, Policy | Sequence[Policy] | None] | None


@overload
def evaluate(
    policy: Policy | None, env: EnvName | Sequence[EnvName], games: int = 30, **options: Any
) -> Evaluation: ...
@overload
def evaluate(policy: Policies, *, suite: str, **options: Any) -> SuiteEvaluation: ...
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
) -> Evaluation | SuiteEvaluation:
    """Play whole games with a policy, and return its scores with confidence intervals.

    A game is a whole episode: in Atari it covers all lives, and its score is unclipped. Each env's
    number of games is fixed in advance, because taking the first games to finish would favour short
    ones. A game that a fault truncates is played again. Torch is not needed.

    Args:
        policy: Called as `policy(obs, info)` with the whole batch, and returns one action per env.
            `info` is the pool's info, plus `first` (bool per env: an episode begins) and, for
            `Discrete` actions, `legal_mask`. The next step overwrites these arrays. None plays at
            random. With `suite`, this may also be a dict from each game's name to its policy, or to
            a list of policies with one per training run.
        env: The env to play, as for `envwire.make`. Pass either `env` or `suite`.
        games: How many whole games to play. With `suite`, this is per Atari game and policy.
        suite: The name of a set of Atari games in `envwire.SUITES`.
        num_envs: How many envs play in parallel. By default `games`, but at most 16.
        seed: Seeds the envs, random play, and the bootstrap intervals of a suite.
        video: A `.mp4` or `.gif` file that receives the first game of env 0. This needs the `video`
            extra, and cannot be combined with `suite`.
        max_steps: A game is cut off after this many steps, and counts with its score so far.
        **options: Further keywords for `envwire.make`. `life_loss="restart"` and `"stop"` are
            played as `"ignore"`, since they would end games early.

    Returns:
        An `Evaluation` for an `env`, or a `SuiteEvaluation` for a `suite`.

    Raises:
        UsageError: An argument is invalid, or a game of the suite has no policy.
        WorkerError: An env has faulted in more than 10 games in a row.

    Example:
        ```python
        import envwire

        def policy(obs, info):
            return (obs[:, 2] + obs[:, 3] > 0).astype(int)

        result = envwire.evaluate(policy, "CartPole-v1", games=4)
        print(result.mean, result.interval)
        ```
    """
    settings = EvalSettings(
        games=games, num_envs=num_envs, seed=seed, video=video, max_steps=max_steps
    )
    if (env is None) == (suite is None):
        raise UsageTypeError("Pass either an env, such as 'pong', or a suite, such as 'atari5'.")
    if suite is None:
        return _evaluator(policy, options, settings)(env)
    suite = suite_name(suite)
    options = {"preset": suite} | options if suite in PRESETS else options
    by_game = policy if isinstance(policy, Mapping) else dict.fromkeys(SUITES[suite], policy)
    evaluators = {
        names.resolve(game).name: [
            _evaluator(run, options, settings)
            for run in (runs if isinstance(runs, list | tuple) else [runs])
        ]
        for game, runs in by_game.items()
    }
    return evaluate_suite(suite, evaluators, settings)


def _evaluator(policy: Any, options: dict[str, Any], settings: EvalSettings) -> Evaluator:
    """Check `policy`, and return a function that evaluates it in a given env."""
    if policy is not None:
        check_policy(policy)

    def policy_for(pool: Pool) -> Policy:
        return random_policy(pool, settings.seed) if policy is None else policy

    return lambda env: evaluate_policy(make, policy_for, env, options, settings)
