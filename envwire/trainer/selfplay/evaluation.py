"""Evaluates a self-play agent against random play, a checkpoint, or an Atari game's own AI."""

from __future__ import annotations

from typing import Any

from envwire.client.preprocessing import presets
from envwire.protocol import checks
from envwire.protocol.errors import UsageError
from envwire.trainer.evaluation.match import Match, match_policies, play_match, random_player
from envwire.trainer.evaluation.settings import MAX_DEFAULT_ENVS, EvalSettings
from envwire.trainer.runs.checkpoint import Checkpoint, read_checkpoint
from envwire.trainer.runs.env_factory import EnvFactory
from envwire.trainer.runs.resume import options_to_save
from envwire.trainer.selfplay.start import SEATING_OPTIONS, count_seats

# The two-player Atari games whose one-player mode has the computer play the second seat.
_WITH_BUILT_IN_OPPONENT = (
    *("boxing", "double_dunk", "ice_hockey", "othello", "pong", "surround", "tennis"),
    "video_checkers",
)


def evaluate_match(
    factory: EnvFactory,
    checkpoint: Checkpoint,
    env: str,
    options: dict[str, Any],
    settings: EvalSettings,
    device: str,
    greedy: bool,
    against: str | None,
) -> Match:
    """Play from each seat. `against` is another checkpoint's path, or "random" (also if None)."""
    seed = checks.integer("seed", settings.seed, 0, 2**62)  # The opponent samples with seed + 1.
    options = settings.pool_options(options, *SEATING_OPTIONS)
    is_random = against is None or against.casefold() == "random"
    opponent = None if is_random else read_checkpoint(str(against))
    if opponent is not None:
        remedy = "Name a checkpoint of self-play in the same game."
        opponent.check_same("the env", opponent.task.env, checkpoint.task.env, remedy)
    if factory.is_multi_agent_atari(env):
        # The score of a game that is cut off is the sum of its rewards, so they must be unclipped.
        options["reward_clip"] = False

    from envwire.trainer.runs.hardware.devices import choose_device
    from envwire.trainer.selfplay.players import AgentPlayer

    chosen, seats = choose_device(device), count_seats(factory, env, options)
    default_envs = min(settings.games * seats, MAX_DEFAULT_ENVS)
    policies = match_policies(settings.num_envs or default_envs, seats)
    with factory.make_multi_agent(
        env, len(policies), policies=policies, seed=seed, **options
    ) as pool:
        agent = AgentPlayer(checkpoint, pool, chosen, None if greedy else seed)
        if opponent is None:
            other = random_player(pool, seed)
        else:
            other = AgentPlayer(opponent, pool, chosen, seed + 1)
        with settings.open_video(fps=2 if pool.turn_based else 15) as video:
            watch = None if video is None else lambda: video.add(pool.render([0])[0])
            results = play_match(pool, (agent, other), settings.games, settings.max_steps, watch)
    return Match(against="random play" if opponent is None else str(opponent.path), seats=results)


def one_player_game(factory: EnvFactory, env: str, options: dict[str, Any]) -> str:
    """Return the single-agent Atari env in which the computer plays the second seat of `env`.

    Raises UsageError if there is none, or if `options` choose a variant of the two-player game.
    """
    game = factory.multi_agent_name(env).rpartition("_v")[0]
    if not (factory.is_multi_agent_atari(env) and game in _WITH_BUILT_IN_OPPONENT):
        raise UsageError(
            f"{env!r:.200} has no built-in opponent; {', '.join(_WITH_BUILT_IN_OPPONENT)} do. "
            "Play --against random or another run."
        )
    if variant := options_to_save(options).keys() - {*presets.FIELDS, "preset", "render_mode"}:
        raise UsageError(
            f"The built-in opponent plays only the standard game, which has no option "
            f"{min(variant)!r:.80}. Play --against random or another run."
        )
    return game
