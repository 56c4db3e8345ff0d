"""What one run measures, and the game settings that all contenders share."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from envwire.atari.games import roms
from envwire.protocol import checks, limits
from envwire.protocol.errors import UsageError, suggest

# The `machado` preset. It also means gray frames and the minimal action set, and no no-ops, fire on
# reset, reward clipping or life-loss signal.
FRAME_SKIP, FRAME_STACK, SIDE, MAX_EPISODE_FRAMES = 4, 4, 84, 108_000
LARGEST_POOL_FACTOR = 10  # How much larger than `wide_envs` the largest pool is.


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    game: str
    more_games: tuple[str, ...] = ()
    all_games: bool = False  # For the section `games`.
    num_envs: int
    large_envs: int = 64
    envs_per_core: int = 8
    policy_ms: float = 2.0  # For the section that has a policy.
    policy_s: float = 0.0  # What players wait for each batch of actions.
    slices: int
    slice_s: float
    contenders: tuple[str, ...] = ()
    sections: tuple[str, ...] = ()
    tune: bool = True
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
        """How long one contender is timed. The other sections scale their work by it too."""
        return self.slices * self.slice_s

    @property
    def wide_envs(self) -> int:
        """For the sections in which a call's fixed cost should count for little."""
        return min(4 * self.large_envs, limits.MAX_ENVS_PER_POOL // LARGEST_POOL_FACTOR)

    def by_game(self) -> list[Settings]:
        return [replace(self, game=game, more_games=()) for game in (self.game, *self.more_games)]

    def large(self) -> Settings:
        return replace(self, num_envs=self.large_envs)


def _game(given: str) -> str:
    if (game := roms.game_name(given)) is None:
        raise UsageError(
            f"The benchmark needs one of ale-py's games, and {given!r:.80} is none."
            f"{suggest(given, roms.bundled_roms())} `envwire games` lists them."
        )
    return game


def parse_choices(flag: str, given: list[str] | None, known: Collection[str]) -> tuple[str, ...]:
    """Read a flag that may be repeated or hold a list. The result is in the order of `known`."""
    if not given:
        return tuple(known)
    words = " ".join(given).casefold().replace("_", "-").replace(",", " ").split() or [""]
    asked = {checks.choice(flag, word, known) for word in words}
    return tuple(name for name in known if name in asked)
