"""Resolves the names of PettingZoo's games.

The names are listed here so that a client can resolve them without having PettingZoo installed.
"""

from __future__ import annotations

import re

from envwire.protocol.messages import MULTI_AGENT, MULTI_AGENT_ATARI, EnvSpec

_FAMILIES = {
    "atari": """basketball_pong_v3 boxing_v2 combat_plane_v2 combat_tank_v2 double_dunk_v3
        entombed_competitive_v3 entombed_cooperative_v3 flag_capture_v2 foozpong_v3 ice_hockey_v2
        joust_v3 mario_bros_v3 maze_craze_v3 othello_v3 pong_v3 quadrapong_v4 space_invaders_v2
        space_war_v2 surround_v2 tennis_v3 video_checkers_v4 volleyball_pong_v3 warlords_v3
        wizard_of_wor_v3""",
    "classic": """chess_v6 connect_four_v3 go_v6 hanabi_v5 leduc_holdem_v4 rps_v2 texas_holdem_v4
        texas_holdem_no_limit_v6 tictactoe_v3""",
    "butterfly": "cooperative_pong_v6 knights_archers_zombies_v11 pistonball_v6",
    "sisl": "multiwalker_v10 pursuit_v6",
}
GAMES = {game: family for family, games in _FAMILIES.items() for game in games.split()}
_NOT_TWO_SEATS = {"foozpong": 4, "quadrapong": 4, "volleyball_pong": 4, "warlords": 4}
_ID = re.compile(r"(?:pettingzoo[./])?(?:(atari|classic|butterfly|sisl)[./])?(.+?)(?:[_-]v(\d+))?")


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name)


def _stem(game: str) -> str:
    return game.rpartition("_v")[0]


_BY_LETTERS = {_letters(_stem(game)): game for game in GAMES} | {"connect4": "connect_four_v3"}


def game(name: str) -> EnvSpec | None:
    """Return the spec of the PettingZoo game with this name, in any spelling, or None."""
    parsed = _ID.fullmatch(name.strip().casefold())
    known = _BY_LETTERS.get(_letters(parsed[2])) if parsed else None
    if parsed is None or known is None or parsed[1] not in (None, GAMES[known]):
        return None
    return EnvSpec(
        kind=MULTI_AGENT_ATARI if GAMES[known] == "atari" else MULTI_AGENT,
        name=f"{_stem(known)}_v{parsed[3]}" if parsed[3] else known,
    )


def unmistakable_game(name: str) -> EnvSpec | None:
    """Like `game`, but only for PettingZoo's exact spellings.

    `make` needs the stricter match, because there "pong" and "Chess-v0" mean single-agent envs.
    """
    spec = game(name)
    if spec is None or name.strip() not in (spec.name, registry_id(spec.name)):
        return None
    return spec


def registry_id(name: str) -> str:
    """Convert a name such as "pong_v3" to its id in PettingZoo's registry, "atari/pong-v3"."""
    known = _BY_LETTERS.get(_letters(_stem(name)))
    if known is None or _stem(known) != _stem(name):
        return name
    return f"{GAMES[known]}/{_stem(name)}-v{name.rpartition('_v')[2]}"


def known_seats(name: str) -> int | None:
    """Return a game's default number of seats, or None if the game must be made to find out."""
    if (spec := game(name)) is None:
        return 2 if _letters(name.casefold()) == "weisssim" else None
    if GAMES.get(spec.name) not in ("atari", "classic"):
        return None
    return _NOT_TWO_SEATS.get(_stem(spec.name), 2)
