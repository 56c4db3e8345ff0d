"""Helpers that the constructors in `envwire.compat` share."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from envwire.atari.games import roms
from envwire.client.pool import Pool
from envwire.factory import make
from envwire.protocol import checks, limits
from envwire.protocol.errors import UsageTypeError


@contextlib.contextmanager
def adapted_pool(env: Any, options: dict[str, Any], **fixed: Any) -> Iterator[Pool]:
    """Make a pool for an adapter to wrap, and close the pool if the block raises.

    `options` are the user's keywords for `envwire.make`. `fixed` are the keywords that the adapter
    sets itself, which the user may not pass. When the block ends normally, the pool stays open.
    """
    fixed = {"autoreset_mode": "Disabled", "batch_size": None, "copy": True} | fixed
    for name in sorted(options.keys() & fixed.keys()):
        raise UsageTypeError(f"This adapter sets {name} itself. Leave it out, or use envwire.make.")
    with contextlib.ExitStack() as cleanup:
        yield cleanup.enter_context(make(env, **options, **fixed))
        cleanup.pop_all()


def game_ids() -> dict[str, str]:
    """Map each game's id as ALE and EnvPool spell it ("MsPacman-v5") to its name ("ms_pacman")."""
    return {
        "".join(map(str.capitalize, game.split("_"))) + "-v5": game for game in roms.bundled_roms()
    }


def renamed_keywords(what: str, given: dict[str, Any], ours: dict[str, str]) -> dict[str, Any]:
    """Rename another library's keywords to envwire's, by the mapping `ours`.

    A keyword that is not in the mapping is refused, with `what` as the argument's name in the
    error.
    """
    checks.keywords(what, given, ours)
    return {ours[name]: value for name, value in given.items()}


def with_seeded_actions(factory: Callable[[], Any], seed: int | None) -> Any:
    """Call `factory` to make an env, and seed the env's action space.

    Only `compat.sb3` uses this function. It lives here because workers unpickle it, and importing
    `compat.sb3` would load torch into each of them.
    """
    made = factory()
    if seed is not None:
        made.action_space.seed(seed)
    return made


def envs_per_worker_for(num_threads: Any, count: int) -> int | str:
    """Return the `envs_per_worker` that spreads `count` envs over about `num_threads` workers.

    As in EnvPool and ALE, 0 threads means one per core.
    """
    workers = checks.integer("num_threads", num_threads, 0, 2**31 - 1)
    return min(math.ceil(count / workers), limits.MAX_ENVS_PER_WORKER) if workers else "auto"
