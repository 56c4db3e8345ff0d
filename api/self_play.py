"""Joins multi-agent pools to the trainer, for `envwire train --self-play` and its evaluation."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from envwire.evaluation import refuse_options
from envwire.multi_agent import make_multi_agent
from envwire.protocol import checks, limits
from envwire.protocol.errors import UsageError
from envwire.protocol.messages import ATARI_SEATS
from envwire.trainer.evaluation.video import Video, checked_path
from envwire.trainer.runs.checkpoint import Checkpoint, read_checkpoint
from envwire.trainer.runs.settings import TrainSettings, flag_of
from envwire.trainer.selfplay import stored
from envwire.trainer.selfplay.match import Match, match_policies, play_match, random_player
from envwire.trainer.selfplay.settings import (
    ATARI_OPPONENTS,
    BOARD_GAMES,
    FIXED,
    SelfPlaySettings,
    policies_for,
)
from envwire.workers.backends import seat_names

if TYPE_CHECKING:
    from envwire.trainer.runs.devices import Device
    from envwire.trainer.runs.ranks import Ranks
    from envwire.trainer.selfplay.learner import SelfPlayLearner

_OURS = ("policies", "versions", "shuffle_seats")
_MATCH_ENVS = 16


def split_settings(
    wanted: bool, given: dict[str, Any], env: str | None, checkpoint: Checkpoint | None
) -> tuple[SelfPlaySettings | None, dict[str, Any]]:
    """Return the settings of self-play, None in plain training, and the other `given` ones."""
    names = [each.name for each in dataclasses.fields(SelfPlaySettings)]
    own = {name: value for name, value in given.items() if name in names}
    others = {name: value for name, value in given.items() if name not in own}
    if checkpoint is not None and stored.is_self_play(checkpoint):
        saved = stored.from_checkpoint(checkpoint)[0]
        settings = dataclasses.replace(saved, **own)
        for name in FIXED:
            values = getattr(saved, name), getattr(settings, name)
            checkpoint.check_same(flag_of(name), *values, "Leave it out, or start a new run.")
        return settings, others
    if wanted and checkpoint is not None:
        raise UsageError(
            f"{str(checkpoint.path)!r} is no run of self-play. Leave out --self-play, or start a "
            "new run."
        )
    if wanted:
        atari = env is not None and is_atari(env)
        defaults = ({}, ATARI_OPPONENTS) if atari else (BOARD_GAMES, {})
        return SelfPlaySettings(**defaults[1] | own), defaults[0] | others
    if own:
        raise UsageError(f"{flag_of(next(iter(own)))} belongs to --self-play. Add that flag.")
    return None, others


def is_atari(env: str) -> bool:
    spec = seat_names.game(env)
    return spec is not None and spec.kind == ATARI_SEATS


def full_name(env: str) -> str:
    """Return the spelling that means the multi-agent game everywhere: pong_v3 for pong."""
    spec = seat_names.game(env)
    return env if spec is None else spec.name


@contextlib.contextmanager
def started(
    env: str,
    options: dict[str, Any],
    settings: TrainSettings,
    device: Device,
    ranks: Ranks,
    self_play: SelfPlaySettings,
) -> Iterator[tuple[SelfPlayLearner, str]]:
    """Yield a new learner with a pool of its own, and the env's identity."""
    from envwire.trainer.selfplay.learner import SelfPlayLearner

    if ranks.size > 1:
        raise UsageError("Self-play runs in one process. Start it without torchrun.")
    if settings.rollout_steps < 2:
        raise UsageError("Self-play needs a --rollout-steps of at least 2.")
    refuse_options("Self-play", options, *_OURS)
    options = {"envs_per_worker": "auto"} | options
    with make_multi_agent(
        env,
        settings.num_envs,
        policies=policies_for(self_play, settings.num_envs, _count_seats(env, options)),
        groups=settings.groups,
        shuffle_seats=True,
        seed=settings.seed,
        **options,
    ) as pool:
        yield SelfPlayLearner(pool, settings, self_play, device), pool.config["identities"][0]


def evaluate_match(
    checkpoint: Checkpoint,
    against: str | None,
    env: str,
    options: dict[str, Any],
    *,
    device: str,
    greedy: bool,
    seed: int,
    games: int,
    num_envs: int | None,
    video: Path | None,
    max_steps: int,
) -> Match:
    """Play `games` from each seat against "random", the default, or another checkpoint."""
    games = checks.integer("games", games, 1, 10**7)
    max_steps = checks.integer("max_steps", max_steps, 1, 2**62)
    seed = checks.integer("seed", seed, 0, 2**62)
    if num_envs is not None:
        checks.integer("num_envs", num_envs, 1, limits.MAX_ENVS_PER_POOL)
    refuse_options("An evaluation", options, *_OURS)
    rival = None if against is None or against.casefold() == "random" else read_checkpoint(against)
    if rival is not None:
        remedy = "Name a checkpoint of self-play in the same game."
        rival.check_same("the env", rival.task.env, checkpoint.task.env, remedy)
    options = {"envs_per_worker": "auto"} | options
    if is_atari(env):  # A game that is cut off counts with its unclipped scores too.
        options["reward_clip"] = False
    if video is not None:
        checked_path(video)
        options["render_mode"] = "rgb_array"

    from envwire.trainer.runs.devices import choose_device
    from envwire.trainer.selfplay.players import AgentPlayer

    chosen, seats = choose_device(device), _count_seats(env, options)
    policies = match_policies(num_envs or min(games * seats, _MATCH_ENVS), seats)
    with contextlib.ExitStack() as cleanup:
        pool = make_multi_agent(env, len(policies), policies=policies, seed=seed, **options)
        cleanup.enter_context(pool)
        agent = AgentPlayer(checkpoint, pool, chosen, None if greedy else seed)
        other = (
            random_player(pool, seed)
            if rival is None
            else AgentPlayer(rival, pool, chosen, seed + 1)
        )
        fps = 2 if pool.turn_based else 15
        film = None if video is None else cleanup.enter_context(Video(video, fps))
        watch = None if film is None else lambda: film.add(pool.render([0])[0])
        results = play_match(pool, (agent, other), games, max_steps, watch)
    return Match(against="random play" if rival is None else str(rival.path), seats=results)


def _count_seats(env: str, options: dict[str, Any]) -> int:
    """The layout needs this before the pool exists."""
    seats = seat_names.known_seats(env)
    if seats is None or any("players" in name for name in options):
        with make_multi_agent(env, 1, **options) as pool:
            seats = pool.num_seats
    if seats < 2:
        raise UsageError(f"{env!r:.200} has one seat, so nobody to play. Leave out --self-play.")
    return seats
