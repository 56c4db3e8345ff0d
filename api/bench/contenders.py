"""Who takes part, and the lineup that starts each of them once for a whole run."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from envwire.bench import figures, peers
from envwire.bench.limit import Limit
from envwire.bench.players import Contender, Player
from envwire.bench.settings import Settings
from envwire.bench.slices import interleave
from envwire.factory import make

Variants = dict[str, Callable[[], Contender]]  # Ways to start a contender, by their description.

# envwire's contenders, and how each differs from `make`'s defaults.
OURS: dict[str, dict[str, Any]] = {"envwire": {}, "envwire-auto": {"envs_per_worker": "auto"}}
_TRIAL_ROUNDS = 4


def envwire_player(settings: Settings, **options: Any) -> Player:
    """Start a pool on a private server. A shared one would treat its workers differently."""
    pool: Any = make(
        settings.game, settings.num_envs, seed=0, sticky_p=settings.sticky_p, **options
    )
    pool.reset()
    return Player(pool, int(pool.single_action_space.n), settings.num_envs)


def _plain(start: Callable[..., Contender], **options: Any) -> Callable[[Settings], Variants]:
    return lambda settings: {"": functools.partial(start, settings, **options)}


def _threaded(start: Callable[..., Contender], **options: Any) -> Callable[[Settings], Variants]:
    return lambda settings: {
        str(threads): functools.partial(start, settings, threads, **options)
        for threads in peers.thread_choices(settings)
    }


# Those that fork come first, before the others have started threads.
CONTENDERS: dict[str, Callable[[Settings], Variants]] = {
    "limit": _plain(Limit),
    "gymnasium": _plain(peers.gymnasium_async),
    "ale": _threaded(peers.ale),
    "ale-async": _threaded(peers.ale, halves=True),
    "envpool": _threaded(peers.envpool),
    "envpool-async": _threaded(peers.envpool, halves=True),
    **{name: _plain(envwire_player, **options) for name, options in OURS.items()},
}
PEERS = [name for name in CONTENDERS if name != "limit" and name not in OURS]


class Lineup:
    """Starts a contender when a section first asks for it, and closes them all at the end."""

    def __init__(self, settings: Settings, tell: Callable[[str], None]) -> None:
        self.settings, self.tell = settings, tell
        self.variants: dict[str, str] = {}  # The setting that each tuned contender plays with.
        self._started: dict[str, Contender] = {}

    def get(self, name: str) -> Contender:
        """Raises `peers.UnavailableError` for one that cannot take part."""
        if name not in self._started:
            self.tell(f"Starting {name}")
            variant, self._started[name] = self._fastest(CONTENDERS[name](self.settings))
            if variant:
                self.variants[name] = variant
        return self._started[name]

    def player(self, name: str) -> Player:
        contender = self.get(name)
        assert isinstance(contender, Player)
        return contender

    def close(self) -> None:
        with contextlib.ExitStack() as cleanup:
            while self._started:
                cleanup.callback(self._started.popitem()[1].close)

    def _fastest(self, variants: Variants) -> tuple[str, Contender]:
        """Hold a trial of its own: picking from the reported slices would reward luck."""
        started: dict[str, Contender] = {}
        try:
            for variant, start in variants.items():
                started[variant] = start()
            best = next(iter(started))
            if len(started) > 1:
                seconds = self.settings.slice_s / 3
                cases = {v: functools.partial(each.play, seconds) for v, each in started.items()}
                trial = interleave(cases, min(_TRIAL_ROUNDS, self.settings.slices))
                best = max(trial, key=lambda variant: figures.rate(trial[variant]).value)
            return best, started.pop(best)
        finally:
            for loser in started.values():
                loser.close()
