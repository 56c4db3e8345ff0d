"""The benchmark's contenders by name, and the functions that start them."""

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

Start = Callable[[], Contender]  # Starts a contender.
# The ways to start one contender, keyed by a description such as "num_threads=cores". Tuning times
# them all and keeps the fastest. Without tuning, the first is used.
Variants = dict[str, Start]

# envwire's synchronous contenders, each with its keywords for `make`.
ENVWIRE_OPTIONS: dict[str, dict[str, Any]] = {
    "envwire": {},
    "envwire-auto": {"envs_per_worker": "auto"},
}


def envwire_player(settings: Settings, halves: bool = False, **options: Any) -> Player:
    """Start an envwire pool, and return a player for it.

    `options` are keywords for `make`. An `env` option is played in place of `settings.game`. With
    `halves`, the two halves of the pool step alternately.
    """
    count, batch = settings.num_envs, peers.batch_size(settings, halves)
    options = options if "env" in options else {"sticky_p": settings.sticky_p, **options}
    pool: Any = make(options.pop("env", settings.game), count, seed=0, batch_size=batch, **options)
    pool.reset()
    choices = pool.single_action_space
    if halves:  # Split into even and odd envs, so that every worker has work in either half.
        return AsyncPlayer(pool, choices, batch, settings, list(np.arange(count).reshape(-1, 2).T))
    return Player(pool, choices, batch, settings)


def _entry(
    start: Callable[..., Contender], needs: str = "", threaded: bool = False, **options: Any
) -> Callable[[Settings], Variants]:
    """Build an entry of `CONTENDERS`: a function from the settings to the contender's variants.

    `needs` names a module that must be importable. A `threaded` contender has one variant for each
    thread setting.
    """

    def variants(settings: Settings) -> Variants:
        """Return the variants, or raise `peers.UnavailableError` if the contender cannot run."""
        peers.batch_size(settings, options.get("halves", False))
        # Each contender runs in a fork of this process. Importing its library here keeps the import
        # out of the measured start-up time.
        if needs:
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
# The bare emulators, which are upper bounds for a pool: "limit" is ALE, and "emulator" the console.
LIMITS = ("limit", "emulator")
PEERS = [name for name in CONTENDERS if name not in LIMITS and not name.startswith("envwire")]
