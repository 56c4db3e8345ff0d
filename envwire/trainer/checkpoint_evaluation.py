"""Implements `envwire eval`: plays a checkpoint's agent alone, in a match, or over a suite."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from envwire.atari.games.suites import SUITES
from envwire.protocol import checks
from envwire.protocol.errors import UsageError
from envwire.system.extras import require
from envwire.trainer.evaluation.match import Match
from envwire.trainer.evaluation.settings import EvalSettings, refuse_options
from envwire.trainer.evaluation.single_agent import Evaluation, evaluate_policy
from envwire.trainer.evaluation.suite import Evaluator, SuiteEvaluation, evaluate_suite
from envwire.trainer.runs.checkpoint import FILE_NAME, read_checkpoint
from envwire.trainer.runs.env_factory import EnvFactory
from envwire.trainer.runs.resume import RESERVED_OPTIONS, saved_options, trusted_env
from envwire.trainer.selfplay.evaluation import evaluate_match, one_player_game
from envwire.trainer.selfplay.stored import is_self_play


def evaluate_checkpoint(
    factory: EnvFactory,
    path: Path,
    env: str | None,
    options: dict[str, Any],
    settings: EvalSettings,
    *,
    device: str = "auto",
    greedy: bool = False,
    against: str | None = None,
) -> Evaluation | Match:
    """Evaluate the agent in a training checkpoint.

    Args:
        factory: Makes the envs.
        path: A checkpoint, or the folder of a run.
        env: The env to play, by default the checkpoint's. The settings that an Atari id implies
            (such as no sticky actions for `Pong-v4`) override the checkpoint's options.
        options: Keywords for `make`. They override the id's settings and the checkpoint's options.
        settings: The number of games, the seed, and so on.
        device: Where the agent computes.
        greedy: Take the likeliest action instead of sampling.
        against: The opponent of a self-play agent: "random" (the default), "built-in" (an Atari
            game's computer player) or the path of another checkpoint.

    Returns:
        A `Match` if the agent played a multi-agent env, and otherwise an `Evaluation`.
    """
    require("train", "Playing a checkpoint", "torch")
    checkpoint = read_checkpoint(path)
    refuse_options("An evaluation", options, *RESERVED_OPTIONS)
    if env and not is_self_play(checkpoint):
        options = factory.settings_of_id(env, options) | options
    env = env or trusted_env(factory, checkpoint, "with --env")
    options = saved_options(checkpoint) | options
    if not is_self_play(checkpoint):
        if against is not None:
            raise UsageError(
                f"{str(checkpoint.path)!r} is no run of self-play. Leave out --against."
            )
        if factory.is_atari(env) != factory.is_atari(checkpoint.task.env):
            checkpoint.check_same("the env", checkpoint.task.env, env, "Name an env of its kind.")
    elif against is not None and against.casefold() in ("built-in", "builtin"):
        env = one_player_game(factory, env, options)
    else:
        return evaluate_match(factory, checkpoint, env, options, settings, device, greedy, against)

    from envwire.trainer.networks.policy import AgentPolicy
    from envwire.trainer.runs.hardware.devices import choose_device
    from envwire.trainer.selfplay.players import FirstSeatPolicy

    policy = FirstSeatPolicy if is_self_play(checkpoint) else AgentPolicy
    chosen, seed = choose_device(device), None if greedy else settings.seed
    return evaluate_policy(
        factory.make, lambda pool: policy(checkpoint, pool, chosen, seed), env, options, settings
    )


def evaluate_runs(
    factory: EnvFactory,
    path: Path,
    suite: str,
    options: dict[str, Any],
    settings: EvalSettings,
    **choices: Any,
) -> SuiteEvaluation:
    """Evaluate checkpoints over an Atari suite. `choices` go to `evaluate_checkpoint`.

    If `path` is one run, its agent plays every game. If it is a folder of runs, each agent plays
    the game that it was trained on. Runs of self-play are skipped.
    """

    def evaluator(run: Path) -> Evaluator:
        def play(game: str) -> Evaluation:
            result = evaluate_checkpoint(factory, run, game, options, settings, **choices)
            assert isinstance(result, Evaluation)
            return result

        return play

    path, evaluators = checks.path("The checkpoint", path), dict[str, list[Evaluator]]()
    is_folder = path.is_dir() and not (path / FILE_NAME).exists()
    for run in sorted(path.rglob(FILE_NAME)) if is_folder else [path]:
        if not is_self_play(checkpoint := read_checkpoint(run)):
            for game in [checkpoint.task.env] if is_folder else SUITES[suite]:
                evaluators.setdefault(game, []).append(evaluator(run))
    return evaluate_suite(suite, evaluators, settings)
