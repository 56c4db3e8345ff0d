"""Resolves self-play's settings, and creates its learner. Only `start_self_play` imports torch."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from envwire.protocol.errors import UsageError
from envwire.trainer.evaluation.settings import refuse_options
from envwire.trainer.runs.checkpoint import Checkpoint
from envwire.trainer.runs.env_factory import EnvFactory
from envwire.trainer.runs.resume import check_unchanged
from envwire.trainer.runs.settings import flag_of
from envwire.trainer.selfplay import stored
from envwire.trainer.selfplay.settings import (
    ATARI_OPPONENTS,
    BOARD_GAMES,
    FIXED_ON_RESUME,
    SelfPlaySettings,
    policies_for,
)

if TYPE_CHECKING:
    from envwire.trainer.runs.plan import RunPlan
    from envwire.trainer.selfplay.learner import SelfPlayLearner

# Keywords of `make_multi_agent` that self-play and its matches set themselves.
SEATING_OPTIONS = ("policies", "versions", "shuffle_seats")


def split_settings(
    factory: EnvFactory,
    wanted: bool,
    given: dict[str, Any],
    env: str | None,
    checkpoint: Checkpoint | None,
) -> tuple[SelfPlaySettings | None, dict[str, Any]]:
    """Split the user's settings, `given`, into `SelfPlaySettings` and a dict of the rest.

    `wanted` is the `--self-play` flag, which resuming a self-play checkpoint implies. For
    single-agent training, None takes the place of the `SelfPlaySettings`.
    """
    names = [each.name for each in dataclasses.fields(SelfPlaySettings)]
    for_self_play = {name: value for name, value in given.items() if name in names}
    others = {name: value for name, value in given.items() if name not in for_self_play}
    if checkpoint is not None and stored.is_self_play(checkpoint):
        saved = stored.from_checkpoint(checkpoint)[0]
        settings = dataclasses.replace(saved, **for_self_play)
        check_unchanged(checkpoint, FIXED_ON_RESUME, dataclasses.asdict(saved), for_self_play)
        return settings, others
    if wanted and checkpoint is not None:
        raise UsageError(
            f"{str(checkpoint.path)!r} is no run of self-play. Leave out --self-play, or start a "
            "new run."
        )
    if wanted:
        if env is not None and factory.is_multi_agent_atari(env):
            return SelfPlaySettings(**ATARI_OPPONENTS | for_self_play), others
        return SelfPlaySettings(**for_self_play), BOARD_GAMES | others
    if for_self_play:
        raise UsageError(
            f"{flag_of(next(iter(for_self_play)))} belongs to --self-play. Add that flag."
        )
    return None, others


@contextlib.contextmanager
def start_self_play(
    plan: RunPlan, self_play: SelfPlaySettings
) -> Iterator[tuple[SelfPlayLearner, str]]:
    """Yield a new learner, and the identity of its env. The pool closes when the block ends."""
    from envwire.trainer.selfplay.learner import SelfPlayLearner

    settings, options = plan.settings, plan.pool_options()
    if settings.algorithm != "ppo" or settings.overlap or settings.normalize_rewards:
        raise UsageError("Self-play takes no --algorithm, --overlap or --normalize-rewards.")
    if settings.rollout_steps < 2:
        raise UsageError("Self-play needs a --rollout-steps of at least 2.")
    refuse_options("Self-play", options, *SEATING_OPTIONS)
    seats = count_seats(plan.factory, plan.env, options)
    with plan.factory.make_multi_agent(
        plan.env,
        settings.num_envs,
        policies=policies_for(self_play, settings.num_envs, seats),
        groups=settings.groups,
        shuffle_seats=True,
        seed=settings.seed,
        record=plan.record,
        **options,
    ) as pool:
        learner = SelfPlayLearner(pool, settings, self_play, plan.device, plan.ranks)
        yield learner, pool.config["identities"][0]


def count_seats(factory: EnvFactory, env: str, options: dict[str, Any]) -> int:
    """Return the env's number of seats. If the name does not determine it, start one env to ask."""
    seats = factory.known_seats(env)
    if seats is None or any("players" in name for name in options):
        with factory.make_multi_agent(env, 1, **options) as pool:
            seats = pool.num_seats
    if seats < 2:
        raise UsageError(f"{env!r:.200} has one seat, so nobody to play. Leave out --self-play.")
    return seats
