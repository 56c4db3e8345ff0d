"""Who takes part, and the ways to start each of them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from envwire.bench.harness import peers
from envwire.bench.harness.bare_emulators import BareAle, BareConsole, EmulatorPerCore
from envwire.bench.harness.players import AsyncPlayer, Contender, Player
from envwire.bench.harness.settings import Settings
from envwire.factory import make

Start = Callable[[], Contender]
Variants = dict[str, Start]  # By their description. The first is the one to use without tuning.

# envwire's contenders that step all envs together, and how each differs from `make`'s defaults.
ENVWIRE_OPTIONS: dict[str, dict[str, Any]] = {
    "envwire": {},
    "envwire-auto": {"envs_per_worker": "auto"},
}


def envwire_player(settings: Settings, halves: bool = False, **options: Any) -> Player:
    """Start a pool, on a private server unless `address` is given."""
    count, batch = settings.num_envs, peers.batch_size(settings, halves)
    options = options if "env" in options else {"sticky_p": settings.sticky_p, **options}
    pool: Any = make(options.pop("env", settings.game), count, seed=0, batch_size=batch, **options)
    pool.reset()
    choices = pool.single_action_space.n
    if halves:  # Every other env, so that each worker has work while the policy has the rest.
        return AsyncPlayer(pool, choices, batch, settings, list(np.arange(count).reshape(-1, 2).T))
    return Player(pool, choices, batch, settings)


def _entry(
    start: Callable[..., Contender], needs: str = "", threaded: bool = False, **options: Any
) -> Callable[[Settings], Variants]:
    def variants(settings: Settings) -> Variants:
        """Raises `peers.UnavailableError` for a contender that cannot take part."""
        peers.batch_size(settings, options.get("halves", False))
        if needs:  # Before the fork, so that no start pays for a peer's import.
            peers.require(needs, settings)
        if not threaded:
            return {"": functools.partial(start, settings, **options)}
        return {
            kind: functools.partial(start, settings, threads, **options)
            for kind, threads in peers.thread_choices(settings).items()
        }

    return variants


CONTENDERS: dict[str, Callable[[Settings], Variants]] = {
    "limit": _entry(EmulatorPerCore, kind=BareAle),
    "emulator": _entry(EmulatorPerCore, kind=BareConsole),
    "gymnasium": _entry(peers.gymnasium_async, needs="cv2"),
    "ale": _entry(peers.ale, threaded=True),
    "ale-async": _entry(peers.ale, threaded=True, halves=True),
    "envpool": _entry(peers.envpool, needs="envpool", threaded=True),
    "envpool-async": _entry(peers.envpool, needs="envpool", threaded=True, halves=True),
    **{name: _entry(envwire_player, **options) for name, options in ENVWIRE_OPTIONS.items()},
    "envwire-async": _entry(envwire_player, halves=True, envs_per_worker="auto"),
}
LIMITS = ("limit", "emulator")
PEERS = [name for name in CONTENDERS if name not in LIMITS and not name.startswith("envwire")]
