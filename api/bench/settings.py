"""What one run measures, and the game settings that all contenders share."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from envwire.protocol import checks, limits, names
from envwire.protocol.errors import UsageError, suggest

# The `machado` preset. It also means gray frames and the minimal action set, and no no-ops, fire on
# reset, reward clipping or life-loss signal.
FRAME_SKIP, FRAME_STACK, SIDE, MAX_EPISODE_FRAMES = 4, 4, 84, 108_000


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    game: str
    num_envs: int
    slices: int
    slice_s: float
    contenders: tuple[str, ...] = ()
    sections: tuple[str, ...] = ()
    tune: bool = True
    sticky_p: float = 0.25

    def __post_init__(self) -> None:
        game = names.game_name(self.game)
        if game is None:
            raise UsageError(
                f"The benchmark needs one of ale-py's games, and {self.game!r:.80} is none."
                f"{suggest(self.game, names.bundled_roms())} `envwire games` lists them."
            )
        object.__setattr__(self, "game", game)
        checks.integer("--num-envs", self.num_envs, 1, limits.MAX_ENVS_PER_POOL)
        checks.integer("--slices", self.slices, 2, 1000)  # One slice would show no spread.
        checks.number("--slice-seconds", self.slice_s, 0.001, 60)

    @property
    def case_s(self) -> float:
        """How long one contender is timed. The other sections scale their work by it too."""
        return self.slices * self.slice_s


def chosen(flag: str, given: list[str] | None, known: Collection[str]) -> tuple[str, ...]:
    """Read a flag that may be repeated or hold a list. The result is in the order of `known`."""
    if not given:
        return tuple(known)
    words = " ".join(given).casefold().replace("_", "-").replace(",", " ").split() or [""]
    asked = {checks.choice(flag, word, known) for word in words}
    return tuple(name for name in known if name in asked)
