"""All that a learner starts from, once the flags, the defaults and a checkpoint are merged."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from envwire.trainer.runs.env_factory import EnvFactory
from envwire.trainer.runs.hardware.ranks import Ranks
from envwire.trainer.runs.settings import TrainSettings


@dataclass(frozen=True, slots=True)
class RunPlan:
    factory: EnvFactory
    env: str
    options: dict[str, Any]  # The user's keywords for `make`.
    settings: TrainSettings
    device: torch.device
    ranks: Ranks = field(default_factory=Ranks)

    def pool_options(self) -> dict[str, Any]:
        """Return a new dict of the options, with training's own default."""
        return {"envs_per_worker": "auto"} | self.options
