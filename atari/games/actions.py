"""ALE's action codes, and how `games.toml` spells a run of them."""

from __future__ import annotations

from envwire.atari.games.notation import NotationError

_MOVES = ("UP", "RIGHT", "LEFT", "DOWN", "UPRIGHT", "UPLEFT", "DOWNRIGHT", "DOWNLEFT")
NAMES = ("NOOP", "FIRE", *_MOVES, *(move + "FIRE" for move in _MOVES))  # By code.
NOOP = 0
RESET = 40  # The console's reset switch, which only a game's opening may press.

_CODES = {name: code for code, name in enumerate(NAMES)} | {"RESET": RESET}


def parse_actions(text: str) -> tuple[int, ...]:
    """Return the codes of names such as "NOOP*60 FIRE"."""
    codes: list[int] = []
    for word in text.split():
        name, _, times = word.partition("*")
        if name not in _CODES:
            raise NotationError(f"There is no action {name!r}. Choose from {list(_CODES)}.")
        codes += [_CODES[name]] * int(times or 1)
    return tuple(codes)
