"""ALE's action codes, and the parser for sequences of actions in `games.toml`."""

from __future__ import annotations

from envwire.atari.games.formulas import GameTableError
from envwire.protocol.errors import UsageError

_MOVES = ("UP", "RIGHT", "LEFT", "DOWN", "UPRIGHT", "UPLEFT", "DOWNRIGHT", "DOWNLEFT")
NAMES = ("NOOP", "FIRE", *_MOVES, *(move + "FIRE" for move in _MOVES))  # Indexed by action code.
NOOP = 0
RESET = 40  # The Reset switch. A reset may press it (`Game.opening`), but an agent may not.

_CODES = {name: code for code, name in enumerate(NAMES)} | {"RESET": RESET}


def check_codes(codes: bytes) -> None:
    """Raise UsageError if `codes` is empty, or has a code outside the 18 that an agent may use."""
    if not codes or max(codes) >= len(NAMES):  # ALE exits the process on an unknown code.
        raise UsageError(
            f"Cannot play the action codes {list(codes[:20])}. Give at least one, each from 0 "
            f"to {len(NAMES) - 1}."
        )


def parse_actions(text: str) -> tuple[int, ...]:
    """Return the action codes for a text such as "NOOP*60 FIRE", where `*60` repeats an action."""
    codes: list[int] = []
    for word in text.split():
        name, _, times = word.partition("*")
        if name not in _CODES:
            raise GameTableError(f"There is no action {name!r}. Choose from {list(_CODES)}.")
        codes += [_CODES[name]] * int(times or 1)
    return tuple(codes)
