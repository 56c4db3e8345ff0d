"""Env names as people type them."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import sys
from pathlib import Path

from envwire.protocol import seat_names
from envwire.protocol.errors import UsageError, suggest
from envwire.protocol.messages import EnvSpec

CONSOLES = ("atari", "mock", seat_names.ATARI_SEATS)
MOCK_SCRIPT = ("episode_length", "rewards", "lives", "frames", "num_actions", "echo")
MOCK_OPTIONS = (
    *MOCK_SCRIPT,
    "raise_at",
    "hang_at",
    "crash_at",
    "garbage_at",
    "fault_envs",
    "faults",
)
WEISS = "weiss-sim"
_TWO_PLAYER_ONLY = ("combat", "joust", "maze_craze", "warlords")
USUAL_ROWS = 210
TALL_GAMES = {"adventure", "air_raid", "carnival", "journey_escape", "keystone_kapers", "king_kong"}
TALL_GAMES |= {"klax", "laser_gates", "mr_do", "pacman", "pooyan", "sir_lancelot", "space_war"}
ROM_SUFFIXES = (".bin", ".a26", ".rom")
_ATARI_ID = re.compile(r"(?:ale_py:)?(?:ale/)?(.+?)(noframeskip|deterministic)?(?:-v([045]))?")


@functools.cache
def bundled_roms() -> dict[str, Path]:
    """Return ale-py's loadable ROMs by game name."""
    package = importlib.util.find_spec("ale_py")
    assert package is not None
    assert package.origin is not None
    paths = sorted(Path(package.origin).with_name("roms").glob("*.bin"))
    return {path.stem: path for path in paths if path.stem not in _TWO_PLAYER_ONLY}


def has_usual_rows(spec: EnvSpec) -> bool:
    """Say whether a console's screen is known to have `USUAL_ROWS`, before it is opened."""
    if spec.kind == "mock":
        return "frames" not in spec.options
    return spec.kind == "atari" and spec.name in bundled_roms().keys() - TALL_GAMES


def fold(name: str) -> str:
    return re.sub(r"[\s_.'\u2019-]", "", name.casefold())


def _parse(name: str) -> re.Match[str] | None:
    return _ATARI_ID.fullmatch(name.strip().casefold())


def game_name(name: str) -> str | None:
    """Return the ALE game that `name` spells, or None."""
    if not (parsed := _parse(name)):
        return None
    folded = fold(parsed[1])
    if folded in map(fold, _TWO_PLAYER_ONLY):
        raise UsageError(
            f"ALE cannot load {name!r}: the game has no one-player mode. Choose another game, "
            "or play it with make_multi_agent()."
        )
    return _games_by_folded_name().get(folded)


@functools.cache
def _games_by_folded_name() -> dict[str, str]:
    games = {fold(game): game for game in bundled_roms()}
    return games | {"montezumasrevenge": "montezuma_revenge", "q*bert": "qbert"}


def resolve(name: str | os.PathLike[str]) -> EnvSpec:
    """Say what kind of env a name means. What is no game, ROM or mock is a Gymnasium id."""
    text = os.fspath(name)
    if isinstance(name, os.PathLike) or text.strip().casefold().endswith(ROM_SUFFIXES):
        return EnvSpec(kind="atari", name=os.path.abspath(os.path.expanduser(text.strip())))
    if len(text) > 1000:
        raise UsageError(f"An env name has at most 1,000 characters, not {len(text):,}.")
    if fold(text) == "mock":
        return EnvSpec(kind="mock", name="mock")
    if fold(text) == fold(WEISS):
        return EnvSpec(kind="gym", name=WEISS)
    # Somebody's own Tetris-v0 is not the Atari game. Without gymnasium, nothing is registered.
    registered = getattr(sys.modules.get("gymnasium"), "registry", {}).get(text.strip())
    if registered is not None and "ale_py" not in str(registered.entry_point):
        return EnvSpec(kind="gym", name=registered.id)
    if spec := seat_names.unmistakable_game(text):
        return spec
    if game := game_name(text):
        return EnvSpec(kind="atari", name=game)
    if text.startswith(("/", "./", "../", "~")):
        return resolve(Path(text))
    return EnvSpec(kind="gym", name=text.strip())


def resolve_seats(name: str) -> EnvSpec:
    """Likewise for a multi-agent pool. What is not known here is an id of PettingZoo's registry."""
    if len(name) > 1000:
        raise UsageError(f"An env name has at most 1,000 characters, not {len(name):,}.")
    own = {fold(each): each for each in ("mock", WEISS)}.get(fold(name), name.strip())
    return seat_names.game(name) or EnvSpec(kind=seat_names.SEATS, name=own)


def unknown_seats(name: str, registered: list[str]) -> UsageError:
    near = suggest(name, [*seat_names.GAMES, "mock", WEISS, *registered])
    return UsageError(
        f"There is no multi-agent env named {name!r:.200}.{near} Give a PettingZoo game, such as "
        f"'connect_four_v3' or 'pong_v3', or {WEISS!r} or 'mock'."
    )


def usual_preset(name: str) -> tuple[str, str] | None:
    """If this Atari id means no sticky actions elsewhere, return where, and the preset for it."""
    parsed = _parse(name)
    if parsed and parsed[3] == "4":
        return "Gymnasium", "sb3"
    if parsed and parsed[3] == "5" and "ale/" not in name.casefold():
        return "EnvPool", "envpool"
    return None


def unknown_env(name: str, registered: list[str]) -> UsageError:
    if game := seat_names.game(name):
        return UsageError(
            f"There is no env named {name!r} for one agent. For PettingZoo's game, write "
            f"{game.name!r}; it is played with make_multi_agent() or `envwire train --self-play`."
        )
    parsed = _parse(name)
    near = suggest(parsed[1] if parsed else name, [*bundled_roms(), "mock", WEISS, *registered])
    return UsageError(
        f"There is no env named {name!r}.{near} Give an Atari game (`envwire games` lists them), "
        "the path of a ROM, a registered Gymnasium id, or 'mock'."
    )
