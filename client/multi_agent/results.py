"""The types that a multi-agent pool returns. All their arrays are the caller's to keep."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from envwire.client.state.type_aliases import ObsBatch


@dataclass(frozen=True, slots=True, kw_only=True)
class Game:
    """The result of a multi-agent game that was played to its end, in `AgentBatch.games`.

    Attributes:
        env: The env that played the game.
        policies: The policy in each seat.
        versions: The version of the policy in each seat.
        returns: The unclipped return of each seat.
        length: The number of steps that the env took.
        truncated: Whether the game was ended by a limit rather than by its rules.
    """

    env: int
    policies: tuple[int, ...]
    versions: tuple[int, ...]
    returns: tuple[float, ...]
    length: int
    truncated: bool


@dataclass(slots=True, kw_only=True, eq=False)
class AgentBatch:
    """The results of a multi-agent step or reset. Each array has one entry per row (agent).

    Attributes:
        rows: The index of each of these rows among all the pool's rows.
        obs: Observations, nested like the observation space. A seat that has left the game keeps
            its last observation.
        reward: What the seat earned in this step, **even if it was waiting**: the loser's -1 comes
            with the winner's move. Credit it to the seat's latest action.
        terminated: Set once, in the step in which the rules end the seat's game. Other seats may
            play on.
        truncated: Set once, in the step in which a limit, a swap or a fault ends the seat's game.
        first: Whether `obs` begins a game. Clear recurrent state here.
        acted: Whether this step played the row's action.
        acting: Whether the next step will play the row's action.
        alive: Whether the seat is in the game, acting or waiting. When no seat of an env is alive,
            its next step is a reset.
        legal_mask: bool, shaped `(rows, actions)`, and all true where not `acting`. None unless the
            action space is `Discrete`.
        seat: The row's seat in this game.
        version: The version of the row's policy, which is the same throughout a game.
        error_code: 0, or the `ErrorCode` of a fault. A fault truncates the seats that were alive.
        games: The games that this step finished. A game that a swap, a reset or a fault cuts short
            is never listed.
        infos: An info dict for each row that has one, keyed by the values of `rows`. It holds the
            env's own info, and the pool's entries: `illegal_action`, or Atari's `info_keys`.
    """

    rows: np.ndarray
    obs: ObsBatch
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    first: np.ndarray
    acted: np.ndarray
    acting: np.ndarray
    alive: np.ndarray
    legal_mask: np.ndarray | None
    seat: np.ndarray
    version: np.ndarray
    error_code: np.ndarray
    games: list[Game]
    infos: dict[int, dict[Any, Any]]


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Swap:
    """The result of `MultiAgentPool.swap`: the envs that it reset, before and after.

    A swap resets whole envs, so the rows may belong to any policy and any group.

    Attributes:
        envs: The envs that were reset.
        rows: All rows of those envs.
        final: Those rows before the reset. Seats whose game was cut short are `truncated`:
            bootstrap from `obs`. If a step was in flight, its `reward`, `terminated` and `games`
            are reported here and nowhere else.
        fresh: The same rows after the reset, with `first` set and no reward or end flag.
            Write them to your buffers and clear their recurrent state before you compute another
            action.
    """

    envs: np.ndarray
    rows: np.ndarray
    final: AgentBatch
    fresh: AgentBatch


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class AgentRollout:
    """The result of `MultiAgentPool.rollout` and `branch`.

    Attributes:
        last: All rows after each env's last step. `terminated` and `truncated` are set for the
            seats that ended in any of the steps.
        rewards: Each step's rewards, shaped `(steps, rows)`.
        steps: The number of steps that each env played.
        trajectory: What was asked for, by name, shaped `(steps, rows, ...)`. It is zero after an
            env's last step.
        states: For a branch, the handle of each env's final state. Otherwise None.
    """

    last: AgentBatch
    rewards: np.ndarray
    steps: np.ndarray
    trajectory: dict[str, Any]
    states: np.ndarray | None
