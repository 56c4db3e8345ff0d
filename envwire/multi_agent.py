"""`make_multi_agent` and `parallel_env`, which make pools of multi-agent envs."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from envwire.client.multi_agent.pool import MultiAgentPool
from envwire.client.multi_agent.seating import Seating
from envwire.factory import start_core
from envwire.protocol import checks
from envwire.protocol.errors import UsageTypeError
from envwire.system import extras

if TYPE_CHECKING:
    from envwire.compat.adapters.pettingzoo import ParallelView

MultiAgentEnvName = str | Callable[..., Any]


def make_multi_agent(
    env: MultiAgentEnvName | Sequence[MultiAgentEnvName] | None = None,
    num_envs: int | None = None,
    *,
    policies: Sequence[int] | Sequence[Sequence[int]] | np.ndarray | None = None,
    groups: int = 1,
    shuffle_seats: bool = False,
    versions: Sequence[int] | None = None,
    rom_dir: str | os.PathLike[str] | None = None,
    **options: Any,
) -> MultiAgentPool:
    """Start a pool of multi-agent envs, whose batches have one row per agent.

    Args:
        env: A PettingZoo game, `"weiss-sim"`, `"mock"`, or a callable that returns a PettingZoo
            env; or a list with one of these per env. See docs/multi-agent.md#games.
        num_envs: The number of envs. By default 1, or the length of the list.
        policies: The policy id of each seat: one list for all envs, or one list per env. Ids start
            at 0, the learner, and have no gaps. By default all seats have policy 0.
        groups: The number of groups of envs that can step separately, so that one group steps while
            you compute another's actions. Env `e` is in group `e % groups`.
        shuffle_seats: Whether agents change seats between games. With n seats, each agent has each
            seat once in every n games of its env.
        versions: Each policy's first version: a number of your choice, from 0. By default 0.
        rom_dir: A folder in which to look for Atari ROMs, instead of ale-py's.
        **options: The keywords of `make`, except `batch_size`, `layout`, `copy`, `episode_flags`
            and `autoreset_mode="SameStep"`. Other keywords go to the game. `max_episode_steps`
            limits the steps of weiss-sim, and of PettingZoo's games other than Atari.

    Returns:
        The running pool. Call its `reset` before the first step.

    Raises:
        UsageError: An argument is invalid, `policies` does not fill the env's seats, or the env has
            a single agent.
        ConnectError: A daemon cannot be reached.
        WorkerError: An env raised, or a worker died, while the envs were being made.

    Examples:
        >>> import envwire
        >>> with envwire.make_multi_agent("mock", 4, seats=2, policies=[0, 1]) as pool:
        ...     batch = pool.reset(seed=0)
        ...     learner, opponent = pool.lineup.slices[0]
        >>> batch.rows[learner], batch.rows[opponent]
        (array([0, 1, 2, 3]), array([4, 5, 6, 7]))
    """
    _refuse(options, ("batch_size", "layout", "copy", "episode_flags"), "make_multi_agent")
    if rom_dir is not None:
        options["auto_rom_install_path"] = os.path.abspath(checks.path("rom_dir", rom_dir))
    seating = Seating(policies, groups, shuffle_seats, versions)
    return MultiAgentPool(start_core(env, num_envs, seating, **options))


def parallel_env(env: MultiAgentEnvName | None = None, **options: Any) -> ParallelView:
    """Start one multi-agent env in a worker, behind PettingZoo's parallel interface.

    Args:
        env: As for `make_multi_agent`, but not a list.
        **options: The keywords of `make_multi_agent`, except `num_envs`, `policies`, `groups`,
            `shuffle_seats`, `versions` and `autoreset_mode`.

    Returns:
        A `pettingzoo.ParallelEnv`. In a turn-based game, only the agent named by
        `infos[agent]["active_agent"]` needs an action, and `infos` also hold each agent's
        `"action_mask"`.

    Raises:
        UsageError: As for `make_multi_agent`.

    Examples:
        >>> import envwire
        >>> env = envwire.parallel_env("mock", seats=2)
        >>> obs, infos = env.reset(seed=0)
        >>> len(env.agents)
        2
        >>> env.close()
    """
    extras.require("pettingzoo", "parallel_env()", "pettingzoo")
    from envwire.compat.adapters.pettingzoo import ParallelView

    fixed = ("num_envs", "policies", "groups", "shuffle_seats", "versions", "autoreset_mode")
    _refuse(options, fixed, "parallel_env")
    return ParallelView(make_multi_agent(env, 1, autoreset_mode="Disabled", **options))


def _refuse(options: dict[str, Any], names: tuple[str, ...], caller: str) -> None:
    for name in options.keys() & names:
        raise UsageTypeError(f"{caller}() has no option {name!r}. Leave it out.")
