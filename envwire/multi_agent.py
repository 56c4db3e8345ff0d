"""`make_multi_agent` and `parallel_env`: pools of envs that have several seats."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from envwire.client.multi_agent.pool import MultiAgentPool
from envwire.client.multi_agent.seating import Seating
from envwire.factory import start_core
from envwire.protocol import checks
from envwire.protocol.errors import UsageTypeError
from envwire.system import extras

if TYPE_CHECKING:
    from envwire.compat.adapters.pettingzoo import ParallelView

SeatedEnv = str | Callable[..., Any]


def make_multi_agent(
    env: SeatedEnv | Sequence[SeatedEnv] | None = None,
    num_envs: int | None = None,
    *,
    policies: Any = None,
    groups: int = 1,
    shuffle_seats: bool = False,
    versions: Sequence[int] | None = None,
    rom_dir: str | os.PathLike[str] | None = None,
    **options: Any,
) -> MultiAgentPool:
    """Return a pool with one row per agent.

    `env` is a PettingZoo game, "weiss-sim", "mock" or a callable that returns a PettingZoo env.
    `policies` has a policy id for each seat: one list for all envs, or one per env. `options` are
    the other keywords of `make`. docs/multi-agent.md explains each argument.
    """
    _refuse(options, ("batch_size", "layout", "copy"), "make_multi_agent")
    if rom_dir is not None:
        options["auto_rom_install_path"] = os.path.abspath(checks.path("rom_dir", rom_dir))
    seating = Seating(policies, groups, shuffle_seats, versions)
    return MultiAgentPool(start_core(env, num_envs, seating, **options))


def parallel_env(env: SeatedEnv | None = None, **options: Any) -> ParallelView:
    """Return one multi-agent env in a worker, as a `pettingzoo.ParallelEnv`."""
    extras.require("pettingzoo", "parallel_env()", "pettingzoo")
    from envwire.compat.adapters.pettingzoo import ParallelView

    fixed = ("num_envs", "policies", "groups", "shuffle_seats", "versions", "autoreset_mode")
    _refuse(options, fixed, "parallel_env")
    return ParallelView(make_multi_agent(env, 1, autoreset_mode="Disabled", **options))


def _refuse(options: dict[str, Any], names: tuple[str, ...], caller: str) -> None:
    for name in options.keys() & names:
        raise UsageTypeError(f"{caller}() has no option {name!r}. Leave it out.")
