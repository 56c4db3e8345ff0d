"""The settings of self-play. Each field is also a flag of `envwire train --self-play`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from envwire.trainer.runs.settings import check_fields, setting


@dataclass(frozen=True, slots=True, kw_only=True)
class SelfPlaySettings:
    opponents: int = setting(16, "How many of the newest past versions to keep.", 1, 1000)
    opponent_share: float = setting(
        0.9,
        "The share of envs with a past version; in the others the learner has every seat.",
        0,
        1,
    )
    opponent_slots: int = setting(4, "Past versions that play at one time.", 1, 64)
    opponent_sampling: str = setting(
        "uniform",
        "uniform, or win-rate to prefer the versions that the learner loses to.",
        *("uniform", "win-rate"),
    )
    freeze_every: int = setting(20, "Updates between two new past versions.", 1, 10**9)
    swap_every: int = setting(2, "Updates between two draws of opponents.", 1, 10**9)
    swap_mode: str = setting(
        "episode-end",
        "episode-end lets games finish against the old opponent; now cuts them short.",
        *("episode-end", "now"),
    )

    def __post_init__(self) -> None:
        check_fields(self)


# These determine which rows each policy has, so a resumed run cannot change them.
FIXED_ON_RESUME = ("opponent_share", "opponent_slots")
# The defaults of `TrainSettings` for self-play in all games but Atari's. Tuned on Connect Four.
BOARD_GAMES: dict[str, Any] = {
    "total_steps": 600_000,
    "num_envs": 128,
    "rollout_steps": 16,
    "minibatches": 8,
    "learning_rate": 2e-3,
    "gamma": 0.95,
    # With a lower weight, the agent learns only a few sequences of moves, and fails when an
    # opponent deviates from them.
    "entropy_weight": 0.05,
    "hidden_size": 256,
}
# The defaults of `SelfPlaySettings` for Atari. Versions are frozen less often, since an update
# covers only a small part of a game. Fewer past versions play at one time, since each costs a
# forward pass through its own CNN.
ATARI_OPPONENTS: dict[str, Any] = {"opponent_share": 0.5, "opponent_slots": 2, "freeze_every": 100}


def policies_for(settings: SelfPlaySettings, envs: int, seats: int) -> list[list[int]]:
    """Return the `policies` for `make_multi_agent`, in which 0 is the learner.

    In `opponent_share` of the envs, the learner has one seat and an opponent slot has the rest. In
    the other envs the learner has every seat.
    """
    mixed = max(round(settings.opponent_share * envs), settings.opponent_share > 0)
    opponents = [1 + env % settings.opponent_slots if env < mixed else 0 for env in range(envs)]
    return [[0, *[opponent] * (seats - 1)] for opponent in opponents]
