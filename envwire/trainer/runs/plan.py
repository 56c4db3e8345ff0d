"""The resolved configuration of a training run."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from envwire.trainer.runs.env_factory import EnvFactory
from envwire.trainer.runs.hardware.ranks import Ranks
from envwire.trainer.runs.settings import TrainSettings


@dataclass(frozen=True, slots=True)
class RunPlan:
    """What a learner starts from, after the flags, the defaults and any checkpoint are merged."""

    factory: EnvFactory
    env: str
    options: dict[str, Any]  # The user's keywords for `make`.
    settings: TrainSettings
    device: torch.device
    ranks: Ranks = field(default_factory=Ranks)
    record: Path | None = None  # The new file to which this rank's envs are recorded.

    def pool_options(self) -> dict[str, Any]:
        """Return a copy of `options`, with `envs_per_worker="auto"` as the default."""
        return {"envs_per_worker": "auto"} | self.options
