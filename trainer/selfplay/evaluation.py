"""A checkpoint of self-play in a match against random play or another checkpoint."""

from __future__ import annotations

from typing import Any

from envwire.protocol import checks
from envwire.trainer.evaluation.match import Match, match_policies, play_match, random_player
from envwire.trainer.evaluation.settings import MAX_DEFAULT_ENVS, EvalSettings
from envwire.trainer.runs.checkpoint import Checkpoint, read_checkpoint
from envwire.trainer.runs.env_factory import EnvFactory
from envwire.trainer.selfplay.start import SEATING_OPTIONS, count_seats


def evaluate_match(
    factory: EnvFactory,
    checkpoint: Checkpoint,
    env: str,
    options: dict[str, Any],
    settings: EvalSettings,
    *,
    device: str,
    greedy: bool,
    against: str | None,
) -> Match:
    """Play from each seat against "random", the default, or another checkpoint."""
    seed = checks.integer("seed", settings.seed, 0, 2**62)  # The rival samples with the next seed.
    options = settings.pool_options(options, *SEATING_OPTIONS)
    rival = None if against is None or against.casefold() == "random" else read_checkpoint(against)
    if rival is not None:
        remedy = "Name a checkpoint of self-play in the same game."
        rival.check_same("the env", rival.task.env, checkpoint.task.env, remedy)
    if factory.is_multi_agent_atari(env):
        options["reward_clip"] = False  # A game that is cut off counts with unclipped scores too.

    from envwire.trainer.runs.hardware.devices import choose_device
    from envwire.trainer.selfplay.players import AgentPlayer

    chosen, seats = choose_device(device), count_seats(factory, env, options)
    usual_envs = min(settings.games * seats, MAX_DEFAULT_ENVS)
    policies = match_policies(settings.num_envs or usual_envs, seats)
    with factory.make_multi_agent(
        env, len(policies), policies=policies, seed=seed, **options
    ) as pool:
        agent = AgentPlayer(checkpoint, pool, chosen, None if greedy else seed)
        other = (
            random_player(pool, seed)
            if rival is None
            else AgentPlayer(rival, pool, chosen, seed + 1)
        )
        with settings.open_video(fps=2 if pool.turn_based else 15) as video:
            watch = None if video is None else lambda: video.add(pool.render([0])[0])
            results = play_match(pool, (agent, other), settings.games, settings.max_steps, watch)
    return Match(against="random play" if rival is None else str(rival.path), seats=results)
