"""The settings of self-play. Each field is also a flag of `envwire train --self-play`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from envwire.trainer.settings import check_fields, setting


@dataclass(frozen=True, slots=True, kw_only=True)
class SelfPlaySettings:
    opponents: int = setting(16, "Past versions to keep; the oldest leaves.", 1, 1000)
    opponent_share: float = setting(
        0.5,
        "The share of envs with a past version; in the others the learner has every seat.",
        0,
        1,
    )
    opponent_slots: int = setting(2, "Past versions that play at one time.", 1, 64)
    opponent_sampling: str = setting(
        "win-rate",
        "uniform, or win-rate to prefer the versions that the learner loses to.",
        *("uniform", "win-rate"),
    )
    freeze_every: int = setting(10, "Updates between two new past versions.", 1, 10**9)
    swap_every: int = setting(2, "Updates between two draws of opponents.", 1, 10**9)
    swap_mode: str = setting(
        "episode-end",
        "episode-end lets games finish against the old opponent; now cuts them short.",
        *("episode-end", "now"),
    )

    def __post_init__(self) -> None:
        check_fields(self)


# These decide the policy layout, so a resumed run cannot change them.
FIXED = ("opponent_share", "opponent_slots")
# What differs from plain training in games without pixels.
BOARD_GAMES: dict[str, Any] = {
    "total_steps": 1_000_000,
    "num_envs": 128,
    "rollout_steps": 16,
    "hidden_size": 128,
}
# An update sees a small part of an Atari game.
ATARI_OPPONENTS: dict[str, Any] = {"freeze_every": 100}


def policies_for(settings: SelfPlaySettings, envs: int, seats: int) -> list[list[int]]:
    """Give the learner one seat against a past version in a share of the envs, and the others."""
    mixed = max(round(settings.opponent_share * envs), settings.opponent_share > 0)
    rivals = [1 + env % settings.opponent_slots if env < mixed else 0 for env in range(envs)]
    return [[0, *[rival] * (seats - 1)] for rival in rivals]
