"""ALE's action codes, and how `games.toml` spells a run of them."""

from __future__ import annotations

from envwire.atari.games.formulas import GameTableError
from envwire.protocol.errors import UsageError

_MOVES = ("UP", "RIGHT", "LEFT", "DOWN", "UPRIGHT", "UPLEFT", "DOWNRIGHT", "DOWNLEFT")
NAMES = ("NOOP", "FIRE", *_MOVES, *(move + "FIRE" for move in _MOVES))  # By code.
NOOP = 0
RESET = 40  # The console's reset switch, which only a game's opening may press.

_CODES = {name: code for code, name in enumerate(NAMES)} | {"RESET": RESET}


def check_codes(codes: bytes) -> None:
    if not codes or max(codes) >= len(NAMES):  # ALE exits the process on an unknown code.
        raise UsageError(
            f"Cannot play the action codes {list(codes[:20])}. Give at least one, each from 0 "
            f"to {len(NAMES) - 1}."
        )


def parse_actions(text: str) -> tuple[int, ...]:
    """Return the codes of names such as "NOOP*60 FIRE"."""
    codes: list[int] = []
    for word in text.split():
        name, _, times = word.partition("*")
        if name not in _CODES:
            raise GameTableError(f"There is no action {name!r}. Choose from {list(_CODES)}.")
        codes += [_CODES[name]] * int(times or 1)
    return tuple(codes)
