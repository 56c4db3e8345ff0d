"""The settings of one benchmark run, and the Atari settings that all contenders share."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from envwire.atari.games import roms
from envwire.protocol import checks, limits
from envwire.protocol.errors import UsageError, suggest

# All contenders play as the `machado` preset does: with these numbers, gray frames and the minimal
# action set, and without no-ops, FIRE on reset, reward clipping or a signal for lost lives.
FRAME_SKIP, MAX_EPISODE_FRAMES = 4, 108_000
LARGEST_POOL_FACTOR = 10  # The largest pool has this many times `wide_envs` envs.


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """The options of `envwire bench`, checked. They are saved with the results."""

    game: str
    more_games: tuple[str, ...] = ()
    all_games: bool = False  # Whether the section `games` plays all of ale-py's games.
    num_envs: int
    large_envs: int = 64
    envs_per_core: int = 8
    policy_ms: float = 2.0  # The policy's delay in the section `policy`.
    policy_s: float = 0.0  # Players sleep this long per batch. 0 except in the section `policy`.
    slices: int  # The number of timed slices for each contender.
    slice_s: float
    contenders: tuple[str, ...] = ()
    sections: tuple[str, ...] = ()
    tune: bool = True  # Whether to try several thread settings for each peer.
    sticky_p: float = 0.25

    def __post_init__(self) -> None:
        first, *more = dict.fromkeys(map(_game, (self.game, *self.more_games)))
        object.__setattr__(self, "game", first)
        object.__setattr__(self, "more_games", tuple(more))
        most = limits.MAX_ENVS_PER_POOL
        checks.integer("--num-envs", self.num_envs, 1, most)
        checks.integer("--large-envs", self.large_envs, 1, most // LARGEST_POOL_FACTOR)
        checks.integer("--envs-per-core", self.envs_per_core, 1, limits.MAX_ENVS_PER_WORKER)
        checks.number("--policy-ms", self.policy_ms, 0, 10_000)
        checks.integer("--slices", self.slices, 2, 1000)  # One slice would show no spread.
        checks.number("--slice-seconds", self.slice_s, 0.001, 60)

    @property
    def case_s(self) -> float:
        """The total time for which one contender is measured. Other durations scale with it."""
        return self.slices * self.slice_s

    @property
    def wide_envs(self) -> int:
        """A pool size that is large enough to make a call's fixed cost negligible."""
        return min(4 * self.large_envs, limits.MAX_ENVS_PER_POOL // LARGEST_POOL_FACTOR)

    def by_game(self) -> list[Settings]:
        """Return a copy of the settings for each game, with that game alone."""
        return [replace(self, game=game, more_games=()) for game in (self.game, *self.more_games)]

    def large(self) -> Settings:
        """Return a copy with `large_envs` as the number of envs."""
        return replace(self, num_envs=self.large_envs)


def _game(given: str) -> str:
    if (game := roms.game_name(given)) is None:
        raise UsageError(
            f"The benchmark needs one of ale-py's games, and {given!r:.80} is none."
            f"{suggest(given, roms.bundled_roms())} `envwire games` lists them."
        )
    return game


def parse_choices(flag: str, given: list[str] | None, known: Collection[str]) -> tuple[str, ...]:
    """Parse a flag that may be repeated or hold a comma-separated list of names from `known`.

    The result is in the order of `known`. Without the flag, it is all of `known`.
    """
    if not given:
        return tuple(known)
    words = " ".join(given).casefold().replace("_", "-").replace(",", " ").split() or [""]
    asked = {checks.choice(flag, word, known) for word in words}
    return tuple(name for name in known if name in asked)
