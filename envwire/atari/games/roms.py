"""Finds the ROMs that ale-py ships, and parses Atari env ids such as "ALE/Pong-v5"."""

from __future__ import annotations

import functools
import importlib.util
import re
from pathlib import Path
from typing import Any

from envwire.protocol.errors import UsageError

_TWO_PLAYER_ONLY = ("combat", "joust", "maze_craze", "warlords")
ROM_SUFFIXES = (".bin", ".a26", ".rom")
_ATARI_ID = re.compile(
    r"(?:ale_py:)?(?P<namespace>ale/)?(?P<game>.+?)(?P<ram>-ram)?"
    r"(?P<skip>noframeskip|deterministic)?(?:-v(?P<version>[045]))?"
)
_STICKY_P = 0.25


def bundled_folder() -> Path:
    """Return the folder of the ROMs that ale-py ships."""
    package = importlib.util.find_spec("ale_py")
    assert package is not None
    assert package.origin is not None
    return Path(package.origin).with_name("roms")


@functools.cache
def bundled_roms() -> dict[str, Path]:
    """Return the path of each one-player ROM that ale-py ships, by game name."""
    paths = sorted(bundled_folder().glob("*.bin"))
    return {path.stem: path for path in paths if path.stem not in _TWO_PLAYER_ONLY}


def fold(name: str) -> str:
    """Normalize a name for comparison: drop its case, spaces and punctuation."""
    return re.sub(r"[\s_.'\u2019-]", "", name.casefold())


def parse_id(name: str) -> re.Match[str] | None:
    """Split an env id into the groups `namespace`, `game`, `ram`, `skip` and `version`."""
    return _ATARI_ID.fullmatch(name.strip().casefold())


def game_name(name: str) -> str | None:
    """Return ALE's name for the game that `name` refers to, or None if there is no such game.

    "Pong", "PongNoFrameskip-v4" and "ALE/Pong-v5" all give "pong". A game with no one-player mode
    raises UsageError.
    """
    if not (parsed := parse_id(name)):
        return None
    folded = fold(parsed["game"])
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


def settings_of_id(name: str) -> dict[str, Any]:
    """Return the keywords of `make` that an Atari id implies in Gymnasium or EnvPool.

    Gymnasium's `-v0` and `ALE/...-v5` have sticky actions; its `-v4` and EnvPool's bare `-v5` have
    none. `-ram` observes the RAM. A game's plain name implies no keywords.
    """
    if not (parsed := parse_id(name)):
        return {}
    settings: dict[str, Any] = {"obs_type": "ram"} if parsed["ram"] else {}
    # For an id without a version, Gymnasium picks the newest version with that name.
    version = parsed["version"] or (parsed["skip"] and "4") or (parsed["namespace"] and "5")
    if version:
        sticks = version == "0" or (version == "5" and parsed["namespace"])
        settings["sticky_p"] = _STICKY_P if sticks else 0.0
    return settings
