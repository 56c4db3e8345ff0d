"""What the adapters' makers share."""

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
    """Yield a pool to wrap, and close it if that fails. `fixed` are the adapter's own keywords."""
    fixed = {"autoreset_mode": "Disabled", "batch_size": None, "copy": True} | fixed
    for name in sorted(options.keys() & fixed.keys()):
        raise UsageTypeError(f"This adapter sets {name} itself. Leave it out, or use envwire.make.")
    with contextlib.ExitStack() as cleanup:
        yield cleanup.enter_context(make(env, **options, **fixed))
        cleanup.pop_all()


def game_ids() -> dict[str, str]:
    """Map ids as ALE and EnvPool spell them, such as MsPacman-v5, to the games."""
    return {
        "".join(map(str.capitalize, game.split("_"))) + "-v5": game for game in roms.bundled_roms()
    }


def renamed_keywords(what: str, given: dict[str, Any], ours: dict[str, str]) -> dict[str, Any]:
    """Rename another library's keywords to ours, and refuse those that have no match."""
    checks.keywords(what, given, ours)
    return {ours[name]: value for name, value in given.items()}


def with_seeded_actions(factory: Callable[[], Any], seed: int | None) -> Any:
    """Workers unpickle this, so its module must import no heavy library."""
    made = factory()
    if seed is not None:
        made.action_space.seed(seed)
    return made


def envs_per_worker_for(num_threads: Any, count: int) -> int | str:
    """Start a worker where EnvPool or ALE would start a thread."""
    workers = checks.integer("num_threads", num_threads, 0, 2**31 - 1)
    return min(math.ceil(count / workers), limits.MAX_ENVS_PER_WORKER) if workers else "auto"
