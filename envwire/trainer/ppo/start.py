"""Creates a single-agent learner together with its collector process."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from envwire.protocol import checks
from envwire.trainer.ppo.learner import Learner
from envwire.trainer.ppo.overlap import OverlappingLearner
from envwire.trainer.ppo.rollout import DeviceFrameStack
from envwire.trainer.runs.plan import RunPlan


@contextlib.contextmanager
def start_ppo(plan: RunPlan) -> Iterator[tuple[Learner, str]]:
    """Yield a new learner, and the identity of its env. The collector stops when the block ends."""
    settings, options, depth = plan.settings, plan.pool_options(), 0
    if plan.factory.is_atari(plan.env):  # Transfer single frames, and stack them on the device.
        depth = checks.count("frame_stack", options.get("frame_stack", 4), 1, 64)
        options["frame_stack"] = 1
    seed = settings.seed + plan.ranks.rank * settings.num_envs
    with plan.factory.open_batches(
        plan.env,
        settings.num_envs,
        groups=settings.groups,
        seed=seed,
        record=plan.record,
        **options,
    ) as batches:
        zero_padded = batches.config.get("stack_padding") == "zero"
        stacking = DeviceFrameStack(depth, zero_padded) if depth else None
        kind = OverlappingLearner if settings.overlap else Learner
        yield kind(batches, plan, stacking), batches.config["identities"][0]
