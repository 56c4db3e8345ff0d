"""What a multi-agent pool returns. All arrays are the caller's to keep."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, slots=True, kw_only=True)
class Game:
    """A game that was played to its end. The tuples are by seat."""

    env: int
    policies: tuple[int, ...]
    versions: tuple[int, ...]
    returns: tuple[float, ...]  # Unclipped.
    length: int  # In steps of the env.
    truncated: bool  # A limit ended it, not its rules.


@dataclass(slots=True, kw_only=True, eq=False)
class AgentBatch:
    """One entry per row in each array."""

    rows: np.ndarray  # The pool's numbers of these rows.
    obs: Any  # Nested like the observation space. Where a seat ends, its last observation.
    reward: np.ndarray  # Earned in this step, whether the seat acted or waited.
    terminated: np.ndarray  # Both flags are set once, in the step that ends the seat's game.
    truncated: np.ndarray
    first: np.ndarray  # `obs` begins a game: clear recurrent state.
    acted: np.ndarray  # This step played the row's action.
    acting: np.ndarray  # The next step will.
    alive: np.ndarray  # Still in the game, acting or waiting.
    legal_mask: np.ndarray | None  # bool (rows, actions); all true where not acting.
    seat: np.ndarray
    version: np.ndarray  # Of the row's policy, throughout this game.
    error_code: np.ndarray
    games: list[Game]  # Finished by this step.
    infos: dict[int, dict[Any, Any]]  # By the pool's row, where the env has something to say.


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Swap:
    """The envs that a swap has reset, and all their rows, of any policy and group."""

    envs: np.ndarray
    rows: np.ndarray
    final: AgentBatch  # Before the reset, with the step that was in flight. Cut: `truncated`.
    fresh: AgentBatch  # After it.
