"""The settings of an evaluation, for one agent or for a match."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from typing import Any

from envwire.protocol import checks, limits
from envwire.protocol.errors import UsageError
from envwire.trainer.evaluation.video import Video, checked_path

MAX_DEFAULT_ENVS = 16
_BOUNDS = {"games": (1, 10**7), "max_steps": (1, 2**62), "seed": (0, 2**63 - 1)}


@dataclass(frozen=True, slots=True, kw_only=True)
class EvalSettings:
    """Validated settings. Each field is described as an argument of `envwire.evaluate`."""

    games: int = 30  # In a match, this many are played from each seat.
    num_envs: int | None = None
    seed: int = 0
    video: str | os.PathLike[str] | None = None
    max_steps: int = 100_000

    def __post_init__(self) -> None:
        for name, bounds in _BOUNDS.items():
            object.__setattr__(self, name, checks.integer(name, getattr(self, name), *bounds))
        if self.num_envs is not None:
            checks.integer("num_envs", self.num_envs, 1, limits.MAX_ENVS_PER_POOL)

    def pool_options(self, options: dict[str, Any], *reserved: str) -> dict[str, Any]:
        """Return the keywords for `make`. Raises if the user's `options` set any of `reserved`."""
        refuse_options("An evaluation", options, *reserved)
        options = {"envs_per_worker": "auto"} | options
        if self.video is not None:
            checked_path(self.video)
            options["render_mode"] = "rgb_array"
        return options

    def open_video(self, fps: float) -> contextlib.AbstractContextManager[Video | None]:
        return contextlib.nullcontext() if self.video is None else Video(self.video, fps)


def refuse_options(what: str, options: dict[str, Any], *names: str) -> None:
    """Raise UsageError if the user's `options` have any of `names`, which the caller sets itself.

    `what` names the caller in the message, such as "Training".
    """
    for name in names:
        if name in options:
            raise UsageError(f"{what} sets {name} itself. Leave it out of the env's options.")
